package tunnel

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/firewall"
	"github.com/keybridge-cni/keybridge/internal/plan"
	"github.com/keybridge-cni/keybridge/internal/sandbox"
)

// The routing rules, by priority. Only a packet that has no source yet, or has the tunnel's,
// meets the tunnel's tables. A reply from the underlay's address is therefore routed as if
// there were no tunnel, which also satisfies a strict rp_filter; whether it may leave is for
// the kill switch to say.
const (
	ownDatagrams = 100 + iota // fwmark            goto end
	tunnelSource              // from the tunnel   goto queries
	otherSource               // from anywhere     goto end
	queries                   // dport 53          lookup dnsTable
	protected                 //                   lookup tunnelTable
	end                       //                   nop
)

const (
	tunnelTable = firewall.Mark
	dnsTable    = firewall.Mark + 1
	// protocol marks rules and routes as keybridge's.
	protocol = 0x6b
	// Each route has an unreachable twin at a worse metric, which outlives the link.
	liveMetric, twinMetric = 1, 2
)

type route struct {
	table int
	dst   netip.Prefix
	// link is zero for an unreachable route.
	link int
}

func (r route) netlink() *netlink.Route {
	out := &netlink.Route{Table: r.table, Dst: netipx.PrefixIPNet(r.dst), Protocol: protocol, LinkIndex: r.link, Priority: liveMetric}
	if r.link == 0 {
		out.Type, out.Priority = unix.RTN_UNREACHABLE, twinMetric
	}
	return out
}

// Guard restores the rules and unreachable routes of a tunnel, whether or not its link stands.
func (t *Tunnel) Guard() (changed []string, err error) {
	link, err := t.NS.Link(t.Plan.Name)
	if err != nil {
		return nil, err
	}
	if link != nil && link.Attrs().RawFlags&unix.IFF_UP == 0 {
		link = nil
	}
	differences, err := t.compareRouting(link)
	if err != nil {
		return nil, err
	}
	return mend(differences)
}

// Unroute removes keybridge's rules and routes from a namespace.
func Unroute(ns *sandbox.NS) error {
	differences, err := (&Tunnel{NS: ns, Plan: &plan.Tunnel{}}).compareRouting(nil)
	if err == nil {
		_, err = mend(differences)
	}
	return err
}

// compareRouting takes a nil link for a tunnel that is dead.
func (t *Tunnel) compareRouting(link netlink.Link) (differences []difference, _ error) {
	for family, all := range map[int]netip.Prefix{netlink.FAMILY_V4: plan.AllIPv4, netlink.FAMILY_V6: plan.AllIPv6} {
		standing, err := t.NS.Netlink.RuleList(family)
		if err == nil && len(standing) == 0 || errors.Is(err, unix.EAFNOSUPPORT) {
			continue // The kernel has been started without IPv6.
		} else if err != nil {
			return nil, fmt.Errorf("cannot read the routing rules: %w", err)
		}
		wanted := t.routes(all, link)
		routes, err := t.compareRoutes(family, all, wanted)
		if err != nil {
			return nil, fmt.Errorf("cannot read the routes: %w", err)
		}
		var rules []*netlink.Rule
		if len(wanted) > 0 {
			rules = t.rules(family, all)
		}
		differences = slices.Concat(differences, routes, t.compareRules(standing, rules))
	}
	return differences, nil
}

// routes lists the routes of one family, the twins first.
func (t *Tunnel) routes(all netip.Prefix, link netlink.Link) (routes []route) {
	add := func(table, link int, prefixes []netip.Prefix) {
		for _, prefix := range prefixes {
			if all.Contains(prefix.Addr()) {
				routes = append(routes, route{table, prefix, link})
			}
		}
	}
	add(tunnelTable, 0, t.Plan.Protected)
	if len(t.Plan.DNS) > 0 {
		add(dnsTable, 0, []netip.Prefix{all})
	}
	if link != nil && len(t.usable([]netip.Prefix{all})) > 0 {
		add(tunnelTable, link.Attrs().Index, t.Plan.Routed)
		// A query gets the tunnel's source here, and its server in the firewall.
		if slices.ContainsFunc(t.Plan.DNS, all.Contains) {
			add(dnsTable, link.Attrs().Index, []netip.Prefix{all})
		}
	}
	return routes
}

