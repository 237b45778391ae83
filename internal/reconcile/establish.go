package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file has the change that ADD makes.

// waitPerServer is how long ADD gives a server while there are others. With less than leastTurn left, it tries no more.
const waitPerServer, leastTurn = 2 * time.Second, 100 * time.Millisecond

// longestPoll bounds the pauses between the polls of the engine, which double.
const longestPoll = 20 * time.Millisecond

// unanswered is the error of a tunnel that has failed its liveness check.
type unanswered health.Cause

func (u unanswered) Error() string { return health.Cause(u).String() }

// Protect begins a change before there is an interface: it saves wanted as pending, and installs the kill switch.
// A workload that is already running thus never has a moment in clear. [Attachment.Establish] or
// [Attachment.RollBack] must follow.
func (a *Attachment) Protect(wanted Wanted) error {
	draft, err := Choose(a.begin().base, wanted, Observed{})
	if err != nil {
		return err
	}
	err = a.stage(draft)
	if err != nil || draft.Tunnel == nil {
		return err
	}
	return a.protect(draft.Tunnel)
}

// PrepareLink gives a first tunnel its worker without a key, or a member its link to the hub, after [Attachment.Protect].
// It needs no interface, and may run beside the delegate.
func (a *Attachment) PrepareLink() {
	t := tunnelOf(a.Record.Pending)
	if a.tx.base != nil || t == nil || t.Choices.Engine == spec.EngineKernel {
		return
	}
	if link := a.link(t); !link.IsUp() {
		_ = link.Create() // Establish tries again, and says what is wrong.
	}
}

// Establish commits an offer whose server has been selected, and with that makes the attachment ready.
// With a wait, the tunnel must answer first, and while time remains it goes on to the next server.
func (a *Attachment) Establish(ctx context.Context, offer Offer, wait time.Duration) error {
	if err := a.mend(ctx); err != nil {
		return err
	}
	offer, err := a.selectFastest(ctx, offer)
	if err != nil {
		return err
	}
	if wait == 0 || offer.Proposal == nil {
		next, err := a.plan(offer.Wanted)
		if err != nil {
			return err
		}
		return a.Commit(ctx, next, a.markReady)
	}
	return a.establishAnswered(ctx, step{Offer: offer}, wait)
}

// markReady leaves the saving to the promotion, so that an ADD ends whole or not at all.
func (a *Attachment) markReady() error {
	a.Record.Phase = state.Ready
	a.Record.Added = time.Now()
	a.Record.Status.NotEnrolled = ""
	return nil
}

func (a *Attachment) establishAnswered(ctx context.Context, try step, wait time.Duration) error {
	turn := wait
	if hasAlternative(try.Proposal) {
		turn = min(waitPerServer, wait/2)
	}
	deadline := time.Now().Add(wait)
	within, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	for {
		var trace Trace
		next, err := a.plan(try.Wanted)
		if err != nil {
			return err
		}
		err = a.Commit(ctx, next, func() error {
			err := a.awaitAnswer(ctx, next.Tunnel, min(turn, max(time.Until(deadline), leastTurn)))
			if err == nil {
				return a.markReady()
			}
			if time.Until(deadline) < leastTurn {
				trace = a.traceOnce(next.Tunnel) // The rollback takes the endpoint out of the kill switch.
			}
			return err
		})
		if !errors.As(err, new(unanswered)) {
			return err
		}
		if trace != (Trace{}) {
			return fault.New(fault.TryAgain, "the tunnel to %s did not answer within %s (%w): %s",
				describeServer(next.Tunnel), wait, err, trace)
		}
		further, err := a.newPicker(try.at(next.Tunnel.Choices.Server, nil), next.Tunnel, try.tried).next(within)
		if err == nil {
			try = further
			continue
		}
		// The last server gets all the time that is left. The rollback may have undone its enrolment.
		turn = wait
		try.Offer, err = a.enrol(ctx, try.Offer)
		if err != nil {
			return err
		}
	}
}

func hasAlternative(p *spec.Proposal) bool {
	for _, addrs := range p.Hosts {
		if len(addrs) > 1 {
			return true
		}
	}
	return len(p.Spec.Servers) > 1
}

// awaitAnswer waits until a tunnel that has just been applied has shaken hands and has passed its probe.
func (a *Attachment) awaitAnswer(ctx context.Context, t *spec.Tunnel, limit time.Duration) error {
	deadline := time.Now().Add(limit)
	err := a.awaitHandshake(t, deadline)
	if err != nil || !t.Spec.Probe.IsValid() {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, max(time.Until(deadline), leastTurn))
	defer cancel()
	for !a.Datapath.ProbeTCP(ctx, t.Spec.Link, t.Spec.Probe) {
		if ctx.Err() != nil {
			return unanswered(health.ProbeFails)
		}
	}
	return nil
}

func (a *Attachment) awaitHandshake(t *spec.Tunnel, deadline time.Time) error {
	link := a.link(t)
	// A device that has not been touched must show that its server is still there.
	since := cmp.Or(a.tx.configured, time.Now())
	check := health.LivenessCheck{Since: since, Deadline: deadline, Tries: 1}
	action := health.Action{Verb: health.AskEngine}
	for poll := time.Millisecond; ; {
		var event health.Event = health.Initiated{}
		var err error
		switch action.Verb {
		case health.Answered:
			return nil
		case health.Unanswered:
			return unanswered(action.Cause)
		case health.TriggerHandshake:
			err = link.TriggerHandshake()
		case health.ForceHandshake:
			err = link.ForceHandshake()
		default:
			time.Sleep(min(action.Pause, poll))
			poll = min(2*poll, longestPoll)
			event, _, err = a.snapshot(t)
		}
		if err != nil {
			return fmt.Errorf("cannot wait for the tunnel's server: %w", err)
		}
		action = check.Step(time.Now(), event)
	}
}
