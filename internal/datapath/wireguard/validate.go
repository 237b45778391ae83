package wireguard

import (
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Validate says why the tunnel cannot work in this namespace. It changes nothing.
func (l *Link) Validate() error {
	links, err := l.NS.Netlink.LinkList()
	if err != nil {
		return err
	}
	var own netlink.Link
	if i := slices.IndexFunc(links, l.owns); i >= 0 {
		own = links[i]
	}
	if err := l.validateAddresses(own); err != nil {
		return err
	}
	return l.validatePort(own)
}

func (l *Link) validateAddresses(own netlink.Link) error {
	wanted := l.Server().Addresses
	present, err := l.NS.Addresses(nil)
	for _, addr := range present {
		ip, _ := netipx.FromStdIP(addr.IP)
		elsewhere := own == nil || addr.LinkIndex != own.Attrs().Index
		if elsewhere && slices.ContainsFunc(wanted, func(p netip.Prefix) bool { return p.Addr() == ip }) {
			return fault.New(fault.Unusable,
				"the tunnel's Address %s is the workload's address on the node too: give the network another subnet", ip)
		}
	}
	// A link that is yet to be made, or to get a large enough MTU, starts from the namespace's default.
	model := "default"
	if own != nil && own.Attrs().MTU >= spec.MinIPv6MTU {
		model = own.Attrs().Name
	}
	if !slices.ContainsFunc(wanted, isIPv4) && (l.Choices.MTU < spec.MinIPv6MTU || !l.NS.HasIPv6(model)) {
		return fault.New(fault.Unusable,
			"the tunnel has only IPv6 addresses: enable IPv6 in the namespace, and keep the MTU at 1280 or more")
	}
	return err
}

func (l *Link) validatePort(own netlink.Link) error {
	port := l.Server().ListenPort
	if port == 0 {
		return nil
	}
	// A link under another name or engine, or a worker that hangs, may hold the port until it is replaced.
	d, err := l.Device()
	if own != nil && (err != nil || !l.needsOtherPort(d)) {
		return nil
	}
	return l.NS.Do(func() error {
		probe, err := net.ListenUDP("udp", &net.UDPAddr{Port: int(port)})
		if err != nil {
			return fault.New(fault.Unusable, "ListenPort: choose another: %w", err)
		}
		return probe.Close()
	})
}
