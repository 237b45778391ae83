// Package placeholder expands {namespace} and its like in secret names and store paths.
//
// A value that is not a plain name is refused and never tidied, because two names must
// not meet at one path.
package placeholder

import (
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// The placeholders, as they are written.
const (
	Namespace = "{namespace}"
	Workload  = "{workload}"
	Group     = "{group}"
	Index     = "{index}"
	Node      = "{node}"
	Secret    = "{secret}"
)

// MaxName is the longest name in bytes. It is Kubernetes' limit for a Secret.
const MaxName = 253

const nameRule = "must start with a letter or digit, hold only letters, digits, '.', '_' and '-', and be at most 253 long"

var (
	ofIdentity = []string{Namespace, Workload, Group, Index, Node}
	braces     = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`\{[^{}]*\}`) })
	plainName  = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`) })
)

// Values maps a placeholder to its value.
type Values map[string]string

// In reports whether template has a placeholder.
func In(template string) bool { return strings.Contains(template, "{") }

// IsName reports whether text can serve as one segment of a path, in every store.
func IsName(text string) bool { return len(text) <= MaxName && plainName().MatchString(text) }

// ProfileOf returns the gateway's profile that stands in the place of a secret's name, as in profile:billing.
// Of any other name it returns that name.
func ProfileOf(name string) (_ string, isProfile bool) { return strings.CutPrefix(name, "profile:") }

// CheckName checks a secret's name before expansion. The error does not repeat it.
func CheckName(template string) error {
	template, _ = ProfileOf(template)
	sample, err := fill(template, ofIdentity)
	if err == nil && !IsName(sample) {
		return errors.New("a secret's name " + nameRule)
	}
	return err
}

// CheckPath checks a store's path before expansion.
func CheckPath(template string) error {
	sample, err := fill(template, append([]string{Secret}, ofIdentity...))
	if err != nil {
		return err
	}
	if !fs.ValidPath(sample) || sample == "." {
		return errors.New("must be a relative path without empty, '.' or '..' segments")
	}
	return nil
}

// fill puts a letter in the place of each known placeholder.
func fill(template string, known []string) (string, error) {
	sample := braces().ReplaceAllStringFunc(template, func(found string) string {
		if slices.Contains(known, found) {
			return "x"
		}
		return found
	})
	if strings.ContainsAny(sample, "{}") {
		return "", fmt.Errorf("unknown placeholder: use %s", strings.Join(known, ", "))
	}
	return sample, nil
}

// Expand replaces every placeholder of template, in one pass.
func (v Values) Expand(template string) (string, error) {
	var problems []error
	text := braces().ReplaceAllStringFunc(template, func(found string) string {
		switch value := v[found]; {
		case value == "":
			problems = append(problems, fault.New(fault.Denied,
				"%s has no value for this workload: leave it out of %q, or name an orchestrator that gives it", found, template))
		case !IsName(value):
			problems = append(problems, fault.New(fault.Denied, "%s is %.80q, but %s: rename it", found, value, nameRule))
		}
		return v[found]
	})
	return text, errors.Join(problems...)
}

// ExpandName expands a secret's name and checks the outcome.
func (v Values) ExpandName(template string) (string, error) {
	name, err := v.Expand(template)
	plain, _ := ProfileOf(name)
	if err == nil && !IsName(plain) {
		return "", fault.New(fault.Denied, "once expanded, the secret's name %q %s", template, nameRule)
	}
	return name, err
}
