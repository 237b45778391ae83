package reconcile

import (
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

// enrolShare is how long a gateway gets while the tunnel has other servers, or is running.
const enrolShare = 2 * time.Second

// notEnrolled marks an error after which another server may still do.
type notEnrolled struct{ error }

func (e notEnrolled) Unwrap() error { return e.error }

// withServers returns a copy of p that has these servers, and protects what any of them does.
func withServers(p *spec.Proposal, servers []spec.Server) *spec.Proposal {
	out, s := *p, *p.Spec
	out.Spec, s.Servers, s.Protection, s.Zones = &s, servers, cidr.ProtectionOf(servers), nil
	if s.ProtectsDNS {
		s.Zones = p.Zones
	}
	return &out
}

// recall gives each ticket of a proposal what it was last granted, so that a move narrows nothing.
// The one in use gets the device's key.
func (a *Attachment) recall(p *spec.Proposal, from *spec.Tunnel) *spec.Proposal {
	if from == nil || !slices.ContainsFunc(p.Spec.Servers, func(s spec.Server) bool { return s.CanEnrol() }) {
		return p
	}
	known, servers := a.withDeviceKeys(from).Spec.Servers, slices.Clone(p.Spec.Servers)
	for i, server := range servers {
		j := slices.IndexFunc(known, func(s spec.Server) bool {
			return server.CanEnrol() && s.Ticket.ID == server.Ticket.ID && s.Peers[0].Host == server.Peers[0].Host && s.Peers[0].Port == server.Peers[0].Port
		})
		if j >= 0 {
			old := known[j]
			old.Name, old.Ticket.Fingerprint, old.Ticket.Token = server.Name, server.Ticket.Fingerprint, server.Ticket.Token
			servers[i], known = old, slices.Delete(known, j, j+1)
		}
	}
	return withServers(p, servers)
}

// enrol completes the proposal's chosen server, if that is a ticket.
func (t *transition) enrol(ctx context.Context) error {
	servers := slices.Clone(t.Proposal.Spec.Servers)
	server := (&spec.Spec{Servers: servers}).Server(t.Proposal.Server)
	if !server.CanEnrol() || t.moves && server.HasKey() {
		return nil
	}
	if t.newKey {
		server.PrivateKey = secret.Value{}
	}
	// A gateway forgets the old key at once, so the new one must be sure to reach the record.
	if err := t.Dir.Writable(); err != nil && !server.HasKey() {
		return err
	}
	timeout := t.LockTimeout
	if len(servers) > 1 || !t.Add {
		timeout = enrolShare
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	lease, err := t.Entry.LeaseID(ctx, server.Ticket.Fingerprint)
	if err != nil {
		return err
	}
	granted, warnings, err := t.Enrol(ctx, *server, lease)
	if err != nil {
		return notEnrolled{err}
	}
	for _, warning := range warnings {
		if t.Add {
			t.Log.Warn(warning)
		}
	}
	*server = granted
	t.Proposal = withServers(t.Proposal, servers)
	return nil
}

// noteEnrolment keeps why the ticket in use was not enrolled, for list and doctor.
func (a *Attachment) noteEnrolment(err error) error {
	if reason := fault.Message(err); reason != a.Record.Findings.NotEnrolled {
		a.Record.Findings.NotEnrolled = reason
		return errors.Join(err, a.Entry.Save(a.Record))
	}
	return err
}

// KeyIsDue reports whether a tunnel's key is a ticket's, and has outlived its keyLifetime.
func KeyIsDue(t *spec.Tunnel) bool {
	ticket := t.Server().Ticket
	return ticket.ID != "" && time.Now().Unix() >= ticket.KeyMade+ticket.KeyLifetime
}

// RenewKey gives a ticket's tunnel a new key. It follows a change that has just been applied, so the
// gateway is known to answer and its grant to be usable.
func (a *Attachment) RenewKey(ctx context.Context, change Change) error {
	change.newKey = true
	err := a.Apply(ctx, change)
	if change.newKey = false; err != nil {
		// The gateway may have taken the key all the same.
		return errors.Join(err, a.Apply(ctx, change))
	}
	return nil
}
