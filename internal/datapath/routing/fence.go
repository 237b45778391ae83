package routing

import (
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"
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
	// Sources has the machine's rules for the profiles' sources. Profiles with the same rules share an item.
	Sources []SourceRules
	// Guarded is what [Fence.GuardedLinks] has returned.
	Guarded [2][]string
}

func (f Fence) carries(of family) bool { return slices.ContainsFunc(f.Subnets, of.all.Overlaps) }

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

// Compare compares the rules, the XFRM policies and the sysctls in this process's namespace.
func (f Fence) Compare() (datapath.Differences, error) {
	differences, err := f.compareInputPolicies()
	if err != nil {
		return nil, err
	}
	ns := netns.Own()
	err = Routing{NS: ns}.eachFamily(func(i int, rules []*netlink.Rule) error {
		of := families[i]
		present := slices.DeleteFunc(rules, func(r *netlink.Rule) bool { return !f.owns(r) })
		wanted := slices.Concat(f.rules(of), f.exitRules(of), f.sourceRules(of), guardRules(of, f.Guarded[i]))
		differences = append(differences, compareRules(ns, present, wanted, fenceIdentity)...)
		return nil
	})
	if f.carries(families[0]) {
		// This turns the link's reverse path filter on, in its loose mode, and has it go by the mark.
		turnOn(&differences, datapath.PartLinkSettings, conf4+f.Link+"/src_valid_mark")
		turnOn(&differences, datapath.PartLinkSettings, conf4+f.Link+"/rp_filter")
	}
	return slices.Concat(differences, f.compareSourceLinks(), f.compareForwarding()), err
}

// owns tells this gateway's rules from those of another on the same machine. All of them keep the guards.
func (f Fence) owns(r *netlink.Rule) bool {
	isAt := func(first int) bool { return r.Priority >= first && r.Priority < first+fenceRules }
	isGuard := r.Priority == guardPriority && r.Mark == 0
	return isAt(f.firstPriority()) || isAt(f.exitPriority()) || r.IifName == f.Link || isGuard
}

func fenceIdentity(r *netlink.Rule) string {
	return fmt.Sprint(r.Priority, r.Src, r.Dst, r.IifName, r.Mark, r.Tos, r.IPProto, r.Sport, r.Dport, max(r.Table, 0), r.SuppressPrefixlen)
}

// RemoveFence undoes all that the fence of a link has changed. The link must be gone.
func RemoveFence(link string) error {
	if err := restoreSysctls(); err != nil {
		return err
	}
	f := Fence{Link: link}
	var listErr error
	f.Guarded, listErr = f.GuardedLinks() // Another gateway may still need them.
	_, err := datapath.Converge(f.Compare)
	return errors.Join(listErr, err)
}
