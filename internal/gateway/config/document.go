package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"
	"github.com/tailscale/hujson"
	yamlnodes "go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"
	"sigs.k8s.io/yaml"
)

// This file reads the two kinds of file that can hold a configuration, and adds entries to them.

// A Document is the text of gateway.json, or of the values for the gateway's chart, which have the same under config.
type Document struct {
	Text     []byte
	IsValues bool
}

// DocumentOf goes by the file's name.
func DocumentOf(path string, text []byte) Document {
	extension := strings.ToLower(filepath.Ext(path))
	return Document{text, extension == ".yaml" || extension == ".yml"}
}

// Parse returns the configuration. That of values gets an identityFile, as it does from the chart.
func (d Document) Parse() (*Config, error) {
	if !d.IsValues || len(d.Text) > maxConfig {
		return Parse(d.Text)
	}
	text, err := yaml.YAMLToJSONStrict(d.Text)
	if err != nil {
		return nil, fmt.Errorf("the chart's values cannot be read: %w", err)
	}
	var values struct{ Config map[string]json.RawMessage }
	if json.Unmarshal(text, &values) != nil || len(values.Config) == 0 {
		return nil, errors.New("a YAML file must be the values of the gateway's chart, with the content of gateway.json under config")
	}
	values.Config["identityFile"] = json.RawMessage(`"/identity/identity"`)
	text, _ = json.Marshal(values.Config) // It has just been decoded.
	return Parse(text)
}

// with returns the document with one more entry, in JSON, at the start of the object at place. The rest of the text stays as it is.
// isFound is false if there is no such object. The document must be valid.
func (d Document) with(place []string, entry string) (_ Document, isFound bool) {
	if d.IsValues {
		d.Text, isFound = insertYAML(d.Text, append([]string{"config"}, place...), entry)
	} else {
		d.Text, isFound = insertJSON(d.Text, place, entry)
	}
	return d, isFound
}

// insertJSON gives the entry the line break and the indent of the object's first member.
func insertJSON(text []byte, place []string, entry string) (_ []byte, isFound bool) {
	root, _ := hujson.Parse(text)
	object := root.Find(strings.Join(append([]string{""}, place...), "/"))
	if object == nil {
		return text, false
	}
	inside := object.StartOffset + len("{")
	members := object.Value.(*hujson.Object).Members
	if len(members) == 0 {
		return slices.Concat(text[:inside], []byte(" "+entry+" "), text[inside:]), true
	}
	return slices.Concat(text[:inside], members[0].Name.BeforeExtra, []byte(entry+","), text[inside:]), true
}

// insertYAML does not follow an alias, since what that stands for is in another place too.
func insertYAML(text []byte, place []string, entry string) (_ []byte, isFound bool) {
	var root yamlnodes.Node
	_ = yamlnodes.Unmarshal(text, &root)
	object := root.Content[0]
	for _, key := range place {
		object = valueOf(object, key)
		if object == nil || object.Kind != yamlnodes.MappingNode {
			return text, false
		}
	}
	if len(object.Content) == 0 {
		start := offsetOf(text, object)
		inside := start + bytes.IndexByte(text[start:], '{') + 1
		return slices.Concat(text[:inside], []byte(entry), text[inside:]), true
	}
	first := object.Content[0]
	separator := "\n" + strings.Repeat(" ", first.Column-1)
	switch {
	case object.Style == yamlnodes.FlowStyle:
		separator = ", "
	case bytes.Contains(text, []byte("\r\n")):
		separator = "\r" + separator
	}
	at := offsetOf(text, first)
	return slices.Concat(text[:at], []byte(entry+separator), text[at:]), true
}

func valueOf(mapping *yamlnodes.Node, key string) *yamlnodes.Node {
	for pair := range slices.Chunk(mapping.Content, 2) {
		if pair[0].Value == key {
			return pair[1]
		}
	}
	return nil
}

// offsetOf returns where a node starts, in bytes.
func offsetOf(text []byte, node *yamlnodes.Node) int {
	lines := bytes.SplitAfter(text, []byte("\n"))
	before := bytes.Runes(lines[node.Line-1])[:node.Column-1]
	return len(slices.Concat(lines[:node.Line-1]...)) + len(string(before))
}

// edit replaces a file by what change makes of it, and keeps its owner and mode.
func edit(path string, change func(Document) (Document, error)) error {
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	folder, err := os.Open(filepath.Dir(target))
	if err != nil {
		return err
	}
	defer folder.Close()
	_ = unix.Flock(int(folder.Fd()), unix.LOCK_EX) // It only orders two commands, and a network file system may refuse it.
	text, err := Read(target)
	if err != nil {
		return err
	}
	changed, err := change(DocumentOf(path, text))
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return replace(target, changed.Text)
}

func replace(path string, text []byte) error {
	var was unix.Stat_t
	if err := unix.Stat(path, &was); err != nil {
		return &os.PathError{Op: "stat", Path: path, Err: err}
	}
	f, err := renameio.NewPendingFile(path, renameio.WithExistingPermissions(), renameio.WithTempDir(filepath.Dir(path)))
	if err != nil {
		return fmt.Errorf("cannot write beside %s: name the file's original, as in a checkout: %w", path, err)
	}
	defer func() { _ = f.Cleanup() }()
	_ = f.Chown(int(was.Uid), int(was.Gid)) // Only root can, and anybody else owns it already or becomes its owner as with an editor.
	if _, err := f.Write(text); err != nil {
		return err
	}
	return f.CloseAtomicallyReplace()
}
