package firewall

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// A Connection is an entry of conntrack's. For ICMP, the ports are zero.
type Connection struct {
	Protocol uint8
	From, To netip.AddrPort
	// SeenAs is From after NAT, and LeadsTo is To after NAT.
	SeenAs, LeadsTo netip.AddrPort
}

func connectionOf(flow *netlink.ConntrackFlow) Connection {
	end := func(ip net.IP, port uint16) netip.AddrPort {
		addr, _ := netipx.FromStdIP(ip)
		return netip.AddrPortFrom(addr, port)
	}
	out, back := flow.Forward, flow.Reverse
	return Connection{
		Protocol: out.Protocol, From: end(out.SrcIP, out.SrcPort), To: end(out.DstIP, out.DstPort),
		SeenAs: end(back.DstIP, back.DstPort), LeadsTo: end(back.SrcIP, back.SrcPort),
	}
}

// HasSourceNAT reports whether the far side sees another address than the caller's own.
func (c Connection) HasSourceNAT() bool { return c.SeenAs.Addr() != c.From.Addr() }

type flowFilter func(Connection) bool

func (f flowFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	return f(connectionOf(flow))
}

// ForgetFlows removes the stale ones among the conntrack entries in the families of subnets.
func ForgetFlows(subnets []netip.Prefix, isStale func(Connection) bool) error {
	for _, f := range families {
		if !slices.ContainsFunc(subnets, f.all().Overlaps) {
			continue
		}
		// An entry may expire between being listed and being removed.
		_, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.InetFamily(f.protocol), flowFilter(isStale))
		if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return fmt.Errorf("cannot look for flows with the wrong NAT; load the module nf_conntrack_netlink: %w", err)
		}
	}
	return nil
}

// ForgetUntranslated removes the node's conntrack entries for UDP flows that should have been
// masqueraded and were not, and returns their sources. NAT is decided at a flow's first packet, so
// a flow that began while the rule was missing stays without it for as long as it keeps sending.
func ForgetUntranslated(subnets []netip.Prefix) (sources []netip.Addr, err error) {
	err = ForgetFlows(subnets, func(c Connection) bool {
		source, destination := c.From.Addr(), c.To.Addr()
		lacksNAT := c.Protocol == unix.IPPROTO_UDP && !c.HasSourceNAT() && c.LeadsTo.Addr() == destination
		leavesSubnet := slices.ContainsFunc(subnets, func(p netip.Prefix) bool { return p.Contains(source) && !p.Contains(destination) })
		if !lacksNAT || !leavesSubnet || !destination.IsGlobalUnicast() || IsLocal(destination) {
			return false
		}
		sources = append(sources, source)
		return true
	})
	return sources, err
}

// IsLocal reports whether an address is one of this machine's.
func IsLocal(addr netip.Addr) bool {
	routes, _ := netlink.RouteGet(addr.AsSlice())
	return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// TranslatedSources returns the sources of the node's UDP flows that have source NAT.
func TranslatedSources() map[netip.Addr]bool {
	sources := map[netip.Addr]bool{}
	flows, _ := netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_UNSPEC) // What cannot be listed proves nothing.
	for _, flow := range flows {
		if c := connectionOf(flow); c.Protocol == unix.IPPROTO_UDP && c.HasSourceNAT() {
			sources[c.From.Addr()] = true
		}
	}
	return sources
}
