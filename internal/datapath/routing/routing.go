// Package routing steers a workload's protected destinations into its tunnel, and makes them
// unreachable while the tunnel is dead. What may leave is for package firewall to say.
package routing

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	tunnelTable = datapath.Mark
	dnsTable    = datapath.Mark + 1
	// protocol marks rules and routes as keybridge's.
	protocol = 0x6b
	// Each route has an unreachable twin at a worse metric, which outlives the link.
	liveMetric, twinMetric = 1, 2
)

// A family is IPv4 or IPv6.
type family struct {
	number int
	all    netip.Prefix
	// hub is a member's gateway.
	hub netip.Addr
}

var families = [2]family{
	{netlink.FAMILY_V4, spec.AllIPv4, spec.AddressesOf(spec.HubNumber)[0]},
	{netlink.FAMILY_V6, spec.AllIPv6, netip.MustParseAddr("fe80::1")},
}

func familyOf(addr netip.Addr) family {
	if addr.Is4() {
		return families[0]
	}
	return families[1]
}

// Routing is the routes and rules of one tunnel.
type Routing struct {
	NS *netns.NS
	// Tunnel is nil where there is to be none.
	*spec.Tunnel
}

// Compare compares the routes and rules, whether or not the tunnel's link is up.
func (r Routing) Compare() (differences datapath.Differences, _ error) {
	err := r.eachFamily(func(i int, rules []*netlink.Rule) error {
		routes, err := r.compareRoutes(families[i])
		differences = slices.Concat(differences, routes, compareRules(r.NS, rules, r.rules(families[i]), identity))
		return err
	})
	return differences, err
}

// Verify says how the namespace differs from the tunnel's routes, and from the rules with that digest.
func (r Routing) Verify(installed Digest) error {
	return r.eachFamily(func(i int, rules []*netlink.Rule) error {
		if digest(rules) != installed[i] {
			return fmt.Errorf("the tunnel's %s differ from what was set", datapath.PartRules)
		}
		return datapath.Verify(r.compareRoutes(families[i]))
	})
}

// eachFamily calls f with keybridge's rules in each family that the kernel has.
func (r Routing) eachFamily(f func(i int, rules []*netlink.Rule) error) error {
	for i, family := range families {
		rules, err := r.NS.Netlink.RuleList(family.number)
		if err == nil && len(rules) == 0 || errors.Is(err, unix.EAFNOSUPPORT) {
			continue // The kernel has been started without IPv6.
		}
		if err != nil {
			return fmt.Errorf("cannot read the routing rules: %w", err)
		}
		var own []*netlink.Rule
		for _, rule := range rules {
			if rule.Protocol == protocol {
				own = append(own, &rule)
			}
		}
		if err := f(i, own); err != nil {
			return err
		}
	}
	return nil
}

type route struct {
	table int
	dst   netip.Prefix
	// link is zero for an unreachable route.
	link int
	// via is the hub's address in a member, and otherwise zero.
	via netip.Addr
}

func (r route) netlink() *netlink.Route {
	out := &netlink.Route{Table: r.table, Dst: netipx.PrefixIPNet(r.dst), Protocol: protocol, LinkIndex: r.link, Priority: liveMetric}
	if r.link == 0 {
		out.Type = unix.RTN_UNREACHABLE
		out.Priority = twinMetric
	}
	// Without a gateway, each destination would take an entry of the neighbour table, which all namespaces share.
	if r.via.IsValid() {
		out.Gw = r.via.AsSlice()
		out.Flags = unix.RTNH_F_ONLINK
	}
	return out
}

// routes lists the routes of one family, the twins first. link is zero where it cannot carry the family.
func (r Routing) routes(f family, link int) (routes []route) {
	if r.Tunnel == nil {
		return nil
	}
	var via netip.Addr
	add := func(table, link int, prefixes ...netip.Prefix) {
		for _, prefix := range prefixes {
			if f.all.Contains(prefix.Addr()) {
				routes = append(routes, route{table, prefix, link, via})
			}
		}
	}
	server := r.Server()
	if r.Spec.Hub == nil {
		add(tunnelTable, 0, r.Spec.Protected...)
	} else {
		add(tunnelTable, 0, f.all) // Nothing that a hub forwards may fall through to its uplink.
	}
	// Where DNS is not protected, a query is routed as if there were no forwarder.
	forwardsIntoTunnel := r.Spec.HasForwarder() && r.Spec.ProtectsDNS
	if len(server.DNS) > 0 || forwardsIntoTunnel {
		add(dnsTable, 0, f.all)
	}
	if link != 0 {
		if r.Spec.IsMember() {
			via = f.hub
		}
		add(tunnelTable, link, server.Routed...)
		// A query gets the tunnel's source here, and its server, or the forwarder, in the firewall.
		if slices.ContainsFunc(server.DNS, f.all.Contains) || forwardsIntoTunnel {
			add(dnsTable, link, f.all)
		}
	}
	return routes
}

