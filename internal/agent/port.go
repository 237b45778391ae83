package agent

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// keepPort renews a tunnel's forwarded port when that is due, and brings the kill switch in line with the lease.
func (a *Agent) keepPort(ctx context.Context, key state.Key) (again time.Duration, err error) {
	t := a.trip(key)
	r, err := a.Dir.Load(key)
	if t == nil || !t.isOn(r) || !r.Tunnel().Spec.Forward.Wanted {
		return 0, err
	}
	if t.lease == nil {
		t.lease = newLease(r.Tunnel().Choices.Forwarded, time.Unix(r.Status.LeaseEnds, 0))
	}
	l := t.lease
	if asked := time.Now(); asked.After(l.due) {
		onTrip, cancel := t.bound(ctx)
		defer cancel()
		granted, err := t.tunnel.MapPort(onTrip, r.Tunnel().Server().Gateway, l.held)
		if onTrip.Err() != nil {
			return 0, nil
		}
		l.step(asked, time.Now(), granted, err)
	}
	if !l.isIn(r) {
		err = a.change(ctx, key, t, func(attachment *reconcile.Attachment) error { return l.publish(ctx, attachment, t) })
	}
	if errors.Is(err, errNoEvent) {
		return 0, nil
	}
	if tell := (item{key, taskTell}); l.port().Public != 0 && !a.queue.isFailing(tell) {
		a.queue.Add(tell)
	}
	return max(time.Until(l.due), time.Millisecond), err
}

func (l *lease) status(s *state.Status) {
	s.NoPort = fault.Message(l.why)
	s.LeaseEnds = max(l.ends.Unix(), 0)
}

// isIn reports whether a record has the lease as it is.
func (l *lease) isIn(r *state.Record) bool {
	var s state.Status
	l.status(&s)
	return r.Tunnel().Choices.Forwarded == l.port() && s.NoPort == r.Status.NoPort && s.LeaseEnds == r.Status.LeaseEnds
}

// publish opens the lease's port, and closes the one before it.
func (l *lease) publish(ctx context.Context, a *reconcile.Attachment, on *trip) error {
	why := fault.Message(l.why)
	if why != "" && why != a.Record.Status.NoPort {
		a.Log.Warn("there is no forwarded port: " + why)
	}
	err := a.Adopt(ctx, reconcile.Observed{Port: &reconcile.ForwardedPort{Path: on.path, Mapping: l.port()}})
	if err != nil {
		return err
	}
	return a.UpdateStatus(l.status)
}
