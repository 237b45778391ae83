// Package cidr does set arithmetic on lists of prefixes. Every result is sorted and as short as
// it can be, so equal sets give equal lists.
package cidr

import (
	"maps"
	"net/netip"
	"slices"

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
			for _, prefix := range protects.Protected {
				distinct[prefix] = true
			}
		}
	}
	p.Protected = Union(slices.Collect(maps.Keys(distinct)))
	return p
}

// Either returns what a or b protects.
func Either(a, b spec.Protection) spec.Protection {
	return spec.Protection{Protected: Union(a.Protected, b.Protected), ProtectsDNS: a.ProtectsDNS || b.ProtectsDNS}
}

// Without returns what p protects and except does not.
func Without(p, except spec.Protection) spec.Protection {
	rest := spec.Protection{ProtectsDNS: p.ProtectsDNS && !except.ProtectsDNS}
	if !slices.Equal(p.Protected, except.Protected) {
		rest.Protected = Subtract(p.Protected, except.Protected)
	}
	return rest
}
