package runner

import (
	"fmt"
	"net/netip"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file is the node's side of the built-in network. Each namespace has a bridge and a /30 of its
// own, so none reaches another's, and nothing is shared that would have to be counted.

// ranges are tried in order. The last is set aside for benchmarks, and serves where a VPN routes all private ones.
var ranges = []string{"10.58.0.0/16", "172.30.224.0/20", "192.168.224.0/21", "198.19.224.0/20"}

func (n *Namespace) planBridge(dir state.Dir) error {
	routes, err := netlinksafe.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{}, netlink.RT_FILTER_TABLE)
	if err != nil {
		return err
	}
	var used []netip.Prefix
	for _, route := range routes {
		// What is wider than a /8 stands in for a default route.
		if prefix, _ := netipx.FromStdIPNet(route.Dst); prefix.Bits() >= 8 {
			used = append(used, prefix)
		}
	}
	for _, other := range loadAll(dir) {
		used = append(used, other.Subnet)
	}
	for _, text := range ranges {
		subnet, _, ok := cidr.Set(cidr.Subtract([]netip.Prefix{netip.MustParsePrefix(text)}, used)).RemoveFreePrefix(30)
		if ok {
			n.Bridge = "kb" + datapath.Digest([]string{n.Name})[:10]
			n.Subnet = subnet
			return nil
		}
	}
	return fmt.Errorf("this node routes all of %v: name a network of your own with --network", ranges)
}

func (n *Namespace) removeBridge() error {
	if n.Bridge == "" {
		return nil
	}
	link, err := netns.Own().Link(n.Bridge)
	if link != nil {
		err = netlink.LinkDel(link)
	}
	return err
}
