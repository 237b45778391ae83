package gateway

import (
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

// This file holds what the gateway needs of its machine.

func (g *Gateway) hasProfile(matches func(config.Profile) bool) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(g.Profiles)), matches)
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
				g.log.Warn("a source is the machine's default address, which the profiles without a source use too: "+
					"give each profile a source", "profile", name, "source", source)
			}
		}
	}
}
