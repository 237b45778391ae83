package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file holds what follows from the routes to a tunnel's endpoints.

// reaches reports whether the tunnel's own datagrams have a route to addr. What the node masquerades needs one there too.
func (a *Attachment) reaches(addr netip.Addr) bool {
	return routing.RoutedInWorkload(a.NS, addr) && (len(a.Record.Masquerade) == 0 || routing.RoutedOnNode(addr))
}

// unrouted returns an endpoint to which there is no route, or zero.
func (a *Attachment) unrouted(t *spec.Tunnel) netip.AddrPort {
	for _, endpoint := range t.Called() {
		if !a.reaches(endpoint.Addr()) {
			return endpoint
		}
	}
	return netip.AddrPort{}
}

// fitMTU chooses the MTU where none was given, and warns of a given one that does not fit.
func (t *transition) fitMTU(to *spec.Tunnel) error {
	narrowest, fits := 0, spec.MaxMTU
	for _, endpoint := range to.Choices.Endpoints {
		if mtu := routing.MTUTo(t.NS, endpoint.Addr()); mtu > 0 {
			narrowest, fits = min(cmp.Or(narrowest, mtu), mtu), min(fits, mtu-spec.OverheadTo(endpoint.Addr()))
		}
	}
	if given := to.Server().MTU; given != 0 {
		if t.Add && given > fits {
			t.Log.Warn(fmt.Sprintf("the MTU %d does not fit the route to the endpoint, so large packets are fragmented: leave the MTU out, or lower it to %d", given, fits))
		}
		return nil
	}
	underlay, err := t.NS.Link(t.Record.IfName)
	if underlay == nil {
		return errors.Join(fmt.Errorf("there is no interface %s for the tunnel to run over", t.Record.IfName), err)
	}
	// Fragments are the lesser evil beside the loss of IPv6 to a narrow spot further on.
	least := spec.MinMTU
	if underlay.Attrs().MTU-spec.Overhead >= spec.MinIPv6MTU && slices.ContainsFunc(to.Server().Addresses, spec.AllIPv6.Overlaps) {
		least = spec.MinIPv6MTU
	}
	to.Choices.MTU = max(least, min(cmp.Or(narrowest, underlay.Attrs().MTU)-spec.Overhead, spec.MaxMTU))
	lowerToPath(to)
	return nil
}

// lowerToPath applies what a probe has found, unless the MTU was given or the tunnel would lose all its addresses.
func lowerToPath(t *spec.Tunnel) {
	hasIPv4 := slices.ContainsFunc(t.Server().Addresses, spec.AllIPv4.Overlaps)
	if found := t.Choices.PathMTU; found != 0 && t.Server().MTU == 0 && (hasIPv4 || found >= spec.MinIPv6MTU) {
		t.Choices.MTU = min(t.Choices.MTU, found)
	}
}

// Resolvers returns those of the applied tunnel's DNS servers that its link can reach.
func (a *Attachment) Resolvers() []netip.Addr { return a.resolvers(a.Record.Applied) }

func (a *Attachment) resolvers(t *spec.Tunnel) []netip.Addr {
	if servers := t.Server().DNS; !slices.ContainsFunc(servers, netip.Addr.Is6) || !a.link(t).LostIPv6() {
		return servers
	}
	return slices.DeleteFunc(slices.Clone(t.Server().DNS), netip.Addr.Is6)
}

// warnOfLimits tells an ADD what the tunnel will not do in this namespace.
func (t *transition) warnOfLimits() {
	if t.link(t.to).LostIPv6() {
		t.Log.Warn("the tunnel carries only IPv4: IPv6 is disabled in the namespace, or the MTU is below 1280")
	}
	if len(t.to.Server().DNS) > 0 && len(t.resolvers(t.to)) == 0 {
		t.Log.Warn("the secret has only IPv6 DNS servers, so no name will resolve: add an IPv4 server, or set dns to keep")
	}
	if t.to.Spec.NeedsAgent() && !t.Dir.HasAgent() {
		t.Log.Warn("no agent runs on this node, so there is no failover, probe, status port or forwarded port: systemctl enable --now keybridge-agent")
	}
	if endpoint := t.unrouted(t.to); endpoint.IsValid() {
		t.Log.Warn("there is no route to the tunnel's endpoint, so it will not answer: use an Endpoint in an address family that the network has", "endpoint", endpoint)
	}
}

// NotePathMTU keeps what a probe at one MTU has found. It lowers an MTU that nobody gave.
func (a *Attachment) NotePathMTU(ctx context.Context, probed, passed int) error {
	if passed == probed && a.Record.Pending == nil {
		a.Record.Applied.Choices.ProbedMTU = probed
		return a.Entry.Save(a.Record)
	}
	return a.Adjust(ctx, func(t *spec.Tunnel) {
		if t.Choices.ProbedMTU = probed; passed == probed {
			return
		}
		t.Choices.PathMTU = passed
		lowerToPath(t)
		a.Log.Warn("the tunnel's path loses large packets", "largest", passed, "mtu", t.Choices.MTU)
	})
}
