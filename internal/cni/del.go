package cni

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/hub"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Del removes an attachment, from its record where there is one. It asks no store and reads
// no argument.
func Del(ctx context.Context, req Request) error {
	c := req.newCall()
	defer c.Close()
	// Where the state folder cannot be written, no ADD can begin either.
	err := c.takeTurn(ctx, req.key())
	if errors.Is(err, state.ErrBusy) {
		return err
	}
	err = c.Lock(ctx, req.key())
	if errors.Is(err, state.ErrBusy) {
		return err
	}
	if err != nil {
		c.Log.Warn("going on without the lock", "error", err)
		c.Entry = c.Dir.Unlocked(req.key())
	}
	return c.del(ctx, req)
}

// FinishDel completes the DEL of a locked attachment whose delegate had failed.
func FinishDel(ctx context.Context, a *reconcile.Attachment) error {
	return (&call{Attachment: a, timeout: 2 * minDelegateTimeout}).releaseWhole(ctx)
}

func (c *call) del(ctx context.Context, req Request) error {
	record, err := c.Dir.Load(req.key())
	if err != nil {
		c.Log.Warn("going on without the record", "error", err)
	}
	c.Record = cmp.Or(record, recordFromRequest(req))
	err = c.enterForDel(req.NetNS)
	if err != nil && !errors.Is(err, netns.ErrGone) {
		c.Log.Warn("going on without the namespace", "error", err)
	}
	return c.release(ctx)
}

// enterForDel enters no other namespace than the record's, by the runtime's path or else by its own.
func (c *call) enterForDel(path string) error {
	recorded := c.Record.NetNS
	if recorded.Path == "" {
		return c.Enter(netns.Open(path))
	}
	if err := c.Enter(netns.Reopen(path, recorded.ID)); err == nil {
		return nil
	}
	return c.Enter(recorded.Open())
}

// recordFromRequest stands in for a record that was never written, or has been lost or damaged.
// It has no phase, and is never saved.
func recordFromRequest(req Request) *state.Record {
	r := &state.Record{Attachment: state.Attachment{Key: req.key(), CNIPath: req.Path}}
	if req.Config.Delegate != nil {
		r.Delegate = (*state.Delegate)(req.Config.Delegate.Call(settings.Values{}, nil))
		r.Result = req.Config.PrevResult
	}
	return r
}

func (c *call) history() history {
	switch r := c.Record; {
	case r.Phase == "" && c.Entry == nil && r.Result == nil:
		return noTrace
	case r.Phase == "":
		return recordLost
	case r.Result == nil:
		return addUnfinished
	}
	return addFinished
}

func (c *call) delFacts() (link netlink.Link, f delFacts, err error) {
	r := c.Record
	f = delFacts{
		history: c.history(), namespace: c.NS != nil, hadTunnel: r.AnyTunnel() != nil,
		delegates: r.Delegate != nil, hostRules: r.Delegate != nil && r.Delegate.HostRules,
	}
	link, f.link, _ = c.findInterface() // The delegate meets the same error, and reports it.
	f.tunnel, err = c.findTunnel()
	return link, f, err
}

// release takes away all that the record describes. The kill switch goes after the interface,
// and the record last of all, so that a call that is killed here can be repeated.
func (c *call) release(ctx context.Context) error {
	link, facts, err := c.delFacts()
	if err != nil {
		return err
	}
	plan := planDel(facts)
	if r := c.Record; r.Phase == state.Ready || r.Applied != nil && r.Phase == state.Adding {
		r.Phase = state.Releasing
		_ = c.Entry.Save(r) // It keeps sync from restoring this, and a full disk must not stop DEL.
	}

	// Each waits for the kernel to let go of a link, so they run side by side.
	var tunnel errgroup.Group
	tunnel.Go(func() error { return c.removeTunnel(plan) })
	delegateErr := c.removeInterface(ctx, plan, link)
	if err := tunnel.Wait(); err != nil {
		return err
	}
	if err := hub.Leave(ctx, c.Node, hub.Departure{Key: c.Record.Key, MayReturn: c.Record.Applied != nil}); err != nil {
		return err
	}
	interfaceIsGone := true
	if delegateErr != nil {
		interfaceIsGone = c.dropInterface(plan, facts.history)
	}
	if interfaceIsGone && plan.removeTunnel && !c.mayHaveConfinedProcess() {
		if err := c.RemoveKillSwitch(); err != nil {
			return err
		}
	}
	if delegateErr != nil {
		return c.afterFailure(ctx, facts.history, delegateErr)
	}
	return c.forget(ctx)
}

