// Package secret holds confidential text in types that cannot be printed by accident.
//
// A [Value] or [Secret] shows as [REDACTED] under every fmt verb, in JSON and in slog,
// wherever it is nested. The only way to the text is [Value.Reveal], which is easy to
// search for in a review.
package secret

import (
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"
)

const redacted = "[REDACTED]"

// hidden supplies the methods through which Go's printers ask a value how it looks.
type hidden struct{}

// String returns [REDACTED].
func (hidden) String() string { return redacted }

// Format writes [REDACTED], whatever the verb.
func (hidden) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, redacted) }

// MarshalText returns [REDACTED], which JSON, XML and YAML encoders then use.
func (hidden) MarshalText() ([]byte, error) { return []byte(redacted), nil }

// LogValue returns [REDACTED].
func (hidden) LogValue() slog.Value { return slog.StringValue(redacted) }

// Value is one piece of confidential text. The zero Value is empty.
type Value struct {
	hidden
	// fmt calls no method on an unexported field and prints its insides, but it never
	// follows a pointer to a string.
	text *string
}

// NewValue hides text.
func NewValue(text string) Value { return Value{text: &text} }

// Reveal returns the text.
func (v Value) Reveal() string {
	if v.text == nil {
		return ""
	}
	return *v.text
}

// Secret is a set of named values, as a store returns them. The names are not confidential.
// The zero Secret has no fields.
type Secret struct {
	hidden
	fields map[string]Value
}

// New hides a copy of fields.
func New(fields map[string]string) Secret {
	s := Secret{fields: make(map[string]Value, len(fields))}
	for name, text := range fields {
		s.fields[name] = NewValue(text)
	}
	return s
}

// Field returns the value with that name.
func (s Secret) Field(name string) (Value, bool) {
	value, ok := s.fields[name]
	return value, ok
}

// Names lists the fields, sorted.
func (s Secret) Names() []string { return slices.Sorted(maps.Keys(s.fields)) }
