package routing

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// This file routes a profile's packets as the machine routes the profile's source. They get that source only after they
// have been routed, so a rule such as "from SOURCE lookup 100" misses them. A copy of the rule matches them by their mark.

// SourceRules are the machine's own routing rules that go by a packet's source.
type SourceRules []netlink.Rule

// ListSourceRules leaves out those that ask for more than a forwarded packet has: a mark, a user or a link.
func ListSourceRules() (SourceRules, error) {
	var found SourceRules
	for _, f := range families {
		rules, err := netns.Own().Netlink.RuleList(f.number)
		if err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
			return nil, fmt.Errorf("cannot read the routing rules: %w", err)
		}
		for _, r := range rules {
			isFromMachine := r.IifName == "" || r.IifName == "lo"
			asksForMore := r.Mask != nil || r.UIDRange != nil || r.OifName != ""
			if r.Protocol != protocol && r.Src != nil && !r.Invert && isFromMachine && !asksForMore {
				found = append(found, r)
			}
		}
	}
	return found, nil
}

// For returns the rules that match one of these sources.
func (all SourceRules) For(sources []netip.Addr) SourceRules {
	return slices.DeleteFunc(slices.Clone(all), func(r netlink.Rule) bool {
		return !slices.ContainsFunc(sources, func(source netip.Addr) bool { return r.Src.Contains(source.AsSlice()) })
	})
}

// Equal reports whether both lists would route a packet alike.
func (all SourceRules) Equal(other SourceRules) bool {
	return slices.EqualFunc(all, other, func(a, b netlink.Rule) bool {
		a.Src, b.Src = nil, nil
		return a.Family == b.Family && fenceIdentity(&a) == fenceIdentity(&b)
	})
}

// sourceRules returns the copies in one family. Each has the priority of its original.
func (f Fence) sourceRules(of family) (copies []*netlink.Rule) {
	for i, rules := range f.Sources {
		for _, rule := range rules {
			if rule.Family != of.number {
				continue
			}
			rule.Protocol = protocol
			rule.Src = nil
			rule.IifName = f.Link
			rule.Mark = uint32(f.SourceMark(i))
			rule.Mask = new(uint32(datapath.RouteBits))
			if rule.Table <= 0 && rule.Goto <= 0 {
				rule.Type = nl.FR_ACT_BLACKHOLE
			}
			copies = append(copies, &rule)
		}
	}
	return copies
}

// SourceMark returns the mark of the packets that go by the rules with that index in Sources. The exits have the lower ones.
func (f Fence) SourceMark(index int) int { return len(f.Exits) + 1 + index }

// compareSourceLinks has the reverse path filter of each link in those rules' tables go by the mark, or it would drop the replies.
func (f Fence) compareSourceLinks() (differences datapath.Differences) {
	ns := netns.Own()
	for _, rule := range f.sourceRules(families[0]) {
		if rule.Table <= 0 || rule.Table == unix.RT_TABLE_MAIN {
			continue
		}
		routes, _ := ns.Netlink.RouteListFiltered(rule.Family, &netlink.Route{Table: rule.Table}, netlink.RT_FILTER_TABLE)
		for _, route := range routes {
			if link, err := ns.Netlink.LinkByIndex(route.LinkIndex); err == nil {
				turnOn(&differences, datapath.PartLinkSettings, conf4+link.Attrs().Name+"/src_valid_mark")
			}
		}
	}
	return differences
}
