// Package cniargs reads and writes CNI_ARGS exactly as the keybridge plugin does, so that an
// orchestrator can reject a bad argument when a job is submitted and not when it starts.
//
// CNI_ARGS is a list of pairs separated by ';', each split at its first '='. There is no
// quoting. Unlike the CNI library's parser, this one refuses what is ambiguous: a key with
// two different values, an empty pair, or a near miss of a KEYBRIDGE_ key, which would otherwise
// start a workload without its tunnel.
//
// No error repeats a value, since a value may be a secret in the wrong place.
package cniargs

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spelling"
)

// MaxSize is the longest CNI_ARGS that is accepted, in bytes.
const MaxSize = 64 << 10

const (
	ignoreUnknown = "IgnoreUnknown"
	ownPrefix     = "KEYBRIDGE_"
	// maxKeyShown is below the length of a WireGuard key, whose final '=' makes it look like a pair.
	maxKeyShown = 40
)

// runtimeKeys are the claims of identity that runtimes add. They may be empty.
var runtimeKeys = []string{
	"K8S_POD_NAMESPACE", "K8S_POD_NAME", "K8S_POD_UID", "K8S_POD_INFRA_CONTAINER_ID",
	"NOMAD_REGION", "NOMAD_NAMESPACE", "NOMAD_JOB_ID", "NOMAD_GROUP_NAME", "NOMAD_ALLOC_ID",
}

// Pair is one argument.
type Pair struct {
	Key, Value string
}

// Args is a list of arguments, in the order in which they were written.
type Args []Pair

// Get returns the value of key.
func (a Args) Get(key string) (value string, ok bool) {
	for _, p := range a {
		if p.Key == key {
			return p.Value, true
		}
	}
	return "", false
}

// Error is a problem with one pair. [Parse] and [Encode] join one for each bad pair.
type Error struct {
	// Position counts pairs from 1.
	Position int
	// Key is empty where the pair has none that is safe to show.
	Key string
	// Reason gives the cause and the cure.
	Reason string
}

func (e *Error) Error() string {
	if e.Key == "" {
		return fmt.Sprintf("pair %d: %s", e.Position, e.Reason)
	}
	return fmt.Sprintf("pair %d (%s): %s", e.Position, e.Key, e.Reason)
}

// Parse reads CNI_ARGS. Equal repeats of a key are kept once.
func Parse(text string) (Args, error) {
	if len(text) > MaxSize {
		return nil, fmt.Errorf("%d bytes is over the limit of %d: pass large values another way", len(text), MaxSize)
	}
	if text == "" {
		return nil, nil
	}
	pairs := strings.Split(text, ";")
	lenient := slices.ContainsFunc(pairs, func(pair string) bool {
		value, found := strings.CutPrefix(pair, ignoreUnknown+"=")
		return found && canonical(ignoreUnknown, value) == "true"
	})
	var args Args
	var problems []error
	seen := map[string]string{}
	for i, pair := range pairs {
		key, value, found := strings.Cut(pair, "=")
		earlier, repeated := seen[key]
		reason := checkPair(key, value, lenient)
		switch {
		case pair == "":
			problems = append(problems, pairError(i, "", "is empty: remove the leading, doubled or trailing ';'"))
		case !found:
			problems = append(problems, pairError(i, "", "has no '=': write KEY=VALUE, and keep ';' out of values"))
		case reason != "":
			problems = append(problems, pairError(i, key, reason))
		case !repeated:
			seen[key] = canonical(key, value)
			args = append(args, Pair{key, value})
		case earlier != canonical(key, value):
			problems = append(problems, pairError(i, key, "was given before with another value: give it once"))
		}
	}
	if problems != nil {
		return nil, errors.Join(problems...)
	}
	return args, nil
}

// Encode writes args as CNI_ARGS. It refuses whatever [Parse] would refuse or read
// differently, so keys that keybridge does not know need an IgnoreUnknown pair beside them.
func Encode(args Args) (string, error) {
	pairs := make([]string, len(args))
	var problems []error
	for i, p := range args {
		if strings.ContainsAny(p.Key, "=;") {
			problems = append(problems, pairError(i, "", "the key holds '=' or ';', which cannot be escaped: rename it"))
		} else if strings.Contains(p.Value, ";") {
			problems = append(problems, pairError(i, p.Key, "the value holds ';', which cannot be escaped: remove it"))
		}
		pairs[i] = p.Key + "=" + p.Value
	}
	if problems != nil {
		return "", errors.Join(problems...)
	}
	text := strings.Join(pairs, ";")
	if _, err := Parse(text); err != nil {
		return "", err
	}
	return text, nil
}

// checkPair returns what is wrong with a pair taken alone, or nothing.
func checkPair(key, value string, lenient bool) string {
	own := settings.ArgKeys()
	switch {
	case key == "":
		return "the key is empty: write KEY=VALUE"
	case strings.ContainsFunc(key+"="+value, unicode.IsControl):
		return "holds a control character: remove it (a line ending, perhaps)"
	case strings.ContainsFunc(key, isBlank):
		return "the key holds white space: remove it, also after ';' and before '='"
	case key == ignoreUnknown:
		if canonical(key, value) == "" {
			return "must be 1, true, 0 or false"
		}
	case slices.Contains(own, key):
		if err := settings.CheckArg(key, value); err != nil {
			return err.Error()
		}
	case strings.HasPrefix(strings.ToUpper(key), ownPrefix) || settings.IsAnnotation(key):
		return "unknown key: " + spelling.Hint(key, own)
	case hidesSetting(value):
		return "the value has a " + ownPrefix + " pair inside it: separate pairs with ';'"
	case !lenient && !slices.Contains(runtimeKeys, key):
		return "unknown key: remove it, or add IgnoreUnknown=1 if it is meant for another plugin"
	}
	return ""
}

// hidesSetting finds a pair that has been joined to the one before with a comma, a space or nothing.
func hidesSetting(value string) bool {
	return slices.ContainsFunc(settings.ArgKeys(), func(key string) bool {
		return strings.HasPrefix(key, ownPrefix) && strings.Contains(value, key+"=")
	})
}

// isBlank includes what takes no room, such as a byte order mark, which would hide a
// KEYBRIDGE_ key among the unknown ones.
func isBlank(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) }

// canonical is the form in which repeats are compared. It is empty for a bad boolean.
func canonical(key, value string) string {
	if key != ignoreUnknown {
		return value
	}
	switch strings.ToLower(value) {
	case "1", "true":
		return "true"
	case "0", "false":
		return "false"
	}
	return ""
}

func pairError(index int, key, reason string) error {
	key = strings.TrimFunc(key, isBlank)
	if len(key) > maxKeyShown || strings.ContainsFunc(key, func(r rune) bool { return !unicode.IsPrint(r) }) {
		key = ""
	}
	return &Error{Position: index + 1, Key: key, Reason: reason}
}
