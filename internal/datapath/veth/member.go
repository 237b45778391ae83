package veth

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

var errNotAdmitted = errors.New("the hub has closed its end of the tunnel's link")

// Member is a member's link to its hub. Its own end has the label, the MTU and the addresses of any tunnel's link. In the
// place of keys it has the hub's end, which is up while the member is admitted, and which the member cannot touch.
type Member struct {
	*wireguard.Link
	// HubPath is where the hub's namespace is mounted.
	HubPath string
}

func hubEnd(hub *netns.NS, number int) end {
	return end{hub, fmt.Sprint(datapath.MemberPrefix, number)}
}

// Disconnect removes a member's link from the hub's side.
func Disconnect(hub *netns.NS, number int) error { return hubEnd(hub, number).remove() }

// withHubEnd fails unless the member's link leads into the hub's present namespace.
func (m Member) withHubEnd(f func(hub *netns.NS, link netlink.Link) error) error {
	own, err := m.NS.Link(m.Spec.Link)
	if own == nil {
		return errors.Join(fmt.Errorf("the tunnel's link %s is missing", m.Spec.Link), err)
	}
	hub, err := m.openHub()
	if err != nil {
		return err
	}
	defer hub.Close()
	link, err := hub.Link(hubEnd(hub, m.Spec.Member.Number).name)
	if link == nil || link.Attrs().Index != own.Attrs().ParentIndex || link.Attrs().Alias != m.Owner {
		return errors.Join(fmt.Errorf("the tunnel's link %s does not lead to its hub", m.Spec.Link), err)
	}
	return f(hub, link)
}

func (m Member) openHub() (*netns.NS, error) {
	hub, err := netns.Open(m.HubPath)
	if err != nil {
		// This is not passed on, since callers would take it for the member's own namespace.
		return nil, fmt.Errorf("the namespace of %s is gone or cannot be seen from here: run keybridgectl sync on the node",
			m.Spec.Member.Hub)
	}
	return hub, nil
}

// IsUp reports whether the link leads to the hub.
func (m Member) IsUp() bool {
	return m.withHubEnd(func(*netns.NS, netlink.Link) error { return nil }) == nil
}

// Device returns an empty one if the member is admitted, and otherwise an error.
func (m Member) Device() (*wgtypes.Device, error) {
	return new(wgtypes.Device), m.withHubEnd(func(_ *netns.NS, link netlink.Link) error {
		if !isUp(link) {
			return errNotAdmitted
		}
		return nil
	})
}

// LiveDevice is [Member.Device].
func (m Member) LiveDevice() (*wgtypes.Device, error) { return m.Device() }

// Create makes the link, in the place of any that the attachment has.
func (m Member) Create() error {
	hub, err := m.openHub()
	if err != nil {
		return err
	}
	defer hub.Close()
	near := hubEnd(hub, m.Spec.Member.Number)
	if err := errors.Join(m.Remove(), near.remove()); err != nil {
		return err
	}
	if err := makePair(end{m.NS, m.Spec.Link}, near, datapath.MemberMAC, m.Server().MTU, m.FormerIndex()); err != nil {
		return fmt.Errorf("cannot make the tunnel's link %s: %w", m.Spec.Link, err)
	}
	// The label comes last, so a link that a killed call has left half made does not count.
	link, err := hub.Netlink.LinkByName(near.name)
	if err != nil {
		return err
	}
	return hub.Netlink.LinkSetAlias(link, m.Owner)
}

// Configure admits the member: it brings the hub's end up, and routes the member's addresses there.
func (m Member) Configure() (parts []datapath.Part, err error) {
	err = m.withHubEnd(func(hub *netns.NS, link netlink.Link) error {
		parts, err = datapath.Apply(m.compareHubEnd(hub, link))
		return err
	})
	return parts, err
}

func (m Member) compareHubEnd(hub *netns.NS, link netlink.Link) (differences datapath.Differences) {
	// A larger packet then gets an ICMP error from the hub. The veth would drop it without a word.
	if link.Attrs().MTU != m.Choices.MTU {
		differences.Add(datapath.PartHubLink, func() error { return hub.Netlink.LinkSetMTU(link, m.Choices.MTU) })
	}
	if !isUp(link) {
		differences.Add(datapath.PartHubLink, func() error { return hub.Netlink.LinkSetUp(link) })
	}
	for i, addr := range spec.AddressesOf(m.Spec.Member.Number) {
		isUsable := slices.Contains(m.Server().Addresses, cidr.Single(addr)) && (addr.Is4() || m.Choices.MTU >= spec.MinIPv6MTU)
		if isUsable && !leadsTo(hub, addr, link) {
			route := &netlink.Route{
				Table: datapath.MemberTable, Dst: netipx.AddrIPNet(addr), LinkIndex: link.Attrs().Index,
				Src: spec.AddressesOf(spec.HubNumber)[i].AsSlice(),
			}
			differences.Add(datapath.PartHubLink, func() error { return addRoute(hub, route) })
		}
	}
	return differences
}

// addRoute passes over an IPv6 route where the node has turned IPv6 off for new namespaces.
func addRoute(hub *netns.NS, route *netlink.Route) error {
	err := hub.Netlink.RouteReplace(route)
	if err != nil && route.Dst.IP.To4() == nil && !hub.HasIPv6("default") {
		return nil
	}
	return err
}

func leadsTo(ns *netns.NS, addr netip.Addr, link netlink.Link) bool {
	routes, _ := ns.Netlink.RouteGet(addr.AsSlice()) // It fails where there is no route.
	return len(routes) > 0 && routes[0].LinkIndex == link.Attrs().Index
}

// ForgetKeys takes the hub's end down, and reports whether it was up. The member keeps its link.
func (m Member) ForgetKeys() (changed bool, err error) {
	err = m.withHubEnd(func(hub *netns.NS, link netlink.Link) error {
		changed = isUp(link)
		return datapath.Ignore(hub.Netlink.LinkSetDown(link), unix.ENODEV)
	})
	if err != nil {
		return false, m.Remove() // What cannot be reached must not go on carrying.
	}
	return changed, nil
}

// TriggerHandshake does nothing, since the handshakes are the hub's.
func (Member) TriggerHandshake() error { return nil }

// ForceHandshake does nothing either.
func (Member) ForceHandshake() error { return nil }

// ChangePort does nothing, since the socket is the hub's.
func (Member) ChangePort() (changed bool, err error) { return false, nil }
