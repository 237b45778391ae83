package attach

import (
	"context"
	"errors"
	"fmt"
	"strings"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/delegate"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/firewall"
	"github.com/keybridge-cni/keybridge/internal/plan"
	"github.com/keybridge-cni/keybridge/internal/sandbox"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/tunnel"
)

// maxFailedReleases is how many DELs report a delegate that fails. Later ones succeed, so that
// the workload can go, and leave the record for GC.
const maxFailedReleases = 2

// Del removes an attachment, from its record where there is one. It asks no store and reads
// no argument.
func Del(ctx context.Context, req Request) error {
	a := &attachment{node: req.node()}
	defer a.close()
	if err := a.lock(ctx, req.key()); errors.Is(err, state.ErrBusy) {
		return err
	} else if err != nil {
		a.log.Warn("going on without the state folder", "error", err)
	}
	return a.del(ctx, req)
}

func (a *attachment) del(ctx context.Context, req Request) (err error) {
	if a.record, err = a.dir.Load(req.key()); err != nil {
		a.log.Warn("going on without the record", "error", err)
	}
	if a.record != nil {
		err = a.reenter(req.NetNS)
	} else {
		err = a.improvise(req)
	}
	if err != nil && !errors.Is(err, sandbox.ErrGone) {
		a.log.Warn("going on without the namespace", "error", err)
		a.ns.Close()
		a.ns = nil
	}
	return a.release(ctx)
}

// improvise stands in for a record that was never written, or has been lost or damaged. What is
// the attachment's inside the namespace is then known by its mark.
func (a *attachment) improvise(req Request) error {
	a.record = &state.Record{Key: req.key(), CNIPath: req.Path}
	if req.Config.Delegate != nil {
		a.record.Delegate, a.record.Result = req.Config.Delegate.Call(settings.Values{}, nil), req.Config.PrevResult
	}
	ns, err := sandbox.Open(req.NetNS)
	if err != nil {
		return err
	}
	return a.enter(ns)
}

// release takes away all that the record describes. The kill switch goes after the interface,
// and the record last of all, so that a call that is killed here can be repeated.
func (a *attachment) release(ctx context.Context) error {
	// An improvised record has no phase, and is never saved.
	attached := a.record.Result != nil && a.record.Phase != ""
	if a.record.Phase == state.Ready {
		a.record.Phase = state.Releasing
		_ = a.entry.Save(a.record) // It keeps sync from mending this, and a full disk must not stop DEL.
	}
	ownTunnel, err := a.ownsTunnel()
	if err != nil {
		return err
	}
	var delegateErr error
	err = together(func() error { delegateErr = a.removeInterface(ctx); return nil }, func() error {
		if ownTunnel {
			return a.cutTunnels()
		}
		return a.worker().Stop()
	})
	if err == nil && ownTunnel && (delegateErr == nil || a.dropInterface()) {
		if err = tunnel.Unroute(a.ns); err == nil {
			err = a.killSwitch.Remove()
		}
	}
	switch {
	case err != nil:
		return err
	case delegateErr == nil:
	case attached || a.record.Phase != "" && errors.Is(delegateErr, delegate.ErrNoAnswer):
		a.dropInterface()
		return a.postpone(delegateErr)
	default:
		// Nothing is known to be held, and a delegate that refused its ADD may refuse every DEL too.
		a.dropInterface()
		a.log.Warn("going on without the delegate", "error", fault.Message(delegateErr))
	}
	return a.forget(ctx)
}

func (a *attachment) ownsTunnel() (bool, error) {
	if a.ns == nil {
		return false, nil
	}
	owner, err := a.tunnelOwner()
	return owner == a.record.Owner() || owner == "" && a.record.Tunnel != nil, err
}

// cutTunnels removes the worker, and the link under whatever name it has.
func (a *attachment) cutTunnels() error {
	t := a.tunnel()
	links, err := a.ns.Netlink.LinkList()
	for _, link := range links {
		if tunnel.IsTunnel(link) && link.Attrs().Alias == t.Owner {
			t.Plan = &plan.Tunnel{Name: link.Attrs().Name}
		}
	}
	if err != nil || t.Plan == nil {
		return errors.Join(err, t.Worker.Stop())
	}
	return t.Remove()
}

