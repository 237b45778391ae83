package plan

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

const parallelQueries = 16

// resolve looks up the peers' names on the node: the workload cannot reach a resolver yet.
func (t *Tunnel) resolve(ctx context.Context, peers []wgconf.Peer) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelQueries)
	for i, from := range peers {
		if from.Endpoint.Host == "" {
			continue
		}
		group.Go(func() error {
			addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", from.Endpoint.Host)
			if dns, ok := errors.AsType[*net.DNSError](err); ok && dns.IsNotFound {
				return fault.New(fault.Unusable, "Endpoint: the name %q has no address: correct it", from.Endpoint.Host)
			} else if err != nil {
				return fault.New(fault.TryAgain, "Endpoint: the node's resolver did not answer: check it, or raise timeout: %w", err)
			}
			peer := &t.Peers[i]
			for _, addr := range addrs {
				peer.candidates = append(peer.candidates, netip.AddrPortFrom(addr.Unmap(), from.Endpoint.Port))
			}
			// Stable, so that a provider's round robin still spreads the load.
			slices.SortStableFunc(peer.candidates, func(a, b netip.AddrPort) int { return a.Addr().BitLen() - b.Addr().BitLen() })
			peer.Endpoint = peer.candidates[0]
			return nil
		})
	}
	return group.Wait()
}

// ChooseEndpoints picks among the addresses of each peer's name: the one that is in use in
// previous, which may be nil, or else the first that the workload has a route to. A peer without
// an endpoint keeps the one that is in use. It reports whether a choice changed.
func (t *Tunnel) ChooseEndpoints(previous *Tunnel, reachable func(netip.Addr) bool) (changed bool) {
	inUse := map[string]netip.AddrPort{}
	if previous != nil {
		for _, peer := range previous.Peers {
			inUse[peer.PublicKey] = peer.CalledAt()
		}
	}
	for i, peer := range t.Peers {
		if !peer.Endpoint.IsValid() {
			t.Peers[i].LastEndpoint = inUse[peer.PublicKey]
			changed = changed || t.Peers[i].LastEndpoint != peer.LastEndpoint
		}
		if len(peer.candidates) < 2 {
			continue
		}
		choice := slices.Index(peer.candidates, inUse[peer.PublicKey])
		if choice < 0 {
			choice = max(0, slices.IndexFunc(peer.candidates, func(c netip.AddrPort) bool { return reachable(c.Addr()) }))
		}
		t.Peers[i].Endpoint = peer.candidates[choice]
		changed = changed || peer.Endpoint != peer.candidates[choice]
	}
	return changed
}
