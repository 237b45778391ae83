package wireguard

import (
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

// CompareSettings compares the link's label, MTU and state. It comes before [Link.CompareAddresses],
// since the MTU decides whether the link has IPv6.
func (l *Link) CompareSettings() (differences datapath.Differences, _ error) {
	link, err := l.netlink()
	if err != nil {
		return nil, err
	}
	nl, attrs := l.NS.Netlink, link.Attrs()
	if attrs.Alias != l.Owner {
		differences.Add(datapath.PartLinkSettings, func() error { return nl.LinkSetAlias(link, l.Owner) })
	}
	if attrs.MTU != l.Choices.MTU && l.Choices.MTU != 0 {
		differences.Add(datapath.PartLinkSettings, func() error { return nl.LinkSetMTU(link, l.Choices.MTU) })
	}
	if attrs.Flags&net.FlagUp == 0 {
		differences.Add(datapath.PartLinkSettings, func() error { return nl.LinkSetUp(link) })
	}
	return differences, nil
}

// LostIPv6 reports whether the tunnel has IPv6 addresses that the link cannot take.
func (l *Link) LostIPv6() bool {
	return slices.ContainsFunc(l.Server().Addresses, isIPv6) && !l.NS.HasIPv6(l.Spec.Link)
}

func isIPv4(p netip.Prefix) bool { return p.Addr().Is4() }
func isIPv6(p netip.Prefix) bool { return p.Addr().Is6() }

// CompareAddresses compares the link's addresses.
func (l *Link) CompareAddresses() (differences datapath.Differences, _ error) {
	link, err := l.netlink()
	if err != nil {
		return nil, err
	}
	present, err := l.NS.Addresses(link)
	wanted := l.Server().Addresses
	// Reading a sysctl takes the longer, the more namespaces there are, and a link with an IPv6 address needs none.
	if !slices.ContainsFunc(present, func(a netlink.Addr) bool { return a.IP.To4() == nil }) && l.LostIPv6() {
		wanted = slices.DeleteFunc(slices.Clone(wanted), isIPv6)
	}
	var have []netip.Prefix
	for _, addr := range present {
		prefix, _ := netipx.FromStdIPNet(addr.IPNet)
		byKernel := prefix.Addr().IsLinkLocalUnicast() && addr.Flags&unix.IFA_F_NOPREFIXROUTE == 0
		if slices.Contains(wanted, prefix) || byKernel {
			have = append(have, prefix)
		} else {
			differences.Add(datapath.PartAddresses, func() error {
				return datapath.Ignore(l.NS.Netlink.AddrDel(link, &addr), unix.EADDRNOTAVAIL)
			})
		}
	}
	// Deleting an IPv4 address takes the others of its subnet along, so all are set again.
	stale := len(differences) > 0
	for _, prefix := range wanted {
		if stale || !slices.Contains(have, prefix) {
			// The main table stays as it is: the tunnel's subnet may overlap the underlay's.
			addr := &netlink.Addr{IPNet: netipx.PrefixIPNet(prefix), Flags: unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_NODAD}
			differences.Add(datapath.PartAddresses, func() error { return l.NS.Netlink.AddrReplace(link, addr) })
		}
	}
	return differences, err
}
