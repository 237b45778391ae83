package cni

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// provideInterface makes the workload's interface, behind the kill switch. Where keybridge is chained, it is there already.
func (a *adder) provideInterface(ctx context.Context, step interfaceStep, wanted reconcile.Wanted) error {
	r := a.Record
	call := r.Delegate
	// Until its interface is gone, a DEL has to reach the earlier delegate.
	if e := a.earlier; call != nil && e != nil && e.Delegate != nil {
		r.Delegate = e.Delegate
		r.Result = e.Result
		r.Masquerade = e.Masquerade
	}
	err := a.Protect(wanted)
	if err != nil || call == nil {
		return err
	}
	if step == replaceInterface {
		a.replacing = true
		if err := a.makeWayFor(ctx, call); err != nil {
			return err
		}
	}
	// The worker starts while the delegate runs. One after the other, they would make ADD a fifth slower.
	var worker sync.WaitGroup
	worker.Go(a.PrepareLink)
	err = a.makeInterface(ctx, (*delegate.Call)(call), a.workload.Passed)
	worker.Wait()
	if err != nil {
		return err
	}
	r.Masquerade = a.subnetsToMasquerade()
	// A DEL after a kill needs the addresses only to find rules that are the workload's own.
	if call.HostRules || slices.ContainsFunc(r.Masquerade, netip.Prefix.IsSingleIP) {
		return a.Entry.Save(r)
	}
	return nil
}

// makeWayFor removes the record's interface, and gives the record another delegate.
func (a *adder) makeWayFor(ctx context.Context, next *state.Delegate) error {
	link, facts, err := a.delFacts()
	if err != nil {
		return err
	}
	if err := a.ReleaseMasquerade(); err != nil {
		return err
	}
	if err := a.removeInterface(ctx, planDel(facts), link); err != nil {
		return err
	}
	a.Record.Delegate = next
	a.Record.Result = nil
	a.Record.Masquerade = nil
	return a.Entry.Save(a.Record)
}

// makeInterface runs a delegate's ADD, and labels the interface.
func (a *adder) makeInterface(ctx context.Context, call *delegate.Call, secrets map[string]secret.Value) (err error) {
	r := a.Record
	r.Result, err = a.runDelegate(ctx, call, secrets)
	if err != nil {
		return err
	}
	link, err := a.NS.Link(r.IfName)
	if link == nil || link.Attrs().Alias != "" {
		return err
	}
	return a.NS.Netlink.LinkSetAlias(link, r.Owner())
}

func (a *adder) runDelegate(ctx context.Context, call *delegate.Call, secrets map[string]secret.Value) (*current.Result, error) {
	done := a.awaitBridge(ctx)
	defer done()
	run := a.delegate()
	run.Call = call
	result, err := run.Add(ctx, a.NS.Path, secrets)
	if err == nil || !holdsOldLease(err) {
		return result, err
	}
	if delErr := run.Del(ctx, a.NS.Path, nil); delErr != nil {
		return nil, err
	}
	return run.Add(ctx, a.NS.Path, secrets)
}

// restoreAttachment puts the earlier ADD's attachment back into the record, and makes its interface again if it was removed.
func (a *adder) restoreAttachment(ctx context.Context) error {
	r, e := a.Record, a.earlier
	if !a.replacing {
		r.Attachment = e.Attachment
		return a.Entry.Save(r)
	}
	if e.Phase != state.Ready || e.Delegate == nil {
		return nil // There was no interface that is known to have worked.
	}
	if err := a.restoreInterface(ctx); err != nil {
		return err
	}
	result := r.Result
	r.Attachment = e.Attachment
	r.Result = result
	if len(e.Masquerade) > 0 {
		r.Masquerade = subnetsOf(result)
	}
	defer a.announceInterface()
	return a.Restore(ctx)
}

// restoreInterface asks the earlier delegate for the addresses that the workload had, and else takes any.
func (a *adder) restoreInterface(ctx context.Context) (err error) {
	e := a.earlier
	var secrets map[string]secret.Value
	if s := e.Applied.Secret; s != nil {
		secrets, err = a.config.FetchPassed(ctx, s.Ref)
	}
	if err != nil {
		return err
	}
	earlier := (*delegate.Call)(e.Delegate)
	for _, call := range []*delegate.Call{earlier.Repeating(e.Result, e.IfName), earlier} {
		// A delegate that has refused its ADD may refuse DEL too, and the state folder may be full.
		wayErr := a.makeWayFor(ctx, e.Delegate)
		a.Record.Delegate = e.Delegate
		err = a.makeInterface(ctx, call, secrets)
		if err == nil {
			return nil
		}
		err = errors.Join(wayErr, err)
	}
	return err
}

// announceInterface lets the server learn where a tunnel is whose interface has been replaced.
func (a *adder) announceInterface() {
	if a.replacing && a.Record.Tunnel() != nil {
		_ = a.TriggerHandshake() // Otherwise it learns that from the workload's next packet.
	}
}

func (a *adder) subnetsToMasquerade() []netip.Prefix {
	switch {
	case !a.config.Masquerade:
		return nil
	case a.Record.Delegate == nil:
		return subnetsOf(a.config.PrevResult)
	}
	return subnetsOf(a.Record.Result)
}

func subnetsOf(result *current.Result) (subnets []netip.Prefix) {
	for _, address := range delegate.Addresses(result) {
		if !slices.Contains(subnets, address.Masked()) {
			subnets = append(subnets, address.Masked())
		}
	}
	return subnets
}

// awaitBridge lets the ADD that makes a bridge finish before others use it. bridge ends by pinning
// the MAC that it found at its start, which drifts until then, so first ADDs side by side would
// each pin another, and disconnect the workloads that had learnt the one before.
func (a *adder) awaitBridge(ctx context.Context) (done func()) {
	name := a.delegate().Bridge()
	if name == "" {
		return func() {}
	}
	ctx, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	return a.Dir.First(ctx, func() bool {
		_, err := netlink.LinkByName(name)
		return errors.As(err, new(netlink.LinkNotFoundError))
	})
}

// holdsOldLease recognises host-local's refusals of an id whose lease has outlived a reboot.
func holdsOldLease(err error) bool {
	return strings.Contains(err.Error(), "duplicate allocation") || strings.Contains(err.Error(), "is not available in range set")
}
