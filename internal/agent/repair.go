package agent

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/hub"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// nodeSettleTime lets the many changes of a firewall's start gather.
const nodeSettleTime = 500 * time.Millisecond

// repair puts back what has changed in a namespace, from the record alone. It leaves to a sync what needs the secret.
func (c *controller) repair() work {
	a, key := c.agent, c.key
	return func(ctx context.Context) step {
		needsSync, err := a.repair(ctx, key)
		return func() (work, error) {
			if needsSync {
				a.observe(key)
				c.scheduleSync()
			}
			return nil, err
		}
	}
}

func (a *Agent) repair(ctx context.Context, key state.Key) (needsSync bool, err error) {
	attachment := a.attachment(key)
	defer attachment.Close()
	// The change that the kernel has reported may be another call's, and is then over once that unlocks.
	err = attachment.LockAndLoad(ctx, key)
	r := attachment.Record
	if err != nil || r == nil || r.Phase != state.Ready {
		return false, err
	}
	if err := attachment.EnterNamespaceOf(r); err != nil {
		return false, err
	}
	// A hub's uplink is for the node task to make.
	if key.IsHub() && hub.NeedsKeeping(a.Dir) {
		a.nodeChanged.raise()
	}
	interrupted := r.Pending != nil
	err = restore(context.WithoutCancel(ctx), attachment)
	a.logChanges(key, attachment.Changes.Words())
	if attachment.Changes.Has(datapath.PartMasquerade) {
		a.reviveFlows(flowsOf(attachment))
	}
	return interrupted || attachment.NeedsKeys(), err
}

// keepNode restores the node's rules at the start, and after each change of its nftables.
func (a *Agent) keepNode(ctx context.Context) {
	a.repeat(ctx, taskNode, a.restoreNode, func(retry time.Duration) {
		a.nodeChanged.await(ctx, retry)
		sleep(ctx, nodeSettleTime)
	})
}

// repeat runs one of the node's tasks until ctx ends. After each run, wait gets the pause until a retry, which is long after a success.
func (a *Agent) repeat(ctx context.Context, t task, run func(context.Context) error, wait func(retry time.Duration)) {
	for failures := 0; ; {
		err := run(ctx)
		if ctx.Err() != nil {
			return
		}
		a.failures.record(jobID{task: t}, err)
		if err == nil {
			failures = 0
			wait(time.Hour)
		} else {
			failures++
			wait(retryPause(failures, longestRetry))
		}
	}
}

// restoreNode follows a change of the node's nftables, which on some nodes comes every second. So one
// attachment stands for its whole network, whose masquerade rules share a table.
func (a *Agent) restoreNode(ctx context.Context) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	networks, _ := a.Dir.Networks() // The scan reports it.
	for _, network := range networks {
		keys, _ := a.Dir.List(network)
		if !a.lacksMasquerade(keys) {
			continue
		}
		for _, key := range keys {
			a.post(ctx, key, func(e *events) { e.needsRepair = true })
		}
	}
	var problems []error
	for _, outcome := range a.RestoreNode(ctx) {
		problems = append(problems, a.report(outcome))
	}
	return errors.Join(problems...)
}

// lacksMasquerade asks the first of these attachments that runs.
func (a *Agent) lacksMasquerade(keys []state.Key) bool {
	for _, key := range keys {
		r, _ := a.Dir.Load(key) // Its controller reports one that is damaged.
		if r != nil && r.Phase == state.Ready {
			return (&reconcile.Attachment{Record: r}).LacksMasquerade()
		}
	}
	return false
}
