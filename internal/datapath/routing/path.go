package routing

import (
	"cmp"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// Path is what the routes say about the way of the tunnel's own datagrams to an endpoint.
type Path struct {
	// InWorkload and OnNode are the route's MTU in each, or zero where there is no route.
	InWorkload, OnNode int
}

// MTU is the narrower of the two. A workload need not leave through the node's routes.
func (p Path) MTU() int { return min(p.InWorkload, cmp.Or(p.OnNode, p.InWorkload)) }

// PathTo looks addr up in the workload's routes and in those of this process.
func PathTo(ns *netns.NS, addr netip.Addr) Path {
	return Path{routeMTU(ns.Netlink.Handle, addr, datapath.Mark), routeMTU(new(netlink.Handle), addr, 0)}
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
