package reconcile

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// This file completes the servers that are tickets. Their keys exist only in the engine, and what
// their gateways have granted only in the record.

// notEnrolled marks an error after which another server may still do.
type notEnrolled struct{ error }

func (e notEnrolled) Unwrap() error { return e.error }

func isNotEnrolled(err error) bool { return errors.As(err, new(notEnrolled)) }

// withServers returns a copy of p that has these servers, and protects what any of them does.
func withServers(p *spec.Proposal, servers []spec.Server) *spec.Proposal {
	s := *p.Spec
	s.Servers = servers
	s.Protection = cidr.ProtectionOf(servers, p.Unselected)
	s.Zones = nil
	if s.ProtectsDNS {
		s.Zones = p.Zones
	}
	out := *p
	out.Spec = &s
	return &out
}

// withServer returns a copy of p in which server replaces the selected one.
func withServer(p *spec.Proposal, server spec.Server) *spec.Proposal {
	s := spec.Spec{Servers: slices.Clone(p.Spec.Servers)}
	*s.Server(p.Server) = server
	return withServers(p, s.Servers)
}

// recall gives each ticket of a proposal what it was last granted, so that a failover narrows nothing.
// The one in use gets the tunnel's key. from may be nil.
func recall(p *spec.Proposal, from *spec.Tunnel) *spec.Proposal {
	if from == nil || !slices.ContainsFunc(p.Spec.Servers, func(s spec.Server) bool { return s.CanEnrol() }) {
		return p
	}
	known := slices.Clone(from.Spec.Servers)
	servers := slices.Clone(p.Spec.Servers)
	for i, server := range servers {
		j := slices.IndexFunc(known, func(s spec.Server) bool { return s.Ticket.ID == server.Ticket.ID && isSameGateway(&s, &server) })
		if j < 0 || !server.CanEnrol() {
			continue
		}
		servers[i] = known[j]
		servers[i].Name = server.Name
		servers[i].Ticket.Fingerprint = server.Ticket.Fingerprint
		servers[i].Ticket.Token = server.Ticket.Token
		servers[i].Ticket.Profile = server.Ticket.Profile
		known = slices.Delete(known, j, j+1)
	}
	return withServers(p, servers)
}

func isSameGateway(a, b *spec.Server) bool {
	return a.Ticket.ID != "" && b.Ticket.ID != "" && a.Peers[0].Host == b.Peers[0].Host && a.Peers[0].Port == b.Peers[0].Port
}

// enrol completes the selected server, if that is a ticket.
func (a *Attachment) enrol(ctx context.Context, offer Offer) (Offer, error) {
	server := offer.server()
	if !server.CanEnrol() {
		return offer, nil
	}
	// A gateway forgets the old key at once, so a new one must be sure to reach the record.
	if !server.HasKey() {
		if err := a.Dir.Writable(); err != nil {
			return offer, err
		}
	}
	lease, err := a.leaseAt(ctx, offer, server)
	if err != nil {
		return offer, err
	}
	a.prepareUndo(offer, *server, lease)
	granted, err := offer.Enrol(ctx, *server, lease)
	if err != nil {
		return offer, notEnrolled{err}
	}
	offer.Proposal = withServer(offer.Proposal, granted)
	return offer, nil
}

func (a *Attachment) leaseAt(ctx context.Context, offer Offer, server *spec.Server) (spec.Lease, error) {
	ctx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	id, err := a.Dir.LeaseID(ctx, a.Record.Key, server.Ticket.Fingerprint)
	who := offer.Secret.Identity
	if a.Record.IsHub() {
		who.Pod = "" // The lease outlasts the member whose identity the hub has.
	}
	name := cmp.Or(who.Pod, a.Record.Name, who.Workload)
	return spec.Lease{ID: id, Namespace: who.Namespace, Account: who.Workload, Name: name, ContainerID: a.Record.ContainerID}, err
}

// grant enrols a ticket whose gateway is not the running tunnel's, so that there is nothing to undo.
func (a *Attachment) grant(ctx context.Context, offer Offer, ticket spec.Server) (spec.Server, error) {
	lease, err := a.leaseAt(ctx, offer, &ticket)
	if err != nil {
		return spec.Server{}, err
	}
	return offer.Enrol(ctx, ticket, lease)
}

// prepareUndo is for an enrolment that may take the running tunnel's lease from its key, even if no reply arrives.
func (a *Attachment) prepareUndo(offer Offer, ticket spec.Server, lease spec.Lease) {
	t := a.tx.tunnel()
	if t == nil || !t.HasKeys() {
		return
	}
	running := t.Server()
	if !isSameGateway(running, &ticket) || ticket.HasKey() && ticket.PublicKey == running.PublicKey {
		return
	}
	ticket.PrivateKey = running.PrivateKey
	ticket.PublicKey = running.PublicKey
	a.tx.undoEnrolment = func(ctx context.Context) error {
		_, err := offer.Enrol(ctx, ticket, lease)
		// The ticket is of another profile, or is refused. Either way it has not touched that lease.
		if fault.CodeOf(err) == fault.Denied {
			return nil
		}
		return err
	}
}

// KeyIsDue reports whether a tunnel's key is a ticket's, and has outlived its keyLifetime.
func KeyIsDue(t *spec.Tunnel, now time.Time) bool {
	ticket := t.Server().Ticket
	return ticket.ID != "" && now.Unix() >= ticket.KeyMade+ticket.KeyLifetime
}

// renewKey gives a ticket's tunnel a new key. It follows a change that has just been committed, so the
// gateway is known to answer and its grant to be usable.
func (a *Attachment) renewKey(ctx context.Context, offer Offer) error {
	server := *offer.server()
	server.PrivateKey = secret.Value{}
	offer.Proposal = withServer(offer.Proposal, server)
	renewed, err := a.enrol(ctx, offer)
	if err != nil {
		return err
	}
	return a.change(ctx, renewed.Wanted)
}
