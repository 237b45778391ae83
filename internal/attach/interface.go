package attach

import (
	"context"
	"errors"
	"strings"

	"github.com/vishvananda/netlink"
)

// makeInterface runs the delegate's ADD, which acts only once guarded has returned nil.
func (a *adder) makeInterface(ctx context.Context, guarded func() error) (err error) {
	if a.record.Delegate == nil || a.record.Result != nil {
		return nil
	}
	defer a.awaitBridge(ctx)()
	run := a.delegate()
	a.record.Result, err = run.Add(ctx, a.ns.Path, a.plan.Passed, guarded)
	if err != nil && holdsOldLease(err) && run.Del(ctx, a.ns.Path, nil) == nil {
		a.record.Result, err = run.Add(ctx, a.ns.Path, a.plan.Passed, guarded)
	}
	if err != nil {
		return err
	}
	link, err := a.ns.Link(a.record.IfName)
	if link != nil && link.Attrs().Alias == "" {
		err = a.ns.Netlink.LinkSetAlias(link, a.record.Owner())
	}
	return err
}

// awaitBridge lets the ADD that makes a bridge finish before others use it. bridge ends by pinning
// the MAC that it found at its start, which drifts until then, so first ADDs side by side would
// each pin another, and cut off the workloads that had learnt the one before.
func (a *adder) awaitBridge(ctx context.Context) (done func()) {
	name := a.record.Delegate.Bridge()
	if name == "" {
		return func() {}
	}
	ctx, cancel := context.WithTimeout(ctx, a.patience)
	defer cancel()
	return a.dir.First(ctx, func() bool {
		_, err := netlink.LinkByName(name)
		return errors.As(err, new(netlink.LinkNotFoundError))
	})
}

// holdsOldLease recognises host-local's refusals of an id whose lease has outlived a reboot.
func holdsOldLease(err error) bool {
	return strings.Contains(err.Error(), "duplicate allocation") || strings.Contains(err.Error(), "is not available in range set")
}
