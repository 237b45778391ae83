package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file selects among a tunnel's servers: the files and tickets of its secret, and within one the addresses of a name.

// maxTried keeps a name that has new addresses at every look-up from holding the tunnel for good.
const maxTried = 16

// ErrNoOtherServer is the answer to a move that has nowhere to go.
var ErrNoOtherServer = errors.New("there is no other server or address, or none whose key is free and at hand")

// A Completer finds what a secret does not say about one of its servers.
type Completer interface {
	// LookUp finds the addresses of its endpoints.
	LookUp(ctx context.Context, server *spec.Server) (spec.Hosts, error)
	// Enrol completes a ticket's server at its gateway, under a lease.
	Enrol(ctx context.Context, server spec.Server, lease spec.Lease) (spec.Server, error)
}

// An Offer is what a secret would give a workload, with the means to complete whichever server is selected.
type Offer struct {
	Wanted
	Completer
	// RefusesSharedKey is unset for a workload that may overlap with the one it replaces.
	RefusesSharedKey bool
}

// at returns the offer with that server selected. hosts may be nil.
func (o Offer) at(server string, hosts spec.Hosts) Offer {
	p := *o.Proposal
	p.Server = server
	p.Hosts = hosts
	o.Proposal = &p
	return o
}

// Select completes the server in use, or else the first with a free seat. Beside the error of an
// enrolment, it returns the offer with what that ticket was last granted.
func (a *Attachment) Select(ctx context.Context, offer Offer) (Offer, error) {
	if offer.Proposal == nil {
		return offer, nil
	}
	from := a.begin().tunnel()
	offer.Proposal = recall(offer.Proposal, from)
	servers := inOrder(offer.Proposal.Spec, slices.Clone(offer.Proposal.Spec.Servers))
	if from != nil {
		// It may be half written, and the tunnel has no reason to leave.
		if err := offer.Proposal.Unusable[from.Choices.Server]; err != nil {
			return offer, err
		}
		if kept := successor(from, offer.Proposal.Spec); kept != nil {
			return a.complete(ctx, offer, kept)
		}
	}
	if len(servers) > 1 {
		selected, err := a.firstFree(ctx, offer, servers, func(Wanted) error { return nil })
		if !errors.Is(err, ErrNoOtherServer) {
			return selected, err
		}
	}
	if offer.RefusesSharedKey {
		if err := a.refuseSharedSeat(ctx, servers[0]); err != nil {
			return offer, err
		}
	}
	// Its key may be in use, as while a rolling update overlaps.
	return a.complete(ctx, offer, &servers[0])
}

// successor returns the server of s that a tunnel is on, by its name or else by its keys, or nil.
func successor(from *spec.Tunnel, s *spec.Spec) *spec.Server {
	if kept := s.Server(from.Choices.Server); kept != nil {
		return kept
	}
	old := from.Server()
	for i, server := range s.Servers {
		if server.PublicKey == old.PublicKey && server.Peers[0].PublicKey == old.Peers[0].PublicKey {
			return &s.Servers[i]
		}
	}
	return nil
}

// complete selects a server, looks it up unless that has been done, and enrols it if it is a ticket.
func (a *Attachment) complete(ctx context.Context, offer Offer, server *spec.Server) (Offer, error) {
	hosts, err := hostsOf(ctx, offer, server)
	if err != nil {
		return offer, err
	}
	return a.enrol(ctx, offer.at(server.Name, hosts))
}

func hostsOf(ctx context.Context, offer Offer, server *spec.Server) (spec.Hosts, error) {
	if p := offer.Proposal; p.Server == server.Name && p.Hosts != nil {
		return p.Hosts, nil
	}
	return offer.LookUp(ctx, server)
}

// firstFree selects the first of servers with a free seat, that can be completed, and that check does not find unusable.
func (a *Attachment) firstFree(ctx context.Context, offer Offer, servers []spec.Server, check func(Wanted) error) (Offer, error) {
	var first error
	for len(servers) > 0 {
		i, err := a.claimFreeSeat(ctx, servers)
		if err != nil {
			return offer, err
		}
		if i < 0 {
			break
		}
		server := servers[i]
		servers = slices.Delete(slices.Clone(servers), i, i+1)
		selected, err := a.complete(ctx, offer, &server)
		if err == nil {
			err = check(selected.Wanted)
		}
		code := fault.CodeOf(err)
		switch {
		case err == nil:
			return selected, nil
		case isNotEnrolled(err) || code == fault.Unusable:
		case code == fault.TryAgain:
			servers = slices.DeleteFunc(servers, needsResolver)
		default:
			return offer, err
		}
		first = cmp.Or(first, fmt.Errorf("%q: %w", server.Name, err))
	}
	return offer, cmp.Or(first, ErrNoOtherServer)
}

