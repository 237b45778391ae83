// Package hub makes and removes hubs, and keeps the lists of their members.
//
// A hub is an attachment like any other, in a namespace that is mounted in its own folder. So its health, failover, new keys,
// MTU and forwarded port are the work of package reconcile and the agent. This package only gives it what a runtime would.
//
// A call may take a hub's lock while it holds a member's, and never the other way round. All that a hub has on the node is
// found by the hub's name, so a call can be killed anywhere, and the next one finishes or removes what it has begun.
package hub

import (
	"context"
	"errors"
	"fmt"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/veth"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/runner/admission"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A hub is one that this call has locked.
type hub struct {
	*reconcile.Attachment
	members state.Members
}

// lock returns nil if there is no such hub.
func lock(ctx context.Context, node reconcile.Node, key state.Key) (*hub, error) {
	return lockWith(ctx, node, key, node.Dir.Lock)
}

func lockWith(
	ctx context.Context, node reconcile.Node, key state.Key, how func(context.Context, state.Key) (*state.Entry, error),
) (*hub, error) {
	ctx, cancel := context.WithTimeout(ctx, node.LockTimeout)
	defer cancel()
	entry, err := how(ctx, key)
	if entry == nil {
		return nil, err
	}
	node.Log = node.Log.With("hub", key.ContainerID)
	h := &hub{Attachment: &reconcile.Attachment{Node: node, Entry: entry}}
	if err := h.load(); err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

// load gives a hub that has never had its tunnel, or whose record is damaged, an empty record.
func (h *hub) load() (err error) {
	h.Record, err = h.Entry.Load()
	if err != nil && !errors.Is(err, state.ErrUnusable) {
		return err
	}
	if h.Record == nil {
		h.Record = &state.Record{Attachment: state.Attachment{Key: h.Entry.Key, Phase: state.Adding}}
	}
	h.members, err = h.Dir.Members(h.Entry.Key)
	return err
}

func (h *hub) name() string        { return h.Record.ContainerID }
func (h *hub) path() string        { return h.Dir.HubNamespace(h.name()) }
func (h *hub) uplink() veth.Uplink { return veth.UplinkOf(h.name()) }
func (h *hub) isReady() bool       { return h.Record.Phase == state.Ready }

// enter enters the namespace that the record names. The error is [netns.ErrGone] if there is none.
func (h *hub) enter() error {
	switch {
	case h.NS != nil:
		return nil
	case h.Record.NetNS.Path == "":
		return netns.ErrGone
	}
	return h.EnterNamespaceOf(h.Record)
}

// provideNamespace makes a new namespace if the hub has none. That has no uplink, so nothing can leave it yet.
func (h *hub) provideNamespace(ctx context.Context) error {
	if err := h.enter(); !errors.Is(err, netns.ErrGone) {
		return err
	}
	// The former namespace may live on for a while, with the key.
	if err := errors.Join(h.uplink().Remove(), h.StopDaemons(), netns.Unmount(h.path())); err != nil {
		return err
	}
	if err := netns.Mount(h.path()); err != nil {
		return fmt.Errorf("cannot make the hub's namespace: %w", err)
	}
	if err := h.Enter(netns.Open(h.path())); err != nil {
		return err
	}
	if err := veth.PrepareHub(h.NS); err != nil {
		return fmt.Errorf("cannot make the hub a router: %w", err)
	}
	h.Record.NetNS = h.NS.Ref()
	if !h.isReady() {
		return nil
	}
	h.Changes.Remark("made its namespace anew")
	return h.Restore(ctx)
}

// provideUplink makes the uplink if it is missing. The hub must have its kill switch.
func (h *hub) provideUplink(ctx context.Context) error {
	r := h.Record
	if h.uplink().IsUp(h.NS, r.Masquerade) {
		return nil
	}
	if err := h.ReleaseMasquerade(); err != nil {
		return err
	}
	// This comes first, since later calls look only at the uplink.
	if err := h.admit(ctx); err != nil {
		return err
	}
	addresses, err := h.uplink().Create(h.NS)
	if err != nil {
		return fmt.Errorf("cannot make the hub's uplink: %w", err)
	}
	r.Masquerade = addresses
	h.Changes.Remark("made its uplink")
	return h.Entry.Save(r)
}

// admit lets the hub's datagrams past the node's firewall.
func (h *hub) admit(ctx context.Context) error {
	parts, err := datapath.Apply(h.admission().Compare(ctx))
	for _, part := range parts {
		h.Changes.Remark("%s", part)
	}
	return err
}

func (h *hub) admission() admission.Link {
	return admission.Link{Name: string(h.uplink()), HasIPv6: true}
}

// remove takes all of the hub away. The folder goes last.
func (h *hub) remove(ctx context.Context) error {
	ctx = context.WithoutCancel(ctx)
	removeTunnel := h.StopDaemons
	if h.enter() == nil {
		removeTunnel = h.RemoveTunnel
	}
	err := errors.Join(h.uplink().Remove(), removeTunnel(), h.admission().Withdraw(ctx), netns.Unmount(h.path()))
	if err != nil {
		return fmt.Errorf("%s is not wholly removed, and keybridgectl sync will try again: %w", h.name(), err)
	}
	if err := h.RemoveCgroup(); err != nil {
		h.Log.Warn("the worker's cgroup is left", "error", err)
	}
	h.Changes.Remark("removed it, since it has no members")
	return h.RemoveRecord(ctx)
}
