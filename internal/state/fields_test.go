package state

import (
	"encoding"
	"encoding/json"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// storedFields lists the path of each value that a type puts into JSON.
func storedFields(path string, t reflect.Type) (fields []string) {
	encodesItself := reflect.PointerTo(t).Implements(reflect.TypeFor[json.Marshaler]()) || t.Implements(reflect.TypeFor[encoding.TextMarshaler]())
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return storedFields(path, t.Elem())
	case encodesItself:
		return []string{path + " " + t.String()}
	case kind == reflect.Slice || kind == reflect.Array || kind == reflect.Map:
		return storedFields(path+"[]", t.Elem())
	case kind != reflect.Struct:
		return []string{path + " " + kind.String()}
	}
	for i := range t.NumField() {
		field := t.Field(i)
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case name == "-":
		case name != "":
			fields = append(fields, storedFields(path+"."+name, field.Type)...)
		case field.Anonymous:
			fields = append(fields, storedFields(path, field.Type)...)
		case field.IsExported():
			fields = append(fields, storedFields(path+"."+field.Name, field.Type)...)
		}
	}
	return fields
}

// The record is made of types from several packages. This test notices when a change of one of them alters what is stored.
func TestStoredFieldsAreThoseOfTheFormat(t *testing.T) {
	want, err := os.ReadFile("testdata/fields.txt")
	require.NoError(t, err)
	fields := storedFields("", reflect.TypeFor[storedRecord]())
	fields = slices.DeleteFunc(fields, func(field string) bool { return strings.HasPrefix(field, ".pending.") })
	slices.Sort(fields)
	got := strings.Join(fields, "\n") + "\n"
	assert.Equal(t, string(want), got,
		`tag a field json:"-" to keep it out of the record. Add one that is to be stored to fields.txt. Any other change needs a new format`)
	assert.NotContains(t, got, "secret.Value")
}
