package routing

import (
	"cmp"
	"net/netip"
	"os"
	"slices"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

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
		routes, err = h.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{Mark: mark, FIBMatch: true})
		if err == nil && routes[0].MTU != 0 {
			return min(routes[0].MTU, link.Attrs().MTU)
		}
	}
	return link.Attrs().MTU
}

// NextHop is where the tunnel's own datagrams go first.
type NextHop struct {
	Link string
	Addr netip.Addr
	// Source is the datagrams' address.
	Source netip.Addr
	// Unreachable is set where the link has no carrier, or the hop has not told its link address.
	Unreachable bool
}

// NextHopTo returns zero where the workload has no route to addr.
func NextHopTo(ns *netns.NS, addr netip.Addr) (hop NextHop) {
	routes, _ := ns.Netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{Mark: datapath.Mark})
	if len(routes) == 0 {
		return hop
	}
	link, err := ns.Netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return hop
	}
	gateway, _ := netipx.FromStdIP(routes[0].Gw)
	hop.Link = link.Attrs().Name
	hop.Addr = cmp.Or(gateway, addr)
	hop.Source, _ = netipx.FromStdIP(routes[0].Src)
	neighbours, _ := ns.Netlink.NeighList(routes[0].LinkIndex, netlink.FAMILY_ALL) // Then nothing is known of the hop.
	isSilent := slices.ContainsFunc(neighbours, func(n netlink.Neigh) bool {
		return n.IP.Equal(hop.Addr.AsSlice()) && n.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) != 0
	})
	hop.Unreachable = isSilent || link.Attrs().RawFlags&unix.IFF_LOWER_UP == 0
	return hop
}

// ForwardingSysctl names the switch for an address's family, below /proc/sys/net.
func ForwardingSysctl(to netip.Addr) string {
	if to.Is4() {
		return "ipv4/ip_forward"
	}
	return "ipv6/conf/all/forwarding"
}

// NodeForwards reports whether the calling thread's namespace routes an address's family.
func NodeForwards(to netip.Addr) bool {
	value, err := os.ReadFile("/proc/sys/net/" + ForwardingSysctl(to))
	return err == nil && string(value) != "0\n"
}

// IsInNodesNetworks reports whether an address is private, or lies in a subnet of one of the node's interfaces.
func IsInNodesNetworks(addr netip.Addr) bool {
	if !addr.IsGlobalUnicast() || addr.IsPrivate() || netip.MustParsePrefix("100.64.0.0/10").Contains(addr) {
		return true
	}
	own, err := netlinksafe.AddrList(nil, netlink.FAMILY_ALL)
	return err != nil || slices.ContainsFunc(own, func(a netlink.Addr) bool { return a.Contains(addr.AsSlice()) })
}
