package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Change is what a caller wants of an attachment.
type Change struct {
	// Proposal is nil for a workload without a tunnel.
	Proposal *spec.Proposal
	// Version and Folder are those of the secret that the proposal was made from.
	Version, Folder string
	// LookUp finds the addresses of a server that the proposal has not chosen.
	LookUp func(context.Context, *spec.Server) (spec.Hosts, error)
	// Enrol completes a ticket's server at its gateway, under the lease with that id.
	Enrol func(ctx context.Context, server spec.Server, leaseID string) (_ spec.Server, warnings []string, _ error)
	// KeepEndpoints leaves each peer at its address for as long as its host is the same.
	KeepEndpoints bool
	// Engine is empty to keep the one in use.
	Engine spec.Engine
	// Force applies a narrowing even if the secret looks cut off.
	Force bool
	// Add is set by ADD, which has filled in the record's other fields.
	Add bool
	// Underlay makes the workload's interface, where that is not there yet. It runs beside the
	// first steps, and must change nothing before protected has returned nil.
	Underlay func(protected func() error) error

	// moves is set by [Attachment.Move], and tried holds the addresses that it has left behind.
	moves bool
	tried []netip.Addr
	// newKey is set by [Attachment.RenewKey].
	newKey bool
}

// Apply makes a change. After a refusal nothing is different. After any other failure the
// kill switch protects what the old or the new spec does, and [Attachment.Restore] can go on.
func (a *Attachment) Apply(ctx context.Context, change Change) (err error) {
	t := &transition{Attachment: a, Change: change, from: a.running()}
	if t.Proposal != nil {
		if t.Proposal = a.recall(t.Proposal, t.from); t.Proposal.Hosts == nil {
			defer a.keepOwnKey()
			err = t.chooseServer(ctx)
		} else {
			err = t.enrol(ctx)
		}
		if err != nil {
			return err
		}
		if t.to, err = t.validate(); err != nil {
			return err
		}
	}
	if err := t.begin(); err != nil {
		return err
	}
	if err := t.apply(ctx); err != nil {
		return err
	}
	if err := t.promote(); err != nil || t.to == nil {
		return err
	}
	return a.noteEnrolment(t.stale)
}

// A transition is one run of the sequence.
type transition struct {
	*Attachment
	Change
	// from is nil for a first tunnel, and to for a workload without one.
	from, to *spec.Tunnel

	// interrupted is set when an earlier change was cut short, and dirty once the record needs saving.
	interrupted, dirty bool
	// created is set when the link is new, and prepared when it has its addresses and routes too.
	created, prepared bool
	// stale says why the ticket in use goes on with its earlier grant.
	stale error
	// installed is the digest of the kill switch that is there now. policy is its policy, if this run has built it.
	installed string
	policy    *firewall.Policy
}

func (t *transition) digests() state.Digests {
	if t.to == nil {
		return state.Digests{}
	}
	return state.Digests{KillSwitch: t.digestOf(firewall.PolicyOf(t.to)), Routing: t.routing(t.to).Digest()}
}

// stage marks the change as pending in the record. save writes that once, but nothing when the
// namespace is only to get back what the record has, so a full state folder does not stop a repair.
func (t *transition) stage() (save func() error, unstage func()) {
	r := t.Record
	t.interrupted = r.Pending != nil
	if t.dirty = t.Add || t.interrupted || !state.SameTunnel(r.Applied, t.to) || r.Installed != t.digests(); !t.dirty {
		return func() error { return nil }, func() {}
	}
	before := *r
	if r.Applied != nil && isRotation(r.Applied, t.from) {
		r.Rotations++
	}
	if t.moves {
		r.Moves++
	}
	r.Applied, r.Pending, r.Installed = t.from, t.to, state.Digests{}
	staged := *r
	return sync.OnceValue(func() error { return t.Entry.Save(&staged) }), func() { *r = before }
}

// begin saves the change as pending, and makes the underlay if there is one to make.
func (t *transition) begin() (err error) {
	save, unstage := t.stage()
	if t.Underlay != nil {
		err = t.makeUnderlay(save)
	}
	if err := save(); err != nil {
		unstage()
		return err
	}
	return err
}

func (t *transition) apply(ctx context.Context) error {
	// The node must translate before the first handshake leaves. If it cannot, the workload is
	// protected all the same.
	masqueradeErr := t.masquerade(ctx)
	if t.to == nil {
		return masqueradeErr
	}
	err := t.protect()
	if err == nil {
		err = t.converge()
	}
	return errors.Join(err, masqueradeErr)
}

// makeUnderlay saves the record and installs the kill switch before the interface exists, so that
// a workload which is already running never has a moment in clear. The link is made meanwhile.
func (t *transition) makeUnderlay(save func() error) (err error) {
	protected := sync.OnceValue(func() error {
		if err := save(); err != nil {
			return err
		}
		return t.protect()
	})
	err = Together(func() error { return t.Underlay(protected) }, func() error {
		if err := protected(); err != nil || t.to == nil {
			return err
		}
		return t.prepare()
	})
	if err != nil || t.to == nil {
		return cmp.Or(protected(), err)
	}
	t.to, err = t.fit()
	return err
}

// prepare does for a new link what needs no underlay.
func (t *transition) prepare() error {
	if err := t.createLink(); err != nil || !t.created {
		return err
	}
	link := t.link(t.to)
	if err := t.reconcile(link.CompareSettings, link.CompareAddresses, t.routing(t.to).Compare); err != nil {
		return err
	}
	t.prepared = true
	return link.SetKey()
}

