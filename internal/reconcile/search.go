package reconcile

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file has the picker's handshake probes. They run beside the live tunnel, and change neither it nor the record.

const (
	// probeTimeout is above the round trip of any path on which a tunnel is of use.
	probeTimeout = 1500 * time.Millisecond
	// addressesPerServer is how many of a name's addresses get a handshake probe.
	addressesPerServer = 4
	// turnWait is how long an ADD with order=fastest waits for others with the same secret.
	turnWait = 5 * time.Second
)

// A Candidate is another server, or another address of the present one, that has answered a handshake probe.
type Candidate struct {
	Wanted
	RoundTrip time.Duration
	// Release unlocks its key claim, so that other workloads can try that server. It may be called twice.
	Release func()
}

// Search returns a server that answers and could be applied. It returns nil if there is none, or if ctx ends.
// round counts the searches before it in this outage. It does not need the attachment's lock.
func (a *Attachment) Search(ctx context.Context, offer Offer, round int) *Candidate {
	p := a.newPicker(a.usable(offer), a.begin().tunnel(), a.Record.Status.Tried)
	return p.search(ctx, round)
}

func (p *picker) search(ctx context.Context, round int) *Candidate {
	p.blackholed = p.Record.Status.Blackholed
	for i, servers := range p.round(round) {
		pace := firstToAnswer
		switch {
		case rank(i) == rankBlackholed:
		case p.spec.Order == spec.OrderFastest:
			pace = shortestRoundTrip
		case p.spec.Order == spec.OrderListed || p.IsInTurn:
			pace = earliestOf(servers)
		}
		if best := race(ctx, pace, servers, p.probeServer, p.canApply); best != nil {
			return best
		}
	}
	return nil
}

// selectFastest replaces the server that a first ADD has selected before it had an interface. If none answers, that one stays.
func (a *Attachment) selectFastest(ctx context.Context, offer Offer) (Offer, error) {
	proposal := offer.Proposal
	if proposal == nil || proposal.Spec.Order != spec.OrderFastest || len(proposal.Spec.Servers) == 1 || a.begin().tunnel() != nil {
		return offer, nil
	}
	if err := a.Protect(offer.Wanted); err != nil {
		return offer, err
	}
	p := a.newPicker(offer, nil, nil)
	p.from = a.Record.Pending.Tunnel
	// Replicas take turns. Side by side, each would find some of the claims locked, and so miss the fastest server.
	turnCtx, cancel := context.WithTimeout(ctx, turnWait)
	defer cancel()
	if turn, err := a.Dir.LockClaim(turnCtx, spec.KeyClaim{Key: p.spec.Servers[0].PublicKey}, a.Record.Key); err == nil {
		defer turn.Close()
	}
	free := slices.DeleteFunc(p.inOrder(), func(server spec.Server) bool { return a.isHeld(&server) })
	ctx, cancel = context.WithTimeout(ctx, 2*probeTimeout)
	defer cancel()
	best := race(ctx, shortestRoundTrip, spread(free, 0), p.probeServer, p.canApply)
	if best == nil {
		return offer, nil
	}
	defer best.Release()
	offer.Wanted = best.Wanted
	return offer, a.recordClaim(best.server())
}

func (p *picker) canApply(c *Candidate) bool { return p.canPlan(c.Wanted) == nil }

// probeServer locks a server's key claim for as long as it probes. A candidate keeps the lock.
func (p *picker) probeServer(ctx context.Context, server spec.Server) *Candidate {
	// Its enrolment could take the lease from the live tunnel.
	if isSameGateway(&server, p.from.Server()) && server.Name != p.from.Choices.Server && p.Record.Status.NotEnrolled == "" {
		return nil
	}
	claimCtx, cancel := context.WithTimeout(ctx, claimWait)
	defer cancel()
	unlock, err := p.lockClaim(claimCtx, &server)
	if err != nil {
		return nil
	}
	candidate := p.probeAddresses(ctx, server)
	if candidate == nil {
		unlock()
		return nil
	}
	candidate.Release = unlock
	return candidate
}

