package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/keybridge-cni/keybridge/internal/delegate"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/plan"
	"github.com/keybridge-cni/keybridge/internal/sandbox"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/tunnel"
)

// An adder is an ADD under way.
type adder struct {
	attachment
	plan *plan.Plan
	// earlier is the record of an earlier ADD on this very namespace, or nil.
	earlier *state.Record
	// repeated is set when something of an earlier ADD stands that a failure must not take away.
	repeated bool
	// prepared is set when the tunnel's link is new, and has its addresses and routes already.
	prepared bool
}

// Add attaches a workload. It decides first and acts second, and undoes a first ADD that fails.
func Add(ctx context.Context, req Request) (*current.Result, error) {
	a := &adder{attachment: attachment{node: req.node()}}
	defer a.close()
	if err := a.decide(ctx, req); err != nil {
		return nil, err
	}
	if err := a.claim(ctx); err != nil {
		return nil, err
	}
	if err := a.apply(ctx); err != nil {
		if !a.repeated {
			a.undo(ctx)
		}
		return nil, err
	}
	return a.result(), nil
}

// decide makes the plan and its record, and changes nothing.
func (a *adder) decide(ctx context.Context, req Request) (err error) {
	c := req.Config
	if c.Delegate == nil && c.PrevResult == nil {
		return fault.New(fault.BadConfig, `there is neither a delegate nor a prevResult: add "delegate": {...}, or put keybridge after the plugin that makes the interface`)
	}
	if a.plan, err = plan.Make(ctx, c, req.ContainerID, req.Args); err != nil {
		return err
	}
	for _, warning := range a.plan.Warnings {
		a.log.Warn(warning)
	}
	ns, err := sandbox.Open(req.NetNS)
	if err != nil {
		return err
	}
	if err := a.enter(ns); err != nil {
		return err
	}
	a.record = &state.Record{
		Key: req.key(), Phase: state.Adding, NetNS: req.NetNS, NetNSID: ns.ID, CNIPath: req.Path,
		Delegate: a.plan.Delegate, Settings: a.plan.Settings, Tunnel: a.plan.Tunnel,
	}
	if a.plan.Secret != nil {
		a.record.Secret = &state.Secret{Ref: *a.plan.Secret, Version: a.plan.Version, Lookup: c.Raw}
	}
	if a.record.Tunnel != nil {
		if a.record.Engine, err = tunnel.ChooseEngine(c.Engine); err != nil {
			return err
		}
	}
	a.log.Debug("decided", "settings", a.plan.Settings, "location", a.plan.Location, "engine", a.record.Engine)
	if a.record.Delegate != nil {
		return a.delegate().Find()
	}
	return nil
}

// apply does the work. The kill switch stands before the interface does, so that a workload
// which is already running never has a moment in clear.
func (a *adder) apply(ctx context.Context) error {
	if err := a.clearEarlier(ctx); err != nil {
		return err
	}
	if err := a.entry.Save(a.record); err != nil {
		return err
	}
	guarded := sync.OnceValue(a.raiseKillSwitch)
	err := together(func() error { return a.makeInterface(ctx, guarded) }, func() error { return a.startTunnel(guarded) })
	if err != nil {
		return cmp.Or(guarded(), err)
	}
	if a.plan.Config.Masquerade {
		a.record.Masquerade = subnetsOf(cmp.Or(a.record.Result, a.plan.Config.PrevResult))
	}
	// A DEL after a kill needs the addresses only to find rules that are the workload's own.
	if d := a.record.Delegate; d != nil && d.HostRules || slices.ContainsFunc(a.record.Masquerade, netip.Prefix.IsSingleIP) {
		if err := a.entry.Save(a.record); err != nil {
			return err
		}
	}
	// The node must translate before the first handshake leaves.
	if _, err := a.masquerade(ctx); err != nil {
		return err
	}
	if err := a.finishTunnel(); err != nil {
		return err
	}
	a.record.Phase, a.record.Added = state.Ready, time.Now()
	a.log.Info("attached", "tunnel", a.record.Tunnel != nil)
	return a.entry.Save(a.record)
}

func (a *adder) raiseKillSwitch() error {
	if a.record.Tunnel == nil {
		return nil
	}
	_, err := a.killSwitch.Raise(a.record.Owner(), a.record.Tunnel)
	return err
}

func (a *adder) startTunnel(guarded func() error) error {
	if err := guarded(); err != nil || a.record.Tunnel == nil {
		return err
	}
	t := a.tunnel()
	started, err := t.Start()
	if a.prepared = started; started {
		return t.Prepare()
	}
	return err
}

func subnetsOf(result *current.Result) (subnets []netip.Prefix) {
	for _, address := range addressesOf(result) {
		if !slices.Contains(subnets, address.Masked()) {
			subnets = append(subnets, address.Masked())
		}
	}
	return subnets
}

// finishTunnel does what had to wait for the underlay. The peers come last, because a first
// handshake that finds no route is not repeated for five seconds.
func (a *adder) finishTunnel() error {
	if a.record.Tunnel == nil {
		return nil
	}
	if err := a.fitTunnel(); err != nil {
		return err
	}
	t := a.tunnel()
	if a.record.Tunnel.ChooseEndpoints(a.earlierTunnel(), t.Reaches) {
		if err := a.raiseKillSwitch(); err != nil {
			return err
		}
	}
	var err error
	if a.prepared {
		err = t.Finish()
	} else {
		_, err = t.Converge()
	}
	if err != nil {
		return err
	}
	if t.LostIPv6() {
		a.log.Warn("the tunnel carries only IPv4: IPv6 is disabled in the namespace, or the MTU is below 1280")
	}
	return a.claimKey()
}

func (a *adder) earlierTunnel() *plan.Tunnel {
	if a.earlier == nil {
		return nil
	}
	return a.earlier.Tunnel
}

// fitTunnel gives the tunnel the underlay's MTU less WireGuard's headers, unless it has one,
// and checks that it can work here.
func (a *attachment) fitTunnel() error {
	if a.record.Tunnel.MTU == 0 {
		underlay, err := a.ns.Link(a.record.IfName)
		if underlay == nil {
			return errors.Join(fmt.Errorf("there is no interface %s for the tunnel to run over", a.record.IfName), err)
		}
		a.record.Tunnel.MTU = min(underlay.Attrs().MTU-tunnel.Overhead, settings.MaxMTU)
	}
	return a.tunnel().Fits()
}

// claimKey only warns of a key that is used twice, because a rolling update overlaps.
func (a *attachment) claimKey() error {
	others, err := a.entry.ClaimKey(a.record.Tunnel.PublicKey)
	if len(others) > 0 {
		a.log.Warn("another workload has the same WireGuard key, and the gateway answers only one at a time: give each replica its own secret, as in vpn-{index}",
			"secret", a.record.Secret.Name, "other", others[0])
	}
	return err
}

// result leaves the tunnel out: listing it breaks bridge's CHECK, CRI-O and podman.
func (a *adder) result() *current.Result {
	result := delegate.Merge(a.plan.Config.PrevResult, a.record.Result)
	if t := a.record.Tunnel; t != nil && len(t.DNS) > 0 {
		result.DNS = types.DNS{Search: t.Search}
		for _, server := range t.DNS {
			result.DNS.Nameservers = append(result.DNS.Nameservers, server.String())
		}
	}
	return result
}

func (a *adder) undo(ctx context.Context) {
	if err := a.release(ctx); err != nil {
		a.log.Warn("the failed ADD is not wholly undone; DEL will finish that", "error", fault.Message(err))
	}
}