func (t *transition) createLink() error {
	link := t.link(t.to)
	if t.created || link.IsUp() {
		return nil
	}
	t.created = true
	t.note(datapath.PartLink)
	return link.Create()
}

// converge sets the peers last, because a first handshake that finds no route is not repeated for
// five seconds. Without keys it only keeps the protected destinations unreachable.
func (t *transition) converge() error {
	// A forwarder that does not start must not keep the tunnel down.
	forwarderErr := t.runForwarder()
	if !t.to.HasKeys() {
		return errors.Join(t.reconcile(t.routing(t.to).Compare), forwarderErr)
	}
	if err := t.createLink(); err != nil {
		return err
	}
	link := t.link(t.to)
	comparisons := []comparison{link.CompareSettings, link.CompareAddresses, t.routing(t.to).Compare}
	if t.prepared {
		// If the MTU is now too small for IPv6, the kernel takes those addresses and routes away.
		comparisons = comparisons[:1]
	}
	if err := t.reconcile(comparisons...); err != nil {
		return err
	}
	if t.Add {
		t.warnOfLimits()
	}
	return errors.Join(t.configure(t.interrupted || t.Underlay != nil), forwarderErr)
}

func (t *transition) runForwarder() error {
	f, zones := t.forwarder(), t.to.Spec.Zones
	if len(zones) == 0 && t.from == nil {
		return nil
	} else if len(zones) > 0 {
		if err := f.SetServers(t.to.Server().DNS); err != nil {
			return fmt.Errorf("cannot tell the forwarder its servers: %w", err)
		}
	}
	if f.Runs(zones) {
		return nil
	} else if t.NoRevive {
		return errors.New("the tunnel needs a new forwarder, which would end with this process: restart the workload, or run keybridgectl sync on the node")
	}
	t.note(datapath.PartForwarder)
	return f.Replace(t.NS, zones, t.Entry.Helpers)
}

// configure gives the device its keys and peers, and has it call them if that has changed anything.
func (t *transition) configure(callAnyway bool) error {
	link := t.link(t.to)
	parts, err := link.Configure()
	if err != nil {
		return err
	}
	if !t.created {
		t.note(parts...)
	}
	if t.from == nil {
		return nil
	}
	if isRotation(t.from, t.to) || slices.Contains(parts, datapath.PartPreshared) && isSameServer(t.from, t.to) {
		t.Record.Rotations++
		t.dirty = true
	}
	if len(parts) == 0 && !callAnyway {
		return nil
	}
	return link.TriggerHandshake()
}

// isRotation tells a new key for one server from a move to another.
func isRotation(from, to *spec.Tunnel) bool {
	return from.Server().PublicKey != to.Server().PublicKey && isSameServer(from, to)
}

// isSameServer is also true when the secret's one field has got another name.
func isSameServer(from, to *spec.Tunnel) bool {
	return from.Choices.Server == to.Choices.Server || len(from.Spec.Servers) == 1 && len(to.Spec.Servers) == 1
}

// A comparison finds the differences in one part of the tunnel.
type comparison func() ([]datapath.Difference, error)

func (t *transition) reconcile(comparisons ...comparison) error {
	for _, compare := range comparisons {
		differences, err := compare()
		if err != nil {
			return err
		}
		parts, err := datapath.Apply(differences)
		if !t.created {
			t.note(parts...)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// promote makes the pending tunnel the applied one. Only once that is saved does the kill switch
// let go of what the old one alone needed.
func (t *transition) promote() error {
	r, digests := t.Record, t.Record.Installed
	if t.dirty {
		digests = t.digests()
	}
	r.Applied, r.Pending = t.to, nil
	if t.Add {
		r.Phase, r.Added = state.Ready, time.Now()
	}
	if r.Secret != nil && (t.Proposal != nil || t.Add) {
		t.dirty = t.dirty || r.Cut || r.Secret.Version != t.Version || r.Secret.Folder != t.Folder
		r.Cut, r.Secret.Version, r.Secret.Folder = false, t.Version, t.Folder
	}
	if t.installed != digests.KillSwitch {
		if err := t.narrow(); err != nil {
			return err
		}
	}
	if r.Installed = digests; !t.dirty {
		return nil
	}
	if err := t.registerKey(); err != nil {
		return err
	}
	return t.Entry.Save(r)
}

func (t *transition) narrow() error {
	if err := t.Entry.Save(t.Record); err != nil {
		return err
	}
	if err := t.install(firewall.PolicyOf(t.to)); err != nil {
		return err
	}
	if lost := without(t.from.Spec.Protection, t.to.Spec.Protection); !isEmpty(lost) {
		t.Changed = append(t.Changed, "no longer protects "+describe(lost))
	}
	if !t.to.HasKeys() {
		return nil
	}
	// Until now a late datagram from the former endpoint could turn the device back to it.
	t.from = t.to
	return t.configure(false)
}

// registerKey only warns of a key that is used twice, because a rolling update overlaps.
func (t *transition) registerKey() error {
	if t.to == nil {
		return nil
	}
	others, err := t.Entry.RegisterKey(t.to.Server().PublicKey)
	if len(others) > 0 {
		t.Log.Warn("another workload has the same WireGuard key, and the gateway answers only one at a time: give each replica its own secret, as in vpn-{index}, or use a ticket",
			"secret", t.Record.Secret.Name, "other", others[0])
	}
	return err
}