func needsResolver(server spec.Server) bool {
	return slices.ContainsFunc(server.Peers, func(peer spec.Peer) bool {
		_, err := netip.ParseAddr(peer.Host)
		return peer.Host != "" && err != nil
	})
}

// A step is where a tunnel goes next, with those of that server's addresses that it has then left.
type step struct {
	Offer
	tried []netip.Addr
}

// nextStep leads from a tunnel to an address of its server that has not been tried, or else to the next server.
func (a *Attachment) nextStep(ctx context.Context, offer Offer, from *spec.Tunnel, tried []netip.Addr) (step, error) {
	inUse := addressesOf(from)
	var hosts spec.Hosts
	name := from.Choices.Server
	current := offer.Proposal.Spec.Server(name)
	if current != nil && current.HasKey() {
		hosts, _ = hostsOf(ctx, offer, current) // Without addresses there are still the other servers.
	}

	left := slices.Concat(tried, inUse)
	fresh := untried(hosts, left, a.reaches)
	if fresh != nil && len(tried) < maxTried {
		return step{offer.at(name, fresh), left}, nil
	}
	selected, err := a.firstFree(ctx, offer, serversAfter(offer.Proposal.Spec, name), a.canPlan)
	if err == nil {
		return step{Offer: selected}, nil
	}
	if fresh := untried(hosts, inUse, a.reaches); fresh != nil {
		return step{offer.at(name, fresh), inUse}, nil
	}
	return step{}, err
}

func (a *Attachment) canPlan(wanted Wanted) error {
	_, err := a.plan(wanted)
	return err
}

// untried returns hosts with only the addresses that are usable and have not been tried, for each
// name that has any. It returns nil if no name has.
func untried(hosts spec.Hosts, tried []netip.Addr, usable func(netip.Addr) bool) (fresh spec.Hosts) {
	for host, addrs := range hosts {
		addrs = slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool { return slices.Contains(tried, addr) || !usable(addr) })
		if len(addrs) == 0 {
			continue
		}
		if fresh == nil {
			fresh = maps.Clone(hosts)
		}
		fresh[host] = addrs
	}
	return fresh
}

// serversAfter goes round once from the server with that name, and leaves out those that cannot get their keys.
func serversAfter(s *spec.Spec, name string) []spec.Server {
	i, _ := slices.BinarySearchFunc(s.Servers, name, func(server spec.Server, name string) int {
		return strings.Compare(server.Name, name)
	})
	return inOrder(s, slices.DeleteFunc(slices.Concat(s.Servers[i:], s.Servers[:i]), func(server spec.Server) bool {
		return server.Name == name || !server.HasKey() && !server.CanEnrol()
	}))
}

// inOrder rearranges servers that are in the order of their names. Which is fastest, only a search can tell.
func inOrder(s *spec.Spec, servers []spec.Server) []spec.Server {
	if s.Order == spec.OrderRandom {
		rand.Shuffle(len(servers), reflect.Swapper(servers))
	}
	return servers
}

// Staying returns the offer with each of t's hosts at the address that is in use, whatever its name says by now.
func (o Offer) Staying(t *spec.Tunnel) Offer {
	if o.Proposal == nil {
		return o
	}
	inUse := spec.Hosts{}
	for _, peer := range t.Server().Peers {
		if peer.Host != "" {
			inUse[peer.Host] = append(inUse[peer.Host], t.Choices.Endpoints[peer.PublicKey].Addr())
		}
	}
	o = o.at(o.Proposal.Server, nil)
	o.Completer = staying{o.Completer, inUse}
	return o
}

type staying struct {
	Completer
	inUse spec.Hosts
}

// LookUp asks only for the hosts that are new.
func (s staying) LookUp(ctx context.Context, server *spec.Server) (spec.Hosts, error) {
	isKnown := func(peer spec.Peer) bool { return s.inUse[peer.Host] != nil }
	hosts, err := s.Completer.LookUp(ctx, &spec.Server{Peers: slices.DeleteFunc(slices.Clone(server.Peers), isKnown)})
	if err != nil {
		return nil, err
	}
	maps.Copy(hosts, s.inUse)
	return hosts, nil
}

func describeServer(t *spec.Tunnel) string {
	if endpoints := t.Endpoints(); len(endpoints) > 0 {
		return fmt.Sprintf("%s at %s", t.Choices.Server, endpoints[0])
	}
	return t.Choices.Server
}
