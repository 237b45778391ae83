package routing

import (
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

// compareInputPolicies keeps the machine's own services closed to the peers while the gateway's table is gone. No routing rule
// can do that, since the kernel finds its own addresses first. So an XFRM policy blocks what comes from a peer without the mark.
func (f Fence) compareInputPolicies() (differences datapath.Differences, _ error) {
	present, err := netlink.XfrmPolicyList(netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("cannot read the XFRM policies: load the module xfrm_user: %w", err)
	}
	present = slices.DeleteFunc(present, func(p netlink.XfrmPolicy) bool {
		return p.Priority != f.firstPriority() || p.Mark == nil || p.Mark.Mask != datapath.GatewayMark
	})
	for _, subnet := range f.Subnets {
		// The library would list an IPv6 address that ends in twelve zero bytes as one of IPv4. The kernel ignores the last bit.
		source := netipx.PrefixIPNet(subnet)
		source.IP = subnet.Addr().Next().AsSlice()
		wanted := &netlink.XfrmPolicy{
			Dir: netlink.XFRM_DIR_IN, Src: source, Dst: netipx.PrefixIPNet(familyOf(subnet.Addr()).all),
			Mark: &netlink.XfrmMark{Mask: datapath.GatewayMark}, Action: netlink.XFRM_POLICY_BLOCK, Priority: f.firstPriority(),
		}
		i := slices.IndexFunc(present, func(p netlink.XfrmPolicy) bool { return p.Src.String() == wanted.Src.String() })
		if i < 0 {
			differences.Add(datapath.PartRules, func() error { return netlink.XfrmPolicyUpdate(wanted) })
		} else {
			present = slices.Delete(present, i, i+1)
		}
	}
	for _, stale := range present {
		differences.Add(datapath.PartRules, func() error { return netlink.XfrmPolicyDel(&stale) })
	}
	return differences, nil
}
