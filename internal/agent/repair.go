package agent

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// nodeSettleTime lets the many changes of a firewall's start gather.
const nodeSettleTime = 500 * time.Millisecond

// repair puts back what has changed in a namespace, from the record alone. What needs the secret it leaves to a sync.
func (a *Agent) repair(ctx context.Context, key state.Key) error {
	needsSync, err := a.restore(ctx, key)
	if needsSync {
		a.observe(key)
		a.queue.Add(item{key, taskSync})
	}
	return err
}

func (a *Agent) restore(ctx context.Context, key state.Key) (needsSync bool, err error) {
	attachment := a.attachment(key)
	defer attachment.Close()
	// The change that the kernel has told of may be another call's, and is then over once that unlocks.
	err = attachment.LockAndLoad(ctx, key)
	r := attachment.Record
	if err != nil || r == nil || r.Phase != state.Ready {
		return false, err
	}
	err = attachment.Enter(r.NetNS.Open())
	if errors.Is(err, netns.ErrGone) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	interrupted := r.Pending != nil
	err = attachment.Restore(context.WithoutCancel(ctx))
	a.logChanges(key, attachment.Changes.Words())
	if attachment.Changes.Has(datapath.PartMasquerade) {
		a.reviveFlows(Outcome{Key: key, masquerade: r.Masquerade, addresses: attachment.UnderlayAddresses()})
	}
	return interrupted || attachment.NeedsKeys(), err
}

// restoreNode follows a change of the node's nftables, which on some nodes comes every second. So one
// attachment stands for its whole network, whose masquerade rules share a table.
func (a *Agent) restoreNode(ctx context.Context) error {
	networks, _ := a.Dir.Networks() // The scan reports it.
	for _, network := range networks {
		keys, _ := a.Dir.List(network)
		if !a.lacksMasquerade(keys) {
			continue
		}
		for _, key := range keys {
			a.queue.Add(item{key, taskRepair})
		}
	}
	var problems []error
	for _, outcome := range a.RestoreNode(ctx) {
		problems = append(problems, a.conclude(outcome))
	}
	return errors.Join(problems...)
}

// lacksMasquerade asks the first of these attachments that runs.
func (a *Agent) lacksMasquerade(keys []state.Key) bool {
	for _, key := range keys {
		r, _ := a.Dir.Load(key) // Its own tasks report one that is damaged.
		if r != nil && r.Phase == state.Ready {
			return (&reconcile.Attachment{Record: r}).LacksMasquerade()
		}
	}
	return false
}
