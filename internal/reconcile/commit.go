package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Commit makes next the applied revision, or fails and leaves the record and the tunnel as they were.
// confirm, unless it is nil, runs once the namespace has next, and can still fail the change.
func (a *Attachment) Commit(ctx context.Context, next *state.Revision, confirm func() error) error {
	a.begin()
	before := *a.Record
	changes := a.Changes
	err := a.advance(next, confirm)
	if err == nil {
		return nil
	}
	a.Record.Attachment = before.Attachment
	a.Record.Status = before.Status
	a.RollBack(ctx)
	a.Changes = changes
	return err
}

func (a *Attachment) advance(next *state.Revision, confirm func() error) error {
	if err := a.stage(next); err != nil {
		return err
	}
	if err := a.replaceOutdatedDaemons(next); err != nil {
		return err
	}
	if err := a.followForwarder(next.Tunnel); err != nil {
		return err
	}
	if err := a.apply(next.Tunnel); err != nil {
		return err
	}
	if confirm != nil {
		if err := confirm(); err != nil {
			return err
		}
	}
	return a.promote(next)
}

// stage saves next as pending. It saves nothing if the namespace is only to get back what the record has, so a
// full state folder does not stop a repair.
func (a *Attachment) stage(next *state.Revision) error {
	r, tx := a.Record, a.begin()
	if r.Pending == nil && r.Phase == state.Ready && a.isApplied(next) {
		return nil
	}
	if err := a.claimKeyOf(next); err != nil {
		return err
	}
	staged := *r
	staged.Applied = tx.base
	staged.Pending = next
	if err := a.Entry.Save(&staged); err != nil {
		return err
	}
	*r = staged
	tx.staged = true
	return nil
}

// isApplied reports whether the record has that revision, with the routing rules that this release makes of it.
// The kill switch's digest does not count: it is replaced whole, while a kill can leave the routing rules half changed.
func (a *Attachment) isApplied(revision *state.Revision) bool {
	applied := a.Record.Applied
	return isSameRevision(applied, revision) && applied.Installed.Routing == a.routing(revision.Tunnel).Digest()
}

// isSameRevision leaves the digests of the rules aside. applied may be nil.
func isSameRevision(applied, next *state.Revision) bool {
	if applied == nil {
		return false
	}
	return state.SameRevision(applied, &state.Revision{Inputs: next.Inputs, Tunnel: next.Tunnel, Installed: applied.Installed})
}

// claimKeyOf warns of a key that is used twice. The picker has refused that, unless the network allows it.
func (a *Attachment) claimKeyOf(next *state.Revision) error {
	if next.Tunnel == nil || next.Tunnel.Spec.IsMember() {
		return nil
	}
	err := a.Entry.ClaimKey(next.Tunnel.Server().KeyClaim())
	other, isHeld := a.holderOf(next.Tunnel.Server())
	if isHeld && !a.tx.staged {
		a.Log.Warn("another workload has the same WireGuard key, and the gateway answers only one at a time: "+
			"set share for both, give each its own secret, or use a ticket", "secret", next.Secret.Name, "other", other.String())
	}
	return err
}

// promote makes next the applied revision. Only once that is saved do the kill switch and the routes
// let go of what it does not protect.
func (a *Attachment) promote(next *state.Revision) error {
	r, tx := a.Record, a.tx
	promoted := *r
	promoted.Applied = &state.Revision{Inputs: next.Inputs, Tunnel: next.Tunnel}
	promoted.Pending = nil
	promoted.Status = statusAfter(r.Status, tx.tunnel(), next.Tunnel)
	narrows := next.Tunnel != nil && tx.held.Exceeds(firewall.PolicyOf(next.Tunnel))
	if narrows {
		if err := a.Entry.Save(&promoted); err != nil {
			return err
		}
		if err := a.narrow(next.Tunnel); err != nil {
			return err
		}
	}
	promoted.Applied.Installed = state.Digests{KillSwitch: tx.digest, Routing: a.routing(next.Tunnel).Digest()}
	// After the first save the change stands. Without the digests, the next sync only installs the same rules again.
	err := a.Entry.Save(&promoted)
	if err != nil && !narrows {
		return err
	}
	*r = promoted
	a.remarkNarrowing(tx.tunnel(), next.Tunnel)
	a.abandonAddresses(tx.tunnel(), next.Tunnel)
	a.releaseKeys()
	a.tx = &transaction{base: r.Applied, installed: tx.installed, digest: tx.digest}
	a.tx.hold(next.Tunnel)
	return nil
}

// statusAfter returns the status that a change from one tunnel to another leaves. Either may be nil.
func statusAfter(s state.Status, from, to *spec.Tunnel) state.Status {
	if isRotation(from, to) {
		s.Rotations++
	}
	if from == nil || to == nil {
		return s
	}
	// A tunnel that is revoked gets its keys only from its secret.
	s.Revoked = s.Revoked && !to.HasKeys()
	if !slices.Equal(from.Endpoints(), to.Endpoints()) {
		s.Tried = nil
	}
	return s
}

func (a *Attachment) remarkNarrowing(from, to *spec.Tunnel) {
	if from == nil || to == nil {
		return
	}
	lost := cidr.Without(from.Spec.Protection, to.Spec.Protection)
	if !lost.IsEmpty() {
		a.Changes.Remark("no longer protects %s", describe(lost))
	}
	retained := cidr.Without(to.Spec.Retained, from.Spec.Retained)
	if !retained.IsEmpty() {
		a.Changes.Remark("keeps %s blocked", describe(retained))
	}
}

