package agent

import (
	"context"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// keepPort renews a tunnel's forwarded port when that is due, and brings the kill switch in line with the lease.
func (c *controller) keepPort() work {
	a, p, r := c.agent, c.tunnel.path, c.tunnel.record
	applied := r.Tunnel()
	if !applied.Spec.Forward.Wanted {
		return nil
	}
	if applied.Spec.IsMember() {
		c.schedulePortHook() // Its hub has the lease.
		return nil
	}
	if p.lease == nil {
		p.lease = newLease(applied.Choices.Forwarded, time.Unix(r.Status.LeaseEnds, 0))
	}
	on, l := p.pathID, *p.lease
	return func(ctx context.Context) step {
		if asked := time.Now(); !asked.Before(l.due) {
			granted, err := probe.Tunnel{NetNS: r.NetNS, Link: applied.Spec.Link}.MapPort(ctx, applied.Server().Gateway, l.held)
			l.step(asked, time.Now(), granted, err)
		}
		var err error
		if !l.isIn(r) && ctx.Err() == nil {
			err = a.change(ctx, on, func(attachment *reconcile.Attachment) error { return l.publish(ctx, attachment, on) })
		}
		return func() (work, error) {
			p.lease = &l
			c.schedule(taskPort, time.Until(l.due))
			if l.port().Public != 0 {
				c.schedulePortHook()
			}
			if err != nil {
				return nil, err
			}
			return c.searchPort(), nil
		}
	}
}

// schedulePortHook leaves a hook that has failed to its own retries.
func (c *controller) schedulePortHook() {
	if c.jobs[taskPortHook].failures == 0 {
		c.schedule(taskPortHook, 0)
	}
}

func (c *controller) runPortHook() work {
	a, key := c.agent, c.key
	return func(ctx context.Context) step { return finish(a.RunPortHook(ctx, key)) }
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
func (l *lease) publish(ctx context.Context, a *reconcile.Attachment, on pathID) error {
	why := fault.Message(l.why)
	if why != "" && why != a.Record.Status.NoPort {
		a.Log.Warn("there is no forwarded port: " + why)
	}
	err := a.Adopt(ctx, reconcile.Observed{Port: &reconcile.ForwardedPort{Path: on.route, Mapping: l.port()}})
	if err != nil {
		return err
	}
	return a.UpdateStatus(l.status)
}
