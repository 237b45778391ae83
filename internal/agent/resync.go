package agent

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file is the sync task, and the periodic resync that gives one to every attachment.

const (
	// resyncsPerAudit says how often a namespace is compared with its record although the kernel has reported no change.
	// It reports none in a WireGuard device.
	resyncsPerAudit = 12
	// What is due for all attachments at once is spread out: each gets pace, and they go in batches that wake the agent once.
	pace, batchSize = 10 * time.Millisecond, 16
)

// keepResyncing spreads the first resync over a whole interval, because a fleet is restarted in step.
func (a *Agent) keepResyncing(ctx context.Context) {
	for pause := rand.N(a.Interval); sleep(ctx, pause); pause = a.Interval/2 + rand.N(a.Interval) {
		a.resync(ctx)
	}
}

// resync has every attachment follow its secret, and waits for that.
func (a *Agent) resync(ctx context.Context) {
	began := time.Now()
	a.resyncBegan.Store(began.Unix())
	defer a.resyncBegan.Store(0)
	for _, collected := range a.Collect(ctx) {
		if err := a.report(collected); err != nil {
			a.Log.Warn(collected.Problem)
		}
	}
	a.nodeChanged.raise()
	keys, err := a.Dir.All()
	if err != nil {
		a.Log.Error("cannot list the attachments", "error", err)
	}
	outcomes := a.syncAll(ctx, slices.DeleteFunc(keys, func(key state.Key) bool { return !a.serves(key) }))
	if ctx.Err() != nil {
		return
	}
	a.reviveFlows(outcomes...)
	a.metrics.resynced(outcomes)
	a.closeUnusedSince(ctx, began)
}

// syncAll asks for no more syncs than can run at once, so that an urgent one never queues behind a whole resync.
func (a *Agent) syncAll(ctx context.Context, keys []state.Key) []Outcome {
	outcomes := make([]Outcome, len(keys))
	var syncs errgroup.Group
	syncs.SetLimit(a.Concurrency)
	batches := rate.NewLimiter(rate.Every(batchSize*pace), 1)
	for i, key := range keys {
		if i%batchSize == 0 {
			_ = batches.Wait(ctx) // It fails once ctx has ended, and then so does the rest.
		}
		syncs.Go(func() error {
			done := make(chan Outcome, 1)
			a.post(ctx, key, func(e *events) { e.resync = done })
			select {
			case outcomes[i] = <-done:
			case <-ctx.Done():
			}
			return nil
		})
	}
	_ = syncs.Wait()
	return outcomes
}

func (c *controller) scheduleSync() {
	c.isSuspect = true
	c.schedule(taskSync, 0)
}

func (c *controller) scheduleResync(done chan<- Outcome) {
	c.resync = done
	c.schedule(taskSync, 0)
	c.resyncs++
	if c.resyncs%resyncsPerAudit == 0 {
		c.schedule(taskRepair, 0)
	}
}

// sync has the attachment follow its secret. It never fails over: that is for the health machine to decide.
func (c *controller) sync() work {
	a, key, resync := c.agent, c.key, c.resync
	isWell := !c.isSuspect && c.jobs[taskSync].failures == 0 && c.tunnel != nil && c.tunnel.verdict == 0
	c.resync = nil
	c.isSuspect = false
	return func(ctx context.Context) step {
		outcome := a.syncUnlessCurrent(ctx, key, isWell)
		err := a.report(outcome)
		if resync != nil {
			resync <- outcome
		} else if len(outcome.Changed) > 0 {
			a.reviveFlows(outcome)
		}
		return finish(err)
	}
}

// syncUnlessCurrent only asks the store and the resolver, if the tunnel is well and they have no news.
func (a *Agent) syncUnlessCurrent(ctx context.Context, key state.Key, isWell bool) Outcome {
	if isWell {
		r, _ := a.Dir.Load(key) // The visit reports it.
		if a.isCurrent(ctx, r) {
			return Outcome{Key: key, masquerade: r.Masquerade}
		}
	}
	return a.visit(ctx, key, nil, (*visit).follow)
}

// isCurrent reports whether a tunnel's secret is the one that was applied, and its endpoints still have their names.
func (a *Agent) isCurrent(ctx context.Context, r *state.Record) bool {
	if !isWatched(r) || r.Pending != nil || r.Status.Revoked {
		return false
	}
	t := r.Tunnel()
	if t.Server().Ticket.ID != "" || r.IsHub() {
		return false // Each sync renews a ticket's lease, and takes a hub's settings from its members.
	}
	c, err := a.client(r.Applied.Secret)
	if err != nil || !c.isUnchanged(ctx, r.Applied.Secret) {
		return false
	}
	hosts, err := a.hurriedCompleter().LookUp(ctx, t.Server())
	hasMoved := func(peer spec.Peer) bool {
		return peer.Host != "" && !slices.Contains(hosts[peer.Host], t.Choices.Endpoints[peer.PublicKey].Addr())
	}
	return err == nil && !slices.ContainsFunc(t.Server().Peers, hasMoved)
}

// report logs an outcome's changes, and returns its problem.
func (a *Agent) report(outcome Outcome) error {
	a.logChanges(outcome.Key, outcome.Changed)
	if len(outcome.Changed) > 0 {
		a.observe(outcome.Key)
	}
	if outcome.Problem != "" {
		return errors.New(outcome.Problem)
	}
	return nil
}

// reviveFlows is [Syncer.forgetUntranslated] for outcomes that have been logged.
func (a *Agent) reviveFlows(outcomes ...Outcome) {
	for i := range outcomes {
		outcomes[i].Changed = nil
	}
	a.forgetUntranslated(outcomes)
	for _, outcome := range outcomes {
		a.logChanges(outcome.Key, outcome.Changed)
	}
}
