package reconcile

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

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
	// KeyWait is how long another attachment gets to give the key up, as one does that is being replaced.
	KeyWait time.Duration
}

// at returns the offer with that server selected. hosts may be nil.
func (o Offer) at(server string, hosts spec.Hosts) Offer {
	p := *o.Proposal
	p.Server = server
	p.Hosts = hosts
	o.Proposal = &p
	return o
}

// lookUp returns the addresses of a server's endpoints, and asks for them unless the offer has them.
func (o Offer) lookUp(ctx context.Context, server *spec.Server) (spec.Hosts, error) {
	if p := o.Proposal; p.Server == server.Name && p.Hosts != nil {
		return p.Hosts, nil
	}
	return o.LookUp(ctx, server)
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
