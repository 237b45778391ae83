package tunnel

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

func (t *Tunnel) compareLink(link netlink.Link) (differences []difference, _ error) {
	nl, attrs := t.NS.Netlink, link.Attrs()
	want := func(ok bool, mend func() error) {
		if !ok {
			differences = append(differences, difference{"link settings", mend})
		}
	}
	want(attrs.Alias == t.Owner, func() error { return nl.LinkSetAlias(link, t.Owner) })
	want(attrs.MTU == t.Plan.MTU || t.Plan.MTU == 0, func() error { return nl.LinkSetMTU(link, t.Plan.MTU) })
	want(attrs.Flags&net.FlagUp != 0, func() error { return nl.LinkSetUp(link) })
	return differences, nil
}

// hasIPv6 reports whether the link can have IPv6. It cannot where the kernel or the namespace
// has it turned off, or below an MTU of 1280.
func (t *Tunnel) hasIPv6() (has bool) {
	_ = t.NS.Do(func() error {
		disabled, err := os.ReadFile("/proc/sys/net/ipv6/conf/" + t.Plan.Name + "/disable_ipv6")
		has = string(disabled) == "0\n"
		return err
	})
	return has
}

// Fits says why the plan cannot work in this namespace. It changes nothing.
func (t *Tunnel) Fits() error {
	own, err := t.NS.Link(t.Plan.Name)
	if err != nil {
		return err
	}
	standing, err := t.NS.Addresses(nil)
	for _, addr := range standing {
		ip, _ := netipx.FromStdIP(addr.IP)
		elsewhere := own == nil || addr.LinkIndex != own.Attrs().Index
		if elsewhere && slices.ContainsFunc(t.Plan.Addresses, func(p netip.Prefix) bool { return p.Addr() == ip }) {
			return fault.New(fault.Unusable, "the tunnel's Address %s is the workload's address on the node too: give the network another subnet", ip)
		}
	}
	const minIPv6MTU = 1280
	if !slices.ContainsFunc(t.Plan.Addresses, isIPv4) && (t.Plan.MTU < minIPv6MTU || own != nil && own.Attrs().MTU >= minIPv6MTU && !t.hasIPv6()) {
		return fault.New(fault.Unusable, "the tunnel has only IPv6 addresses: enable IPv6 in the namespace, and keep the MTU at 1280 or more")
	}
	if err != nil || t.Plan.ListenPort == 0 {
		return err
	}
	if d, err := t.Device(); err != nil || !t.movesPort(d) {
		return nil
	}
	return t.NS.Do(func() error {
		probe, err := net.ListenUDP("udp", &net.UDPAddr{Port: int(t.Plan.ListenPort)})
		if err != nil {
			return fault.New(fault.Unusable, "ListenPort: choose another: %w", err)
		}
		return probe.Close()
	})
}

// LostIPv6 reports whether the plan has IPv6 addresses that the link cannot take.
func (t *Tunnel) LostIPv6() bool { return len(t.usable(t.Plan.Addresses)) < len(t.Plan.Addresses) }

func isIPv4(p netip.Prefix) bool { return p.Addr().Is4() }
func isIPv6(p netip.Prefix) bool { return p.Addr().Is6() }

// usable leaves out IPv6 prefixes where the link has no IPv6.
func (t *Tunnel) usable(prefixes []netip.Prefix) []netip.Prefix {
	if slices.ContainsFunc(prefixes, isIPv6) && !t.hasIPv6() {
		return slices.DeleteFunc(slices.Clone(prefixes), isIPv6)
	}
	return prefixes
}

func (t *Tunnel) compareAddresses(link netlink.Link) (differences []difference, _ error) {
	standing, err := t.NS.Addresses(link)
	wanted := t.usable(t.Plan.Addresses)
	var have []netip.Prefix
	for _, addr := range standing {
		prefix, _ := netipx.FromStdIPNet(addr.IPNet)
		byKernel := prefix.Addr().IsLinkLocalUnicast() && addr.Flags&unix.IFA_F_NOPREFIXROUTE == 0
		if slices.Contains(wanted, prefix) || byKernel {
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
