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

// passesPerAudit says how often a namespace is compared with its record, although the kernel has told of no change. It tells of none
// in a WireGuard device.
const passesPerAudit = 12

// repeatPasses spreads the first over a whole interval, because a fleet is restarted in step.
func (a *Agent) repeatPasses(ctx context.Context) {
	timer := time.NewTimer(rand.N(a.Interval))
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		}
		a.pass(ctx)
		timer.Reset(a.Interval/2 + rand.N(a.Interval))
	}
}

// pass has every attachment follow its secret, and waits for that.
func (a *Agent) pass(ctx context.Context) {
	began := time.Now()
	a.passBegan.Store(began.Unix())
	defer a.passBegan.Store(0)
	for _, collected := range a.Collect(ctx) {
		a.logChanges(collected.Key, collected.Changed)
		if collected.Problem != "" {
			a.Log.Warn(collected.Problem)
		}
	}
	a.queue.Add(item{task: taskNode})
	keys, err := a.Dir.All()
	if err != nil {
		a.Log.Error("cannot list the attachments", "error", err)
	}
	outcomes, err := a.syncAll(ctx, slices.DeleteFunc(keys, func(key state.Key) bool { return !a.serves(key) }))
	if err != nil {
		return
	}
	a.reviveFlows(outcomes...)
	a.metrics.passed(outcomes)
	a.closeUnusedSince(ctx, began)
}

// syncAll fails only when ctx ends.
func (a *Agent) syncAll(ctx context.Context, keys []state.Key) ([]Outcome, error) {
	a.passes++
	done := make(chan Outcome, len(keys))
	var looks errgroup.Group
	looks.SetLimit(a.Concurrency)
	// A look costs little more than a wake-up, so they go in batches.
	batches := rate.NewLimiter(rate.Every(burst*pace), 1)
	for i, key := range keys {
		if i%burst == 0 {
			if err := batches.Wait(ctx); err != nil {
				return nil, err
			}
		}
		isAudited := (a.passes+i)%passesPerAudit == 0
		looks.Go(func() error {
			a.lookAt(ctx, key, isAudited, done)
			return nil
		})
	}
	outcomes := make([]Outcome, len(keys))
	for i := range outcomes {
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case outcomes[i] = <-done:
		}
	}
	return outcomes, nil
}

// lookAt has an attachment synced, unless that could change nothing.
func (a *Agent) lookAt(ctx context.Context, key state.Key, isAudited bool, done chan<- Outcome) {
	r := a.undisturbed(key)
	if r == nil || !a.isCurrent(ctx, r) {
		a.awaited.put(key, done)
		a.queue.Add(item{key, taskSync})
		return
	}
	if isAudited {
		a.queue.Add(item{key, taskRepair})
	}
	done <- Outcome{Key: key, masquerade: r.Masquerade}
}

// undisturbed returns the record of a tunnel that works, and of whose namespace the kernel has told nothing since the last pass.
func (a *Agent) undisturbed(key state.Key) *state.Record {
	m := a.monitors.get(key)
	if m == nil {
		return nil
	}
	wasDisturbed := m.disturbed.Swap(false)
	if wasDisturbed || a.queue.isFailing(item{key, taskSync}) || a.Dir.Verdict(key) != 0 {
		return nil
	}
	r, _ := a.Dir.Load(key) // The sync reports it.
	if !isWatched(r) || r.Pending != nil || r.Status.Revoked {
		return nil
	}
	return r
}

// isCurrent reports whether a tunnel's secret is the one that was applied, and its endpoints still have their names.
func (a *Agent) isCurrent(ctx context.Context, r *state.Record) bool {
	t := r.Tunnel()
	if t.Server().Ticket.ID != "" {
		return false // Each sync renews its lease.
	}
	c, err := a.client(r.Applied.Secret)
	if err != nil || !c.isUnchanged(ctx, r.Applied.Secret) {
		return false
	}
	hosts, err := hurriedCompleter().LookUp(ctx, t.Server())
	hasMoved := func(peer spec.Peer) bool {
		return peer.Host != "" && !slices.Contains(hosts[peer.Host], t.Choices.Endpoints[peer.PublicKey].Addr())
	}
	return err == nil && !slices.ContainsFunc(t.Server().Peers, hasMoved)
}

// sync has one attachment follow its secret. It moves no tunnel: that is for the health machine to decide.
func (a *Agent) sync(ctx context.Context, key state.Key) error {
	pass := a.awaited.take(key)
	outcome := a.visit(ctx, key, (*visit).follow)
	err := a.conclude(outcome)
	if pass != nil {
		pass <- outcome
	} else if len(outcome.Changed) > 0 {
		a.reviveFlows(outcome)
	}
	return err
}

// conclude tells of a visit's changes, and returns its problem.
func (a *Agent) conclude(outcome Outcome) error {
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
