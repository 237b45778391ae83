package cidr

import (
	"errors"
	"net/netip"
)

// Parse reads a range that an operator has typed. It refuses one that has lost a digit of its prefix length, as
// 198.51.100.9/2 has, since that would stand for a quarter of the Internet.
func Parse(text string) (netip.Prefix, error) {
	const shortestWithHostBits = 8
	prefix, err := ParseAny(text)
	if err != nil {
		return prefix, err
	}
	hasHostBits := netip.MustParsePrefix(text) != prefix
	if hasHostBits && prefix.Bits() < shortestWithHostBits {
		return prefix, errors.New("has host bits and a prefix length under 8, so a digit may be missing: " +
			"correct the length, or write the range's first address")
	}
	return prefix, nil
}

// ParseAny is [Parse] for a range that has been accepted before. It clears the host bits.
func ParseAny(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return prefix, errors.New("must be a CIDR such as 10.96.0.0/12; one address is /32 or /128")
	}
	return prefix.Masked(), nil
}
