package slips

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
)

// A node is a key of a JSON document with its value. Unlike a map, it can stand twice.
type node struct {
	key string
	// text is the value, unless that is an object or a list of one object.
	text     string
	children []*node
	isListed bool
}

func parseNode(key string, value json.RawMessage) *node {
	n := &node{key: key}
	var list []json.RawMessage
	if json.Unmarshal(value, &list) == nil && len(list) == 1 && list[0][0] == '{' {
		n.isListed = true
		value = list[0]
	}
	if value[0] != '{' {
		n.text = string(value)
		return n
	}
	decoder := json.NewDecoder(bytes.NewReader(value))
	_, _ = decoder.Token()
	for decoder.More() {
		token, _ := decoder.Token()
		var inner json.RawMessage
		_ = decoder.Decode(&inner)
		n.children = append(n.children, parseNode(token.(string), inner))
	}
	return n
}

func (n *node) String() string {
	if n.text != "" {
		return n.text
	}
	var pairs []string
	for _, child := range n.children {
		pairs = append(pairs, fmt.Sprintf("%q:%s", child.key, child))
	}
	text := "{" + strings.Join(pairs, ",") + "}"
	if n.isListed {
		return "[" + text + "]"
	}
	return text
}

// paths lists the way from n down to each key, with both ends.
func (n *node) paths() (all [][]*node) {
	for _, child := range n.children {
		all = append(all, []*node{n, child})
		for _, path := range child.paths() {
			all = append(all, append([]*node{n}, path...))
		}
	}
	return all
}

func (n *node) remove(child *node) {
	n.children = slices.DeleteFunc(n.children, func(c *node) bool { return c == child })
}

func pick[T any](random *rand.Rand, list []T) T { return list[random.IntN(len(list))] }

// typo returns a word with one slip of the finger or of the memory.
func typo(random *rand.Rand, word string) string {
	i := random.IntN(len(word) - 1)
	letter := string(rune('a' + random.IntN(26)))
	separator := pick(random, []string{".", "-", "_", "/", ":", ""})
	return pick(random, []string{
		word[:i] + word[i+1:],
		word[:i] + word[i+1:i+2] + word[i:i+1] + word[i+2:],
		word[:i] + letter + word[i:],
		word[:i] + letter + word[i+1:],
		word + "s",
		strings.ToLower(word),
		strings.ToUpper(word[:1]) + word[1:],
		strings.NewReplacer("/", separator, "_", separator).Replace(word),
	})
}

// A slip is one kind of mutation.
type slip string

const (
	mistyped slip = "a typo"
	raised   slip = "a key one level up"
	lowered  slip = "a key one level down"
	repeated slip = "a repeated key"
	nulled   slip = "a null"
)

// mutate returns a document with one slip, and that slip's kind and depth.
func mutate(random *rand.Rand, document string) (text string, kind slip, depth int) {
	root := parseNode("", []byte(document))
	path := pick(random, root.paths())
	depth = len(path) - 1
	parent, n := path[depth-1], path[depth]
	objects := slices.DeleteFunc(slices.Clone(parent.children), func(c *node) bool { return c == n || c.text != "" })
	kind = pick(random, []slip{mistyped, mistyped, raised, lowered, repeated, nulled})
	switch {
	case kind == raised && depth > 1:
		parent.remove(n)
		path[depth-2].children = append(path[depth-2].children, n)
		depth--
	case kind == lowered && len(objects) > 0:
		parent.remove(n)
		into := pick(random, objects)
		into.children = append(into.children, n)
	case kind == repeated:
		parent.children = append(parent.children, &node{key: n.key, text: pick(random, []string{"false", "true", "{}", "[]", `""`, "null"})})
	case kind == nulled:
		n.text = "null"
	default:
		kind = mistyped
		n.key = typo(random, n.key)
	}
	return root.String(), kind, depth
}
