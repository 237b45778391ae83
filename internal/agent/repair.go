package agent

import (
	"context"
	"errors"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/state"
)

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
	return interrupted || attachment.NeedsKeys(), err
}
