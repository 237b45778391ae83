package cni

import (
	"context"
	"errors"

	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Check verifies an attachment against its record. It changes nothing and asks no store.
func Check(ctx context.Context, req Request) error {
	c := req.newCall()
	defer c.Close()
	if err := c.LockAndLoad(ctx, req.key()); err != nil {
		return err
	}
	if c.Record == nil || c.Record.Phase != state.Ready {
		return fault.New(fault.Unknown, "this container is not attached to the network: ADD it")
	}
	if err := c.Enter(netns.Reopen(req.NetNS, c.Record.NetNS.ID)); err != nil {
		return err
	}
	if c.Record.Delegate != nil {
		if err := c.delegate().Check(ctx, req.NetNS, delegate.ForCheck(c.Record.Result, req.Config.PrevResult)); err != nil {
			return err
		}
	}
	if err := c.Check(); err != nil {
		return err
	}
	// Nomad destroys a namespace that fails CHECK, which would not bring the node's rules back sooner.
	if c.LacksMasquerade() {
		c.Log.Warn("the network's masquerade rule is missing on the node: the next ADD or sync restores it")
	}
	return nil
}

// Status says whether the node can attach workloads to the network. It asks no store.
func Status(ctx context.Context, req Request) error {
	c, n := req.Config, req.newCall()
	if err := n.Dir.Writable(); err != nil {
		return fault.New(fault.Unavailable, "%w", err)
	}
	// Where tunnels are optional, a node without an engine still serves the other workloads.
	if c.Engine != spec.EngineNone && (c.Engine != spec.EngineAuto || c.RequireSecret || c.ForcesSecret()) {
		if _, err := wireguard.ChooseEngine(c.Engine); err != nil {
			return fault.New(fault.Unavailable, "%w", err)
		}
	}
	if c.Delegate == nil {
		return nil
	}
	run := n.runner(c.Delegate.Call(settings.Values{}, nil))
	err := run.Find()
	if err == nil {
		err = run.Status(ctx)
	}
	if errors.Is(err, delegate.ErrNoAnswer) {
		return fault.New(fault.Unavailable, "%w", err)
	}
	return err
}
