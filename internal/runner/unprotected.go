package runner

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// warningsOf says what a tunnel leaves in clear, since a user may expect it to take everything. r may be nil.
// own has the tunnel's DNS servers, if there are any.
func warningsOf(r *state.Record, own types.DNS) []string {
	if r == nil || r.Tunnel() == nil {
		return nil
	}
	tunnel := r.Tunnel()
	values, _ := r.Revision().Settings.Values() // ADD has parsed them.
	servers, _ := resolversOf(own)
	var inClear, cures []string
	if isSplit(tunnel, values.Bypass) {
		inClear = append(inClear, "all traffic except that to "+sample(tunnel.Spec.Protected))
		cures = append(cures, "AllowedIPs = 0.0.0.0/0, ::/0")
	}
	if exposed := unprotected(servers, tunnel.Spec.Protection); len(exposed) > 0 {
		inClear = append(inClear, "every name that is looked up, which goes to "+strings.Join(exposed, ", "))
		cures = append(cures, "a DNS server inside AllowedIPs")
	}
	switch {
	case inClear != nil:
		return []string{fmt.Sprintf("this leaves in clear: %s. To protect it, give the WireGuard file %s",
			strings.Join(inClear, "; and "), strings.Join(cures, " and "))}
	case len(own.Nameservers) == 0:
		return []string{fmt.Sprintf("the tunnel has no DNS server, so the node's are asked through it (%s), and it may not reach them: "+
			"add DNS to the WireGuard file", strings.Join(servers, ", "))}
	}
	return nil
}

// isSplit reports whether a part of the Internet is reached in clear. What the user has named in bypass does not count,
// and neither do the endpoints, which some lists of AllowedIPs leave out.
func isSplit(tunnel *spec.Tunnel, bypass []netip.Prefix) bool {
	accounted := slices.Concat(tunnel.Spec.Protected, bypass)
	for _, peer := range tunnel.Server().Peers {
		if addr, err := netip.ParseAddr(peer.Host); err == nil {
			accounted = append(accounted, cidr.Single(addr))
		}
	}
	return !cidr.HasPublic(accounted, spec.AllIPv4) || !cidr.HasPublic(accounted, spec.AllIPv6)
}

// unprotected returns the resolvers that get their queries in clear.
func unprotected(servers []string, p spec.Protection) []string {
	protected := cidr.Set(p.Protected)
	return slices.DeleteFunc(slices.Clone(servers), func(server string) bool {
		addr, _ := netip.ParseAddr(server) // One that is no address counts as unprotected.
		return p.ProtectsDNS || protected.Contains(addr)
	})
}

// sample keeps a long list to one line.
func sample(prefixes []netip.Prefix) string {
	const most = 4
	if len(prefixes) == 0 {
		return "the tunnel's own address"
	}
	var shown []string
	for _, prefix := range prefixes[:min(most, len(prefixes))] {
		shown = append(shown, prefix.String())
	}
	if len(prefixes) > most {
		shown = append(shown, fmt.Sprintf("%d more ranges", len(prefixes)-most))
	}
	return strings.Join(shown, ", ")
}