// compareRoutes adds before it removes, so that no destination is without a route in between.
func (t *Tunnel) compareRoutes(family int, all netip.Prefix, wanted []route) (differences []difference, _ error) {
	listed, err := t.NS.Netlink.RouteListFiltered(family,
		&netlink.Route{Protocol: protocol}, netlink.RT_FILTER_PROTOCOL|netlink.RT_FILTER_TABLE)
	standing := map[route]bool{}
	for _, r := range listed {
		found := route{r.Table, all, r.LinkIndex}
		if r.Type == unix.RTN_UNREACHABLE {
			found.link = 0
		}
		if dst, _ := netipx.FromStdIPNet(r.Dst); dst.Bits() > 0 {
			found.dst = dst
		}
		if r.Table == tunnelTable || r.Table == dnsTable {
			standing[found] = true
		}
	}
	for _, r := range wanted {
		if !standing[r] {
			differences = append(differences, difference{"routes", func() error { return t.NS.Netlink.RouteReplace(r.netlink()) }})
		}
		delete(standing, r)
	}
	for r := range standing {
		differences = append(differences, difference{"routes", func() error { return ignore(t.NS.Netlink.RouteDel(r.netlink()), unix.ESRCH) }})
	}
	return differences, err
}

// rules lists the rules of one family, each jump after its target.
func (t *Tunnel) rules(family int, all netip.Prefix) (rules []*netlink.Rule) {
	add := func(priority int, fill func(*netlink.Rule)) {
		rule := netlink.NewRule()
		rule.Family, rule.Priority, rule.Protocol = family, priority, protocol
		fill(rule)
		rules = append(rules, rule)
	}
	from := func(priority int, source netip.Prefix, invert bool, target int) {
		add(priority, func(r *netlink.Rule) { r.Src, r.Invert, r.Goto = netipx.PrefixIPNet(source), invert, target })
	}
	add(end, func(r *netlink.Rule) { r.Type = nl.FR_ACT_NOP })
	add(protected, func(r *netlink.Rule) { r.Table = tunnelTable })
	// Under dns: keep this table is empty.
	add(queries, func(r *netlink.Rule) { r.Dport, r.Table = netlink.NewRulePortRange(53, 53), dnsTable })
	for _, address := range t.Plan.Addresses {
		if addr := address.Addr(); all.Contains(addr) {
			from(tunnelSource, netip.PrefixFrom(addr, addr.BitLen()), false, queries)
		}
	}
	if family == netlink.FAMILY_V4 {
		from(otherSource, netip.PrefixFrom(all.Addr(), 32), true, end)
	} else {
		// In IPv6 a rule with a source never matches a packet that has none.
		from(otherSource, netip.MustParsePrefix("::/1"), false, end)
		from(otherSource, netip.MustParsePrefix("8000::/1"), false, end)
	}
	add(ownDatagrams, func(r *netlink.Rule) { r.Mark, r.Goto = firewall.Mark, end })
	return rules
}

func (t *Tunnel) compareRules(standing []netlink.Rule, wanted []*netlink.Rule) (differences []difference) {
	identity := func(r *netlink.Rule) string {
		return fmt.Sprint(r.Priority, r.Src, r.Invert, r.Mark, r.Dport, r.Table, r.Goto)
	}
	own := map[string]*netlink.Rule{}
	for _, r := range standing {
		if r.Protocol == protocol {
			own[identity(&r)] = &r
		}
	}
	for _, r := range wanted {
		if own[identity(r)] == nil {
			differences = append(differences, difference{"rules", func() error { return t.NS.Netlink.RuleAdd(r) }})
		}
		delete(own, identity(r))
	}
	for _, r := range own {
		differences = append(differences, difference{"rules", func() error { return ignore(t.NS.Netlink.RuleDel(r), unix.ENOENT) }})
	}
	return differences
}
