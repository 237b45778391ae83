package gateway

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/gateway/via"
)

// This file keeps the tunnels of the profiles that have via. Making one may take seconds, so that holds no lock.

func (g *Gateway) keepExits(ctx context.Context) {
	addresses := addressChanges(ctx)
	var last fault.Last
	problems := map[string]string{}
	for ticks := time.Tick(tick); ; {
		replaced := g.admission.Load().replaced
		statuses, err := g.tunnels.Hold(ctx, g.wantedExits())
		if ctx.Err() != nil {
			return
		}
		if last.IsNew(err) {
			g.log.Error(fault.Message(err))
		}
		g.reportExits(statuses, problems)
		g.setExits(statuses)
		select {
		case <-ctx.Done():
			return
		case <-addresses:
		case <-replaced:
		case <-ticks:
		}
	}
}

// wantedExits leaves out those that another replica holds. The provider would answer only one of the two.
func (g *Gateway) wantedExits() (secrets []string) {
	c := g.admission.Load().Config
	if len(c.Exits) == 0 {
		return nil
	}
	present := machineAddresses()
	for _, p := range c.Profiles {
		if p.Via != "" && c.HasAddressesOf(p, present) {
			secrets = append(secrets, p.Via)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(secrets)))
}

// reportExits logs each problem that is not the last one of its tunnel.
func (g *Gateway) reportExits(statuses map[string]via.Status, last map[string]string) {
	for secret, s := range statuses {
		problem := fault.Message(s.Problem)
		switch problem {
		case last[secret]:
		case "":
			g.log.Info("a tunnel works again", "via", secret)
		default:
			g.log.Warn("a tunnel is down, so its profiles' traffic is dropped", "via", secret, "why", problem)
		}
		last[secret] = problem
	}
}

// setExits has the workloads enrol again if a provider's DNS servers or families have changed, as they may at a failover.
func (g *Gateway) setExits(statuses map[string]via.Status) {
	g.mu.Lock()
	defer g.mu.Unlock()
	isSame := maps.EqualFunc(g.exits, statuses, func(a, b via.Status) bool {
		return slices.Equal(a.DNS, b.DNS) && slices.Equal(a.Families, b.Families)
	})
	g.exits = statuses
	if isSame {
		return
	}
	g.version.Revision = newVersion()
	g.publishAdmission()
	g.findUnserved()
	_, _ = g.restore(true) // The next tick reports a failure.
}

func (g *Gateway) exitLinks() (links []routing.Exit) {
	for _, secret := range g.Exits {
		links = append(links, routing.Exit(via.LinkOf(g.Link, secret)))
	}
	return links
}

// dnsOf returns a profile's DNS servers. One with via has the provider's, so that no name leaves in clear.
func (g *Gateway) dnsOf(p config.Profile) []netip.Addr {
	if p.Via != "" {
		return g.exits[p.Via].DNS
	}
	return g.DNS
}

// givesAddress reports whether a profile's workloads get an address in that family.
func (g *Gateway) givesAddress(p config.Profile, address netip.Prefix) bool {
	if p.Via != "" {
		return slices.ContainsFunc(g.exits[p.Via].Families, address.Overlaps)
	}
	return p.Carries(address.Addr())
}
