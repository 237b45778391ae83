package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file keeps what a controller knows of its tunnel in line with the record.

// errUnwatched marks a failure of the agent's own, after which a tunnel has no failover.
var errUnwatched = errors.New("the tunnel is not watched")

// A tunnel is what a controller keeps for as long as its attachment has a tunnel in one namespace.
type tunnel struct {
	// record lacks what only a change needs, since a full node has a thousand of them.
	record     *state.Record
	isChained  bool
	namespace  namespace
	path       *path
	secret     subscription
	status     statusPort
	portSearch portSearch
	// givenToMembers stands for all that a hub's members take from its record.
	givenToMembers string

	health health.Machine
	// needsSnapshot is set when the timestamps are not enough for the next watch. isDead is what the last snapshot has found.
	needsSnapshot, isDead bool
	// verdict is the machine's, as it was last announced. wasUnanswered lasts from a verdict until an answer on any path.
	verdict       health.Cause
	wasUnanswered bool
	// endIdle is nil unless the tunnel is idle, which it is until idleUntil at the latest. isWoken is set by its next packet.
	endIdle   func()
	idleUntil time.Time
	isWoken   bool
}

func isWatched(r *state.Record) bool { return r != nil && r.Phase == state.Ready && r.Tunnel() != nil }

// followRecord reads the record if that has changed. Afterwards c.tunnel is nil if there is none to watch.
func (c *controller) followRecord(ctx context.Context) error {
	if c.tunnel != nil && !c.tunnel.namespace.exists() {
		if c.key.IsHub() {
			c.agent.nodeChanged.raise() // The node task makes it anew.
			c.agent.observe(c.key)
		} else if c.tunnel.isChained {
			c.scheduleSync() // No DEL may come for it.
		}
		c.dropTunnel()
	}
	stamp := c.agent.Dir.Stamp(c.key)
	// The saves of one change can fall into one tick of the file system's clock, so a pending record is always read again.
	if c.tunnel != nil && c.stamp == stamp && c.tunnel.record.Pending == nil {
		return nil
	}
	r, err := c.agent.Dir.Load(c.key)
	c.stamp = stamp
	c.isGone = r == nil && err == nil
	if r != nil && r.Phase == state.Ready && r.Pending != nil {
		c.schedule(taskRepair, settleTime)
	}
	if !isWatched(r) {
		c.dropTunnel()
		return unwatched(err)
	}
	if c.tunnel == nil || c.tunnel.record.NetNS.ID != r.NetNS.ID {
		c.dropTunnel()
		if err := c.openTunnel(r); err != nil {
			return unwatched(err)
		}
	}
	c.adopt(ctx, r)
	return nil
}

// unwatched marks an error as the agent's own, unless a restart of the agent could not cure it.
func unwatched(err error) error {
	for _, lasting := range []error{nil, state.ErrUnusable, netns.ErrHidden, netns.ErrGone, fs.ErrPermission} {
		if errors.Is(err, lasting) {
			return err
		}
	}
	return fmt.Errorf("%w: %w", errUnwatched, err)
}

func (c *controller) openTunnel(r *state.Record) error {
	ns, err := c.agent.openNamespace(r, c.inbox)
	if err != nil {
		return err
	}
	c.tunnel = &tunnel{namespace: ns}
	// The rules may have been changed while no agent ran, or this release may make other rules of the record.
	if r.Added.Before(c.agent.started) {
		c.isSuspect = true
		c.schedule(taskRepair, c.agent.firstRepairs.Reserve().Delay())
	} else if r.Tunnel().Spec.IsMember() {
		c.schedule(taskRepair, settleTime) // Its hub may have changed during its ADD.
	}
	return nil
}

func (c *controller) dropTunnel() {
	t := c.tunnel
	if t == nil {
		return
	}
	c.leavePath()
	t.secret.end()
	t.status.stop()
	t.stopIdling()
	t.namespace.close()
	_ = c.agent.announcement.SetVerdict(c.key, 0) // An unlock fails only for want of memory.
	c.tunnel = nil
}

// adopt makes a record the tunnel's.
func (c *controller) adopt(ctx context.Context, r *state.Record) {
	t, applied := c.tunnel, r.Tunnel()
	if t.path == nil || !t.path.matches(r) {
		c.enterPath(ctx, r)
	}
	c.subscribe(ctx, r)
	t.health.Settings = health.Settings{
		Failover: applied.Spec.Failover.Limit(), HasProbe: applied.Spec.Probe.IsValid(), Listens: applied.Spec.Listens(),
		Servers: applied.Spec.ServerCount(), Enrols: t.path.gateway != nil,
	}
	t.isChained = r.Delegate == nil
	t.needsSnapshot = true
	if applied.Spec.Forward.Wanted {
		c.schedule(taskPort, 0)
	}
	if r.IsHub() {
		c.followWithMembers(r)
	}

	applied.Spec.Servers = []spec.Server{*applied.Server()}
	r.Applied.Inputs = state.Inputs{}
	r.Delegate = nil
	r.Result = nil
	t.record = r
	c.agent.observe(c.key)
}
