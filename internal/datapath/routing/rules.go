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

// A hub has these before them. What it forwards goes to a member if it comes from the tunnel, and otherwise into
// the tunnel or nowhere. That holds even while its kill switch is missing.
const (
	fromTunnel = 90 + iota // iif wg0      lookup MemberTable
	fromHub                // iif lo       lookup MemberTable
	forwarded              // not iif lo   lookup tunnelTable
)

// Digest stands for the rules of IPv4 and of IPv6.
type Digest [2]string

// Digest is that of the rules which this program gives the tunnel. It is zero without a tunnel.
func (r Routing) Digest() (d Digest) {
	if r.Tunnel == nil {
		return d
	}
	for i, f := range families {
		d[i] = digest(r.rules(f))
	}
	return d
}

func digest(rules []*netlink.Rule) string {
	identities := map[string]bool{}
	for _, rule := range rules {
		identities[identity(rule)] = true
	}
	return datapath.Digest(slices.Sorted(maps.Keys(identities)))
}

// identity goes into the digests of records, so its form must not change.
func identity(r *netlink.Rule) string {
	return fmt.Sprint(r.Priority, r.Src, r.Invert, r.Mark, r.Dport, r.Table, r.Goto)
}

// A ruleList builds keybridge's rules of one family.
type ruleList struct {
	family
	rules []*netlink.Rule
}

// add returns the new rule, for the caller to fill in.
func (l *ruleList) add(priority int) *netlink.Rule {
	rule := netlink.NewRule()
	rule.Family = l.number
	rule.Priority = priority
	rule.Protocol = protocol
	l.rules = append(l.rules, rule)
	return rule
}

// rules lists the rules of one family, each jump after its target.
func (r Routing) rules(f family) []*netlink.Rule {
	if len(r.routes(f, 0)) == 0 {
		return nil
	}
	list := ruleList{family: f}
	from := func(priority int, source netip.Prefix, target int) *netlink.Rule {
		rule := list.add(priority)
		rule.Src = netipx.PrefixIPNet(source)
		rule.Goto = target
		return rule
	}
	list.add(end).Type = nl.FR_ACT_NOP
	list.add(protected).Table = tunnelTable
	// Under dns: keep this table is empty.
	dns := list.add(queries)
	dns.Dport = netlink.NewRulePortRange(53, 53)
	dns.Table = dnsTable
	for _, address := range r.Server().Addresses {
		if f.all.Contains(address.Addr()) {
			from(tunnelSource, cidr.Single(address.Addr()), queries)
		}
	}
	if f.number == netlink.FAMILY_V4 {
		from(otherSource, cidr.Single(f.all.Addr()), end).Invert = true
	} else {
		// In IPv6 a rule with a source never matches a packet that has none.
		from(otherSource, netip.MustParsePrefix("::/1"), end)
		from(otherSource, netip.MustParsePrefix("8000::/1"), end)
	}
	marked := list.add(ownDatagrams)
	marked.Mark = datapath.Mark
	marked.Goto = end
	if r.Spec.Hub != nil {
		list.addLookup(forwarded, "lo", tunnelTable).Invert = true
		list.addLookup(fromHub, "lo", datapath.MemberTable)
		list.addLookup(fromTunnel, r.Spec.Link, datapath.MemberTable)
	}
	return list.rules
}

func (l *ruleList) addLookup(priority int, from string, table int) *netlink.Rule {
	rule := l.add(priority)
	rule.IifName = from
	rule.Table = table
	return rule
}

// compareRules takes two rules for the same if they have the same identity.
func compareRules(ns *netns.NS, present, wanted []*netlink.Rule, identity func(*netlink.Rule) string) (differences datapath.Differences) {
	stale := map[string]*netlink.Rule{}
	for _, rule := range present {
		stale[identity(rule)] = rule
	}
	for _, rule := range wanted {
		if stale[identity(rule)] == nil {
			differences.Add(datapath.PartRules, func() error { return ns.Netlink.RuleAdd(rule) })
		}
		delete(stale, identity(rule))
	}
	for _, rule := range stale {
		differences.Add(datapath.PartRules, func() error { return datapath.Ignore(ns.Netlink.RuleDel(rule), unix.ENOENT) })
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
