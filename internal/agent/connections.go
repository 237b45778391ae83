package agent

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file is the connections task. After a change that the far side can see, it has each TCP connection of the workload's
// either go on or fail, so that no program waits for ever.

const connectionsPause = 300 * time.Millisecond

// A disruption is what has happened to a tunnel's connections, and has not been seen to.
type disruption struct {
	// hasMoved is set if the tunnel is on another path, where the far side may drop them without a word.
	hasMoved bool
	// former has the addresses that the tunnel has had before.
	former []netip.Prefix
}

func (d *disruption) add(other disruption) {
	d.hasMoved = d.hasMoved || other.hasMoved
	d.former = append(d.former, other.former...)
}

// disrupt passes a hub's on to its members, which have the sockets.
func (c *controller) disrupt(d disruption) {
	if c.key.IsHub() {
		c.agent.tellMembers(c.key, func(e *events) {
			e.isDisrupted = true
			e.disruption.hasMoved = e.disruption.hasMoved || d.hasMoved
		})
		return
	}
	c.disruption.add(d)
	c.schedule(taskConnections, 0)
}

// followPath notes a tunnel's path. Each but the first disrupts its connections. That of a rebuilt hub may be the same as before.
func (c *controller) followPath(t *spec.Tunnel) {
	if c.lastPath != (spec.Path{}) {
		c.disrupt(disruption{hasMoved: c.lastPath != t.Path(), former: c.lastAddresses})
	}
	c.lastPath = t.Path()
	c.lastAddresses = t.Server().Addresses
}

// mustWaitWithConnections reports whether it is too early to probe them. No probe gets through a tunnel that is unanswered.
// After a takeover, the node's other tunnels are down until they have enrolled, so those get the processors first.
func (c *controller) mustWaitWithConnections() bool {
	gateway := c.tunnel.path.gateway
	return c.tunnel.verdict != 0 || gateway != nil && gateway.sinceFollowed() < connectionsPause
}

func (c *controller) checkConnections() work {
	if c.mustWaitWithConnections() {
		c.schedule(taskConnections, connectionsPause)
		return nil
	}
	a, on, d := c.agent, c.tunnel.path.pathID, c.disruption
	c.disruption = disruption{}
	return func(ctx context.Context) step {
		isDone := false
		err := a.inspect(ctx, on, func(attachment *reconcile.Attachment) error {
			isDone = awaitHandshake(ctx, attachment)
			if !isDone {
				return nil
			}
			return checkConnections(ctx, attachment, d)
		})
		return func() (work, error) {
			if !isDone && err == nil {
				c.disruption.add(d)
				c.schedule(taskConnections, pollPause)
			}
			return nil, err
		}
	}
}

// awaitHandshake reports whether the tunnel has had one within a short time. Before that, no connection can get an answer.
func awaitHandshake(ctx context.Context, a *reconcile.Attachment) bool {
	const tries, pause = 10, 100 * time.Millisecond
	for range tries {
		condition, _ := a.Condition()
		if condition.Works() && condition.Snapshot.HasAnswered() {
			return true
		}
		if !sleep(ctx, pause) {
			break
		}
	}
	return false
}

func checkConnections(ctx context.Context, a *reconcile.Attachment, d disruption) error {
	t := a.Record.Tunnel()
	gone := slices.DeleteFunc(slices.Clone(d.former), t.Server().HasAddress)
	var both errgroup.Group
	if len(gone) > 0 {
		both.Go(func() error { return a.Datapath.AbortStuckCalls(ctx, gone) })
	}
	both.Go(func() error {
		aborted, err := a.Datapath.ProbeConnections(ctx, t, d.hasMoved)
		if aborted > 0 && err == nil {
			a.Log.Info("aborted the connections that get no answer through the new server", "count", aborted)
		}
		return err
	})
	return both.Wait()
}
