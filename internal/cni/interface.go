package cni

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// makeInterface runs the delegate's ADD, which acts only once protected has returned nil.
func (a *adder) makeInterface(ctx context.Context, protected func() error) (err error) {
	r := a.Record
	if r.Result, err = a.runDelegate(ctx, protected); err != nil {
		return err
	}
	link, err := a.NS.Link(r.IfName)
	if link != nil && link.Attrs().Alias == "" {
		err = a.NS.Netlink.LinkSetAlias(link, r.Owner())
	}
	// A DEL after a kill needs the addresses only to find rules that are the workload's own.
	if a.setMasquerade(); err == nil && (r.Delegate.HostRules || slices.ContainsFunc(r.Masquerade, netip.Prefix.IsSingleIP)) {
		return a.Entry.Save(r)
	}
	return err
}

func (a *adder) runDelegate(ctx context.Context, protected func() error) (*current.Result, error) {
	defer a.awaitBridge(ctx)()
	run := a.delegate()
	result, err := run.Add(ctx, a.NS.Path, a.workload.Passed, protected)
	if err != nil && holdsOldLease(err) && run.Del(ctx, a.NS.Path, nil) == nil {
		return run.Add(ctx, a.NS.Path, a.workload.Passed, protected)
	}
	return result, err
}

// replaceInterface removes the interface of an earlier ADD, and makes the wanted one.
func (a *adder) replaceInterface(ctx context.Context, wanted *state.Delegate, protected func() error) error {
	if err := protected(); err != nil {
		return err
	}
	link, facts, err := a.delFacts()
	if err == nil {
		err = a.removeInterface(ctx, planDel(facts), link)
	}
	if err != nil {
		return err
	}
	a.Record.Delegate, a.Record.Result = wanted, nil
	if err := a.Entry.Save(a.Record); err != nil {
		return err
	}
	return a.makeInterface(ctx, protected)
}

func (a *adder) setMasquerade() {
	if !a.config.Masquerade {
		return
	}
	for _, address := range delegate.Addresses(cmp.Or(a.Record.Result, a.config.PrevResult)) {
		if !slices.Contains(a.Record.Masquerade, address.Masked()) {
			a.Record.Masquerade = append(a.Record.Masquerade, address.Masked())
		}
	}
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
