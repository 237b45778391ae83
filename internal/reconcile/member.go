package reconcile

import (
	"context"
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file has what differs for a hub and for its members. Package hub makes and removes hubs.

// ownCondition judges a member's link, and leaves its hub aside.
func (a *Attachment) ownCondition() Condition {
	if a.Record.Status.Revoked {
		return Condition{Revoked: true}
	}
	_, err := a.link(a.Record.Tunnel()).Device()
	return Condition{Dead: err != nil}
}

// memberCondition is that of the hub, if the member's link leads there.
func (a *Attachment) memberCondition(hubKey state.Key) Condition {
	if own := a.ownCondition(); !own.Works() {
		return own
	}
	hub, _ := a.Dir.Load(hubKey) // One that cannot be read counts as dead.
	c, err := a.ConditionOf(hub)
	// Without its kill switch a hub translates nothing.
	if err != nil || c.Snapshot.NoTimestamps {
		return Condition{Dead: true}
	}
	return c
}

// Flags of a hub's that its members show too, and those that leave its members without a tunnel.
var (
	passedFlags = []Flag{
		FlagDead, FlagRevoked, FlagUnanswered, FlagNotEnrolled, FlagMTUTooLarge, FlagNoMasquerade, FlagNoAgent, FlagKeyReused,
	}
	fatalFlags = []Flag{FlagDamaged, FlagGone, FlagNoKillSwitch}
)

// addHubs completes the members' reports from those of their hubs.
func addHubs(reports []*Report) {
	hubs := map[string]*Report{}
	for _, r := range reports {
		if r.IsHub() {
			hubs[r.ContainerID] = r
		}
	}
	for _, r := range reports {
		if r.Tunnel != nil && r.Tunnel.Hub != "" && r.Phase == state.Ready {
			r.addHub(hubs[r.Tunnel.Hub])
		}
	}
}

// addHub takes nil for a hub that is missing.
func (r *Report) addHub(hub *Report) {
	if hub == nil || hub.Tunnel == nil {
		r.flag(true, FlagDead)
		r.cures[FlagDead] = "restart the workload, since its hub is gone"
		return
	}
	own, shared := *r.Tunnel, *hub.Tunnel
	shared.Engine, shared.Hub, shared.Secret, shared.Version = own.Engine, own.Hub, own.Secret, own.Version
	shared.ReceivedBytes, shared.SentBytes, shared.Stopped = own.ReceivedBytes, own.SentBytes, own.Stopped
	flags := passedFlags
	if own.ForwardedPort == nil {
		shared.ForwardedPort = nil
	} else {
		flags = append(slices.Clone(flags), FlagNoPort)
	}
	r.Tunnel = &shared
	r.flag(slices.ContainsFunc(fatalFlags, hub.Has), FlagDead)
	r.flag(hub.Has(FlagHidden), FlagHidden)
	for _, flag := range flags {
		r.flag(hub.Has(flag), flag)
		r.flagFor(hub.Reasons[flag], flag)
	}
}

// checkEndpoint refuses an address that a hub under an orchestrator must not send to. Its datagrams are outside
// every job's network policy, and whoever writes the secret chooses the address. The operator has listed a ticket's gateway.
func checkEndpoint(s *spec.Spec, server *spec.Server, addr netip.Addr) error {
	if s.Hub == nil || !s.Hub.PublicOnly || server.Ticket.ID != "" || !routing.IsInNodesNetworks(addr) {
		return nil
	}
	return fault.New(fault.Unusable,
		"the Endpoint %s is in a private network or in one of the node's own, where a job's hub may not send: "+
			"leave share out, or use a ticket of a gateway that the operator lists", addr)
}

// SetDeliveries changes which members get a hub's ports. It needs no secret.
func (a *Attachment) SetDeliveries(ctx context.Context, deliveries spec.Hub) error {
	wanted := unchanged(a.begin().base)
	changed := *wanted.Proposal.Spec
	deliveries.PublicOnly = changed.Hub.PublicOnly
	changed.Hub = &deliveries
	wanted.Proposal.Spec = &changed
	return a.commitChoice(ctx, wanted)
}

// FollowHub gives a member what its hub has now. It needs no secret, and so admits no member that is not admitted.
func (a *Attachment) FollowHub(ctx context.Context, p *spec.Proposal) error {
	base := a.begin().base
	p.Spec.Member.IsAdmitted = base.Tunnel.HasKeys()
	return a.commitChoice(ctx, Wanted{Inputs: base.Inputs, Proposal: p})
}

// commitChoice is [Attachment.change] for one that does not depend on the underlay.
func (a *Attachment) commitChoice(ctx context.Context, wanted Wanted) error {
	next, err := Choose(a.begin().base, wanted, Observed{})
	if err != nil {
		return err
	}
	return a.Commit(ctx, next, nil)
}
