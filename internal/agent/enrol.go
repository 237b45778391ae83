package agent

import (
	"context"
	"time"
)

// This file is the enrol task. It brings a ticket's tunnel back to a gateway that has lost its lease or its session.

// enrolmentPatience is how long the enrolments after a takeover may stall before a tunnel that waits for its own gets a liveness
// check all the same. No handshake can succeed before the enrolment, and those of a full node would take the processors from it.
const enrolmentPatience = 3 * time.Second

// followTakeover matters most for an idle tunnel, which would not notice that the far side cannot reach it.
func (c *controller) followTakeover() {
	c.tunnel.path.takenOver = time.Now()
	c.schedule(taskEnrol, 0)
	c.schedule(taskWatch, enrolmentPatience)
}

// awaitsEnrolment reports whether the watch is to leave the tunnel alone for now. Once the patience is over, it has the tunnel checked.
func (c *controller) awaitsEnrolment() bool {
	t := c.tunnel
	takenOver := t.path.takenOver
	if takenOver.IsZero() {
		return false
	}
	if t.path.patienceLeft() > 0 {
		return true
	}
	t.path.takenOver = time.Time{}
	t.health.Doubt(takenOver)
	t.needsSnapshot = true
	return false
}

// patienceLeft counts from the takeover, or from when the last other tunnel has followed it.
func (p *path) patienceLeft() time.Duration {
	return enrolmentPatience - min(time.Since(p.takenOver), p.gateway.sinceFollowed())
}

// enrol is a sync that ends with a handshake. It waits for the gateway and the store first, so that neither can keep
// the attachment's lock from a failover.
func (c *controller) enrol() work {
	a, t, p := c.agent, c.tunnel, c.tunnel.path
	if t.record.Status.Revoked {
		return nil // The sync that finds its secret again will enrol it.
	}
	key, gateway, fetch := c.key, p.gateway, p.outage.fetch
	return func(ctx context.Context) step {
		if err := gateway.awaitAnswer(ctx); err != nil {
			return finish(err)
		}
		if err := a.enrolments.Acquire(ctx, 1); err != nil {
			return finish(err)
		}
		defer a.enrolments.Release(1)
		began := time.Now()
		err := a.report(a.visit(ctx, key, fetch, (*visit).enrolAgain))
		return func() (work, error) {
			// This enrolment also serves a takeover that was announced while it waited.
			if err == nil && !p.takenOver.After(began) {
				if !p.takenOver.IsZero() {
					gateway.markFollowed()
				}
				p.takenOver = time.Time{}
				c.cancel(taskEnrol)
			}
			if err == nil {
				c.disrupt(disruption{}) // The replica may know none of the tunnel's connections.
			}
			t.needsSnapshot = true // The handshake may be lost.
			c.schedule(taskWatch, shortestEpochPause)
			return nil, err
		}
	}
}
