package veth

import (
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	// UplinkName is that of the hub's end.
	UplinkName = "eth0"
	uplinkMTU  = 1500
	// maxUplinks is the size of 169.254.208.0/20.
	maxUplinks = 1 << 12
)

var uplinkMAC = net.HardwareAddr{2, 0x6b, 0x62, 0, 0, 2}

// An Uplink is the link over which a hub's datagrams leave. It is named by its end on the node.
type Uplink string

// UplinkOf returns that of the hub with this name.
func UplinkOf(hub string) Uplink { return Uplink("kbh" + datapath.Digest([]string{hub})[:12]) }

// uplinkAddresses are masqueraded, so only the node sees them. The IPv4 one is link-local, where no network of the node's can be.
func uplinkAddresses(n int) [2]netip.Addr {
	high, low := byte(n>>8), byte(n)
	return [2]netip.Addr{
		netip.AddrFrom4([4]byte{169, 254, 208 + high, low}),
		netip.AddrFrom16([16]byte{0: 0xfd, 1: 0x6b, 2: 0x62, 7: 1, 14: high, 15: low}),
	}
}

func (u Uplink) onNode() end { return end{netns.Own(), string(u)} }

// IsUp reports whether the node routes the hub's addresses to the uplink, and the hub has its route to the node.
func (u Uplink) IsUp(hub *netns.NS, addresses []netip.Prefix) bool {
	link, _ := netns.Own().Link(string(u))
	if link == nil || len(addresses) == 0 {
		return false
	}
	return leadsTo(netns.Own(), addresses[0].Addr(), link) && routing.RoutedInWorkload(hub, netip.MustParseAddr("192.0.2.1"))
}

// Remove takes the uplink away, with its routes.
func (u Uplink) Remove() error { return u.onNode().remove() }

// Create makes the uplink anew, and returns the hub's addresses on it. It has IPv6 only if the node forwards that
// already, since turning it on would stop the node from taking router advertisements.
func (u Uplink) Create(hub *netns.NS) (addresses []netip.Prefix, err error) {
	if err := u.Remove(); err != nil {
		return nil, err
	}
	if err := makePair(u.onNode(), end{hub, UplinkName}, uplinkMAC, uplinkMTU, 0); err != nil {
		return nil, err
	}
	outer, outerErr := netlink.LinkByName(string(u))
	inner, innerErr := hub.Netlink.LinkByName(UplinkName)
	if err := errors.Join(outerErr, innerErr); err != nil {
		return nil, err
	}
	if err := errors.Join(netlink.LinkSetUp(outer), hub.Netlink.LinkSetUp(inner), forward(spec.AllIPv4)); err != nil {
		return nil, err
	}
	pair, err := u.takeAddresses(outer)
	if err != nil {
		return nil, err
	}
	addresses = []netip.Prefix{cidr.Single(pair[0])}
	if routing.NodeForwards(pair[1]) && hub.HasIPv6(UplinkName) && netlink.RouteAdd(routeTo(pair[1], outer)) == nil {
		addresses = append(addresses, cidr.Single(pair[1]))
	}
	for _, address := range addresses {
		err = errors.Join(err, giveAddress(hub, inner, address))
	}
	return addresses, err
}

// takeAddresses routes the first free IPv4 address to the uplink. The kernel refuses a second route to one, so this needs no lock.
func (u Uplink) takeAddresses(outer netlink.Link) (pair [2]netip.Addr, err error) {
	first := int(crc32.ChecksumIEEE([]byte(u)) % maxUplinks)
	for i := range maxUplinks {
		pair = uplinkAddresses((first + i) % maxUplinks)
		err = netlink.RouteAdd(routeTo(pair[0], outer))
		if !errors.Is(err, unix.EEXIST) {
			return pair, err
		}
	}
	return pair, fmt.Errorf("this node has %d hubs, which is the limit: share fewer secrets", maxUplinks)
}

func routeTo(addr netip.Addr, link netlink.Link) *netlink.Route {
	return &netlink.Route{Dst: netipx.AddrIPNet(addr), LinkIndex: link.Attrs().Index, Scope: netlink.SCOPE_LINK}
}

func giveAddress(hub *netns.NS, inner netlink.Link, address netip.Prefix) error {
	err := hub.Netlink.AddrAdd(inner, &netlink.Addr{IPNet: netipx.PrefixIPNet(address), Flags: unix.IFA_F_NODAD})
	if err != nil {
		return err
	}
	// The far end takes every frame, so the gateway's address only has to be one that the hub does not have.
	gateway := netip.MustParseAddr("fe80::1")
	if address.Addr().Is4() {
		gateway = netip.MustParseAddr("169.254.207.1")
	}
	return hub.Netlink.RouteAdd(&netlink.Route{
		Dst: netipx.PrefixIPNet(spec.FamilyOf(gateway)), Gw: gateway.AsSlice(), LinkIndex: inner.Attrs().Index, Flags: unix.RTNH_F_ONLINK,
	})
}

// forward has the calling thread's namespace route a family.
func forward(family netip.Prefix) error {
	if routing.NodeForwards(family.Addr()) {
		return nil
	}
	return os.WriteFile("/proc/sys/net/"+routing.ForwardingSysctl(family.Addr()), []byte("1"), 0)
}

// PrepareHub makes a new namespace a router, with the addresses from which it sends ICMP errors to its members.
func PrepareHub(hub *netns.NS) error {
	loopback, err := hub.Netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	for _, addr := range spec.AddressesOf(spec.HubNumber) {
		if addr.Is4() || hub.HasIPv6("lo") {
			addressErr := hub.Netlink.AddrReplace(loopback, &netlink.Addr{IPNet: netipx.AddrIPNet(addr)})
			forwardErr := hub.Do(func() error { return forward(spec.FamilyOf(addr)) })
			err = errors.Join(err, addressErr, forwardErr)
		}
	}
	return err
}
