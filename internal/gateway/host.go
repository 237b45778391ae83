package gateway

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

// This file holds what the gateway needs of its machine.

func (g *Gateway) hasProfile(matches func(config.Profile) bool) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(g.Profiles)), matches)
}

const (
	liberalSysctl = "/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal"
	// liberalFile has the id of the boot in which the gateway has turned that on.
	liberalFile = "conntrack-liberal"
)

// acceptGaps has conntrack take the packets of a connection that has gone on through another replica meanwhile.
// They are outside the window that it knows.
func (g *Gateway) acceptGaps() error {
	hasReplicas := g.hasProfile(func(p config.Profile) bool { return p.RequiresSource })
	value, _ := os.ReadFile(liberalSysctl) // The table has loaded conntrack.
	if !hasReplicas || string(value) != "0\n" {
		return nil
	}
	if err := os.WriteFile(liberalSysctl, []byte("1"), 0); err != nil {
		return fmt.Errorf("cannot set net.netfilter.nf_conntrack_tcp_be_liberal to 1: %w", err)
	}
	boot, _ := netns.BootID()
	_ = os.WriteFile(filepath.Join(g.StateDir, liberalFile), []byte(boot), 0o600) // With a full disk, down leaves the sysctl on.
	return nil
}

// refuseGaps undoes [Gateway.acceptGaps].
func (g *Gateway) refuseGaps() error {
	path := filepath.Join(g.StateDir, liberalFile)
	changedIn, _ := os.ReadFile(path)
	boot, err := netns.BootID()
	if err != nil || string(changedIn) != boot {
		return err
	}
	return errors.Join(os.WriteFile(liberalSysctl, []byte("0"), 0), os.Remove(path))
}

// warnOfHost logs the configuration's warnings, and says where the machine will not do what that expects.
func (g *Gateway) warnOfHost() {
	for _, warning := range g.Warnings(time.Now()) {
		g.log.Warn(warning)
	}
	for _, c := range firewall.DroppingChains() {
		g.log.Warn("a forward chain drops what it does not know, as Docker's and ufw's do: "+
			"accept what comes in and goes out by the link there",
			"table", c.Table.Name, "chain", c.Name, "link", g.Link)
	}
	// The machine's own address is the one by which it would reach the world. Nothing is sent.
	var own []netip.Addr
	for _, world := range []string{"198.51.100.255", "2001:db8::"} {
		if routes, _ := netlink.RouteGet(net.ParseIP(world)); len(routes) > 0 {
			addr, _ := netipx.FromStdIP(routes[0].Src)
			own = append(own, addr)
		}
	}
	masquerades := g.hasProfile(func(p config.Profile) bool { return len(p.Sources) == 0 && p.Via == "" })
	for name, p := range g.Profiles {
		for _, source := range p.Sources {
			isLocal := firewall.IsLocal(source)
			if !isLocal && !p.RequiresSource {
				g.log.Warn("a source is not an address of this machine, so replies come only if it is routed here: "+
					"add it with ip address add", "profile", name, "source", source)
			} else if isLocal && masquerades && slices.Contains(own, source) {
				g.log.Warn("a source is the machine's default address, which the profiles without a source use too: give each profile a source",
					"profile", name, "source", source)
			}
		}
	}
}
