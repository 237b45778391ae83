// Package cidr does set arithmetic on lists of prefixes. Every result is sorted and as short as
// it can be, so equal sets give equal lists.
package cidr

import (
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Set returns the addresses that are in any of the lists.
func Set(lists ...[]netip.Prefix) *netipx.IPSet { return build(slices.Concat(lists...), nil) }

// Union lists the addresses that are in any of the lists.
func Union(lists ...[]netip.Prefix) []netip.Prefix { return Set(lists...).Prefixes() }

// Subtract lists the addresses of from that are not in except.
func Subtract(from, except []netip.Prefix) []netip.Prefix { return build(from, except).Prefixes() }

// Single returns the prefix that holds only addr.
func Single(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

func build(prefixes, except []netip.Prefix) *netipx.IPSet {
	var builder netipx.IPSetBuilder
	for _, prefix := range prefixes {
		builder.AddPrefix(prefix.Masked())
	}
	for _, prefix := range except {
		builder.RemovePrefix(prefix.Masked())
	}
	set, _ := builder.IPSet() // It fails only for invalid prefixes, and leaves them out.
	return set
}

// ProtectionOf returns what any of the servers protects.
func ProtectionOf(lists ...[]spec.Server) (p spec.Protection) {
	distinct := map[netip.Prefix]bool{}
	for _, servers := range lists {
		for i := range servers {
			protects := servers[i].Protects
			p.ProtectsDNS = p.ProtectsDNS || protects.ProtectsDNS
			p.Names = mergeNames(p.Names, protects.Names)
			for _, prefix := range protects.Protected {
				distinct[prefix] = true
			}
		}
	}
	p.Protected = Union(slices.Collect(maps.Keys(distinct)))
	return p
}

// Either returns what a or b protects. A name that both have gets the addresses of a.
func Either(a, b spec.Protection) spec.Protection {
	return spec.Protection{
		Protected: Union(a.Protected, b.Protected), ProtectsDNS: a.ProtectsDNS || b.ProtectsDNS, Names: mergeNames(a.Names, b.Names),
	}
}

// Without returns what p protects and except does not.
func Without(p, except spec.Protection) spec.Protection {
	rest := spec.Protection{ProtectsDNS: p.ProtectsDNS && !except.ProtectsDNS, Names: namesWithout(p.Names, except.Names)}
	if !slices.Equal(p.Protected, except.Protected) {
		rest.Protected = Subtract(p.Protected, except.Protected)
	}
	return rest
}

func compareNames(a, b spec.Name) int { return strings.Compare(a.Domain, b.Domain) }

func mergeNames(a, b []spec.Name) []spec.Name {
	return slices.SortedFunc(slices.Values(slices.Concat(a, namesWithout(b, a))), compareNames)
}

func namesWithout(names, except []spec.Name) (rest []spec.Name) {
	for _, name := range names {
		if _, isThere := slices.BinarySearchFunc(except, name, compareNames); !isThere {
			rest = append(rest, name)
		}
	}
	return rest
}

// OfNames returns the addresses that stand for names.
func OfNames(names []spec.Name) (prefixes []netip.Prefix) {
	for _, name := range names {
		for _, addr := range name.Addresses {
			prefixes = append(prefixes, Single(addr))
		}
	}
	return prefixes
}
