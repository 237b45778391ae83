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
	Exits   []Exit
}

// A fence has so many priorities, from one that its link's name decides. All come before those that other VPNs use.
const fenceRules, firstFence, fences = 4, 200, 200

func (f Fence) firstPriority() int {
	return firstFence + fenceRules*int(crc32.ChecksumIEEE([]byte(f.Link))%fences)
}

// rules lists those of one family, each jump after its target.
func (f Fence) rules(of family) []*netlink.Rule {
	i := slices.IndexFunc(f.Subnets, of.all.Overlaps)
	if i < 0 {
		return nil
	}
	first := f.firstPriority()
	last := first + fenceRules - 1
	list := ruleList{family: of}
	list.add(last).Type = nl.FR_ACT_NOP
	marked := list.add(first)
	marked.Mark = datapath.GatewayMark
	marked.Mask = new(uint32(datapath.GatewayMark))
	marked.Goto = last
	if of.all.Addr().Is4() {
		local := list.add(first + 1)
		local.IifName = "lo"
		local.Goto = last
	}
	list.add(first + 2).Type = nl.FR_ACT_BLACKHOLE
	for _, rule := range list.rules {
		if of.all.Addr().Is4() {
			rule.Dst = netipx.PrefixIPNet(f.Subnets[i])
		} else {
			rule.IifName = f.Link
		}
	}
	return list.rules
}

// Compare compares the rules in this process's namespace, and the sysctls of the link.
func (f Fence) Compare() (datapath.Differences, error) {
	differences := f.compareSysctls()
	ns := netns.Own()
	name := func(r *netlink.Rule) string { return fmt.Sprint(r.Priority, r.Dst, r.IifName) }
	isOfAnother := func(r *netlink.Rule) bool {
		return r.Priority < f.firstPriority() || r.Priority >= f.firstPriority()+fenceRules
	}
	err := Routing{NS: ns}.eachFamily(func(i int, rules []*netlink.Rule) error {
		differences = append(differences, f.compareExitRules(ns, families[i], rules)...)
		present := slices.DeleteFunc(rules, isOfAnother)
		differences = append(differences, compareRules(ns, present, f.rules(families[i]), name)...)
		return nil
	})
	return differences, err
}

// compareSysctls turns the reverse path filter on, in its loose mode, and has it go by the mark.
func (f Fence) compareSysctls() (differences datapath.Differences) {
	if !slices.ContainsFunc(f.Subnets, families[0].all.Overlaps) {
		return nil
	}
	for _, setting := range [][2]string{{"src_valid_mark", "1"}, {"rp_filter", "2"}} {
		path := "/proc/sys/net/ipv4/conf/" + f.Link + "/" + setting[0]
		value, _ := os.ReadFile(path) // Writing it says what is wrong.
		if len(value) == 0 || value[0] == '0' {
			differences.Add(datapath.PartLinkSettings, func() error { return os.WriteFile(path, []byte(setting[1]), 0) })
		}
	}
	return differences
}
