package resolve

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	parallelQueries = 16
	// lookUpPause follows a resolver's failure.
	lookUpPause = 250 * time.Millisecond
)

// awaitHosts is lookUpHosts for ADD, which may come before the node's resolver works. It tries again until ctx ends.
func awaitHosts(ctx context.Context, server *spec.Server) (spec.Hosts, error) {
	var failure error
	// Retry's own error would be the context's, and the resolver's says more.
	hosts, _ := backoff.Retry(ctx, func() (hosts spec.Hosts, _ error) {
		hosts, failure = lookUpHosts(ctx, server)
		if failure != nil && fault.CodeOf(failure) != fault.TryAgain {
			return nil, backoff.Permanent(failure)
		}
		return hosts, failure
	}, backoff.WithBackOff(backoff.NewConstantBackOff(lookUpPause)))
	return hosts, failure
}

// lookUpHosts asks on the node, because the workload cannot reach a resolver yet.
func lookUpHosts(ctx context.Context, server *spec.Server) (spec.Hosts, error) {
	found := make([][]netip.Addr, len(server.Peers))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelQueries)
	for i, peer := range server.Peers {
		if peer.Host != "" {
			group.Go(func() (err error) { found[i], err = lookUpHost(ctx, peer.Host); return err })
		}
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	hosts := spec.Hosts{}
	for i, peer := range server.Peers {
		hosts[peer.Host] = found[i]
	}
	return hosts, nil
}

func lookUpHost(ctx context.Context, host string) ([]netip.Addr, error) {
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	dns, ok := errors.AsType[*net.DNSError](err)
	if ok && dns.IsNotFound {
		return nil, fault.New(fault.Unusable, "Endpoint: the name %q has no address: correct it", host)
	}
	if err != nil {
		return nil, fault.New(fault.TryAgain, "Endpoint: the node's resolver did not answer: check it, and try again: %w", err)
	}
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}
	// Stable, so that a provider's round robin still spreads the load.
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	return addrs, nil
}
