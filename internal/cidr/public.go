package cidr

import (
	"net/netip"
	"slices"
)

// HasPublic reports whether a list holds every address of a family that is routed on the Internet.
// What is not comes from IANA's special-purpose registries.
func HasPublic(list []netip.Prefix, family netip.Prefix) bool {
	if slices.Contains(list, family) {
		return true
	}
	var special []netip.Prefix
	for _, text := range []string{
		"0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12", "192.0.0.0/24", "192.0.2.0/24",
		"192.88.99.0/24", "192.168.0.0/16", "198.18.0.0/15", "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/3",
		"::/3", "2001::/23", "2001:db8::/32", "3fff::/20", "4000::/2", "8000::/1",
	} {
		special = append(special, netip.MustParsePrefix(text))
	}
	return len(Subtract([]netip.Prefix{family}, append(special, list...))) == 0
}
