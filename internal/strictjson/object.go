// Package strictjson reads a JSON object key by key. Keys are case-sensitive, those
// that nobody asked for can be refused, and all problems are collected with their place.
// A key that stands twice is refused. So is a null, which a template writes for a value that it lacks, and whose default may be looser.
// No message repeats a value, which could be a credential in the wrong place.
package strictjson

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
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
	// nullable lists the keys for which null stands for the default. In an object that isStored, it does for all.
	nullable []string
	isStored bool
	// sections holds the objects that have been descended into.
	sections map[string]*Object
}

// Parse starts to read data. Messages name keys below place, which may be empty.
func Parse(data []byte, place string) *Object {
	return (&Object{problems: new([]error)}).Beside(data, place)
}

// ParseStored is [Parse] for what keybridge has accepted before and written down, where null stands for the default.
func ParseStored(data []byte) *Object {
	return (&Object{problems: new([]error), isStored: true}).Beside(data, "")
}

// Beside starts to read another document, whose problems join those of o.
func (o *Object) Beside(data []byte, place string) *Object {
	o = &Object{place: place, problems: o.problems, isStored: o.isStored}
	if err := json.Unmarshal(data, &o.fields); err != nil {
		what := cmp.Or(CheckSyntax(data), errors.New("is not a JSON object"))
		o.Report(fault.New(fault.Undecodable, "%s %s", strings.TrimSpace("the configuration "+place), what))
		return o
	}
	o.refuseRepeats(data)
	return o
}

// refuseRepeats reports each key that stands twice. data is the valid JSON that the fields have been decoded from.
func (o *Object) refuseRepeats(data []byte) {
	if o.isStored || len(o.fields) == 0 {
		return
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	_, _ = decoder.Token() // The opening brace.
	times := map[string]int{}
	for decoder.More() {
		token, _ := decoder.Token()
		key, _ := token.(string)
		_ = decoder.Decode(new(json.RawMessage))
		times[key]++
		if times[key] == 2 {
			o.Invalid(key, "stands twice, and only the last would count: keep one")
		}
	}
}

// AllowNull lets null stand for the default of these keys.
func (o *Object) AllowNull(keys ...string) { o.nullable = append(o.nullable, keys...) }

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
	isNull := string(o.fields[key]) == "null"
	if !slices.Contains(o.asked, key) {
		o.asked = append(o.asked, key)
		if isNull && !o.isStored && !slices.Contains(o.nullable, key) {
			o.Invalid(key, "is null: give it a value, or leave the key out for the default")
		}
	}
	if isNull {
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

// Int reads a whole number that defaults to zero. It may be written as 50.0, as some generators do.
func (o *Object) Int(key string) int {
	number := decode(o, key, "a whole number, without quotes", 0.0)
	if number != math.Trunc(number) || math.Abs(number) > math.MaxUint32 {
		o.Report(fault.New(fault.Undecodable, "%s: must be a whole number, up to %d", o.Place(key), math.MaxUint32))
		return 0
	}
	return int(number)
}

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

// RefuseEmpty reports each of keys that is an empty string or list, which could mean nothing or everything.
func (o *Object) RefuseEmpty(keys ...string) {
	for _, key := range keys {
		raw := o.Raw(key)
		if !o.isStored && (Equal(raw, []byte(`""`)) || Equal(raw, []byte(`[]`))) {
			o.Invalid(key, "is empty: fill it, or leave the key out for the default")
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
	inner := &Object{place: o.Place(key), fields: fields, problems: o.problems, isStored: o.isStored}
	inner.refuseRepeats(o.fields[key])
	if o.sections == nil {
		o.sections = map[string]*Object{}
	}
	o.sections[key] = inner
	return inner
}

// Knows reports whether the object at section has been asked for key.
func (o *Object) Knows(section, key string) bool {
	inner := o.sections[section]
	return inner != nil && slices.Contains(inner.asked, key)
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
