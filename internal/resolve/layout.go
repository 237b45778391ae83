package resolve

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

var everywhere = []netip.Prefix{spec.AllIPv4, spec.AllIPv6}

// Review returns the warnings and the error that ADD would give about a file, for a workload without settings.
func Review(file *wgconf.Config) (warnings []string, err error) {
	l, err := layOut("", file, settings.Values{})
	return l.warnings, err
}

// A layout is one file under a workload's settings.
type layout struct {
	spec.Server
	warnings []string
}

func (l *layout) warn(format string, args ...any) {
	l.warnings = append(l.warnings, fmt.Sprintf(format, args...))
}

func layOut(name string, file *wgconf.Config, values settings.Values) (layout, error) {
	l := layout{Server: spec.Server{
		Name: name, PrivateKey: file.PrivateKey, PublicKey: file.PublicKey, ListenPort: file.ListenPort,
		MTU: cmp.Or(values.MTU, file.MTU), Addresses: file.Addresses, Peers: peersOf(file),
	}}
	for _, warning := range file.Warnings {
		l.warn("%v", warning)
	}

	var allowed, families []netip.Prefix
	for _, peer := range l.Peers {
		allowed = append(allowed, peer.AllowedIPs...)
	}
	for _, address := range l.Addresses {
		families = append(families, spec.FamilyOf(address.Addr()))
	}
	// Without an address of a family, the tunnel has no source for its packets.
	carried := cidr.Subtract(allowed, cidr.Subtract(everywhere, families))
	if err := l.checkUsable(carried); err != nil {
		return layout{}, err
	}
	if err := l.chooseDNS(file, carried, values.DNS); err != nil {
		return layout{}, err
	}

	bypass := l.narrowBypass(values.Bypass, file.DNS)
	widened := l.widen(allowed)
	l.Protects.Protected = cidr.Subtract(widened, bypass)
	l.Routed = cidr.Subtract(carried, bypass)
	if err := l.checkBypass(values.Bypass, carried, file.DNS); err != nil {
		return layout{}, err
	}
	if err := l.checkZones(values, widened); err != nil {
		return layout{}, err
	}
	if values.Probe.IsValid() && !cidr.Set(l.Routed).Contains(values.Probe.Addr()) {
		return layout{}, fault.New(fault.Unusable,
			"the address of probe is not routed into the tunnel: choose one inside AllowedIPs and outside bypass")
	}
	if err := l.takeInbound(file, values); err != nil {
		return layout{}, err
	}
	return l, nil
}

// checkUsable refuses a file whose tunnel could never carry anything.
func (l *layout) checkUsable(carried []netip.Prefix) error {
	if !l.HasEndpoint() && l.ListenPort == 0 {
		return fault.New(fault.Unusable, "no peer has an Endpoint and there is no ListenPort, so neither side can call the other: "+
			"add the server's Endpoint to [Peer], or a ListenPort to [Interface] if the peer calls first")
	}
	if len(carried) == 0 {
		return fault.New(fault.Unusable,
			"AllowedIPs has no range of the same address family as Address, so the tunnel could carry nothing: correct one of them")
	}
	return nil
}

// checkBypass refuses a bypass that leaves the tunnel nothing, or only IPv6, which most programs and servers never use.
func (l *layout) checkBypass(bypass, carried []netip.Prefix, servers []netip.Addr) error {
	if len(bypass) == 0 {
		return nil
	}
	if cidr.Set(bypass).ContainsPrefix(spec.AllIPv4) && slices.ContainsFunc(carried, spec.AllIPv4.Overlaps) {
		return fault.New(fault.BadConfig, "bypass takes all of IPv4 out of the tunnel: list only the ranges that may be reached in clear. "+
			"For a tunnel that carries IPv6 alone, also take IPv4 out of AllowedIPs")
	}
	// No bypass takes these out.
	var own []netip.Prefix
	for _, address := range l.Addresses {
		own = append(own, cidr.Single(address.Addr()))
	}
	for _, server := range servers {
		own = append(own, cidr.Single(server))
	}
	if len(cidr.Subtract(carried, own)) > 0 && len(cidr.Subtract(l.Routed, own)) == 0 {
		return fault.New(fault.BadConfig,
			"bypass covers all of AllowedIPs, and so leaves the tunnel nothing: list only the ranges that may be reached in clear")
	}
	return nil
}

// checkZones refuses a full tunnel without a DNS server where a zone's resolver is bypassed, as a cluster's is.
// The workload would keep that resolver, which was meant to see only the names of its zone.
func (l *layout) checkZones(values settings.Values, widened []netip.Prefix) error {
	if len(values.Zones) == 0 || len(l.DNS) > 0 || values.DNS == settings.DNSKeep {
		return nil
	}
	bypass := cidr.Set(values.Bypass)
	// A resolv.conf cannot name a resolver on another port.
	isBypassed := slices.ContainsFunc(values.Zones, func(z spec.Zone) bool {
		return z.Resolver.Port() == 53 && bypass.Contains(z.Resolver.Addr())
	})
	if !isBypassed || !cidr.HasPublic(widened, spec.AllIPv4) {
		return nil
	}
	return fault.New(fault.Unusable, "it names no DNS server that the tunnel reaches, so the resolver in zones would see every name: "+
		"add DNS to the WireGuard file or dns to the gateway's file, or set dns to keep")
}

