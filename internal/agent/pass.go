package agent

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/state"
)

// passPace spreads a pass's syncs out, so that they never stand in the queue before a failover.
const passPace = 10 * time.Millisecond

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

// pass has every attachment synced, and waits for that.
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
	outcomes, err := a.syncAll(ctx, keys)
	if err != nil {
		return
	}
	a.reviveFlows(outcomes...)
	a.metrics.passed(outcomes)
	a.closeUnusedSince(ctx, began)
}

// syncAll fails only when ctx ends.
func (a *Agent) syncAll(ctx context.Context, keys []state.Key) ([]Outcome, error) {
	pace := rate.NewLimiter(rate.Every(passPace), a.Concurrency)
	done := make(chan Outcome, len(keys))
	for _, key := range keys {
		if err := pace.Wait(ctx); err != nil {
			return nil, err
		}
		a.awaited.put(key, done)
		a.queue.Add(item{key, taskSync})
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
