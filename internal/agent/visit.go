package agent

import (
	"context"
	"errors"
	"time"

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
	// found is the tunnel's path when the visit began.
	found spec.Path
}

// work is what a visit does for a ready attachment with a tunnel, under its lock.
type work func(*visit, context.Context) error

func (v *visit) remember(r *state.Record) {
	if v.found == (spec.Path{}) {
		v.found = r.Tunnel().Path()
	}
}

// follow applies the secret if it can, and otherwise keeps what runs.
func (v *visit) follow(ctx context.Context) error { return v.followOffer(ctx, v.offer) }

// followInPlace is follow for a tunnel that is about to move, and so must not change its address by the way.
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
	restoreErr := v.Restore(ctx)
	if restoreErr != nil && restoreErr.Error() == cause.Error() {
		restoreErr = nil
	}
	if v.deleted {
		return errors.Join(cause, restoreErr, v.Revoke())
	}
	return errors.Join(cause, restoreErr)
}

// followOrHeal is the work of keybridgectl sync.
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
	var moveErr error
	if v.Record.Tunnel().Spec.Failover != spec.FailoverOff {
		moveErr = v.FailOver(ctx, v.offer, v.Path(), "keybridgectl sync has found that "+cause.String())
	}
	if errors.Is(moveErr, reconcile.ErrNoOtherServer) {
		moveErr = nil
	}
	portErr := v.ChangePort()
	return errors.Join(statusErr, followErr, moveErr, portErr, v.shakeHands())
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

// moveOn is the work of keybridgectl sync --next. It leaves a tunnel where another call has just moved it.
func (v *visit) moveOn(ctx context.Context) error {
	if v.Record.Tunnel().Path() != v.found {
		return v.follow(ctx)
	}
	followErr := v.followInPlace(ctx)
	if v.Record.Status.Revoked {
		return followErr
	}
	return errors.Join(followErr, v.FailOver(ctx, v.offer, v.Path(), "keybridgectl sync --next has asked for it"))
}
