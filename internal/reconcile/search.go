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

// This file finds a server that answers, beside the live tunnel. It needs no lock, and changes neither the record nor the tunnel.

const (
	// One search tries so many servers, and so many addresses of each. The next search goes on with the others.
	searchWindow, trialAddresses = 32, 4
	// Each trial gets a head start on the next, so the first server that answers wins, and few others hear of the search.
	headStart = 20 * time.Millisecond
	// trialTimeout is above the round trip of any path on which a tunnel is of use.
	trialTimeout = 1500 * time.Millisecond
)

// A Candidate is another server, or another address of the present one, that has answered a trial handshake.
type Candidate struct {
	Wanted
	RoundTrip time.Duration
	// Release lets other searches try its key again. It may be called twice.
	Release func()
}

// A search is one run of [Attachment.Search].
type search struct {
	*Attachment
	offer Offer
	from  *spec.Tunnel
	// present names the server whose address in use is not tried. It is empty before the tunnel runs.
	present  string
	reserved *Reservations
}

// Search returns the first server that answers and could be applied, or nil. round counts the searches before it in this outage.
func (a *Attachment) Search(ctx context.Context, offer Offer, reserved *Reservations, round int) *Candidate {
	s := &search{Attachment: a, offer: a.usable(offer), from: a.tx.tunnel(), reserved: reserved}
	s.present = s.from.Choices.Server
	wanted := s.offer.Proposal.Spec
	others := serversAfter(wanted, s.present)
	pick := race[spec.Server]
	if wanted.Order == spec.OrderFastest {
		others = spread(others, round)
		pick = quickest
	} else {
		others = window(others, round)
	}
	var fresh, shared, mute []spec.Server
	present := wanted.Server(s.present)
	if present != nil && present.HasKey() && needsResolver(*present) {
		fresh = append(fresh, *present)
	}
	wasLeft := a.Record.Status.Blackholed
	neighbours := a.Dir.Neighbours(a.Record.Key)
	for _, server := range others {
		switch {
		case slices.Contains(wasLeft, server.Name):
			mute = append(mute, server)
		case server.PublicKey != s.from.Server().PublicKey && neighbours.Have(server.PublicKey):
			shared = append(shared, server)
		default:
			fresh = append(fresh, server)
		}
	}
	for _, servers := range [][]spec.Server{fresh, shared} {
		if find := pick(ctx, servers, s.tryServer, s.isApplicable); find != nil {
			return find
		}
	}
	slices.SortFunc(mute, func(a, b spec.Server) int { return slices.Index(wasLeft, a.Name) - slices.Index(wasLeft, b.Name) })
	return race(ctx, mute, s.tryServer, s.isApplicable)
}

// window returns the servers that are due in a round.
func window(servers []spec.Server, round int) []spec.Server {
	windows := slices.Collect(slices.Chunk(servers, searchWindow))
	if len(windows) == 0 {
		return nil
	}
	return windows[round%len(windows)]
}

func (s *search) isApplicable(find *Candidate) bool { return s.canPlan(find.Wanted) == nil }

// race starts a try for each candidate in turn, and returns the first find that is accepted, or nil. It releases the others.
func race[T any](ctx context.Context, candidates []T, try func(context.Context, T) *Candidate, accept func(*Candidate) bool) (winner *Candidate) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	finds := make(chan *Candidate)
	running := 0
	for running > 0 || len(candidates) > 0 && ctx.Err() == nil {
		var next <-chan time.Time
		if len(candidates) > 0 && ctx.Err() == nil {
			candidate := candidates[0]
			candidates = candidates[1:]
			running++
			go func() { finds <- try(ctx, candidate) }()
			next = time.After(headStart)
		}
		select {
		case <-next:
		case find := <-finds:
			running--
			switch {
			case find == nil:
			case winner == nil && accept(find):
				winner = find
				cancel()
			default:
				find.Release()
			}
		}
	}
	return winner
}

// tryServer completes a server, and tries its addresses.
func (s *search) tryServer(ctx context.Context, server spec.Server) *Candidate {
	// Its enrolment could take the lease from the live tunnel.
	if isSameGateway(&server, s.from.Server()) && server.Name != s.from.Choices.Server && s.Record.Status.NotEnrolled == "" {
		return nil
	}
	release := s.reserve(ctx, server)
	if release == nil {
		return nil
	}
	find := s.tryReserved(ctx, server)
	if find == nil {
		release()
		return nil
	}
	find.Release = release
	return find
}

func (s *search) tryReserved(ctx context.Context, server spec.Server) *Candidate {
	hosts, err := s.offer.LookUp(ctx, &server)
	if err != nil {
		return nil
	}
	offer := s.offer.at(server.Name, hosts)
	if server.CanEnrol() && server.Name != s.from.Choices.Server {
		server, err = s.grant(ctx, offer, server)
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
	keys := probe.Keys{
		Private: keyOf(server.PrivateKey.Reveal()), Peer: keyOf(peer.PublicKey), Preshared: keyOf(peer.PresharedKey.Reveal()),
	}
	try := func(ctx context.Context, addr netip.Addr) *Candidate {
		roundTrip, err := s.trial(ctx, netip.AddrPortFrom(addr, peer.Port), keys)
		if err != nil {
			return nil
		}
		at := offer.at(server.Name, withHost(hosts, peer.Host, addr))
		return &Candidate{Wanted: at.Wanted, RoundTrip: roundTrip, Release: func() {}}
	}
	return race(ctx, s.otherAddresses(server, peer, hosts), try, func(*Candidate) bool { return true })
}

// otherAddresses leaves out the one in use, and puts those last that have been left already.
func (s *search) otherAddresses(server spec.Server, peer spec.Peer, hosts spec.Hosts) []netip.Addr {
	var fresh, left []netip.Addr
	for _, addr := range hosts[peer.Host] {
		switch {
		case server.Name != s.present:
			fresh = append(fresh, addr)
		case addr == s.from.Choices.Endpoints[peer.PublicKey].Addr():
		case slices.Contains(s.Record.Status.Tried, addr):
			left = append(left, addr)
		default:
			fresh = append(fresh, addr)
		}
	}
	all := slices.Concat(fresh, left)
	return all[:min(len(all), trialAddresses)]
}

func withHost(hosts spec.Hosts, host string, addr netip.Addr) spec.Hosts {
	out := maps.Clone(hosts)
	out[host] = []netip.Addr{addr}
	return out
}

// keyOf returns zeros for a key that is not given.
func keyOf(text string) [32]byte {
	key, _ := wgtypes.ParseKey(text)
	return key
}

func (s *search) trial(ctx context.Context, to netip.AddrPort, keys probe.Keys) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	return s.Datapath.ProbeHandshake(ctx, to, keys)
}
