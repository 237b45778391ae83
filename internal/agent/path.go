package agent

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// errStale ends a job that another call has made pointless, as by taking the tunnel to another path.
var errStale = errors.New("the tunnel has changed meanwhile")

// A pathID names one path of one tunnel. It never changes, so work may take it along.
type pathID struct {
	key   state.Key
	netns netns.ID
	route spec.Path
}

// matches reports whether a record, which may be nil, has its tunnel on this path.
func (id pathID) matches(r *state.Record) bool {
	return isWatched(r) && r.NetNS.ID == id.netns && r.Tunnel().Path() == id.route
}

// A path holds what a controller has found out about its tunnel, and what no longer counts after a failover.
type path struct {
	pathID
	// ctx ends when the tunnel leaves the path.
	ctx    context.Context
	cancel context.CancelFunc

	outage outage
	// probed is the outcome of the last probe, until the health machine gets it.
	probed health.Event
	mtu    mtuSchedule
	lease  *lease

	// gateway is nil unless the server is a ticket's.
	gateway        *gatewayWatcher
	gatewayAt      wgconf.Endpoint
	releaseGateway func()
	// takenOver is when another replica was found to answer there. It is zero again once the tunnel has enrolled.
	takenOver time.Time
}

func (c *controller) enterPath(ctx context.Context, r *state.Record) {
	p := &path{pathID: pathID{c.key, r.NetNS.ID, r.Tunnel().Path()}}
	p.ctx, p.cancel = context.WithCancel(ctx)
	// The new path joins the watcher before the old one leaves it, so that the watcher keeps what it knows.
	if server := r.Tunnel().Server(); server.Ticket.ID != "" {
		p.gatewayAt = wgconf.Endpoint{Host: server.Peers[0].Host, Port: server.Peers[0].Port}
		p.gateway, p.releaseGateway = c.agent.watchGateway(ctx, p.gatewayAt)
	}
	c.leavePath()
	c.tunnel.path = p
	c.tunnel.health.Reset()
	c.followPath(r.Tunnel())
}

func (c *controller) leavePath() {
	p := c.tunnel.path
	if p == nil {
		return
	}
	p.cancel()
	p.outage.end()
	if p.gateway != nil {
		p.releaseGateway()
	}
	for t := range taskScan {
		if t.belongsToPath() {
			c.cancel(t)
		}
	}
}

// load returns the whole record of a tunnel that is still on a path.
func (a *Agent) load(on pathID) (*state.Record, error) {
	r, err := a.Dir.Load(on.key)
	if err == nil && !on.matches(r) {
		return nil, errStale
	}
	return r, err
}

// change runs f on an attachment under its lock, if its tunnel is still on a path.
func (a *Agent) change(ctx context.Context, on pathID, f func(*reconcile.Attachment) error) error {
	attachment := a.attachment(on.key)
	defer attachment.Close()
	if err := attachment.LockAndLoad(ctx, on.key); err != nil {
		return err
	}
	if !on.matches(attachment.Record) {
		return errStale
	}
	if err := attachment.EnterNamespaceOf(attachment.Record); err != nil {
		return err
	}
	err := f(attachment)
	a.logChanges(on.key, attachment.Changes.Words())
	return err
}

// inspect is [Agent.change] without the lock, for an f that changes neither the record nor the tunnel.
func (a *Agent) inspect(_ context.Context, on pathID, f func(*reconcile.Attachment) error) error {
	r, err := a.load(on)
	if err != nil {
		return err
	}
	attachment := a.attachment(on.key)
	defer attachment.Close()
	attachment.Record = r
	if err := attachment.EnterNamespaceOf(r); err != nil {
		return err
	}
	return f(attachment)
}

// updateStatus returns the work of saving an observation.
func (c *controller) updateStatus(update func(*state.Status)) work {
	a, on := c.agent, c.tunnel.path.pathID
	return func(ctx context.Context) step {
		return finish(a.change(ctx, on, func(attachment *reconcile.Attachment) error { return attachment.UpdateStatus(update) }))
	}
}
