package hub

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A Request is a workload that has read its secret, and is to be a member.
type Request struct {
	Hub string
	Key state.Key
	// Offer is what the workload would get if it were alone. Item is its secret.
	Offer reconcile.Offer
	Item  store.Item
	// IsGuest is set if the hub reads another secret, which has the same key.
	IsGuest bool
	// Wait is the workload's setting.
	Wait time.Duration
	// Completer returns one for the hub's settings and servers.
	Completer func(settings.Values, *spec.Proposal) reconcile.Completer
}

// Join enters a workload in the list of a hub, which it makes if need be. It returns the hub's tunnel and the workload's place.
// The caller makes the member's link, and calls [Leave] if that or Join fails.
func Join(ctx context.Context, node reconcile.Node, r Request) (*spec.Tunnel, spec.Member, error) {
	began := time.Now()
	h, err := lockWith(ctx, node, state.HubKey(r.Hub), node.Dir.Create)
	if err != nil {
		return nil, spec.Member{}, err
	}
	defer h.Close()
	number, err := h.enlist(state.Membership{Key: r.Key, Settings: settingsFor(r.Offer.Settings)})
	if err == nil {
		err = h.serve(ctx, r, began)
	}
	if err != nil {
		return nil, spec.Member{}, err
	}
	return h.Record.Tunnel(), spec.Member{Hub: r.Hub, Number: number, IsGuest: r.IsGuest, IsAdmitted: true}, nil
}

// enlist makes a workload the newest member, and returns its number. It keeps the one that it has.
func (h *hub) enlist(member state.Membership) (number int, err error) {
	if i := h.members.Index(member.Key); i >= 0 {
		member.Number = h.members.All[i].Number
		h.members.All = slices.Delete(h.members.All, i, i+1)
	}
	if err := h.takePorts(member); err != nil {
		return 0, err
	}
	if member.Number == 0 {
		member.Number, err = h.freeNumber()
	}
	if err != nil {
		return 0, err
	}
	h.members.All = append(h.members.All, member)
	return member.Number, h.Entry.SaveMembers(h.members)
}

func (h *hub) freeNumber() (int, error) {
	const count = spec.LastMember - spec.FirstMember + 1
	m := &h.members
	for range count {
		m.LastNumber++
		if m.LastNumber < spec.FirstMember || m.LastNumber > spec.LastMember {
			m.LastNumber = spec.FirstMember
		}
		if !slices.ContainsFunc(m.All, func(other state.Membership) bool { return other.Number == m.LastNumber }) {
			return m.LastNumber, nil
		}
	}
	return 0, fault.New(fault.Denied, "the hub has %d members, which is the limit: give some workloads another secret", count)
}

// takePorts refuses a port that belongs to another member, unless that one's namespace has ended without a DEL.
func (h *hub) takePorts(member state.Membership) error {
	if !takesPorts(member) {
		return nil
	}
	for _, other := range h.members.Present() {
		setting := contested(member, other)
		if setting == "" {
			continue
		}
		if !h.HasEnded(other.Key) {
			return fault.New(fault.Denied,
				"%s shares this tunnel and has %s=%s already, and a port leads to one member only: "+
					"leave %[2]s out here, choose other ports, or use another key",
				h.Dir.Describe(other.Key), setting, other.Settings[setting])
		}
		h.members.All[h.members.Index(other.Key)].Left = time.Now()
		h.forgetFlows(other)
	}
	return nil
}

func takesPorts(member state.Membership) bool {
	return member.Settings[settings.Inbound] != "" || member.Settings[settings.Forward] != ""
}

// contested returns the setting by which two members want the same port, or nothing.
func contested(a, b state.Membership) settings.Name {
	switch {
	case !takesPorts(b):
		return ""
	case a.Values().Forward.Wanted && b.Values().Forward.Wanted:
		return settings.Forward
	case a.Values().Inbound.Overlaps(b.Values().Inbound):
		return settings.Inbound
	}
	return ""
}