// abandonAddresses ends the connections from the addresses that a change has taken away. Their programs would wait for minutes.
func (a *Attachment) abandonAddresses(from, to *spec.Tunnel) {
	if from == nil || to == nil || to.Spec.Hub != nil {
		return
	}
	gone := slices.DeleteFunc(slices.Clone(from.Server().Addresses), to.Server().HasAddress)
	if len(gone) == 0 {
		return
	}
	if err := a.Datapath.AbandonAddresses(gone); err != nil {
		a.Log.Warn(fault.Message(err))
	}
}

// releaseKeys gives up the claims to keys that neither revision has, also those of a killed call.
func (a *Attachment) releaseKeys() {
	_ = a.Entry.KeepClaims(a.Record.KeyClaims()...) // At worst another workload passes a free server over.
}

// RollBack undoes all that has been done since the last promotion. Before the first, there is nothing to go
// back to: the kill switch then stays, until the caller tries another revision or removes the attachment.
func (a *Attachment) RollBack(ctx context.Context) {
	tx := a.begin()
	var err error
	if tx.undoEnrolment != nil {
		err = tx.undoEnrolment(context.WithoutCancel(ctx))
		tx.undoEnrolment = nil
	}
	if tx.staged && tx.base != nil {
		err = errors.Join(err, a.goBack())
	}
	a.releaseKeys()
	if err != nil {
		a.Log.Warn("the failed change is not wholly rolled back; sync will finish that", "error", fault.Message(err))
	}
}

// goBack applies the base again. A base without keys gets the device's if they fit it. Otherwise the device must forget them.
func (a *Attachment) goBack() error {
	base := *a.tx.base
	if base.Tunnel == nil || base.Tunnel.HasKeys() {
		return a.reapply(&base)
	}
	if !a.Record.Status.Revoked {
		base.Tunnel, _ = a.withDeviceKeys(base.Tunnel)
	}
	if !base.Tunnel.HasKeys() && !a.tx.configured.IsZero() {
		if _, err := a.link(a.Record.AnyTunnel()).ForgetKeys(); err != nil {
			return err
		}
	}
	return a.reapply(&base)
}

// Restore repairs an attachment from its record alone, for when the secret cannot be had or used.
// A tunnel that has its keys keeps running, and one that has not stays behind its kill switch.
func (a *Attachment) Restore(ctx context.Context) error {
	// If the node cannot translate, the workload is protected all the same.
	masqueradeErr := a.masquerade(ctx)
	return errors.Join(a.reapply(a.begin().base), masqueradeErr)
}

// reapply brings the namespace back to a revision that the record has already. It does so whether or not the
// record can be saved, since the rules then protect all that the record does.
func (a *Attachment) reapply(revision *state.Revision) error {
	if revision.Tunnel == nil {
		return a.reapplyPlain(revision)
	}
	if err := a.checkOwner(); err != nil {
		return err
	}
	var stageErr error
	if a.Record.Pending == nil {
		stageErr = a.stage(revision)
	}
	// A forwarder that does not start must not keep the tunnel down.
	forwarderErr := a.runForwarder(revision.Tunnel)
	err := errors.Join(a.apply(revision.Tunnel), stageErr)
	if err == nil {
		err = a.promote(revision)
	}
	return errors.Join(err, forwarderErr)
}

// reapplyPlain takes away a tunnel that a workload without one was about to get.
func (a *Attachment) reapplyPlain(revision *state.Revision) error {
	if tunnelOf(a.Record.Pending) != nil && a.checkOwner() == nil {
		if err := a.RemoveTunnel(); err != nil {
			return err
		}
		if err := errors.Join(a.RemoveCgroup(), a.RemoveKillSwitch()); err != nil {
			return err
		}
		a.tx.digest = ""
		a.Changes.Remark("removed the tunnel of an ADD that has not finished")
	}
	return a.promote(revision)
}

// Revoke stops a tunnel whose secret has been deleted. The kill switch stays. It is no transaction, since it must
// neither wait for room in the state folder nor be rolled back.
func (a *Attachment) Revoke() error {
	changed, err := a.link(a.Record.Tunnel()).ForgetKeys()
	a.tx = nil
	if changed {
		a.Changes.Remark("cut the tunnel")
	}
	if err != nil {
		return fmt.Errorf("cannot revoke the tunnel's keys: %w", err)
	}
	return a.UpdateStatus(func(s *state.Status) { s.Revoked = true })
}

// NeedsKeys reports whether the tunnel is down for want of what only its secret has.
func (a *Attachment) NeedsKeys() bool {
	t := a.begin().tunnel()
	return t != nil && !t.HasKeys() && !a.Record.Status.Revoked
}

// TriggerHandshake has a tunnel without a session shake hands.
func (a *Attachment) TriggerHandshake() error {
	t := a.begin().tunnel()
	if t == nil || !t.HasKeys() {
		return wireguard.ErrOtherKeys
	}
	return a.link(t).TriggerHandshake()
}

// ForceHandshake ends the tunnel's sessions and has it shake hands, which a live server answers at once.
func (a *Attachment) ForceHandshake() error { return a.link(a.begin().tunnel()).ForceHandshake() }
