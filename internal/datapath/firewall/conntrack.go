package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// ForgetUntranslated removes the node's conntrack entries for UDP flows that should have been
// masqueraded and were not, and returns their sources. NAT is decided at a flow's first packet, so
// a flow that began while the rule was missing stays without it for as long as it keeps sending.
func ForgetUntranslated(subnets []netip.Prefix) (sources []netip.Addr, err error) {
	filter := &untranslated{subnets: subnets}
	local, err := netlinksafe.AddrList(nil, netlink.FAMILY_ALL)
	for _, addr := range local {
		ip, _ := netipx.FromStdIP(addr.IP)
		filter.local = append(filter.local, ip)
	}
	if err == nil {
		err = forget(subnets, filter)
	}
	return filter.matched, err
}

// ForgetFlows removes the conntrack entries that stale picks among those in the families of subnets.
// seenAs is the source after NAT.
func ForgetFlows(subnets []netip.Prefix, stale func(source, seenAs netip.Addr) bool) error {
	return forget(subnets, bySource(stale))
}

type bySource func(source, seenAs netip.Addr) bool

func (stale bySource) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	source, _ := netipx.FromStdIP(flow.Forward.SrcIP)
	seenAs, _ := netipx.FromStdIP(flow.Reverse.DstIP)
	return stale(source, seenAs)
}

func forget(subnets []netip.Prefix, filter netlink.CustomConntrackFilter) error {
	for family, f := range map[netlink.InetFamily]family{unix.AF_INET: ipv4, unix.AF_INET6: ipv6} {
		if !slices.ContainsFunc(subnets, f.all().Overlaps) {
			continue
		}
		// An entry may expire between being listed and being removed.
		_, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, family, filter)
		if err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return fmt.Errorf("cannot look for flows with the wrong NAT; load the module nf_conntrack_netlink: %w", err)
		}
	}
	return nil
}

type untranslated struct {
	subnets        []netip.Prefix
	local, matched []netip.Addr
}

func (u *untranslated) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	out, back := flow.Forward, flow.Reverse
	source, _ := netipx.FromStdIP(out.SrcIP)
	destination, _ := netipx.FromStdIP(out.DstIP)
	if out.Protocol != unix.IPPROTO_UDP || !out.SrcIP.Equal(back.DstIP) || !out.DstIP.Equal(back.SrcIP) ||
		!destination.IsGlobalUnicast() || slices.Contains(u.local, destination) ||
		!slices.ContainsFunc(u.subnets, func(p netip.Prefix) bool { return p.Contains(source) && !p.Contains(destination) }) {
		return false
	}
	u.matched = append(u.matched, source)
	return true
}

// TranslatedSources returns those of the node's UDP flows whose source NAT has changed.
func TranslatedSources() map[netip.Addr]bool {
	sources := map[netip.Addr]bool{}
	for _, family := range []netlink.InetFamily{unix.AF_INET, unix.AF_INET6} {
		flows, _ := netlink.ConntrackTableList(netlink.ConntrackTable, family) // What cannot be listed proves nothing.
		for _, flow := range flows {
			if flow.Forward.Protocol == unix.IPPROTO_UDP && !flow.Forward.SrcIP.Equal(flow.Reverse.DstIP) {
				source, _ := netipx.FromStdIP(flow.Forward.SrcIP)
				sources[source] = true
			}
		}
	}
	return sources
}
