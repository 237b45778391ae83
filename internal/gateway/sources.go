package gateway

import (
	"context"
	"crypto/rand"
	"maps"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// This file has a gateway serve a profile only while it has that profile's source. Something else moves the addresses.

// findUnserved updates the unserved profiles, and reports whether they have changed.
func (g *Gateway) findUnserved() bool {
	present := machineAddresses()
	unserved := map[string]bool{}
	for name, p := range g.Profiles {
		lacksTunnel := g.serving && p.Via != "" && len(g.exits[p.Via].Families) == 0
		if lacksTunnel || !g.HasAddressesOf(p, present) {
			unserved[name] = true
		}
		switch {
		case unserved[name] && !g.unserved[name]:
			g.log.Info("standing by, since this machine lacks the profile's source or tunnel", "profile", name)
		case !unserved[name] && g.unserved[name]:
			g.log.Info("serving a profile, since this machine has got its source or tunnel", "profile", name)
		}
	}
	if maps.Equal(unserved, g.unserved) {
		return false
	}
	g.unserved = unserved
	g.version.Epoch = newVersion()
	g.publishAdmission()
	return true
}

// machineAddresses is empty if they cannot be listed.
func machineAddresses() map[netip.Addr]bool {
	present := map[netip.Addr]bool{}
	addresses, _ := netns.Own().Addresses(nil)
	for _, address := range addresses {
		addr, _ := netipx.FromStdIP(address.IP)
		present[addr] = true
	}
	return present
}

func newVersion() string { return rand.Text()[:13] }

// followSources gives the link just the peers of the profiles that are served. The next poll reports a failure.
func (g *Gateway) followSources() {
	if g.findUnserved() {
		_, _ = g.restore(true)
	}
}

// addressChanges gets a value when the machine's addresses have changed, until ctx ends. If the subscription fails, the ticks notice them.
func addressChanges(ctx context.Context) <-chan struct{} {
	updates := make(chan netlink.AddrUpdate)
	changes := make(chan struct{}, 1)
	if netlink.AddrSubscribe(updates, ctx.Done()) != nil {
		return nil
	}
	go func() {
		for range updates {
			select {
			case changes <- struct{}{}:
			default:
			}
		}
	}()
	return changes
}
