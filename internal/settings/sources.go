package settings

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spelling"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// Source names where a value was written.
type Source string

// The sources, from the weakest to the strongest.
const (
	FromPinned        Source = "pinned.json"
	FromDefaults      Source = "defaults"
	FromAnnotation    Source = "annotation"
	FromCNIArgs       Source = "CNI_ARGS"
	FromArgsCNI       Source = "args.cni"
	FromRuntimeConfig Source = "runtimeConfig"
	// FromMember is the only source of a hub's settings.
	FromMember Source = "a member"
)

const (
	// AnnotationPrefix starts every pod annotation that keybridge owns.
	AnnotationPrefix = "keybridge/"
	// GuardAnnotation is the admission webhook's, and not a setting.
	GuardAnnotation = AnnotationPrefix + "guard"
	// ReadinessAnnotation is the webhook's too.
	ReadinessAnnotation = AnnotationPrefix + "readiness"
	// ObjectKey holds keybridge's own settings in args.cni and runtimeConfig.
	ObjectKey = "keybridge"
)

// Layer is what one source says. Its texts have been checked.
type Layer struct {
	Source Source
	// Job marks a source that is checked against allow.
	Job  bool
	Text map[Name]string
}

// Without returns a copy of the layer that says nothing about these settings.
func (l Layer) Without(names ...Name) Layer {
	l.Text = maps.Clone(l.Text)
	for _, name := range names {
		delete(l.Text, name)
	}
	return l
}

// ArgsLayer picks the settings out of parsed CNI_ARGS.
func ArgsLayer(get func(key string) (string, bool)) Layer {
	layer := Layer{Source: FromCNIArgs, Job: true, Text: map[Name]string{}}
	for _, s := range table {
		if text, ok := get(s.Arg); ok {
			layer.Text[s.Name] = text
		}
	}
	return layer
}

// IsAnnotation reports whether key is meant for keybridge, even if mistyped.
func IsAnnotation(key string) bool {
	return strings.HasPrefix(strings.ToLower(key), AnnotationPrefix) || IsNearMiss(key)
}

// IsNearMiss reports whether key is keybridge's name and a setting's, however they are joined or mistyped, as in
// keybridge.secret, KEYBRIGDE_SECRET or keybridge.io/secret. A key such as keybridge.example.com/owner is someone else's.
func IsNearMiss(key string) bool {
	_, isSlip := spelling.Nearest(key, annotationKeys)
	_, endsInSetting := spelling.Nearest(key[strings.LastIndexAny(key, "/._-:")+1:], names)
	return isSlip || endsInSetting && spelling.NearPrefix(key, ObjectKey)
}

// AnnotationLayer picks the settings out of a pod's annotations.
func AnnotationLayer(annotations map[string]string) (Layer, error) {
	layer := Layer{Source: FromAnnotation, Job: true, Text: map[Name]string{}}
	var problems []error
	for _, key := range slices.Sorted(maps.Keys(annotations)) {
		if !IsAnnotation(key) || key == GuardAnnotation || key == ReadinessAnnotation {
			continue
		}
		// YAML's block scalars end in a newline.
		text := strings.TrimSpace(annotations[key])
		i := slices.Index(annotationKeys, key)
		if i < 0 {
			hint := spelling.Hint(key, annotationKeys)
			problems = append(problems, fault.New(fault.BadConfig, "annotation %.80q is unknown: %s", key, hint))
			continue
		}
		if err := table[i].check(text); err != nil {
			problems = append(problems, fault.New(fault.BadConfig, "annotation %s: %w", key, err))
			continue
		}
		layer.Text[table[i].Name] = text
	}
	return layer, errors.Join(problems...)
}

// DefaultsLayer reads a "defaults" object, which holds settings and nothing else.
func DefaultsLayer(o *strictjson.Object, source Source) Layer {
	layer := Layer{Source: source, Text: map[Name]string{}}
	for _, s := range table {
		layer.read(o, s)
	}
	o.RefuseUnknown()
	return layer
}

// SharedLayer reads args.cni or runtimeConfig, whose other keys belong to other plugins.
func SharedLayer(o *strictjson.Object, source Source) Layer {
	layer := Layer{Source: source, Text: map[Name]string{}}
	own := o.Object(ObjectKey)
	o.AllowNull(string(IPs), string(MAC))
	for _, s := range table {
		if !s.conventional {
			layer.read(own, s)
		} else if string(o.Raw(string(s.Name))) != `""` { // A runtime's way to ask for none.
			layer.read(o, s)
		}
	}
	own.RefuseUnknown()
	for _, key := range o.Keys() {
		_, slip := spelling.Nearest(key, []string{ObjectKey})
		isMistyped := key != ObjectKey && (slip || strings.HasPrefix(strings.ToLower(key), ObjectKey))
		// Other plugins may have a key such as order. It is taken for a setting only beside keybridge's own object.
		isMisplaced := IsStray(o, key) && (o.Has(ObjectKey) || strings.EqualFold(key, string(Secret)))
		if isMistyped || isMisplaced || IsNearMiss(key) {
			o.Invalid(key, `has no effect here: write settings as %s: {"keybridge": {"secret": ...}}`, source)
		}
	}
	return layer
}

// IsStray reports whether a key of an object that holds no settings is the secret, or another setting of the tunnel's.
func IsStray(o *strictjson.Object, key string) bool {
	// CNI has keys of these names too. Its dns is an object.
	if key == string(MTU) || key == string(DNS) && !bytes.HasPrefix(o.Fields()[key], []byte(`"`)) {
		return false
	}
	return IsNearMiss(key) || slices.ContainsFunc(table, func(s Setting) bool {
		return (s.tunnel || s.Name == Secret) && strings.EqualFold(key, string(s.Name))
	})
}

// WithoutSettings returns what remains of args.cni or runtimeConfig for other plugins.
func WithoutSettings(o *strictjson.Object) map[string]json.RawMessage {
	rest := o.Fields()
	delete(rest, ObjectKey)
	for _, s := range table {
		if s.conventional {
			delete(rest, string(s.Name))
		}
	}
	return rest
}

func (l Layer) read(o *strictjson.Object, s Setting) {
	key := string(s.Name)
	raw := o.Raw(key)
	if raw == nil {
		return
	}
	items, isList, ok := jsonItems(raw)
	if s.IsSwitch && json.Unmarshal(raw, new(bool)) == nil {
		items, isList, ok = []string{string(raw)}, false, true
	}
	text := strings.Join(items, ",")
	switch {
	case !ok || isList && !s.list:
		o.Invalid(key, "must be a string or a number, or for bypass, inbound, servers, zones and ips a list of strings")
	case isList && len(items) == 0:
		l.Text[s.Name] = ""
	default:
		if err := s.check(text); err != nil {
			o.Invalid(key, "%v", err)
			return
		}
		l.Text[s.Name] = text
	}
}

// jsonItems turns a string, a number or a list of those into text.
func jsonItems(raw json.RawMessage) (items []string, isList, ok bool) {
	var list []json.RawMessage
	isList = json.Unmarshal(raw, &list) == nil
	if !isList {
		list = []json.RawMessage{raw}
	}
	for _, item := range list {
		var text string
		var number json.Number
		switch {
		case json.Unmarshal(item, &text) == nil:
			items = append(items, text)
		case json.Unmarshal(item, &number) == nil:
			items = append(items, number.String())
		default:
			return nil, isList, false
		}
	}
	return items, isList, true
}