// ownInterface returns the delegate's link. foreign is set when another attachment's has the name.
func (a *attachment) ownInterface() (link netlink.Link, foreign bool) {
	if a.ns == nil || a.record.Delegate == nil {
		return nil, false
	}
	link, _ = a.ns.Link(a.record.IfName) // The delegate meets the same error, and reports it.
	if link == nil || link.Attrs().Alias == a.record.Owner() {
		return link, false
	}
	// An unmarked link is another network's if nothing shows that an ADD ever began: a runtime
	// sends DEL after an ADD that was refused for that very link.
	if strings.HasPrefix(link.Attrs().Alias, state.OwnerPrefix) || a.entry == nil && a.record.Result == nil {
		return nil, true
	}
	return link, false
}

// dropInterface does the part of a failed delegate's work that keybridge can, and reports
// whether the interface is gone.
func (a *attachment) dropInterface() bool {
	link, _ := a.ownInterface()
	return link == nil || a.record.Phase != "" && a.ns.Netlink.LinkDel(link) == nil
}

// removeInterface runs the delegate's DEL.
func (a *attachment) removeInterface(ctx context.Context) error {
	if a.record.Delegate == nil {
		return nil
	}
	link, foreign := a.ownInterface()
	switch {
	case a.record.Delegate.HostRules && link == nil && (a.entry != nil || a.record.Result != nil):
		return sandbox.Scratch(func(decoy *sandbox.NS) error { return a.removeThrough(ctx, decoy) })
	case a.ns == nil || foreign:
		return a.delegate().Del(ctx, "", a.record.Result)
	case a.record.Delegate.HostRules && link != nil && a.record.Result == nil:
		a.rememberAddresses(link)
	}
	return a.delegate().Del(ctx, a.ns.Path, a.record.Result)
}

// removeThrough gives the delegate a stand-in for an interface that is gone. bridge finds its
// ipMasq and macspoofchk rules only through the link and its addresses, and else leaves them.
func (a *attachment) removeThrough(ctx context.Context, decoy *sandbox.NS) error {
	link := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs()}
	link.Name = a.record.IfName
	err := decoy.Netlink.LinkAdd(link)
	for _, address := range addressesOf(a.record.Result) {
		err = errors.Join(err, decoy.Netlink.AddrReplace(link, &netlink.Addr{IPNet: netipx.PrefixIPNet(address)}))
	}
	if err != nil {
		a.log.Warn("the delegate's rules on the node may be left", "error", fault.Message(err))
	}
	return a.delegate().Del(ctx, decoy.Path, a.record.Result)
}

// rememberAddresses serves an ADD that was killed before it saved the delegate's result, in
// case this DEL is killed too, between the link and its rules.
func (a *attachment) rememberAddresses(link netlink.Link) {
	addresses, _ := a.ns.Addresses(link) // The delegate meets the same error, and reports it.
	for _, address := range addresses {
		if address.IP.IsGlobalUnicast() {
			a.record.Result = delegate.Merge(a.record.Result, &current.Result{IPs: []*current.IPConfig{{Address: *address.IPNet}}})
		}
	}
	if a.record.Phase != "" {
		_ = a.entry.Save(a.record)
	}
}

// postpone keeps the record of a lease that the delegate has not freed.
func (a *attachment) postpone(cause error) error {
	a.record.Phase = state.Releasing
	a.record.FailedReleases++
	if a.entry.Save(a.record) == nil && a.record.FailedReleases <= maxFailedReleases {
		return fmt.Errorf("the address is not freed yet, so repeat the DEL: %w", cause)
	}
	a.log.Error("the address is not freed; a later DEL, GC or sync will try again", "error", fault.Message(cause))
	return nil
}

// forget removes the record, and with the network's last one its masquerade rules.
func (a *attachment) forget(ctx context.Context) error {
	if a.entry == nil {
		return nil
	}
	ctx, cancel := a.lockContext(ctx)
	defer cancel()
	err := a.entry.Remove(ctx, func(last bool) error {
		if last {
			return withMasquerade(a.record.Network, (*firewall.Masquerade).Remove)
		} else if len(a.record.Masquerade) == 0 {
			return nil
		}
		return withMasquerade(a.record.Network, func(m *firewall.Masquerade) error { return m.Release(a.record.Masquerade) })
	})
	if fault.CodeOf(err) == fault.IO {
		a.log.Warn("the attachment is gone, but its record is left for a later DEL or GC", "error", err)
		return nil
	}
	a.log.Info("detached")
	return err
}
