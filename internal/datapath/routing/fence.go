package routing

import (
	"fmt"
	"hash/crc32"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// A Fence keeps a gateway from forwarding for its link while its table is gone, by asking for a mark that the table sets.
//
// For IPv4 a rule on what comes from the link would also fail the rp_filter of every reply. So the mark is
// needed to reach the subnet, and the link's own rp_filter turns that round.
type Fence struct {
	Link string
	// Subnets is empty where there is to be none.
	Subnets []netip.Prefix
}

// A fence has so many priorities, from one that its link's name decides. All come before those that other VPNs use.
const fenceRules, firstFence, fences = 4, 200, 200

func (f Fence) firstPriority() int {
	return firstFence + fenceRules*int(crc32.ChecksumIEEE([]byte(f.Link))%fences)
}

// rules lists those of one family, each jump after its target.
func (f Fence) rules(of family) (rules []*netlink.Rule) {
	i := slices.IndexFunc(f.Subnets, of.all.Overlaps)
	if i < 0 {
		return nil
	}
	first := f.firstPriority()
	last := first + fenceRules - 1
	add := func(priority int, fill func(*netlink.Rule)) {
		rule := netlink.NewRule()
		rule.Family = of.number
		rule.Priority = priority
		rule.Protocol = protocol
		if of.all.Addr().Is4() {
			rule.Dst = netipx.PrefixIPNet(f.Subnets[i])
		} else {
			rule.IifName = f.Link
		}
		fill(rule)
		rules = append(rules, rule)
	}
	add(last, func(r *netlink.Rule) { r.Type = nl.FR_ACT_NOP })
	add(first, func(r *netlink.Rule) {
		r.Mark = datapath.GatewayMark
		r.Mask = new(uint32(datapath.GatewayMark))
		r.Goto = last
	})
	if of.all.Addr().Is4() {
		add(first+1, func(r *netlink.Rule) {
			r.IifName = "lo"
			r.Goto = last
		})
	}
	add(first+2, func(r *netlink.Rule) { r.Type = nl.FR_ACT_BLACKHOLE })
	return rules
}

// Compare compares the rules in this process's namespace, and the sysctls of the link.
func (f Fence) Compare() ([]datapath.Difference, error) {
	differences := f.compareSysctls()
	ns := netns.Own()
	differs := func(apply func() error) {
		differences = append(differences, datapath.Difference{Part: datapath.PartRules, Apply: apply})
	}
	name := func(r *netlink.Rule) string { return fmt.Sprint(r.Priority, r.Dst, r.IifName) }
	err := Routing{NS: ns}.eachFamily(func(i int, listed []netlink.Rule) error {
		present := map[string]*netlink.Rule{}
		for _, rule := range listed {
			offset := rule.Priority - f.firstPriority()
			if rule.Protocol == protocol && offset >= 0 && offset < fenceRules {
				present[name(&rule)] = &rule
			}
		}
		for _, rule := range f.rules(families[i]) {
			if present[name(rule)] == nil {
				differs(func() error { return ns.Netlink.RuleAdd(rule) })
			}
			delete(present, name(rule))
		}
		for _, stale := range present {
			differs(func() error { return ns.Netlink.RuleDel(stale) })
		}
		return nil
	})
	return differences, err
}

// compareSysctls turns the reverse path filter on, in its loose mode, and has it go by the mark.
func (f Fence) compareSysctls() (differences []datapath.Difference) {
	if !slices.ContainsFunc(f.Subnets, families[0].all.Overlaps) {
		return nil
	}
	for _, setting := range [][2]string{{"src_valid_mark", "1"}, {"rp_filter", "2"}} {
		path := "/proc/sys/net/ipv4/conf/" + f.Link + "/" + setting[0]
		value, _ := os.ReadFile(path) // Writing it says what is wrong.
		if len(value) == 0 || value[0] == '0' {
			write := func() error { return os.WriteFile(path, []byte(setting[1]), 0) }
			differences = append(differences, datapath.Difference{Part: datapath.PartLinkSettings, Apply: write})
		}
	}
	return differences
}
