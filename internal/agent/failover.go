package agent

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file has the work that a health machine asks for while its tunnel is unanswered.

// fetchPatience is how long the store gets before a search begins with the servers that need no other key.
const fetchPatience = 500 * time.Millisecond

// An outage lasts from a liveness check's first handshake until the tunnel answers or fails over. Only then does the agent hold keys.
type outage struct {
	// handshakes and rounds count what the machine has asked for so far. Each round has one renewal.
	handshakes, rounds int
	// fetch serves all rounds, so that silent servers cost the store no more than a resync does.
	fetch *pendingFetch
	// candidate is what the last search has found, and searched the record that it has started from.
	candidate *reconcile.Candidate
	searched  *state.Record
}

func (o *outage) dropCandidate() {
	if o.candidate != nil {
		o.candidate.Release()
	}
	o.candidate = nil
}

func (o *outage) end() {
	o.dropCandidate()
	*o = outage{}
}

// shakeHands takes the lock, since the kernel's device is given its own key again. Once the first handshake
// has failed, it prepares the cures: it fetches the other servers' keys, and has a ticket's tunnel enrol again.
func (c *controller) shakeHands(how func(*reconcile.Attachment) error) work {
	a, t, p := c.agent, c.tunnel, c.tunnel.path
	p.outage.handshakes++
	if p.outage.handshakes == 2 && (p.gateway != nil || t.health.Servers > 1) {
		_ = c.prepareCures() // The handshake fails for the same reason.
	}
	on := p.pathID
	return func(ctx context.Context) step {
		err := a.change(ctx, on, how)
		return func() (work, error) {
			if errors.Is(err, wireguard.ErrOtherKeys) {
				err = c.foundDead()
			}
			return c.stepHealth(health.Initiated{}, err)
		}
	}
}

func (c *controller) prepareCures() error {
	p := c.tunnel.path
	r, err := c.agent.load(p.pathID)
	if err != nil {
		return err
	}
	if p.outage.fetch.isStale(r, c.agent.Interval) {
		p.outage.fetch = c.agent.startFetch(p.ctx, r, c.inbox)
	}
	if p.gateway != nil {
		c.ensure(taskEnrol)
	}
	return nil
}

// renew cures what may be wrong on this side: the namespace, the node's masquerade, a NAT's flow, a ticket's lease.
// For [health.Search] it then tries the other servers.
func (c *controller) renew(action health.Action) (work, error) {
	a, p := c.agent, c.tunnel.path
	p.outage.dropCandidate()
	if p.outage.rounds == 0 && c.tunnel.health.Failover == 0 {
		c.scheduleSync() // No search will look the server's name up again.
	}
	if err := c.prepareCures(); err != nil {
		return c.stepHealth(nil, err)
	}
	s := &search{agent: a, on: p.pathID, fetch: p.outage.fetch, round: p.outage.rounds, cause: action.Cause}
	p.outage.rounds++
	return func(ctx context.Context) step {
		refreshErr := a.refresh(ctx, s.on)
		var err error
		if action.Verb == health.Search {
			err = s.run(ctx)
		}
		return func() (work, error) {
			if refreshErr != nil {
				c.schedule(taskRepair, 0) // That job reports what is wrong.
			}
			p.outage.candidate = s.found
			p.outage.searched = s.record
			return c.stepHealth(s.event(), err)
		}
	}, nil
}

// refresh restores the attachment and gives its tunnel a new source port.
func (a *Agent) refresh(ctx context.Context, on pathID) error {
	return a.change(ctx, on, func(attachment *reconcile.Attachment) error {
		restoreErr := attachment.Restore(context.WithoutCancel(ctx))
		portErr := attachment.ChangePort()
		// The node translates the flow of a new port afresh. That of a fixed port has to be found among all its flows.
		if attachment.Record.Tunnel().Server().ListenPort != 0 {
			a.reviveFlows(flowsOf(attachment))
		}
		return errors.Join(restoreErr, portErr)
	})
}

// A search is the part of one round that tries other servers.
type search struct {
	agent *Agent
	on    pathID
	fetch *pendingFetch
	round int
	cause health.Cause

	// found is nil unless a server has answered. record is what the search has started from.
	found  *reconcile.Candidate
	record *state.Record
}

func (s *search) run(ctx context.Context) error {
	var err error
	if !s.fetch.await(ctx, fetchPatience) {
		err = s.try(ctx, reconcile.Offer{Completer: s.agent.hurriedCompleter()})
	}
	needsKeys := err == nil && s.found == nil
	if needsKeys && s.fetch.await(ctx, hurriedTimeout) {
		err = s.try(ctx, s.fetch.offer)
	}
	// A handshake probe at the present server has drawn the tunnel's traffic away, and here no liveness check follows.
	if err == nil && s.cause == health.ProbeFails {
		return s.agent.change(ctx, s.on, (*reconcile.Attachment).TriggerHandshake)
	}
	return err
}

func (s *search) try(ctx context.Context, offer reconcile.Offer) error {
	// To try another ticket is to enrol it, and a lease changes only under the attachment's lock.
	access := s.agent.inspect
	if p := offer.Proposal; p != nil && p.Spec.HasTicket() && len(p.Spec.Servers) > 1 {
		access = s.agent.change
	}
	return access(ctx, s.on, func(attachment *reconcile.Attachment) error {
		s.record = attachment.Record
		if offer.Proposal != nil && isOutdated(s.fetch.record, s.record) {
			return errStale
		}
		s.found = attachment.Search(ctx, offer, s.round)
		return nil
	})
}

func (s *search) event() health.Searched {
	if s.found == nil {
		return 0
	}
	return health.Searched(max(s.found.RoundTrip, time.Microsecond))
}

// failOver takes the tunnel to what the last search has found, unless its secret has changed since.
func (c *controller) failOver(verdict health.Action) work {
	a, p := c.agent, c.tunnel.path
	on, candidate, searched := p.pathID, p.outage.candidate, p.outage.searched
	return func(ctx context.Context) step {
		err := a.change(ctx, on, func(attachment *reconcile.Attachment) error {
			if candidate == nil || isOutdated(searched, attachment.Record) {
				return errStale
			}
			err := attachment.FailOverTo(context.WithoutCancel(ctx), candidate, verdict.Cause, verdict.Silence)
			if err == nil {
				attachment.Log.Warn("the tunnel has failed over: " + attachment.Record.Status.LastFailover.Why)
			}
			return err
		})
		return func() (work, error) {
			p.outage.dropCandidate()
			if err == nil {
				c.tunnel.health.Reset()
			}
			if errors.Is(err, reconcile.ErrNoOtherServer) {
				err = nil // An ADD has taken the key. The next round looks further.
			}
			return nil, errors.Join(err, c.endWatch(verdict.Pause))
		}
	}
}

// answered ends an outage, and clears what a keybridgectl sync has recorded of it.
func (c *controller) answered(pause time.Duration) (work, error) {
	t := c.tunnel
	t.path.outage.end()
	if t.wasUnanswered {
		c.agent.Log.Info("the tunnel answers again", "attachment", c.agent.Dir.Label(c.key), "server", t.record.Tunnel().Choices.Server)
	}
	t.wasUnanswered = false
	c.agent.observe(c.key)
	err := c.endWatch(pause)
	if err != nil || t.record.Status.Silent.IsZero() {
		return nil, err
	}
	return c.updateStatus(forgetSilence), nil
}
