// Package strictjson reads a JSON object key by key. Keys are case-sensitive, those
// that nobody asked for can be refused, and all problems are collected with their place.
// No message repeats a value, which could be a credential in the wrong place.
package strictjson

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spelling"
)

// Object is a JSON object being read. An absent one reads as empty.
type Object struct {
	place    string
	fields   map[string]json.RawMessage
	asked    []string
	problems *[]error
}

// Parse starts to read data. Messages name keys below place, which may be empty.
func Parse(data []byte, place string) *Object {
	return (&Object{problems: new([]error)}).Beside(data, place)
}

// Beside starts to read another document, whose problems join those of o.
func (o *Object) Beside(data []byte, place string) *Object {
	o = &Object{place: place, problems: o.problems}
	if err := json.Unmarshal(data, &o.fields); err != nil {
		what := "is not a JSON object"
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			what = fmt.Sprintf("is not valid JSON at byte %d", syntax.Offset)
		}
		o.Report(fault.New(fault.Undecodable, "%s %s", strings.TrimSpace("the configuration "+place), what))
	}
	return o
}

// Err joins the problems of this object and of all that were reached from the same root.
func (o *Object) Err() error { return errors.Join(*o.problems...) }

// Report adds a problem that already has its place and code.
func (o *Object) Report(err error) {
	if err != nil {
		*o.problems = append(*o.problems, err)
	}
}

// Invalid reports what is wrong with key.
func (o *Object) Invalid(key, format string, args ...any) {
	o.Report(fault.New(fault.BadConfig, "%s: %s", o.Place(key), fmt.Sprintf(format, args...)))
}

// Place is the dotted path of key.
func (o *Object) Place(key string) string {
	return strings.TrimPrefix(fmt.Sprintf("%s.%.64s", o.place, key), ".")
}

// Keys lists the keys that are present, sorted.
func (o *Object) Keys() []string { return slices.Sorted(maps.Keys(o.fields)) }

// Fields returns a copy of the object's content, never nil.
func (o *Object) Fields() map[string]json.RawMessage {
	fields := map[string]json.RawMessage{}
	maps.Copy(fields, o.fields)
	return fields
}

// Raw returns the value of key undecoded, or nil when it is absent or null.
func (o *Object) Raw(key string) json.RawMessage {
	if !slices.Contains(o.asked, key) {
		o.asked = append(o.asked, key)
	}
	if string(o.fields[key]) == "null" {
		return nil
	}
	return o.fields[key]
}

// Replace gives key another value, or none.
func (o *Object) Replace(key string, value json.RawMessage) {
	o.fields = o.Fields()
	delete(o.fields, key)
	if value != nil {
		o.fields[key] = value
	}
}

// Has reports whether key has a value.
func (o *Object) Has(key string) bool { return o.Raw(key) != nil }

func decode[T any](o *Object, key, want string, fallback T) T {
	raw := o.Raw(key)
	if raw == nil {
		return fallback
	}
	var value T
	if json.Unmarshal(raw, &value) != nil {
		o.Report(fault.New(fault.Undecodable, "%s: must be %s", o.Place(key), want))
		return fallback
	}
	return value
}

// Bool reads a boolean that defaults to false.
func (o *Object) Bool(key string) bool { return decode(o, key, "true or false, without quotes", false) }

// Int reads a whole number that defaults to zero.
func (o *Object) Int(key string) int { return decode(o, key, "a whole number, without quotes", 0) }

// Strings reads a list of strings.
func (o *Object) Strings(key string) []string {
	return decode[[]string](o, key, "a list of strings", nil)
}

// String reads a string. An empty one stands for the fallback too.
func (o *Object) String(key, fallback string) string {
	if value := decode(o, key, "a string", ""); value != "" {
		return value
	}
	return fallback
}

// Require reports each of keys that has no value.
func (o *Object) Require(keys ...string) {
	for _, key := range keys {
		if !o.Has(key) || string(o.Raw(key)) == `""` {
			o.Invalid(key, "is required")
		}
	}
}

// OneOf reads a string from a fixed set.
func (o *Object) OneOf(key, fallback string, choices ...string) string {
	value := o.String(key, fallback)
	if value != fallback && !slices.Contains(choices, value) {
		o.Invalid(key, "unknown value: %s", spelling.Hint(value, choices))
		return ""
	}
	return value
}

// Path reads an absolute path: a plugin cannot know the runtime's working directory.
func (o *Object) Path(key, fallback string) string {
	value := o.String(key, fallback)
	if value != "" && !filepath.IsAbs(value) {
		o.Invalid(key, "must be an absolute path")
	}
	return value
}

// Object descends into key.
func (o *Object) Object(key string) *Object {
	fields := decode[map[string]json.RawMessage](o, key, "an object", nil)
	return &Object{place: o.Place(key), fields: fields, problems: o.problems}
}

// RefuseUnknown reports every key that nobody has asked for.
func (o *Object) RefuseUnknown() {
	for _, key := range o.Keys() {
		switch {
		case slices.Contains(o.asked, key):
		case slices.Contains(o.asked, key+"File"):
			o.Invalid(key, "credentials are never accepted inline: put it in a file, and name that in %sFile", key)
		default:
			o.Invalid(key, "unknown key: %s", spelling.Hint(key, o.asked))
		}
	}
}

// Equal reports whether two texts are the same JSON, however they are laid out.
func Equal(a, b []byte) bool {
	var x, y any
	return json.Unmarshal(a, &x) == nil && json.Unmarshal(b, &y) == nil && reflect.DeepEqual(x, y)
}
