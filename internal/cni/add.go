package cni

import (
	"cmp"
	"context"
	"errors"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// An adder is an ADD under way.
type adder struct {
	*call
	config   *config.Config
	workload *resolve.Workload
	offer    reconcile.Offer
	// earlier is the record of an earlier ADD on this very namespace, or nil.
	earlier *state.Record
	// replacing is set from the moment that the earlier interface may be gone.
	replacing bool
}

// Add attaches a workload. One that fails leaves the workload as it was.
func Add(ctx context.Context, req Request) (*current.Result, error) {
	a := &adder{call: req.newCall(), config: req.Config}
	defer a.Close()
	ctx = remote.WithOutages(ctx, a.Dir.Outages())
	if err := a.resolve(ctx, req); err != nil {
		return nil, err
	}
	if err := a.takeTurn(ctx, req.key()); err != nil {
		return nil, err
	}
	if err := a.lock(ctx); err != nil {
		return nil, err
	}
	plan, err := a.plan(ctx)
	if err != nil {
		return nil, err
	}
	if err := a.attach(ctx, plan); err != nil {
		a.undo(ctx, plan)
		return nil, err
	}
	if plan.repeated {
		a.leaveOtherHubs(ctx)
	}
	a.report()
	return a.result(), nil
}

// resolve makes the offer and the record, and touches nothing.
func (a *adder) resolve(ctx context.Context, req Request) (err error) {
	c := req.Config
	if c.Delegate == nil && c.PrevResult == nil {
		return fault.New(fault.BadConfig,
			`there is neither a delegate nor a prevResult: `+
				`add "delegate": {...}, or put keybridge after the plugin that makes the interface`)
	}
	w, err := resolve.Resolve(ctx, &c.Policy, req.ContainerID, req.Args)
	// A warning may name the cause of the error, such as a file that was passed over.
	for _, warning := range cmp.Or(w, new(resolve.Workload)).Warnings {
		a.Log.Warn(warning)
	}
	if err != nil {
		return err
	}
	a.workload = w
	enter := a.Enter
	if w.Proposal == nil {
		enter = a.EnterPlain
	}
	if err := enter(netns.Open(req.NetNS)); err != nil {
		return err
	}
	a.offer, err = a.makeOffer()
	if err != nil {
		return err
	}
	a.Log.Debug("decided", "settings", w.Settings, "location", w.Location, "engine", a.offer.Engine)

	a.Record = &state.Record{Attachment: state.Attachment{Key: req.key(), Phase: state.Adding, NetNS: a.NS.Ref(), CNIPath: req.Path}}
	name, _ := w.Args.Get("K8S_POD_NAME")
	if placeholder.IsName(name) {
		a.Record.Name = name
	}
	if c.Delegate == nil {
		return nil
	}
	a.Record.Delegate = (*state.Delegate)(c.Delegate.Call(w.Values, w.Args))
	return a.delegate().Find()
}

func (a *adder) makeOffer() (offer reconcile.Offer, err error) {
	c, w := a.config, a.workload
	offer.Settings = w.Settings
	if w.Secret != nil {
		offer.Secret = state.Secret{Ref: *w.Secret, Lookup: w.Lookup().Raw}.Of(w.Item)
	}
	if w.Proposal == nil {
		return offer, nil
	}
	offer.Completer = a.completer(w.Values, w.Proposal)
	offer.KeyWait = c.Timeout
	offer.Proposal = w.Proposal
	offer.Engine, err = wireguard.ChooseEngine(c.Engine)
	return offer, err
}

func (a *adder) completer(values settings.Values, p *spec.Proposal) reconcile.Completer {
	timeout := a.config.Timeout
	completer := resolve.Completer{Values: values, LookUpTimeout: timeout, EnrolTimeout: timeout, Patient: true, Log: a.Log}
	if len(p.Spec.Servers) > 1 {
		completer.EnrolTimeout = min(timeout, resolve.EnrolShare)
	}
	return completer
}

// lock locks the attachment and reads the record of an earlier ADD. One whose namespace has been
// replaced without a DEL is released first.
func (a *adder) lock(ctx context.Context) (err error) {
	lockCtx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	a.Entry, err = a.Dir.Create(lockCtx, a.Record.Key)
	if err != nil {
		return err
	}
	a.earlier, err = a.Entry.Load()
	if err != nil || a.earlier == nil || a.earlier.NetNS.ID == a.NS.ID {
		return err
	}
	if err := a.releaseEarlier(ctx); err != nil {
		return err
	}
	a.Entry.Unlock()
	return a.lock(ctx)
}

func (a *adder) releaseEarlier(ctx context.Context) error {
	ns, err := a.earlier.NetNS.Open()
	if err == nil {
		ns.Close()
		return fault.New(fault.BadNetNS,
			"this container id is attached in the namespace %q already: DEL it first, or use another id", a.earlier.NetNS.Path)
	}
	old := *a.call
	old.Attachment = &reconcile.Attachment{Node: a.Node, Record: a.earlier, Entry: a.Entry}
	if err := old.releaseWhole(ctx); err != nil {
		return fault.New(fault.TryAgain, "what an earlier ADD of this container left cannot be removed: %w", err)
	}
	return nil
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
	f = addFacts{
		wantsTunnel: a.offer.Proposal != nil, delegates: a.Record.Delegate != nil,
		ifName: a.Record.IfName, tunnelName: a.config.TunnelName,
	}
	if e := a.earlier; e != nil {
		f.phase = e.Phase
		f.hadTunnel = e.AnyTunnel() != nil
		f.sameInterface = (*delegate.Call)(e.Delegate).SameInterface((*delegate.Call)(a.Record.Delegate))
	}
	_, f.link, err = a.findInterface()
	// A first ADD that wants no tunnel has nothing to do with one that may be there.
	if err != nil || f.link == absent && a.earlier == nil && !f.wantsTunnel {
		return f, err
	}
	f.tunnel, err = a.findTunnel()
	if err != nil || !f.wantsTunnel {
		return f, err
	}
	link, err := a.NS.Link(f.tunnelName)
	f.tunnelNameTaken = link != nil
	return f, err
}

// attach is the transaction: a server, the kill switch, the interface, the tunnel.
func (a *adder) attach(ctx context.Context, plan addPlan) error {
	a.inherit(plan)
	offer, err := a.selectTunnel(ctx)
	if err != nil {
		return err
	}
	if plan.step != keepInterface {
		if err := a.provideInterface(ctx, plan.step, offer.Wanted); err != nil {
			return err
		}
	}
	wait := a.workload.Values.Wait
	if offer.Engine == spec.EngineHub {
		wait = 0 // The hub has answered.
	}
	if err := a.Establish(ctx, offer, wait); err != nil {
		return err
	}
	a.announceInterface()
	return nil
}

// inherit gives the record what outlasts a repeated ADD.
func (a *adder) inherit(plan addPlan) {
	r, e := a.Record, a.earlier
	if e != nil && e.Applied != nil && (a.offer.Proposal != nil || e.AnyTunnel() == nil) {
		r.Applied = e.Applied
		r.Pending = e.Pending
		r.Status = e.Status
	}
	if plan.repeated && r.Applied == nil {
		a.HoldKillSwitch()
	}
	if plan.step == keepInterface {
		r.Phase = state.Ready
		r.Added = e.Added
		r.Result = e.Result
	}
	r.Masquerade = a.subnetsToMasquerade()
}

// undo removes a first attachment, and gives a repeated one back what it had.
func (a *adder) undo(ctx context.Context, plan addPlan) {
	if !plan.repeated {
		if err := a.release(ctx); err != nil {
			a.Log.Warn("the failed ADD is not wholly undone; DEL will finish that", "error", fault.Message(err))
		}
		return
	}
	a.RollBack(ctx)
	a.leaveOtherHubs(ctx)
	// Without a revision to go back to, the kill switch stays until the next ADD or DEL.
	if a.Record.Applied == nil {
		return
	}
	if err := a.restoreAttachment(ctx); err != nil {
		a.Log.Warn("the earlier attachment is not wholly restored; repeat the ADD, or restart the workload", "error", fault.Message(err))
	}
}

func (a *adder) report() {
	hasTunnel := a.Record.Tunnel() != nil
	if hasTunnel {
		a.WarnOfLimits()
	}
	changed := a.Changes.Words()
	if a.earlier != nil && len(changed) > 0 {
		a.Log.Warn("a repeated ADD has changed the attachment", "changed", changed)
	}
	a.Log.Info("attached", "tunnel", hasTunnel)
}

// result leaves the tunnel out: listing it breaks bridge's CHECK, CRI-O and podman.
func (a *adder) result() *current.Result {
	previous := a.config.PrevResult
	if a.Record.Delegate != nil {
		previous = delegate.WithoutLoopback(previous)
	}
	result := delegate.Merge(previous, a.Record.Result)
	t := a.Record.Tunnel()
	if t != nil && len(t.Server().DNS) > 0 {
		result.DNS = types.DNS{Search: t.Server().Search}
		for _, server := range a.Resolvers() {
			result.DNS.Nameservers = append(result.DNS.Nameservers, server.String())
		}
	}
	return result
}