// serve brings the hub in line with its list. Most members find that it is, and change nothing.
func (h *hub) serve(ctx context.Context, r Request, began time.Time) error {
	if err := h.provideNamespace(ctx); err != nil {
		return err
	}
	if h.isCurrent(r) && (r.Wait == 0 || h.hasAnsweredSince(began)) {
		return nil
	}
	offer, err := h.offer(ctx, r)
	if err != nil {
		return resolve.AboutSecret(r.Offer.Secret.Name, err)
	}
	wait := r.Wait
	// The members that have queued for the lock share the time that a dead server takes.
	if wait != 0 {
		wait = max(wait-time.Since(began).Truncate(time.Second), min(wait, time.Second/2))
	}
	if err := h.establish(ctx, offer, wait); err != nil {
		h.RollBack(ctx)
		return err
	}
	h.WarnOfLimits()
	return nil
}

func (h *hub) establish(ctx context.Context, offer reconcile.Offer, wait time.Duration) error {
	offer, err := h.Select(ctx, offer)
	if err != nil {
		return err
	}
	if !h.isReady() {
		h.Record.Name = "hub:" + offer.Secret.Name
		err = h.Protect(offer.Wanted)
	}
	if err == nil {
		err = h.provideUplink(ctx)
	}
	if err != nil {
		return err
	}
	return h.Establish(ctx, offer, wait)
}

// isCurrent reports whether the hub runs, with the secret that the member has read and with the settings and ports of its list.
func (h *hub) isCurrent(r Request) bool {
	record := h.Record
	if !h.isReady() || record.Pending != nil || record.Status.Revoked || !r.IsGuest && !h.hasApplied(r.Item) {
		return false
	}
	if !maps.Equal(settingsFor(record.Applied.Settings), settingsFor(h.members.Settings())) || !h.hasDeliveries() {
		return false
	}
	return h.uplink().IsUp(h.NS, record.Masquerade) && !h.LacksMasquerade() && !h.NeedsKeys() && h.CheckKillSwitch() == nil
}

func (h *hub) hasApplied(item store.Item) bool {
	secret := h.Record.Applied.Secret
	return secret.Version == item.Version && secret.Mark == item.Mark
}

func (h *hub) hasDeliveries() bool {
	applied, wanted := h.Record.Tunnel().Spec.Hub, h.members.Deliveries()
	return applied.Forward == wanted.Forward && reflect.DeepEqual(applied.Inbound, wanted.Inbound)
}

// hasAnsweredSince lets members that start together wait for one handshake.
func (h *hub) hasAnsweredSince(since time.Time) bool {
	condition, _ := h.Condition()
	return !h.Record.Tunnel().Spec.Probe.IsValid() && condition.Works() && condition.Snapshot.HasShakenHandsSince(since)
}

// offer is the member's own, made again for the hub.
func (h *hub) offer(ctx context.Context, r Request) (offer reconcile.Offer, err error) {
	offer, item := r.Offer, r.Item
	if r.IsGuest && !h.isReady() {
		return offer, fault.New(fault.TryAgain, "the hub that had its key has just gone: try again")
	}
	if r.IsGuest {
		offer.Secret = h.Record.Applied.Secret
	}
	lookup, err := resolve.ParseLookup(offer.Secret.Lookup)
	if err != nil {
		return offer, err
	}
	if h.isReady() {
		offer.Engine = ""
		// The hub may have got a later version since the member has read its own, and must not go back.
		if r.IsGuest || !h.hasApplied(item) {
			item, err = lookup.Fetch(ctx, offer.Secret.Ref)
		}
	}
	if err != nil {
		return offer, err
	}
	offer.Proposal, err = Propose(&lookup, item, h.members)
	if err != nil {
		return offer, err
	}
	offer.Proposal.Spec.AllowsSharedKey = r.Offer.Proposal.Spec.AllowsSharedKey
	offer.Inputs = state.Inputs{Settings: h.members.Settings(), Secret: offer.Secret.Of(item)}
	values, err := offer.Settings.Values()
	offer.Completer = r.Completer(values, offer.Proposal)
	return offer, err
}
