package settings

import (
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// Origin is one source's value for a setting.
type Origin struct {
	Value  string `json:"value"`
	Source Source `json:"source"`
	Job    bool   `json:"job,omitempty"`
}

// Choice is a value in force, with those that lost to it, the weakest first.
type Choice struct {
	Name Name `json:"name"`
	Origin
	Overrode []Origin `json:"overrode,omitempty"`
}

// Merged holds one choice for each setting that has a value. An additive setting may have
// two: the operator's, then the job's.
type Merged []Choice

// Merge lets each layer replace the earlier ones, setting by setting.
func Merge(layers []Layer) Merged {
	var merged Merged
	for _, s := range table {
		var main, added []Origin
		for _, layer := range layers {
			text, given := layer.Text[s.Name]
			switch origin := (Origin{text, layer.Source, layer.Job}); {
			case !given:
			case s.additive && layer.Job:
				added = append(added, origin)
			default:
				main = append(main, origin)
			}
		}
		for _, origins := range [][]Origin{main, added} {
			if last := len(origins) - 1; last >= 0 {
				merged = append(merged, Choice{s.Name, origins[last], origins[:last]})
			}
		}
	}
	return merged
}

// Values parses the choices.
func (m Merged) Values() (Values, error) {
	var v Values
	for _, s := range table {
		text := m.Text(s.Name)
		if text == "" {
			continue
		}
		if err := s.parse(&v, text); err != nil {
			return v, fault.New(fault.BadConfig, "%s: %w", s.Name, err)
		}
	}
	return v, nil
}

// Text returns a setting's value, or nothing.
func (m Merged) Text(name Name) string {
	var texts []string
	for _, c := range m {
		if c.Name == name && c.Value != "" {
			texts = append(texts, c.Value)
		}
	}
	return strings.Join(texts, ",")
}

// FromJob reports whether a job's value is in force for the setting.
func (m Merged) FromJob(name Name) bool {
	return slices.ContainsFunc(m, func(c Choice) bool { return c.Name == name && c.Job })
}

// AskedOfTunnel lists what a job gives that has an effect only on a tunnel. A network's defaults are for all its workloads, also
// where they are checked against allow.
func AskedOfTunnel(layers []Layer) []Name {
	var names []Name
	for _, s := range table {
		isAsked := slices.ContainsFunc(layers, func(l Layer) bool { return l.Job && l.Source != FromDefaults && l.Text[s.Name] != "" })
		if s.tunnel && isAsked {
			names = append(names, s.Name)
		}
	}
	return names
}
