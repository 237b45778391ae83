package cni

import (
	"context"
	"errors"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// An adder is an ADD under way.
type adder struct {
	*call
	config   *config.Config
	workload *resolve.Workload
	change   reconcile.Change
	// earlier is the record of an earlier ADD on this very namespace, or nil.
	earlier *state.Record
}

// Add attaches a workload. It decides first and acts second, and undoes a first ADD that fails.
func Add(ctx context.Context, req Request) (*current.Result, error) {
	a := &adder{call: req.newCall(), config: req.Config}
	defer a.Close()
	ctx = remote.WithOutages(ctx, a.Dir.Outages())
	if err := a.resolve(ctx, req); err != nil {
		return nil, err
	}
	if err := a.lock(ctx); err != nil {
		return nil, err
	}
	plan, err := a.plan(ctx)
	if err != nil {
		return nil, err
	}
	a.inherit(ctx, plan.step)
	if err = a.Apply(ctx, a.change); err == nil && a.change.Proposal != nil && a.workload.Values.Wait > 0 {
		err = a.AwaitAnswer(ctx, a.change, a.workload.Values.Wait)
	}
	if err != nil {
		a.undo(ctx, plan)
		return nil, err
	}
	if a.earlier != nil && len(a.Changed) > 0 {
		a.Log.Warn("a repeated ADD has changed the attachment", "changed", a.Changed)
	}
	a.Log.Info("attached", "tunnel", a.Record.Applied != nil)
	return a.result(), nil
}

// resolve makes the change and its record, and touches nothing.
func (a *adder) resolve(ctx context.Context, req Request) (err error) {
	c := req.Config
	if c.Delegate == nil && c.PrevResult == nil {
		return fault.New(fault.BadConfig, `there is neither a delegate nor a prevResult: add "delegate": {...}, or put keybridge after the plugin that makes the interface`)
	}
	w, err := resolve.Resolve(ctx, &c.Policy, req.ContainerID, req.Args)
	if err != nil {
		return err
	}
	for _, warning := range w.Warnings {
		a.Log.Warn(warning)
	}
	enter := a.Enter
	if w.Proposal == nil {
		enter = a.EnterPlain
	}
	if err := enter(netns.Open(req.NetNS)); err != nil {
		return err
	}
	a.workload, a.change = w, reconcile.Change{Add: true, Proposal: w.Proposal, Version: w.Item.Version, Folder: w.Item.Folder}
	a.change.LookUp, a.change.Enrol = resolve.LookUpWithin(c.Timeout), resolve.Enroller{Values: w.Values, Timeout: c.Timeout}.Enrol
	a.Record = &state.Record{Key: req.key(), Phase: state.Adding, NetNS: a.NS.Ref(), CNIPath: req.Path, Settings: w.Settings}
	if name, _ := w.Args.Get("K8S_POD_NAME"); placeholder.IsName(name) {
		a.Record.Name = name
	}
	if w.Secret != nil {
		a.Record.Secret = &state.Secret{Ref: *w.Secret, Version: w.Item.Version, Folder: w.Item.Folder, Lookup: c.Raw}
	}
	if w.Proposal != nil {
		if a.change.Engine, err = wireguard.ChooseEngine(c.Engine); err != nil {
			return err
		}
	}
	a.Log.Debug("decided", "settings", w.Settings, "location", w.Location, "engine", a.change.Engine)
	if c.Delegate == nil {
		return nil
	}
	a.Record.Delegate = (*state.Delegate)(c.Delegate.Call(w.Values, w.Args))
	return a.delegate().Find()
}

// lock locks the attachment and reads the record of an earlier ADD. One whose namespace has been
// replaced without a DEL is released first.
func (a *adder) lock(ctx context.Context) (err error) {
	lockCtx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	if a.Entry, err = a.Dir.Create(lockCtx, a.Record.Key); err != nil {
		return err
	}
	if a.earlier, err = a.Dir.Load(a.Record.Key); err != nil || a.earlier == nil || a.earlier.NetNS.ID == a.NS.ID {
		return err
	}
	if ns, err := a.earlier.NetNS.Open(); err == nil {
		ns.Close()
		return fault.New(fault.BadNetNS, "this container id is attached in the namespace %q already: DEL it first, or use another id", a.earlier.NetNS.Path)
	}
	old := a.with(a.earlier)
	old.NS = nil
	if err := old.releaseWhole(ctx); err != nil {
		return fault.New(fault.TryAgain, "what an earlier ADD of this container left cannot be removed: %w", err)
	}
	a.Entry.Unlock()
	return a.lock(ctx)
}

// plan looks at the namespace, and decides. A first ADD that is refused leaves no folder behind.
func (a *adder) plan(ctx context.Context) (plan addPlan, err error) {
	facts, err := a.facts()
	if err == nil {
		plan, err = planAdd(facts)
	}
	if err != nil && a.earlier == nil && !plan.repeated {
		ctx, cancel := context.WithTimeout(ctx, a.LockTimeout)
		defer cancel()
		err = errors.Join(err, a.Entry.Remove(ctx, func(bool) error { return nil }))
	}
	return plan, err
}

func (a *adder) facts() (f addFacts, err error) {
	f = addFacts{wantsTunnel: a.change.Proposal != nil, delegates: a.Record.Delegate != nil, ifName: a.Record.IfName, tunnelName: a.config.TunnelName}
	if e := a.earlier; e != nil {
		f.phase, f.hadTunnel = e.Phase, e.Tunnel() != nil
		f.sameInterface = (*delegate.Call)(e.Delegate).SameInterface((*delegate.Call)(a.Record.Delegate))
	}
	// A first ADD that wants no tunnel has nothing to do with one that may be there.
	if _, f.link, err = a.findInterface(); err != nil || f.link == absent && a.earlier == nil && !f.wantsTunnel {
		return f, err
	}
	if f.tunnel, err = a.findTunnel(); err != nil || !f.wantsTunnel {
		return f, err
	}
	link, err := a.NS.Link(f.tunnelName)
	f.tunnelNameTaken = link != nil
	return f, err
}

// inherit gives the record what outlasts a repeated ADD, and the change its way to the interface.
func (a *adder) inherit(ctx context.Context, step interfaceStep) {
	r := a.Record
	if e := a.earlier; e != nil && e.Applied != nil && a.change.Proposal != nil {
		r.Applied, r.Pending, r.Installed, r.Cut, r.Rotations = e.Applied, e.Pending, e.Installed, e.Cut, e.Rotations
		r.Moves, r.Silent, r.Findings = e.Moves, e.Silent, e.Findings
	}
	if step == keepInterface {
		r.Phase, r.Added, r.Result = state.Ready, a.earlier.Added, a.earlier.Result
	}
	if r.Delegate == nil || step == keepInterface {
		a.setMasquerade()
		return
	}
	if step == replaceInterface {
		// Until that is done, a DEL has to reach the earlier delegate.
		wanted := r.Delegate
		if e := a.earlier; e != nil && e.Delegate != nil {
			r.Delegate, r.Result = e.Delegate, e.Result
		}
		a.change.Underlay = func(protected func() error) error { return a.replaceInterface(ctx, wanted, protected) }
		return
	}
	a.change.Underlay = func(protected func() error) error { return a.makeInterface(ctx, protected) }
}

// undo removes a first attachment. An earlier one keeps its kill switch, and its tunnel if it can.
func (a *adder) undo(ctx context.Context, plan addPlan) {
	if !plan.repeated {
		if err := a.release(ctx); err != nil {
			a.Log.Warn("the failed ADD is not wholly undone; DEL will finish that", "error", fault.Message(err))
		}
		return
	}
	if a.Record.Applied == nil || a.Record.Pending == nil || a.earlier.Pending == a.Record.Pending {
		return // It was refused, or there is no tunnel to go back to.
	}
	if a.earlier.Phase == state.Ready && (a.Record.Delegate == nil || a.Record.Result != nil) {
		a.Record.Phase = state.Ready
	}
	if err := a.Restore(ctx); err != nil {
		a.Log.Warn("the earlier tunnel is not wholly restored; sync will finish that", "error", fault.Message(err))
	}
}

// result leaves the tunnel out: listing it breaks bridge's CHECK, CRI-O and podman.
func (a *adder) result() *current.Result {
	previous := a.config.PrevResult
	if a.Record.Delegate != nil {
		previous = delegate.WithoutLoopback(previous)
	}
	result := delegate.Merge(previous, a.Record.Result)
	if t := a.Record.Applied; t != nil && len(t.Server().DNS) > 0 {
		result.DNS = types.DNS{Search: t.Server().Search}
		for _, server := range a.Resolvers() {
			result.DNS.Nameservers = append(result.DNS.Nameservers, server.String())
		}
	}
	return result
}
