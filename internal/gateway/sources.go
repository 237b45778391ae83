package gateway

import (
	"context"
	"crypto/rand"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// This file has a gateway serve a profile only while it has that profile's source. Something else moves the addresses.

// findUnserved updates the unserved profiles, and reports whether they have changed. If addresses cannot be listed, none counts as present.
func (g *Gateway) findUnserved() bool {
	present := map[netip.Addr]bool{}
	addresses, _ := netns.Own().Addresses(nil)
	for _, address := range addresses {
		addr, _ := netipx.FromStdIP(address.IP)
		present[addr] = true
	}
	unserved := map[string]bool{}
	for name, p := range g.Profiles {
		if p.RequiresSource && slices.ContainsFunc(p.Sources, func(source netip.Addr) bool { return !present[source] }) {
			unserved[name] = true
		}
		switch {
		case unserved[name] && !g.unserved[name]:
			g.log.Info("standing by, since this machine lacks the profile's source", "profile", name)
		case !unserved[name] && g.unserved[name]:
			g.log.Info("serving a profile, since this machine has got its source", "profile", name)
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
