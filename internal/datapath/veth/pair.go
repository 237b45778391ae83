// Package veth makes the links of a hub: one to each member, and the uplink to the node.
//
// Each is a veth pair that works like a point-to-point link. Both ends have the same MAC and no ARP, so there is no
// neighbour to find, to forge, or to let past a kill switch.
package veth

import (
	"errors"
	"net"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// An end is one side of a pair.
type end struct {
	ns   *netns.NS
	name string
}

// makePair leaves both ends down. index is the near one's, or zero for any.
func makePair(near, far end, mac net.HardwareAddr, mtu, index int) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = near.name
	attrs.HardwareAddr = mac
	attrs.MTU = mtu
	attrs.Index = index
	pair := netlink.NewVeth(attrs)
	pair.PeerName = far.name
	pair.PeerHardwareAddr = mac
	pair.PeerNamespace = netlink.NsFd(far.ns.Fd())
	if err := near.ns.Netlink.LinkAdd(pair); err != nil {
		return err
	}
	return errors.Join(near.silence(), far.silence())
}

// silence keeps an end from looking for neighbours and routers.
func (e end) silence() error {
	link, err := e.ns.Netlink.LinkByName(e.name)
	if err != nil {
		return err
	}
	_ = e.ns.Netlink.LinkSetIP6AddrGenMode(link, nl.IN6_ADDR_GEN_MODE_NONE) // It fails without IPv6.
	return e.ns.Netlink.LinkSetARPOff(link)
}

// remove takes the other end along.
func (e end) remove() error {
	link, err := e.ns.Link(e.name)
	if link == nil {
		return err
	}
	return datapath.Ignore(e.ns.Netlink.LinkDel(link), unix.ENODEV)
}

func isUp(link netlink.Link) bool { return link.Attrs().Flags&net.FlagUp != 0 }