// mayHaveConfinedProcess reports whether a program of keybridgectl exec may still run over an interface that is not keybridge's
// to remove. The runtime knows nothing of it, so the kill switch has to stay until the namespace ends.
func (c *call) mayHaveConfinedProcess() bool {
	if c.Entry == nil || c.Record.Delegate != nil {
		return false
	}
	_, err := os.Stat(c.Entry.ConfinedFolder())
	return err == nil
}

func (c *call) removeTunnel(plan delPlan) error {
	remove := c.StopDaemons
	if plan.removeTunnel {
		remove = c.RemoveTunnel
	}
	if err := remove(); err != nil {
		return err
	}
	if err := c.RemoveCgroup(); err != nil {
		c.Log.Warn("the worker's cgroup is left", "error", err)
	}
	return nil
}

// releaseWhole is release for callers to whom a record that is left is a failure.
func (c *call) releaseWhole(ctx context.Context) error {
	if err := c.release(ctx); err != nil {
		return err
	}
	left, err := c.Dir.Load(c.Record.Key)
	if left != nil || err != nil {
		return errors.Join(errors.New("its DEL is unfinished: the log says why the delegate fails"), err)
	}
	return nil
}

// removeInterface runs the delegate's DEL.
func (c *call) removeInterface(ctx context.Context, plan delPlan, link netlink.Link) error {
	switch plan.step {
	case skipDelegate:
		return nil
	case throughDecoy:
		return netns.Scratch(func(decoy *netns.NS) error { return c.removeThrough(ctx, decoy) })
	case withoutNamespace:
		return c.delegate().Del(ctx, "", c.Record.Result)
	}
	if c.Record.Delegate.HostRules && link != nil && c.Record.Result == nil {
		c.rememberAddresses(link)
	}
	return c.delegate().Del(ctx, c.NS.Path, c.Record.Result)
}

// removeThrough exists because bridge finds its ipMasq and macspoofchk rules only through the
// link and its addresses, and else leaves them.
func (c *call) removeThrough(ctx context.Context, decoy *netns.NS) error {
	link := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs()}
	link.Name = c.Record.IfName
	err := decoy.Netlink.LinkAdd(link)
	for _, address := range delegate.Addresses(c.Record.Result) {
		err = errors.Join(err, decoy.Netlink.AddrReplace(link, &netlink.Addr{IPNet: netipx.PrefixIPNet(address)}))
	}
	if err != nil {
		c.Log.Warn("the delegate's rules on the node may be left", "error", fault.Message(err))
	}
	return c.delegate().Del(ctx, decoy.Path, c.Record.Result)
}

// rememberAddresses serves an ADD that was killed before it saved the delegate's result, in
// case this DEL is killed too, between the link and its rules.
func (c *call) rememberAddresses(link netlink.Link) {
	addresses, _ := c.NS.Addresses(link) // The delegate meets the same error, and reports it.
	for _, address := range addresses {
		if address.IP.IsGlobalUnicast() {
			c.Record.Result = delegate.Merge(c.Record.Result, &current.Result{IPs: []*current.IPConfig{{Address: *address.IPNet}}})
		}
	}
	if c.Record.Phase != "" {
		_ = c.Entry.Save(c.Record)
	}
}

// dropInterface does the part of a failed delegate's work that keybridge can, and reports
// whether the workload's interface is gone.
func (c *call) dropInterface(plan delPlan, h history) bool {
	link, _, _ := c.findInterface()
	if plan.step != inNamespace || link == nil {
		return true
	}
	if h < addUnfinished {
		return false
	}
	err := c.NS.Netlink.LinkDel(link)
	return err == nil
}

func (c *call) afterFailure(ctx context.Context, h history, cause error) error {
	r := c.Record
	if !mayHoldLease(h, errors.Is(cause, delegate.ErrNoAnswer)) {
		c.Log.Warn("going on without the delegate", "error", fault.Message(cause))
		return c.forget(ctx)
	}
	r.Phase = state.Releasing
	r.FailedReleases++
	saveErr := c.Entry.Save(r)
	// Without a saved count, the DEL would fail for ever.
	if saveErr == nil && r.FailedReleases <= maxFailedReleases {
		return fmt.Errorf("the address is not freed yet, so repeat the DEL: %w", cause)
	}
	c.Log.Error("the address is not freed; a later DEL, GC or sync will try again", "error", fault.Message(cause))
	return nil
}

func (c *call) forget(ctx context.Context) error {
	if c.Entry == nil {
		return nil
	}
	err := c.RemoveRecord(ctx)
	if fault.CodeOf(err) == fault.IO {
		c.Log.Warn("the attachment is gone, but its record is left for a later DEL or GC", "error", err)
		return nil
	}
	c.Log.Info("detached")
	return err
}