// liveLink returns the index of the tunnel's link, if that is up.
func (r Routing) liveLink() (int, error) {
	if r.Tunnel == nil {
		return 0, nil
	}
	link, err := r.NS.Link(r.Spec.Link)
	if link == nil || link.Attrs().Flags&net.FlagUp == 0 {
		return 0, err
	}
	return link.Attrs().Index, nil
}

// compareRoutes adds before it removes, so that no destination is without a route in between.
func (r Routing) compareRoutes(f family) (differences datapath.Differences, _ error) {
	link, linkErr := r.liveLink()
	listed, err := r.NS.Netlink.RouteListFiltered(f.number,
		&netlink.Route{Protocol: protocol}, netlink.RT_FILTER_PROTOCOL|netlink.RT_FILTER_TABLE)
	err = errors.Join(linkErr, err)
	if err != nil {
		return nil, fmt.Errorf("cannot read the routes: %w", err)
	}
	present := map[route]bool{}
	for _, one := range listed {
		gateway, _ := netipx.FromStdIP(one.Gw)
		found := route{one.Table, f.all, one.LinkIndex, gateway}
		if one.Type == unix.RTN_UNREACHABLE {
			found.link = 0
		}
		if dst, _ := netipx.FromStdIPNet(one.Dst); dst.Bits() > 0 {
			found.dst = dst
		}
		if one.Table == tunnelTable || one.Table == dnsTable {
			present[found] = true
		}
	}
	routes := r.routes(f, link)
	// Reading a sysctl takes the longer, the more namespaces there are, and a link that has kept its routes has IPv6.
	isMissing := func(wanted route) bool { return wanted.link != 0 && !present[wanted] }
	if f.all.Addr().Is6() && slices.ContainsFunc(routes, isMissing) && !r.NS.HasIPv6(r.Spec.Link) {
		routes = r.routes(f, 0)
	}
	for _, wanted := range routes {
		if !present[wanted] {
			differences.Add(datapath.PartRoutes, func() error { return r.NS.Netlink.RouteReplace(wanted.netlink()) })
		}
		delete(present, wanted)
	}
	for stale := range present {
		differences.Add(datapath.PartRoutes, func() error { return datapath.Ignore(r.NS.Netlink.RouteDel(stale.netlink()), unix.ESRCH) })
	}
	return differences, nil
}

func routesInto(link netlink.Link) ([]netlink.Route, error) {
	filter := &netlink.Route{Table: tunnelTable, LinkIndex: link.Attrs().Index}
	return netlinksafe.RouteListFiltered(netlink.FAMILY_ALL, filter, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_OIF)
}

// LeadsInto says why nothing is routed into link, in this process's own namespace. It needs no privilege.
func LeadsInto(link netlink.Link) error {
	rules, rulesErr := netlinksafe.RuleList(netlink.FAMILY_ALL)
	routes, routesErr := routesInto(link)
	if len(routes) == 0 || !slices.ContainsFunc(rules, func(r netlink.Rule) bool { return r.Table == tunnelTable }) {
		return errors.Join(errors.New("nothing is routed into the tunnel: check bypass, and run keybridgectl sync on the node"),
			rulesErr, routesErr)
	}
	return nil
}

// SampleDestinations returns a few addresses that are routed into link, in this process's own namespace.
// Where it can, it takes one that is set aside for documentation, and so is nobody's.
func SampleDestinations(link netlink.Link) (addrs []netip.Addr) {
	routes, _ := routesInto(link)
	for _, route := range routes {
		prefix, _ := netipx.FromStdIPNet(route.Dst)
		for _, nobody := range []netip.Addr{netip.MustParseAddr("198.51.100.255"), netip.MustParseAddr("2001:db8::")} {
			if prefix.Contains(nobody) {
				return []netip.Addr{nobody}
			}
		}
		last := netipx.PrefixLastIP(prefix)
		if last.IsGlobalUnicast() && len(addrs) < 8 {
			addrs = append(addrs, last)
		}
	}
	return addrs
}
