package cni

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/keybridge-cni/keybridge/internal/hub"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// started is as close as this process can come to the moment when the runtime made its list.
var started = time.Now()

// GC removes the network's attachments that the runtime does not list, their leases, and hubs that nobody waits for.
func GC(ctx context.Context, req Request) error {
	if req.Config.Valid == nil {
		return nil
	}
	keys, err := state.Dir(req.Config.StateDir).List(req.Config.Name)
	problems := []error{err}
	for _, key := range keys {
		if slices.Contains(req.Config.Valid, types.GCAttachment{ContainerID: key.ContainerID, IfName: key.IfName}) {
			continue
		}
		one := req
		one.ContainerID = key.ContainerID
		one.IfName = key.IfName
		one.Log = req.Log.With("container", key.ContainerID, "ifname", key.IfName)
		if err := collect(ctx, one); err != nil {
			problems = append(problems, fmt.Errorf("%s: %w", key, err))
		}
	}
	hub.Collect(ctx, req.newCall().Node, new(spec.Spec), "")
	return errors.Join(append(problems, sweep(ctx, req))...)
}

// collect removes one attachment, unless its ADD is too recent for the runtime's list to know it.
func collect(ctx context.Context, req Request) error {
	c := req.newCall()
	defer c.Close()
	lockCtx, cancel := context.WithCancel(ctx)
	defer cancel()
	// A lock on a finished attachment is a CHECK's or a sync's, and worth waiting for.
	record, _ := c.Dir.Load(req.key())
	if record == nil || record.Phase == state.Adding {
		cancel()
	}
	err := c.Lock(lockCtx, req.key())
	if errors.Is(err, state.ErrBusy) {
		return nil
	}
	if err != nil || c.Entry == nil {
		return err
	}
	record, _ = c.Dir.Load(req.key())
	if record != nil && record.Added.After(started) && record.Added.Before(time.Now()) {
		return nil
	}
	return c.del(ctx, req)
}

// sweep removes what has no record, such as leases from before a reboot. Whatever still has a
// record counts as valid, and no ADD can begin meanwhile.
func sweep(ctx context.Context, req Request) error {
	n, c := req.newCall(), req.Config
	lockCtx, cancel := context.WithTimeout(ctx, n.LockTimeout)
	defer cancel()
	return n.Dir.WithNetwork(lockCtx, c.Name, func() error {
		keys, err := n.Dir.List(c.Name)
		if err != nil {
			return err
		}
		valid := slices.Clone(c.Valid)
		for _, key := range keys {
			valid = append(valid, types.GCAttachment{ContainerID: key.ContainerID, IfName: key.IfName})
		}
		if len(valid) == 0 {
			if err := reconcile.RemoveMasquerade(c.Name); err != nil {
				return err
			}
		}
		if c.Delegate == nil {
			return nil
		}
		return n.runner(c.Delegate.Call(settings.Values{}, nil)).GC(ctx, valid)
	})
}
