package reconcile

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file takes a running tunnel to another server or address.

// maxBlackholed bounds the list in the record. A secret rarely has more servers.
const maxBlackholed = 32

// Path returns that of the running tunnel.
func (a *Attachment) Path() spec.Path { return a.begin().tunnel().Path() }

// usable returns an offer that a failover can start from. If the store has given none that can be applied,
// that is the record with the device's keys.
func (a *Attachment) usable(offer Offer) Offer {
	base := a.begin().base
	if offer.Proposal != nil {
		offer.Proposal = recall(offer.Proposal, base.Tunnel)
	}
	if offer.Proposal == nil || checkCutOff(base.Tunnel, offer.Wanted) != nil {
		offer.Wanted = unchanged(base)
	}
	return offer
}

// FailOver takes the tunnel one step on from a path, whether or not the next server answers.
// It does nothing if the tunnel has left that path.
func (a *Attachment) FailOver(ctx context.Context, offer Offer, leaves spec.Path, why string) error {
	if a.Path() != leaves {
		return nil
	}
	next, err := a.newPicker(a.usable(offer), a.tx.tunnel(), a.Record.Status.Tried).next(ctx)
	if err != nil {
		a.RollBack(ctx)
		return err
	}
	return a.switchTo(ctx, next.Wanted, next.tried, why)
}

// FailOverAmong takes a tunnel that may well work to another server, which has answered a handshake probe. why says what for.
func (a *Attachment) FailOverAmong(ctx context.Context, offer Offer, criteria Criteria, why string) error {
	// A server ignores a handshake that follows another of the same key within 20 ms.
	const mostRounds, afterProbe = 4, 50 * time.Millisecond
	p := a.newPicker(a.usable(offer), a.begin().tunnel(), a.Record.Status.Tried)
	p.Criteria = criteria
	for round := 0; round < mostRounds && round*serversPerRound < len(p.spec.Servers); round++ {
		if found := p.search(ctx, round); found != nil {
			defer found.Release()
			time.Sleep(afterProbe)
			return a.switchToCandidate(context.WithoutCancel(ctx), found, why, false)
		}
	}
	return fmt.Errorf("%w, or none that answers", ErrNoOtherServer)
}

// FailOverTo takes the tunnel to a candidate that has not been released. silence is how long its own server has failed.
func (a *Attachment) FailOverTo(ctx context.Context, to *Candidate, cause health.Cause, silence time.Duration) error {
	failed := "has been silent"
	switch cause {
	case health.ProbeFails:
		failed = "has failed the probe"
	case health.Rejected:
		failed = "has sent no authentic answer"
	}
	roundTrip := max(to.RoundTrip.Round(time.Millisecond), time.Millisecond)
	why := fmt.Sprintf("%s %s for %s, and %s has answered in %s",
		describeServer(a.begin().tunnel()), failed, silence.Round(100*time.Millisecond), to.server().Name, roundTrip)
	return a.switchToCandidate(ctx, to, why, cause == health.ProbeFails)
}

func (a *Attachment) switchToCandidate(ctx context.Context, to *Candidate, why string, leavesBlackhole bool) error {
	from := a.begin().tunnel()
	server := to.server()
	// Where keys may be shared, an ADD that finds no free server takes one that is in use, whoever has locked its claim.
	if a.isHeld(server) {
		return ErrNoOtherServer
	}
	var tried []netip.Addr
	if server.Name == from.Choices.Server {
		tried = lastOf(append(slices.Clone(a.Record.Status.Tried), addressesOf(from)...), maxTried)
	}
	if err := a.switchTo(ctx, to.Wanted, tried, why); err != nil {
		return err
	}
	// The engine would wait five seconds after its last handshake with that peer.
	if server.PublicKey == from.Server().PublicKey && sharesPeer(from, *server) {
		if err := a.ForceHandshake(); err != nil {
			return err
		}
	}
	return a.UpdateStatus(func(s *state.Status) {
		s.Blackholed = slices.DeleteFunc(slices.Clone(s.Blackholed), func(name string) bool {
			return name == server.Name || name == from.Choices.Server
		})
		if leavesBlackhole && server.Name != from.Choices.Server {
			s.Blackholed = lastOf(append(s.Blackholed, from.Choices.Server), maxBlackholed)
		}
	})
}

// switchTo commits a failover, and counts it.
func (a *Attachment) switchTo(ctx context.Context, wanted Wanted, tried []netip.Addr, why string) error {
	from := describeServer(a.tx.tunnel())
	if err := a.change(ctx, wanted); err != nil {
		a.RollBack(ctx)
		return err
	}
	to := describeServer(a.Record.Tunnel())
	a.Changes.Remark("moved to %s", to)
	return a.UpdateStatus(func(s *state.Status) {
		s.Failovers++
		s.LastFailover = state.Failover{At: time.Now(), From: from, To: to, Why: why}
		s.Tried = tried
		s.NotEnrolled = ""
	})
}

// sharesPeer reports whether a server has one of a tunnel's peers.
func sharesPeer(t *spec.Tunnel, server spec.Server) bool {
	return slices.ContainsFunc(server.Peers, func(peer spec.Peer) bool {
		_, found := findPeer(t.Server(), peer.PublicKey)
		return found
	})
}

func describeServer(t *spec.Tunnel) string {
	if endpoints := t.Endpoints(); len(endpoints) > 0 {
		return fmt.Sprintf("%s at %s", t.Choices.Server, endpoints[0])
	}
	return t.Choices.Server
}

func addressesOf(t *spec.Tunnel) (addrs []netip.Addr) {
	for _, endpoint := range t.Endpoints() {
		addrs = append(addrs, endpoint.Addr())
	}
	return addrs
}

func lastOf[T any](list []T, n int) []T { return list[max(0, len(list)-n):] }
