package agent

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A visit is the work of one sync on one attachment.
type visit struct {
	*reconcile.Attachment
	fetched
	earlier *pendingFetch
	// found is the tunnel's path when the visit began.
	found spec.Path
}

// An action is what a visit does for a ready attachment with a tunnel, under its lock.
type action func(*visit, context.Context) error

func (v *visit) remember(r *state.Record) {
	if v.found == (spec.Path{}) {
		v.found = r.Tunnel().Path()
	}
}

// follow applies the secret if it can, and otherwise keeps what runs.
func (v *visit) follow(ctx context.Context) error { return v.followOffer(ctx, v.offer) }

// followInPlace is follow for a tunnel that is unanswered or about to fail over. It keeps the server's address.
func (v *visit) followInPlace(ctx context.Context) error {
	return v.followOffer(ctx, v.offer.Staying(v.Record.Tunnel()))
}

func (v *visit) followOffer(ctx context.Context, offer reconcile.Offer) error {
	cause := v.err
	if cause == nil {
		cause = v.Follow(ctx, offer)
	}
	if cause == nil || errors.Is(cause, firewall.ErrTaken) {
		return cause
	}
	restoreErr := restore(ctx, v.Attachment)
	if restoreErr != nil && restoreErr.Error() == cause.Error() {
		restoreErr = nil
	}
	if v.deleted {
		return errors.Join(cause, restoreErr, v.Revoke())
	}
	return errors.Join(cause, restoreErr)
}

// followOrHeal is the action of keybridgectl sync.
func (v *visit) followOrHeal(ctx context.Context) error {
	condition, _ := v.Condition()
	switch {
	case condition.Unanswered != 0:
		return v.heal(ctx, condition.Unanswered)
	case condition.Works():
		statusErr := v.UpdateStatus(forgetSilence)
		return errors.Join(statusErr, v.follow(ctx))
	}
	return v.follow(ctx)
}

// forgetSilence also forgets the addresses that were tried in it.
func forgetSilence(s *state.Status) {
	if !s.Silent.IsZero() {
		s.Silent = time.Time{}
		s.Tried = nil
	}
}

// heal gives an unanswered tunnel one step: whatever has changed in its secret, or else its next server.
func (v *visit) heal(ctx context.Context, cause health.Cause) error {
	statusErr := v.UpdateStatus(func(s *state.Status) { s.Silent = time.Now() })
	followErr := v.followInPlace(ctx)
	if v.Record.Status.Revoked {
		return errors.Join(statusErr, followErr)
	}
	if v.Changes.MayCure() {
		return errors.Join(statusErr, followErr, v.shakeHands())
	}
	var failoverErr error
	if v.Record.Tunnel().Spec.Failover != spec.FailoverOff {
		failoverErr = v.FailOver(ctx, v.offer, v.Path(), "keybridgectl sync has found that "+cause.String())
	}
	if errors.Is(failoverErr, reconcile.ErrNoOtherServer) {
		failoverErr = nil
	}
	portErr := v.ChangePort()
	return errors.Join(statusErr, followErr, failoverErr, portErr, v.shakeHands())
}

// enrolAgain is the action of the enrol task. The gateway sends nothing to the tunnel before a handshake.
func (v *visit) enrolAgain(ctx context.Context) error {
	v.offer.SkipsRepair = true // After a takeover all other tunnels wait for this one, and the repair task sees to its namespace.
	if err := v.followInPlace(ctx); err != nil {
		return err
	}
	if v.Changes.Has(datapath.PartKey) || v.Changes.Has(datapath.PartPeers) {
		return nil // That change has made the handshake.
	}
	return v.ForceHandshake()
}

// shakeHands lets a tunnel that has been found silent show that it answers.
func (v *visit) shakeHands() error {
	condition, _ := v.Condition()
	switch {
	case condition.Dead || condition.Works():
		return nil
	case condition.Snapshot.HasAnswered():
		return v.ForceHandshake()
	}
	return v.TriggerHandshake()
}

// failOver is the action of keybridgectl sync --next. It does not repeat a failover that another call has just made.
func (v *visit) failOver(ctx context.Context) error {
	if v.Record.Tunnel().Path() != v.found {
		return v.follow(ctx)
	}
	followErr := v.followInPlace(ctx)
	if v.Record.Status.Revoked {
		return followErr
	}
	inTurn := reconcile.Criteria{IsInTurn: true}
	return errors.Join(followErr, v.FailOverAmong(ctx, v.offer, inTurn, "keybridgectl sync --next has asked for it"))
}
