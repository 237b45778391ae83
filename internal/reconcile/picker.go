package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// maxTried keeps a name that has new addresses at every look-up from holding the tunnel for good.
const maxTried = 16

// ErrNoOtherServer is the error of a failover that has nowhere to go.
var ErrNoOtherServer = errors.New("the secret has no other server, or the others' keys are in use or cannot be read")

// A picker tries the servers of an offer in the order of its ranking. Its handshake probes are in search.go.
type picker struct {
	*Attachment
	ranking
	offer Offer
	// from is the tunnel that gets another server. It may be nil.
	from *spec.Tunnel
}

func (a *Attachment) newPicker(offer Offer, from *spec.Tunnel, tried []netip.Addr) *picker {
	r := ranking{spec: offer.Proposal.Spec, tried: tried, isShared: a.sharedKeys()}
	if from != nil {
		r.present = from.Choices.Server
		r.inUse = addressesOf(from)
	}
	return &picker{a, r, offer, from}
}

// Select completes the server in use, or else the first whose key is free. If a ticket's enrolment fails, the offer
// that it returns beside the error has what that ticket was last granted.
func (a *Attachment) Select(ctx context.Context, offer Offer) (Offer, error) {
	if offer.Proposal == nil || offer.Proposal.Spec.IsMember() {
		return offer, nil
	}
	from := a.begin().tunnel()
	offer.Proposal = recall(offer.Proposal, from)
	p := a.newPicker(offer, nil, nil)
	if from != nil {
		// The file in use may be half written, which is no reason to leave its server.
		if err := offer.Proposal.Unusable[from.Choices.Server]; err != nil {
			return offer, err
		}
		kept := successor(from, p.spec)
		if kept != nil && (kept.KeyClaim() == from.Server().KeyClaim() || p.spec.AllowsSharedKey) {
			return p.complete(ctx, kept)
		}
		if kept != nil {
			if selected, err := p.take(ctx, kept); !errors.Is(err, ErrNoOtherServer) {
				return selected, err
			}
		}
	}
	return p.awaitFree(ctx)
}

// awaitFree selects the first server whose key is free, and waits for one if there is none.
func (p *picker) awaitFree(ctx context.Context) (Offer, error) {
	const pause = 50 * time.Millisecond
	server := &p.inOrder()[0]
	for deadline := time.Now().Add(p.offer.KeyWait); ; time.Sleep(pause) {
		selected, err := p.selectFree(ctx)
		switch {
		case !errors.Is(err, ErrNoOtherServer):
			return selected, err
		case p.spec.AllowsSharedKey:
			return p.complete(ctx, server) // The commit records the claim.
		case ctx.Err() != nil || !time.Now().Before(deadline):
			return p.offer, p.refuseKey(server)
		}
	}
}

func (p *picker) selectFree(ctx context.Context) (Offer, error) {
	if len(p.spec.Servers) == 1 {
		return p.take(ctx, &p.spec.Servers[0])
	}
	// There may be no interface yet, so the namespace cannot be asked whether a server would work.
	return p.first(ctx, func(Wanted) error { return nil })
}

// take claims and completes one server. It returns [ErrNoOtherServer] if the key is in use there.
func (p *picker) take(ctx context.Context, server *spec.Server) (Offer, error) {
	claimCtx, cancel := context.WithTimeout(ctx, claimWait)
	defer cancel()
	err := p.claim(claimCtx, server)
	if errors.Is(err, errKeyInUse) {
		return p.offer, ErrNoOtherServer
	}
	if err != nil {
		return p.offer, err
	}
	return p.complete(ctx, server)
}

// successor returns the server of s that a tunnel is on, by its name or else by its keys, or nil.
func successor(from *spec.Tunnel, s *spec.Spec) *spec.Server {
	if kept := s.Server(from.Choices.Server); kept != nil {
		return kept
	}
	for i := range s.Servers {
		if s.Servers[i].KeyClaim() == from.Server().KeyClaim() {
			return &s.Servers[i]
		}
	}
	return nil
}

// complete selects a server, looks it up, and enrols it if it is a ticket.
func (p *picker) complete(ctx context.Context, server *spec.Server) (Offer, error) {
	hosts, err := p.offer.lookUp(ctx, server)
	if err != nil {
		return p.offer, err
	}
	return p.enrol(ctx, p.offer.at(server.Name, hosts))
}

// first claims and completes the first server that is free and passes check. If none does, it returns the first one's error.
func (p *picker) first(ctx context.Context, check func(Wanted) error) (Offer, error) {
	claimCtx, cancel := context.WithTimeout(ctx, claimWait)
	defer cancel()
	var firstErr error
	resolverIsDown := false
	for server := range p.servers() {
		if resolverIsDown && needsResolver(server) {
			continue
		}
		err := p.claim(claimCtx, &server)
		if errors.Is(err, errKeyInUse) {
			continue
		}
		if err != nil {
			return p.offer, err
		}
		selected, err := p.complete(ctx, &server)
		if err == nil {
			err = check(selected.Wanted)
		}
		code := fault.CodeOf(err)
		switch {
		case err == nil:
			return selected, nil
		case isNotEnrolled(err) || code == fault.Unusable:
		case code == fault.TryAgain:
			resolverIsDown = true
		default:
			return p.offer, err
		}
		firstErr = cmp.Or(firstErr, fmt.Errorf("%q: %w", server.Name, err))
	}
	return p.offer, cmp.Or(firstErr, ErrNoOtherServer)
}

func (a *Attachment) canPlan(wanted Wanted) error {
	_, err := a.plan(wanted)
	return err
}

// A step is where a tunnel goes next. tried has those of that server's addresses that the tunnel has then left.
type step struct {
	Offer
	tried []netip.Addr
}

// next leads to an untried address of the present server, or else to another server, or else to a tried address.
func (p *picker) next(ctx context.Context) (step, error) {
	hosts, isUntried := p.otherAddresses(ctx)
	if isUntried && len(p.tried) < maxTried {
		return step{p.offer.at(p.present, hosts), slices.Concat(p.tried, p.inUse)}, nil
	}
	selected, err := p.first(ctx, p.canPlan)
	if err != nil && hosts != nil {
		return step{p.offer.at(p.present, hosts), p.inUse}, nil
	}
	return step{Offer: selected}, err
}

// otherAddresses returns the present server's hosts, each at its next address that has a route. It returns nil if none has such an address.
func (p *picker) otherAddresses(ctx context.Context) (next spec.Hosts, isUntried bool) {
	server := p.spec.Server(p.present)
	if server == nil || !server.HasKey() {
		return nil, false
	}
	hosts, _ := p.offer.lookUp(ctx, server) // Without addresses there are still the other servers.
	next = maps.Clone(hosts)
	found := false
	for host, all := range hosts {
		others := p.addresses(all)
		if i := slices.IndexFunc(others, p.Datapath.IsRouted); i >= 0 {
			next[host] = others[i : i+1]
			found = true
			isUntried = isUntried || !slices.Contains(p.tried, others[i])
		}
	}
	if !found {
		return nil, false
	}
	return next, isUntried
}