// narrowBypass keeps the tunnel's own addresses and its DNS servers in the tunnel. A server that the workload is not given
// goes around only by a prefix that has none of the tunnel's addresses: a wider one may cover the provider's by accident.
func (l *layout) narrowBypass(bypass []netip.Prefix, servers []netip.Addr) []netip.Prefix {
	if len(bypass) == 0 {
		return nil
	}
	elsewhere := cidr.Set(slices.DeleteFunc(slices.Clone(bypass), func(p netip.Prefix) bool {
		return slices.ContainsFunc(l.Addresses, p.Overlaps)
	}))
	own := slices.Clone(l.Addresses)
	for _, server := range servers {
		if slices.Contains(l.DNS, server) || !elsewhere.Contains(server) {
			own = append(own, cidr.Single(server))
		}
	}
	return cidr.Subtract(bypass, own)
}

// takeInbound readies the tunnel for connections from its far side.
func (l *layout) takeInbound(file *wgconf.Config, values settings.Values) error {
	// Nothing gets in unless the server knows where the tunnel is, and every NAT remembers it.
	const keepalive = 25
	inbound := spec.Spec{Forward: values.Forward, Inbound: values.Inbound}
	for i, peer := range l.Peers {
		if peer.Keepalive == 0 && peer.Host != "" && inbound.Listens() {
			l.Peers[i].Keepalive = keepalive
		}
	}
	if !values.Forward.Wanted {
		return nil
	}
	l.Gateway = values.NATPMP
	if i := slices.IndexFunc(file.DNS, netip.Addr.Is4); i >= 0 {
		l.Gateway = cmp.Or(l.Gateway, file.DNS[i])
	}
	if !cidr.Set(l.Routed).Contains(l.Gateway) {
		return fault.New(fault.Unusable,
			"forward has no gateway that the tunnel reaches: write natpmp@ADDRESS with an IPv4 address inside AllowedIPs")
	}
	return nil
}

// widen returns what a list of AllowedIPs protects. Whoever sends all public addresses of one family into a
// tunnel does not want the other to go around it, unless the list has that family's public addresses too and
// so leaves the rest out on purpose, as the phone apps' "exclude private IPs" does.
func (l *layout) widen(allowed []netip.Prefix) []netip.Prefix {
	// The calculators that write such lists take the endpoint out too.
	accounted := slices.Clone(allowed)
	for _, peer := range l.Peers {
		if addr, err := netip.ParseAddr(peer.Host); err == nil {
			accounted = append(accounted, cidr.Single(addr))
		}
	}
	for i, family := range everywhere {
		other := everywhere[1-i]
		if cidr.HasPublic(accounted, family) && !cidr.HasPublic(accounted, other) {
			return append(allowed, other)
		}
	}
	return allowed
}

func (l *layout) chooseDNS(file *wgconf.Config, carried []netip.Prefix, mode settings.DNSMode) error {
	if mode == settings.DNSKeep {
		return nil
	}
	reached := cidr.Set(carried)
	for _, server := range file.DNS {
		if server.IsGlobalUnicast() && reached.Contains(server) && !slices.Contains(l.DNS, server) {
			l.DNS = append(l.DNS, server)
			l.Search = file.Search
			l.Protects.ProtectsDNS = true
		}
	}
	switch {
	case len(l.DNS) > 0:
	case mode == settings.DNSTunnel:
		return fault.New(fault.Unusable,
			"dns is tunnel, but the file names no DNS server that the tunnel reaches: add one inside AllowedIPs, or set dns to keep")
	case len(file.DNS) > 0:
		l.warn("DNS: no server is reached through the tunnel, so the workload keeps its resolver: " +
			"name one inside AllowedIPs that is not link-local")
	case len(file.Search) > 0:
		l.warn("DNS: a name is a search domain and not a server, so the workload keeps its resolver: give the server's address")
	}
	return nil
}

// peersOf gives each prefix to the last peer that lists it, as WireGuard does.
func peersOf(file *wgconf.Config) []spec.Peer {
	peers := make([]spec.Peer, len(file.Peers))
	taken := map[netip.Prefix]bool{}
	for i, from := range slices.Backward(file.Peers) {
		peers[i] = spec.Peer{
			PublicKey: from.PublicKey, PresharedKey: from.PresharedKey,
			Host: from.Endpoint.Host, Port: from.Endpoint.Port, Keepalive: from.PersistentKeepalive,
		}
		for _, prefix := range from.AllowedIPs {
			if !taken[prefix] {
				taken[prefix] = true
				peers[i].AllowedIPs = append(peers[i].AllowedIPs, prefix)
			}
		}
	}
	return peers
}