// probeAddresses completes a server, and returns the first address that answers, of its first peer with an endpoint.
func (p *picker) probeAddresses(ctx context.Context, server spec.Server) *Candidate {
	hosts, err := p.offer.LookUp(ctx, &server)
	if err != nil {
		return nil
	}
	offer := p.offer.at(server.Name, hosts)
	if server.CanEnrol() && server.Name != p.from.Choices.Server {
		server, err = p.grant(ctx, offer, server)
		if err != nil {
			return nil
		}
		offer.Proposal = withServer(offer.Proposal, server)
	}
	first := slices.IndexFunc(server.Peers, func(peer spec.Peer) bool { return peer.Host != "" })
	if first < 0 {
		return nil
	}
	peer := server.Peers[first]
	addrs := hosts[peer.Host]
	if server.Name == p.present {
		addrs = p.addresses(addrs)
	}
	keys := probe.Keys{
		Private: keyOf(server.PrivateKey.Reveal()), Peer: keyOf(peer.PublicKey), Preshared: keyOf(peer.PresharedKey.Reveal()),
	}
	try := func(ctx context.Context, addr netip.Addr) *Candidate {
		if checkEndpoint(p.spec, &server, addr) != nil {
			return nil
		}
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		roundTrip, err := p.Datapath.ProbeHandshake(ctx, netip.AddrPortFrom(addr, peer.Port), keys)
		if err != nil {
			p.Log.Debug("a handshake probe has failed", "server", server.Name, "address", addr, "error", err)
			return nil
		}
		chosen := maps.Clone(hosts)
		chosen[peer.Host] = []netip.Addr{addr}
		return &Candidate{Wanted: offer.at(server.Name, chosen).Wanted, RoundTrip: roundTrip, Release: func() {}}
	}
	return race(ctx, firstToAnswer, addrs[:min(len(addrs), addressesPerServer)], try, func(*Candidate) bool { return true })
}

// keyOf returns zeros for a key that is not given.
func keyOf(text string) [32]byte {
	key, _ := wgtypes.ParseKey(text)
	return key
}

// A pace says how long each try of a race runs before the next starts, and for how long after the first answer a better one counts.
type pace struct {
	headStart, grace time.Duration
	// isBetter is nil where the first answer wins.
	isBetter func(c, than *Candidate) bool
}

var (
	// With a head start, the order decides among servers that answer, and few others hear of the search.
	firstToAnswer = pace{headStart: 20 * time.Millisecond}
	// The grace is for a probe that has had to wait for its look-up. It also keeps the tunnel's own handshake from
	// following the probe so closely that the server would ignore it.
	shortestRoundTrip = pace{grace: 150 * time.Millisecond, isBetter: func(c, than *Candidate) bool { return c.RoundTrip < than.RoundTrip }}
)

// earliestOf prefers the server that comes first in a list. The grace is for one that is far away.
func earliestOf(servers []spec.Server) pace {
	place := func(c *Candidate) int {
		return slices.IndexFunc(servers, func(server spec.Server) bool { return server.Name == c.server().Name })
	}
	isBetter := func(c, than *Candidate) bool { return place(c) < place(than) }
	return pace{headStart: firstToAnswer.headStart, grace: 400 * time.Millisecond, isBetter: isBetter}
}

// race tries the targets side by side, and returns the best candidate that is accepted. It returns nil if there is none, or if
// ctx ends. By then every try has ended, and every other candidate has been released.
func race[T any](
	ctx context.Context, pace pace, targets []T, try func(context.Context, T) *Candidate, accept func(*Candidate) bool,
) *Candidate {
	tries, stop := context.WithCancel(ctx)
	defer stop()
	results := make(chan *Candidate)
	var best *Candidate
	for running := 0; ; {
		var headStart <-chan time.Time
		if len(targets) > 0 && best == nil && ctx.Err() == nil {
			target := targets[0]
			targets = targets[1:]
			running++
			go func() { results <- try(tries, target) }()
			headStart = time.After(pace.headStart)
		}
		if running == 0 {
			break
		}
		select {
		case <-headStart:
		case c := <-results:
			running--
			switch {
			case c == nil:
			case best == nil && accept(c):
				best = c
				time.AfterFunc(pace.grace, stop)
			case best != nil && pace.isBetter != nil && pace.isBetter(c, best) && accept(c):
				best.Release()
				best = c
			default:
				c.Release()
			}
		}
	}
	if best == nil {
		return nil
	}
	<-tries.Done()
	if ctx.Err() != nil {
		best.Release()
		return nil
	}
	return best
}
