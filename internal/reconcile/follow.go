package reconcile

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file has the changes of a running tunnel. They differ in what they pass to Choose.

// change plans the revision that wanted leads to, and commits it.
func (a *Attachment) change(ctx context.Context, wanted Wanted) error {
	next, err := a.plan(wanted)
	if err != nil {
		return err
	}
	if wanted.SkipsRepair && a.isRunning(next) {
		return nil
	}
	return a.Commit(ctx, next, nil)
}

// isRunning reports whether the record has just that revision, and the device its keys.
func (a *Attachment) isRunning(revision *state.Revision) bool {
	return a.Record.Pending == nil && a.isApplied(revision) && a.begin().tunnel().HasKeys()
}

// Follow brings the tunnel in line with its secret, on the server that it is on if that is still there.
func (a *Attachment) Follow(ctx context.Context, offer Offer) error {
	mendErr := a.mend(ctx)
	err := a.follow(ctx, offer)
	if err != nil {
		a.RollBack(ctx)
	}
	return errors.Join(err, mendErr)
}

// mend restores what the applied revision needs beside its namespace: masquerade and the forwarder.
// The node must translate before a handshake leaves.
func (a *Attachment) mend(ctx context.Context) error {
	err := a.masquerade(ctx)
	if t := a.begin().tunnel(); t != nil {
		return errors.Join(err, a.runForwarder(t))
	}
	return err
}

func (a *Attachment) follow(ctx context.Context, offer Offer) error {
	selected, err := a.Select(ctx, offer)
	if isNotEnrolled(err) {
		return a.followWithoutGateway(ctx, selected, err)
	}
	if err != nil {
		return err
	}
	if err := a.change(ctx, selected.Wanted); err != nil {
		return err
	}
	if err := a.UpdateStatus(func(s *state.Status) { s.NotEnrolled = "" }); err != nil {
		return err
	}
	if KeyIsDue(a.Record.Tunnel(), time.Now()) {
		return a.renewKey(ctx, selected)
	}
	return nil
}

// followWithoutGateway does what it can for a tunnel whose ticket's enrolment has failed with cause.
func (a *Attachment) followWithoutGateway(ctx context.Context, offer Offer, cause error) error {
	p := offer.Proposal
	switch {
	case p.Hosts != nil && offer.server().HasKey():
		// The secret's other changes need not wait for the gateway.
		if err := a.change(ctx, offer.Wanted); err != nil {
			return err
		}
	case a.tx.tunnel().HasKeys():
		return cause // The tunnel runs on another ticket.
	default:
		picker := a.newPicker(offer, nil, nil)
		picker.present = p.Server
		other, err := picker.first(ctx, a.canPlan)
		if err != nil {
			break
		}
		if err := a.change(ctx, other.Wanted); err != nil {
			return err
		}
		cause = nil
	}
	return errors.Join(cause, a.UpdateStatus(func(s *state.Status) { s.NotEnrolled = fault.Message(cause) }))
}

// ChangePort gives the tunnel another source port, since a NAT may have lost its flow.
func (a *Attachment) ChangePort() error {
	changed, err := a.link(a.begin().tunnel()).ChangePort()
	if changed {
		a.Changes.Remark("source port")
	}
	return err
}

// Adopt commits what follows from a probed MTU or a forwarded port.
func (a *Attachment) Adopt(ctx context.Context, observed Observed) error {
	applied := a.begin().base
	next, err := Choose(applied, unchanged(applied), observed)
	if err != nil {
		return err
	}
	if a.Record.Pending == nil && sameChoices(applied, next) {
		return nil
	}
	if err := a.Commit(ctx, next, nil); err != nil {
		return err
	}
	before, after := applied.Tunnel.Choices, next.Tunnel.Choices
	if after.Forwarded != before.Forwarded {
		a.Changes.Remark("forwarded port %d", after.Forwarded.Public)
	}
	if after.PathMTU != before.PathMTU && after.PathMTU != 0 {
		a.Log.Warn("the tunnel's path loses large packets", "largest", after.PathMTU, "mtu", after.MTU)
	}
	return nil
}

func sameChoices(a, b *state.Revision) bool {
	return state.SameRevision(&state.Revision{Tunnel: a.Tunnel}, &state.Revision{Tunnel: b.Tunnel})
}
