package hub

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/veth"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// An Outcome is what [Keep] has done to one hub.
type Outcome struct {
	Key     state.Key
	Changed []string
	Err     error
}

// Keep removes the hubs that have no members, and gives the others back their namespace, their uplink and their way past
// the node's firewall. A new namespace has no tunnel until the next sync. Keep needs the node's mounts and programs.
func Keep(ctx context.Context, node reconcile.Node) (outcomes []Outcome) {
	keys, _ := node.Dir.List(state.HubNetwork) // A sync reports it.
	for _, key := range keys {
		var changed []string
		err := withLock(ctx, node, key, func(h *hub) error {
			err := h.keep(ctx)
			changed = h.Changes.Words()
			return err
		})
		if len(changed) > 0 || err != nil {
			outcomes = append(outcomes, Outcome{key, changed, err})
		}
	}
	return outcomes
}

func (h *hub) keep(ctx context.Context) error {
	isGone := errors.Is(h.enter(), netns.ErrGone)
	listed := len(h.members.All)
	h.members.All = slices.DeleteFunc(h.members.All, func(m state.Membership) bool {
		// A state folder that is not in /run still has the records from before a reboot.
		return isLost(h.Dir, m) || isGone && h.HasEnded(m.Key)
	})
	if isIdle(h.Dir, h.members) {
		return h.remove(ctx)
	}
	if len(h.members.All) < listed {
		if err := h.Entry.SaveMembers(h.members); err != nil {
			return err
		}
	}
	if !h.isReady() {
		return nil // The next member's ADD finishes it.
	}
	if err := h.provideNamespace(ctx); err != nil {
		return err
	}
	return errors.Join(h.provideUplink(ctx), h.admit(ctx))
}

// isLost reports whether a member has gone without leaving.
func isLost(dir state.Dir, m state.Membership) bool {
	_, err := os.Stat(dir.Path(m.Key))
	return !m.HasLeft() && errors.Is(err, os.ErrNotExist)
}

// NeedsKeeping reports whether [Keep] is likely to have work. It takes no lock and runs no program.
func NeedsKeeping(dir state.Dir) bool {
	keys, _ := dir.List(state.HubNetwork)
	return slices.ContainsFunc(keys, func(key state.Key) bool {
		members, _ := dir.Members(key)
		isAbandoned := !slices.ContainsFunc(members.All, func(m state.Membership) bool { return !isLost(dir, m) })
		// An unanswered hub may have lost its way past the firewall.
		return isAbandoned || dir.Verdict(key) != 0 || lacksUplink(dir, key)
	})
}

func lacksUplink(dir state.Dir, key state.Key) bool {
	r, _ := dir.Load(key)
	if r == nil || r.Phase != state.Ready {
		return false
	}
	ns, err := r.NetNS.Open()
	if err != nil {
		return true
	}
	defer ns.Close()
	return !veth.UplinkOf(key.ContainerID).IsUp(ns, r.Masquerade)
}

// Collect removes the hubs whose time is over. With a spec, it also removes those without members that hold one of
// its keys. It leaves the hub except alone.
func Collect(ctx context.Context, node reconcile.Node, wanted *spec.Spec, except string) {
	keys, _ := node.Dir.List(state.HubNetwork) // A sync reports it.
	for _, key := range keys {
		if key.ContainerID == except {
			continue
		}
		isInTheWay := func(members state.Members) bool {
			return isIdle(node.Dir, members) || len(members.Present()) == 0 && holdsKeyOf(node.Dir, key, wanted)
		}
		if members, err := node.Dir.Members(key); err != nil || !isInTheWay(members) {
			continue
		}
		err := withLock(ctx, node, key, func(h *hub) error {
			if !isInTheWay(h.members) {
				return nil
			}
			return h.remove(ctx)
		})
		if err != nil {
			node.Log.Warn(fault.Message(err))
		}
	}
}

// Holding returns the name of a hub that has members, and holds one of a spec's keys at its server. Otherwise it returns nothing.
func Holding(dir state.Dir, wanted *spec.Spec) string {
	keys, _ := dir.List(state.HubNetwork) // Then the workload's own claim fails.
	for _, key := range keys {
		members, _ := dir.Members(key)
		if len(members.Present()) > 0 && holdsKeyOf(dir, key, wanted) {
			return key.ContainerID
		}
	}
	return ""
}

// holdsKeyOf takes nil for any key.
func holdsKeyOf(dir state.Dir, key state.Key, wanted *spec.Spec) bool {
	r, _ := dir.Load(key) // One that is damaged holds nothing that is known.
	if wanted == nil || r == nil || r.Tunnel() == nil {
		return wanted == nil
	}
	held := r.Tunnel().Server().KeyClaim()
	return slices.ContainsFunc(wanted.Servers, func(server spec.Server) bool { return server.KeyClaim() == held })
}
