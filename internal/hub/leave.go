package hub

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/veth"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A Departure says which hubs a workload leaves, and how.
type Departure struct {
	Key state.Key
	// Except names a hub at which it stays.
	Except string
	// MayReturn is set for a workload that has run, and may be restarting. Its hub then lingers, if an agent can remove it later.
	MayReturn bool
}

// Leave takes a workload off each hub that lists it. It asks the lists, since the workload may have no record.
func Leave(ctx context.Context, node reconcile.Node, d Departure) (err error) {
	keys, _ := node.Dir.List(state.HubNetwork) // A folder that cannot be read must not stop a DEL.
	for _, key := range keys {
		members, _ := node.Dir.Members(key)
		i := members.Index(d.Key)
		if i >= 0 && !members.All[i].HasLeft() && key.ContainerID != d.Except {
			err = errors.Join(err, withLock(ctx, node, key, func(h *hub) error { return h.dismiss(ctx, d) }))
		}
	}
	if len(keys) > 0 {
		Collect(ctx, node, new(spec.Spec), d.Except)
	}
	return err
}

func withLock(ctx context.Context, node reconcile.Node, key state.Key, f func(*hub) error) error {
	h, err := lock(ctx, node, key)
	if h == nil {
		return err
	}
	defer h.Close()
	return f(h)
}

func (h *hub) dismiss(ctx context.Context, d Departure) error {
	i := h.members.Index(d.Key)
	if i < 0 {
		return nil
	}
	member := h.members.All[i]
	h.members.All[i].Left = time.Now()
	if !d.MayReturn {
		h.members.All = slices.Delete(h.members.All, i, i+1)
	}
	// A full folder must not stop a DEL. The upkeep drops a member that has no folder.
	if err := h.Entry.SaveMembers(h.members); err != nil {
		h.Log.Warn("the hub still lists the workload", "error", fault.Message(err))
	}
	if isIdle(h.Dir, h.members) {
		return h.remove(ctx)
	}
	return h.release(ctx, member)
}

// isIdle reports whether no member is present, and none that has left is waited for.
func isIdle(dir state.Dir, members state.Members) bool {
	return len(members.All) == 0 || len(members.Present()) == 0 && !dir.HasAgent()
}

// release takes the link and the ports from a member that has left.
func (h *hub) release(ctx context.Context, member state.Membership) error {
	if !h.isReady() || h.enter() != nil {
		return nil // A new namespace gets only what the list has.
	}
	if err := veth.Disconnect(h.NS, member.Number); err != nil {
		return err
	}
	if h.hasDeliveries() {
		return nil
	}
	if err := h.SetDeliveries(ctx, h.members.Deliveries()); err != nil {
		h.Log.Warn("the hub's ports still lead to the workload's address, until the next sync", "error", fault.Message(err))
	}
	h.forgetFlows(member)
	return nil
}

func (h *hub) forgetFlows(member state.Membership) {
	if h.enter() != nil {
		return
	}
	if err := h.NS.Do(func() error { return firewall.ForgetMember(member.Number) }); err != nil {
		h.Log.Warn(fault.Message(err))
	}
}
