package gateway

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

// This file has the sysctls whose value does not show who has set it. A file in the state folder says so instead.

// A sysctl is one that a gateway changes, if it has its default value.
type sysctl struct{ path, byDefault string }

var (
	liberalConntrack = sysctl{"/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal", "0\n"}
	// The kernel turns this off whenever one of its WireGuard links comes up.
	sendRedirects = sysctl{"/proc/sys/net/ipv4/conf/all/send_redirects", "1\n"}
)

// noteOf names the file that has the id of the boot in which the gateway has changed a sysctl.
func (g *Gateway) noteOf(s sysctl) string { return filepath.Join(g.StateDir, filepath.Base(s.path)) }

// noteDefault reports whether a sysctl has its default, and if so notes that the gateway is about to change it.
func (g *Gateway) noteDefault(s sysctl) bool {
	value, _ := os.ReadFile(s.path)
	if string(value) != s.byDefault {
		return false
	}
	boot, _ := netns.BootID()
	_ = os.WriteFile(g.noteOf(s), []byte(boot), 0o600) // With a full disk, down leaves the sysctl as it is.
	return true
}

// restoreDefault does nothing to a sysctl that the gateway has not changed in this boot.
func (g *Gateway) restoreDefault(s sysctl) error {
	changedIn, _ := os.ReadFile(g.noteOf(s))
	boot, err := netns.BootID()
	if err != nil || string(changedIn) != boot {
		return err
	}
	return errors.Join(os.WriteFile(s.path, []byte(s.byDefault), 0), os.Remove(g.noteOf(s)))
}

// restoreSysctls comes after the gateway's link has gone. Another WireGuard link still needs redirects to be off.
func (g *Gateway) restoreSysctls() error {
	links, err := netlink.LinkList()
	hasWireGuard := slices.ContainsFunc(links, func(link netlink.Link) bool { return link.Type() == "wireguard" })
	if err == nil && !hasWireGuard {
		err = g.restoreDefault(sendRedirects)
	}
	return errors.Join(err, g.restoreDefault(liberalConntrack))
}

// acceptGaps has conntrack take the packets of a connection that has gone on through another replica meanwhile.
// They are outside the window that it knows. The table must have loaded conntrack.
func (g *Gateway) acceptGaps() error {
	if !g.hasProfile(func(p config.Profile) bool { return p.RequiresSource }) {
		return nil
	}
	isStrict := g.noteDefault(liberalConntrack)
	if !isStrict {
		return nil
	}
	if err := os.WriteFile(liberalConntrack.path, []byte("1"), 0); err != nil {
		return fmt.Errorf("cannot set net.netfilter.nf_conntrack_tcp_be_liberal to 1: %w", err)
	}
	return nil
}
