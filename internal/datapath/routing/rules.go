package routing

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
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

// Digest stands for the rules of IPv4 and of IPv6.
type Digest [2]string

// Digest is that of the rules which this program gives the tunnel. It is zero without a tunnel.
func (r Routing) Digest() (d Digest) {
	if r.Tunnel == nil {
		return d
	}
	for i, f := range families {
		d[i] = digest(byIdentity(r.rules(f)))
	}
	return d
}

func digest(rules map[string]*netlink.Rule) string {
	return datapath.Digest(slices.Sorted(maps.Keys(rules)))
}

// identity goes into the digests of records, so its form must not change.
func identity(r *netlink.Rule) string {
	return fmt.Sprint(r.Priority, r.Src, r.Invert, r.Mark, r.Dport, r.Table, r.Goto)
}

func byIdentity(rules []*netlink.Rule) map[string]*netlink.Rule {
	found := map[string]*netlink.Rule{}
	for _, rule := range rules {
		found[identity(rule)] = rule
	}
	return found
}

func own(listed []netlink.Rule) map[string]*netlink.Rule {
	var rules []*netlink.Rule
	for _, rule := range listed {
		if rule.Protocol == protocol {
			rules = append(rules, &rule)
		}
	}
	return byIdentity(rules)
}

// rules lists the rules of one family, each jump after its target.
func (r Routing) rules(f family) (rules []*netlink.Rule) {
	if len(r.routes(f, 0)) == 0 {
		return nil
	}
	add := func(priority int, fill func(*netlink.Rule)) {
		rule := netlink.NewRule()
		rule.Family = f.number
		rule.Priority = priority
		rule.Protocol = protocol
		fill(rule)
		rules = append(rules, rule)
	}
	from := func(priority int, source netip.Prefix, invert bool, target int) {
		add(priority, func(r *netlink.Rule) {
			r.Src = netipx.PrefixIPNet(source)
			r.Invert = invert
			r.Goto = target
		})
	}
	add(end, func(r *netlink.Rule) { r.Type = nl.FR_ACT_NOP })
	add(protected, func(r *netlink.Rule) { r.Table = tunnelTable })
	// Under dns: keep this table is empty.
	add(queries, func(r *netlink.Rule) {
		r.Dport = netlink.NewRulePortRange(53, 53)
		r.Table = dnsTable
	})
	for _, address := range r.Server().Addresses {
		if f.all.Contains(address.Addr()) {
			from(tunnelSource, cidr.Single(address.Addr()), false, queries)
		}
	}
	if f.number == netlink.FAMILY_V4 {
		from(otherSource, cidr.Single(f.all.Addr()), true, end)
	} else {
		// In IPv6 a rule with a source never matches a packet that has none.
		from(otherSource, netip.MustParsePrefix("::/1"), false, end)
		from(otherSource, netip.MustParsePrefix("8000::/1"), false, end)
	}
	add(ownDatagrams, func(r *netlink.Rule) {
		r.Mark = datapath.Mark
		r.Goto = end
	})
	return rules
}

func (r Routing) compareRules(listed []netlink.Rule, wanted []*netlink.Rule) (differences []datapath.Difference) {
	differs := func(apply func() error) {
		differences = append(differences, datapath.Difference{Part: datapath.PartRules, Apply: apply})
	}
	present := own(listed)
	for _, rule := range wanted {
		if present[identity(rule)] == nil {
			differs(func() error { return r.NS.Netlink.RuleAdd(rule) })
		}
		delete(present, identity(rule))
	}
	for _, stale := range present {
		differs(func() error { return datapath.Ignore(r.NS.Netlink.RuleDel(stale), unix.ENOENT) })
	}
	return differences
}

// ReplyToGateway has datagrams from a port to the underlay's IPv4 gateway routed as if there were no tunnel. The rule is no
// part of a [Routing], and ends with the namespace.
func ReplyToGateway(ns *netns.NS, port uint16) error {
	routes, err := ns.Netlink.RouteList(nil, netlink.FAMILY_V4)
	i := slices.IndexFunc(routes, func(route netlink.Route) bool { return route.Gw != nil })
	if i < 0 {
		return err
	}
	rule := netlink.NewRule()
	rule.Priority = ownDatagrams - 1
	rule.Dst = netlink.NewIPNet(routes[i].Gw)
	rule.IPProto = unix.IPPROTO_UDP
	rule.Sport = netlink.NewRulePortRange(port, port)
	rule.Table = unix.RT_TABLE_MAIN
	return datapath.Ignore(ns.Netlink.RuleAdd(rule), unix.EEXIST)
}
