package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/hub"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file has what the agent and sync do differently for a hub and for its members.

// KeepHubs removes the hubs without members, and restores the others.
func (s *Syncer) KeepHubs(ctx context.Context) (outcomes []Outcome) {
	for _, kept := range hub.Keep(ctx, s.Node()) {
		changed := append([]string{}, kept.Changed...)
		outcomes = append(outcomes, Outcome{Key: kept.Key, Changed: changed, Problem: fault.Message(kept.Err)})
	}
	return outcomes
}

// fetchForHub reads the secret under the identity that the hub has used last. If the store refuses that, as it does for
// a pod that has gone, the hub takes the identity of another member.
func (s *Syncer) fetchForHub(ctx context.Context, c *client, r *state.Record, members state.Members) (reading, error) {
	const mostIdentities = 3
	read, err := c.fetch(ctx, r.Applied.Secret, r.Status.Revoked)
	tried := 0
	for _, member := range slices.Backward(members.Present()) {
		if fault.CodeOf(err) != fault.Denied || tried == mostIdentities {
			break
		}
		its, _ := s.Dir.Load(member.Key) // Its own sync reports one that is damaged.
		if !isWatched(its) || its.Tunnel().Spec.Member.IsGuest || its.Status.Revoked && !r.Status.Revoked {
			continue
		}
		tried++
		secret := *r.Applied.Secret
		secret.Ref = its.Applied.Secret.Ref
		read, err = c.fetch(ctx, &secret, r.Status.Revoked)
	}
	return read, err
}

// fetchForMember reads the secret only to show that the member may. One that the store refuses is cut, since the hub would
// go on following the secret for it. If the store refuses the node itself, nothing is known about the member.
func (c *client) fetchForMember(ctx context.Context, r *state.Record) (reading, error) {
	read, err := c.fetch(ctx, r.Applied.Secret, r.Status.Revoked)
	if fault.CodeOf(err) != fault.Denied || !c.acceptsNode(ctx) {
		return read, err
	}
	// The store may have just come back.
	read, err = c.fetch(ctx, r.Applied.Secret, r.Status.Revoked)
	read.isLost = read.isLost || fault.CodeOf(err) == fault.Denied
	return read, err
}

func (c *client) acceptsNode(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	return c.Store.Probe(ctx) == nil
}

var errOtherKey = errors.New("it no longer has the key of the hub that the workload has joined: restart the workload")

// proposeMember admits a member that has read item. A guest must also still have the hub's key.
func (s *Syncer) proposeMember(c *client, r *state.Record, item store.Item, values settings.Values) (*spec.Proposal, error) {
	p, err := hub.ProposeMember(s.Dir, r)
	if err != nil {
		return nil, err
	}
	p.Spec.Member.IsAdmitted = true
	if !p.Spec.Member.IsGuest {
		return p, nil
	}
	own, _, err := c.Propose(p.Spec.Link, item, values)
	if err != nil {
		return nil, err
	}
	held := s.Dir.Carrier(r).Tunnel().Server().PublicKey
	if !slices.ContainsFunc(own.Spec.Servers, func(server spec.Server) bool { return server.PublicKey == held }) {
		return nil, errOtherKey
	}
	return p, nil
}

// restore is [reconcile.Attachment.Restore]. A member also gets what its hub has now.
func restore(ctx context.Context, a *reconcile.Attachment) error {
	restoreErr := a.Restore(ctx)
	if _, isMember := a.Record.Hub(); !isMember || restoreErr != nil {
		return restoreErr
	}
	p, err := hub.ProposeMember(a.Dir, a.Record)
	if err != nil {
		return err
	}
	return a.FollowHub(ctx, p)
}

// withHubs returns the hubs that are among keys or have a member there, and then the other keys.
func (s *Syncer) withHubs(keys []state.Key) (hubs, others []state.Key) {
	all, _ := s.Dir.List(state.HubNetwork) // Each member then reports that its hub is gone.
	others = slices.DeleteFunc(slices.Clone(keys), state.Key.IsHub)
	for _, key := range all {
		members, _ := s.Dir.Members(key)
		isNamed := func(m state.Membership) bool { return slices.Contains(others, m.Key) }
		if slices.Contains(keys, key) || slices.ContainsFunc(members.Present(), isNamed) {
			hubs = append(hubs, key)
		}
	}
	return hubs, others
}

// tellMembers posts an event to the controllers of a hub's members.
func (a *Agent) tellMembers(hubKey state.Key, add func(*events)) {
	members, _ := a.Dir.Members(hubKey) // The hub's sync reports it.
	for _, member := range members.Present() {
		if in := a.inboxOf(member.Key); in != nil {
			in.post(add)
		}
	}
}

// followWithMembers has a hub's members repaired if its record gives them something else than the one before.
func (c *controller) followWithMembers(r *state.Record) {
	t, server := r.Tunnel(), r.Tunnel().Server()
	given := fmt.Sprint(r.NetNS.ID, t.Spec.Protection, t.Spec.Retained, t.Choices.MTU,
		server.Addresses, server.Routed, server.DNS, server.Search)
	if given != c.tunnel.givenToMembers {
		c.tunnel.givenToMembers = given
		c.agent.tellMembers(c.key, func(e *events) { e.needsRepair = true })
	}
}

// awaitLastMember has the node task remove a hub once its last member has been away for long enough.
func (c *controller) awaitLastMember() {
	members, err := c.agent.Dir.Members(c.key)
	switch {
	case err != nil || len(members.Present()) > 0:
	case len(members.All) == 0:
		c.agent.nodeChanged.raise()
	default:
		c.schedule(taskWatch, time.Until(members.All[0].Left.Add(state.Linger)))
	}
}

// followHub passes a change of the hub's on to those who watch the member.
func (c *controller) followHub() {
	c.agent.observe(c.key)
	if c.tunnel.record.Tunnel().Spec.Forward.Wanted {
		c.schedule(taskPort, 0)
	}
}
