package routing

import (
	"cmp"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// RoutedInWorkload reports whether the tunnel's own datagrams have a route to addr in ns.
func RoutedInWorkload(ns *netns.NS, addr netip.Addr) bool {
	routes, _ := ns.Netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{Mark: datapath.Mark})
	return len(routes) > 0
}

// RoutedOnNode reports whether this process has a route to addr.
func RoutedOnNode(addr netip.Addr) bool {
	routes, _ := netlink.RouteGet(addr.AsSlice())
	return len(routes) > 0
}

// MTUTo returns the narrower of the workload's route to addr and the node's, or zero if the workload has
// none. A workload need not leave through the node's routes.
func MTUTo(ns *netns.NS, addr netip.Addr) int {
	inWorkload := routeMTU(ns.Netlink.Handle, addr, datapath.Mark)
	return min(inWorkload, cmp.Or(routeMTU(new(netlink.Handle), addr, 0), inWorkload))
}

func routeMTU(h *netlink.Handle, addr netip.Addr, mark uint32) int {
	routes, err := h.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{Mark: mark})
	if err != nil || len(routes) == 0 {
		return 0
	}
	link, err := h.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return 0
	}
	// What ICMP has taught the kernel expires, and would move the tunnel's MTU to and fro.
	if routes[0].MTU != 0 {
		if routes, err = h.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{Mark: mark, FIBMatch: true}); err == nil && routes[0].MTU != 0 {
			return min(routes[0].MTU, link.Attrs().MTU)
		}
	}
	return link.Attrs().MTU
}
