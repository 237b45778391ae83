package settings

import (
	"errors"
	"net/netip"
	"path"
	"slices"
	"strings"

	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// Allow holds the settings that a job may supply.
type Allow map[Name]bound

// A bound limits a job's value. The zero bound permits any.
type bound struct {
	items  []string
	within within
}

// A within function reports whether a value is inside a bound. who is nil until the
// workload's identity is known; what depends on it is accepted for the time being.
type within func(v *Values, who placeholder.Values) bool

// DefaultAllow is the policy of a network that states none.
func DefaultAllow(forcedTunnel, orchestrated bool) Allow {
	allow := Allow{MTU: {}, Inbound: {}, Wait: {}, Probe: {}, Failover: {}, Servers: {}, Order: {}, Status: {}, Forward: {}}
	if !forcedTunnel {
		allow[Secret] = bound{}
		allow[DNS] = bound{}
	}
	if !orchestrated {
		allow[IPs] = bound{}
		allow[MAC] = bound{}
		allow[Share] = bound{} // A hub's datagrams are outside the job's network policy.
	}
	return allow
}

// Permit lets a job give any value for a setting.
func (a Allow) Permit(name Name) { a[name] = bound{} }

// Add permits all that more does, and takes nothing away.
func (a Allow) Add(more Allow) {
	for name, added := range more {
		present, isAllowed := a[name]
		switch {
		case !isAllowed || added.within == nil:
			a[name] = added
		case present.within != nil:
			s := table[slices.Index(names, string(name))]
			items := slices.Concat(present.items, added.items)
			within, _ := s.bound(items) // Each half has been read.
			a[name] = bound{items, within}
		}
	}
}

// ReadAllow reads an "allow" or "allowAlso" object.
func ReadAllow(o *strictjson.Object) Allow {
	allow := Allow{}
	for _, s := range table {
		key := string(s.Name)
		raw := o.Raw(key)
		items, isList, ok := jsonItems(raw)
		switch {
		case raw == nil || string(raw) == "false":
		case string(raw) == "true":
			allow[s.Name] = bound{}
		case s.bound == nil:
			o.Invalid(key, "must be true or false")
		case !ok || !isList:
			o.Invalid(key, "must be true, false or a list")
		default:
			within, err := s.bound(items)
			if err != nil {
				o.Invalid(key, "%v", err)
			} else {
				allow[s.Name] = bound{items, within}
			}
		}
	}
	o.RefuseUnknown()
	return allow
}

// Check refuses every value of the job's that the policy does not permit. Call it with a
// nil who before any lookup, and again once the identity is known.
func (a Allow) Check(layers []Layer, who placeholder.Values) error {
	var problems []error
	for _, layer := range layers {
		for _, s := range table {
			text, given := layer.Text[s.Name]
			if !given || !layer.Job {
				continue
			}
			var v Values
			if b, allowed := a[s.Name]; !allowed {
				problems = append(problems, fault.New(fault.Denied,
					"%s sets %s, which this network does not allow: remove it, "+
						`or have the operator add "allowAlso": {%[2]q: true}`, layer.Source, s.Name))
			} else if b.within != nil && (s.parse(&v, text) != nil || !b.within(&v, who)) {
				problems = append(problems, fault.New(fault.Denied,
					"%s sets %s outside allow.%s: keep it within [%.300s]", layer.Source, s.Name, s.Name, strings.Join(b.items, ", ")))
			}
		}
	}
	return errors.Join(problems...)
}

func secretBound(patterns []string) (within, error) {
	wildcards := strings.NewReplacer("*", "x", "?", "x")
	_, err := parseItems(patterns, func(pattern string) (string, error) {
		return pattern, placeholder.CheckName(wildcards.Replace(pattern))
	})
	return func(v *Values, who placeholder.Values) bool {
		if who == nil && (placeholder.In(v.Secret) || slices.ContainsFunc(patterns, placeholder.In)) {
			return true
		}
		// The expanded name is what reaches the store, so that is what must match.
		name, err := who.Expand(v.Secret)
		return err == nil && slices.ContainsFunc(patterns, func(pattern string) bool {
			pattern, err := who.Expand(pattern)
			matched, _ := path.Match(pattern, name)
			return err == nil && matched
		})
	}, err
}

func bypassBound(items []string) (within, error) {
	set, err := cidrSet(items)
	return func(v *Values, _ placeholder.Values) bool {
		return !slices.ContainsFunc(v.Bypass, func(p netip.Prefix) bool { return !set.ContainsPrefix(p) })
	}, err
}

func ipsBound(items []string) (within, error) {
	set, err := cidrSet(items)
	return func(v *Values, _ placeholder.Values) bool {
		return !slices.ContainsFunc(v.IPs, func(a Address) bool { return !set.Contains(a.Addr) })
	}, err
}

func zonesBound(items []string) (within, error) {
	zones, err := parseItems(items, parseZone)
	return func(v *Values, _ placeholder.Values) bool {
		return !slices.ContainsFunc(v.Zones, func(zone spec.Zone) bool { return !slices.Contains(zones, zone) })
	}, err
}

func cidrSet(items []string) (*netipx.IPSet, error) {
	prefixes, err := parseItems(items, cidr.Parse)
	return cidr.Set(prefixes), err
}

func vlanBound(items []string) (within, error) {
	ranges, err := parseItems(items, func(item string) ([2]int, error) {
		first, last, err := parseRange(item, maxVLAN)
		return [2]int{first, last}, err
	})
	return func(v *Values, _ placeholder.Values) bool {
		return slices.ContainsFunc(ranges, func(r [2]int) bool { return r[0] <= v.VLAN && v.VLAN <= r[1] })
	}, err
}
