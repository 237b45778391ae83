package reconcile

import (
	"context"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file finds the server with the shortest round trip, for order=fastest.

const (
	// fastestOf is how many servers get a trial at once.
	fastestOf = 16
	// lateStart is for a trial that has had to wait for its look-up. It also keeps the tunnel's own handshake from
	// following the trial so closely that the server would ignore it.
	lateStart = 150 * time.Millisecond
)

// spread takes a round's servers from all over the list, in which those of one place stand together.
func spread(servers []spec.Server, round int) (some []spec.Server) {
	stride := max(1, (len(servers)+fastestOf-1)/fastestOf)
	for i := round % stride; i < len(servers); i += stride {
		some = append(some, servers[i])
	}
	return some
}

// quickest tries all servers at once, and returns the accepted find with the shortest round trip, or nil. It releases the others.
func quickest(ctx context.Context, servers []spec.Server, try func(context.Context, spec.Server) *Candidate, accept func(*Candidate) bool) *Candidate {
	var best *Candidate
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	finds := make(chan *Candidate)
	for _, server := range servers {
		go func() { finds <- try(ctx, server) }()
	}
	for range servers {
		switch find := <-finds; {
		case find == nil:
		case best != nil && find.RoundTrip >= best.RoundTrip || !accept(find):
			find.Release()
		case best == nil:
			best = find
			time.AfterFunc(lateStart, cancel)
		default:
			best.Release()
			best = find
		}
	}
	if best != nil {
		<-ctx.Done()
	}
	return best
}

// selectFastest replaces the server that a first ADD has selected before it had an interface. If none answers, that one stays.
func (a *Attachment) selectFastest(ctx context.Context, offer Offer) (Offer, error) {
	p := offer.Proposal
	if p == nil || p.Spec.Order != spec.OrderFastest || len(p.Spec.Servers) == 1 || a.begin().tunnel() != nil {
		return offer, nil
	}
	if err := a.Protect(offer.Wanted); err != nil {
		return offer, err
	}
	s := &search{Attachment: a, offer: offer, from: a.Record.Pending.Tunnel, reserved: new(Reservations)}
	lockCtx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	err := a.Dir.WithHandshakeProbes(lockCtx, func() error {
		neighbours := a.Dir.Neighbours(a.Record.Key)
		free := slices.DeleteFunc(slices.Clone(p.Spec.Servers), func(server spec.Server) bool {
			return neighbours.On(server.KeyClaim()) != nil
		})
		trials, cancel := context.WithTimeout(ctx, 2*trialTimeout)
		defer cancel()
		find := quickest(trials, spread(free, 0), s.tryServer, s.isApplicable)
		if find == nil {
			return nil
		}
		index, err := a.claimFreeSeat(ctx, []spec.Server{*find.Proposal.Spec.Server(find.Proposal.Server)})
		if index == 0 {
			offer.Wanted = find.Wanted
		}
		return err
	})
	return offer, err
}
