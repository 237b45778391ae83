package tunnel

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

func (t *Tunnel) compareLink(link netlink.Link) (differences []difference, _ error) {
	nl, attrs := t.NS.Netlink, link.Attrs()
	want := func(ok bool, mend func() error) {
		if !ok {
			differences = append(differences, difference{"link settings", mend})
		}
	}
	want(attrs.Alias == t.Owner, func() error { return nl.LinkSetAlias(link, t.Owner) })
	want(attrs.MTU == t.Plan.MTU, func() error { return nl.LinkSetMTU(link, t.Plan.MTU) })
	want(attrs.Flags&net.FlagUp != 0, func() error { return nl.LinkSetUp(link) })
	return differences, nil
}

// HasIPv6 reports whether the link can have IPv6. It cannot where the kernel or the namespace
// has it turned off, or below an MTU of 1280.
func (t *Tunnel) HasIPv6() (has bool) {
	_ = t.NS.Do(func() error {
		disabled, err := os.ReadFile("/proc/sys/net/ipv6/conf/" + t.Plan.Name + "/disable_ipv6")
		has = string(disabled) == "0\n"
		return err
	})
	return has
}

// usable leaves out IPv6 prefixes where the link has no IPv6.
func (t *Tunnel) usable(prefixes []netip.Prefix) []netip.Prefix {
	isIPv6 := func(p netip.Prefix) bool { return p.Addr().Is6() }
	if slices.ContainsFunc(prefixes, isIPv6) && !t.HasIPv6() {
		return slices.DeleteFunc(slices.Clone(prefixes), isIPv6)
	}
	return prefixes
}

func (t *Tunnel) compareAddresses(link netlink.Link) (differences []difference, _ error) {
	var standing []netlink.Addr
	err := t.NS.Do(func() (err error) {
		standing, err = netlinksafe.AddrList(link, netlink.FAMILY_ALL)
		return err
	})
	wanted := t.usable(t.Plan.Addresses)
	var have []netip.Prefix
	for _, addr := range standing {
		prefix, _ := netipx.FromStdIPNet(addr.IPNet)
		if slices.Contains(wanted, prefix) || prefix.Addr().IsLinkLocalUnicast() {
			have = append(have, prefix)
			continue
		}
		// Deleting an IPv4 address takes the others of its subnet along, so all are set again.
		differences = append(differences, difference{"addresses", func() error {
			return ignore(t.NS.Netlink.AddrDel(link, &addr), unix.EADDRNOTAVAIL)
		}})
	}
	stale := len(differences) > 0
	for _, prefix := range wanted {
		if stale || !slices.Contains(have, prefix) {
			// The main table stays as it is: the tunnel's subnet may overlap the underlay's.
			addr := &netlink.Addr{IPNet: netipx.PrefixIPNet(prefix), Flags: unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_NODAD}
			differences = append(differences, difference{"addresses", func() error { return t.NS.Netlink.AddrReplace(link, addr) }})
		}
	}
	return differences, err
}

// ignore drops an error that means that the work has been done already.
func ignore(err error, harmless unix.Errno) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}
