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

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

// This file holds what the gateway needs of its machine.

// enableForwarding turns IP forwarding on for each family that has a subnet.
func enableForwarding(subnets [2]netip.Prefix) (changed bool, err error) {
	for i, path := range []string{"/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv6/conf/all/forwarding"} {
		if !subnets[i].IsValid() || !sysctlIs(path, "0") {
			continue
		}
		if subnets[i].Addr().Is6() {
			err = errors.Join(err, keepAdvertisements())
		}
		changed = true
		err = errors.Join(err, os.WriteFile(path, []byte("1"), 0))
	}
	if err != nil {
		return changed, fmt.Errorf("cannot turn IP forwarding on: set net.ipv4.ip_forward and net.ipv6.conf.all.forwarding to 1: %w", err)
	}
	return changed, nil
}

// keepAdvertisements keeps the machine's default route: a router ignores advertisements unless accept_ra is 2.
func keepAdvertisements() (err error) {
	links, _ := filepath.Glob("/proc/sys/net/ipv6/conf/*/accept_ra")
	for _, link := range links {
		if sysctlIs(link, "1") {
			err = errors.Join(err, os.WriteFile(link, []byte("2"), 0))
		}
	}
	return err
}

func sysctlIs(path, value string) bool {
	text, _ := os.ReadFile(path)
	return string(text) == value+"\n"
}

func (g *Gateway) hasProfile(matches func(config.Profile) bool) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(g.Profiles)), matches)
}

// acceptGaps has conntrack take the packets of a connection that has gone on through another replica meanwhile.
// They are outside the window that it knows.
func (g *Gateway) acceptGaps() error {
	const path = "/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal"
	hasReplicas := g.hasProfile(func(p config.Profile) bool { return p.RequiresSource })
	// The table has loaded conntrack.
	if !hasReplicas || !sysctlIs(path, "0") {
		return nil
	}
	if err := os.WriteFile(path, []byte("1"), 0); err != nil {
		return fmt.Errorf("cannot set net.netfilter.nf_conntrack_tcp_be_liberal to 1: %w", err)
	}
	return nil
}

// warnOfHost says where the machine will not do what the configuration expects.
func (g *Gateway) warnOfHost() {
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
				g.log.Warn("a source is the machine's own, by which the profiles without one leave too: give each profile a source",
					"profile", name, "source", source)
			}
		}
	}
}
