package attach

import (
	"context"
	"errors"

	"github.com/keybridge-cni/keybridge/internal/config"
	"github.com/keybridge-cni/keybridge/internal/delegate"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/firewall"
	"github.com/keybridge-cni/keybridge/internal/sandbox"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/tunnel"
)

// Check verifies an attachment against its record. It changes nothing and asks no store.
func Check(ctx context.Context, req Request) (err error) {
	a := &attachment{node: req.node()}
	defer a.close()
	if err := a.lock(ctx, req.key()); err != nil {
		return err
	}
	if a.record, err = a.dir.Load(req.key()); err != nil {
		return err
	} else if a.record == nil || a.record.Phase != state.Ready {
		return fault.New(fault.Unknown, "this container is not attached to the network: ADD it")
	}
	ns, err := sandbox.Reopen(req.NetNS, a.record.NetNSID)
	if err != nil {
		return err
	}
	if err := a.enter(ns); err != nil {
		return err
	}

	if a.record.Delegate != nil {
		if err := a.delegate().Check(ctx, req.NetNS, delegate.ForCheck(a.record.Result, req.Config.PrevResult)); err != nil {
			return err
		}
	}
	if a.record.Tunnel != nil {
		if err := errors.Join(a.killSwitch.Verify(a.record.Owner(), a.record.Tunnel), a.tunnel().Verify()); err != nil {
			return err
		}
	}
	// Nomad destroys a namespace that fails CHECK, which would not bring the node's rules back sooner.
	if a.lacksMasquerade() {
		a.log.Warn("the network's masquerade rule is missing on the node: the next ADD or sync restores it")
	}
	return nil
}

func (a *attachment) lacksMasquerade() (lacks bool) {
	return len(a.record.Masquerade) > 0 && withMasquerade(a.record.Network, func(m *firewall.Masquerade) error {
		lacks = len(m.Missing(a.record.Masquerade)) > 0
		return nil
	}) == nil && lacks
}

// Status says whether the node can attach workloads to the network. It asks no store.
func Status(ctx context.Context, req Request) error {
	c, n := req.Config, req.node()
	if err := n.dir.Writable(); err != nil {
		return fault.New(fault.Unavailable, "%w", err)
	}
	// Where tunnels are optional, a node without an engine still serves the other workloads.
	if c.Engine != config.EngineNone && (c.Engine != config.EngineAuto || c.RequireSecret || c.ForcesSecret()) {
		if _, err := tunnel.ChooseEngine(c.Engine); err != nil {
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
