package agent

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	// A tunnel is challenged when a handshake, or data that keeps coming, has gone unanswered for
	// suspectAfter. A server acknowledges a one-way flow, or a last packet, only after ten seconds, so
	// that gets overdueAfter.
	suspectAfter, overdueAfter = 3 * time.Second, 11 * time.Second
	// oneWayFor is how long a tunnel that has passed an early challenge is spared the next.
	oneWayFor = 10 * time.Minute
	// challengeTime is how long a server has to answer, and probeTime what a probe gets on top.
	challengeTime, probeTime = 5 * time.Second, 3 * time.Second
	// The time doubles after every movesPerRound moves without an answer, up to longestChallenge.
	movesPerRound, longestChallenge = 4, time.Minute
	probeInterval                   = 5 * time.Second
	// otherPeerCounts is how long an answer from one peer keeps a tunnel from leaving for another's silence.
	otherPeerCounts = 3 * time.Minute
)

// health is what a monitor remembers between its looks.
type health struct {
	// failures counts the challenges in a row that have failed.
	failures    int
	challenged  bool
	oneWayUntil time.Time
	nextProbe   time.Time
	// wasSuspect is set when the last look has seen data that keeps coming unanswered.
	wasSuspect bool
}

// A suspicion is a reason for a challenge.
type suspicion int

const (
	none suspicion = iota
	// soon is not one yet.
	soon
	// early may be a one-way flow.
	early
	overdue
)

// suspect reads the notes on each endpoint.
func suspect(traffic []firewall.Traffic, now time.Time, oneWay bool) (worst suspicion) {
	for _, t := range traffic {
		since := t.SilentSince()
		others := slices.ContainsFunc(traffic, func(other firewall.Traffic) bool { return other != t && now.Sub(other.Heard) < otherPeerCounts })
		keepsComing := !oneWay && t.Sent.Sub(since) > 500*time.Millisecond
		switch {
		case since.IsZero() || others:
		case now.Sub(since) >= overdueAfter || !t.Calling.IsZero() && now.Sub(t.Calling) >= suspectAfter:
			worst = overdue
		case keepsComing && now.Sub(since) >= suspectAfter:
			worst = max(worst, early)
		case keepsComing || !t.Calling.IsZero():
			worst = max(worst, soon)
		}
	}
	return worst
}

// watchHealth challenges a tunnel that looks unanswered, and moves one that is.
func (m *monitor) watchHealth(ctx context.Context, traffic []firewall.Traffic, condition reconcile.Condition) time.Duration {
	h, r := &m.health, m.record
	challenge := reconcile.Challenge{Record: r, KillSwitch: m.killSwitch, Call: func() error { return m.locked(ctx, r, (*reconcile.Attachment).Call) }}
	s := suspect(traffic, time.Now(), time.Now().Before(h.oneWayUntil))
	// A request that has only just left, after a pause, looks the same for one round trip.
	if wasSuspect := h.wasSuspect; s == early && !wasSuspect {
		h.wasSuspect, s = true, soon
	} else {
		h.wasSuspect = s == soon
	}
	// A new tunnel is not left to find out at its first packet that its key is unknown.
	untried := !h.challenged && len(traffic) > 0 && !slices.ContainsFunc(traffic, func(t firewall.Traffic) bool { return !t.Heard.IsZero() })
	if untried || !r.Silent.IsZero() || r.Findings.ProbeFails || h.failures > 0 || condition.Unanswered != "" && len(traffic) == 1 {
		s = overdue
	} else if s < early && r.Applied.Spec.Probe.IsValid() && time.Now().After(h.nextProbe) {
		if h.nextProbe = time.Now().Add(probeInterval - lookInterval/2); challenge.Probe(ctx) != nil {
			s = overdue
		} else {
			m.status.probed.Store(true)
		}
	}
	switch s {
	case none:
		m.probeMTU(ctx)
		return lookInterval
	case soon:
		return lookInterval / 4
	}

	h.challenged = true
	turn, cancel := context.WithTimeout(ctx, m.challengeTime())
	defer cancel()
	switch err := challenge.Run(turn); {
	case ctx.Err() != nil:
	case err == nil:
		if s == early {
			h.oneWayUntil = time.Now().Add(oneWayFor)
		}
		m.answered(ctx)
	case errors.Is(err, reconcile.ErrSilent) || errors.Is(err, reconcile.ErrProbeFails):
		m.unanswered(ctx, err)
	default:
		// The engine is dead, or another call is at work.
		m.report(ctx, err)
		m.nextCheck = time.Time{}
		return lookInterval
	}
	return lookInterval / 20
}

func (m *monitor) challengeTime() time.Duration {
	d := challengeTime
	if m.record.Applied.Spec.Probe.IsValid() {
		d += probeTime
	}
	return min(d<<min(m.health.failures/movesPerRound, 8), longestChallenge)
}

func (m *monitor) answered(ctx context.Context) {
	if m.health.failures > 0 {
		m.log.Info("the tunnel answers again", "server", m.record.Applied.Choices.Server)
	}
	m.health.failures = 0
	m.status.probed.Store(true)
	if !m.record.Silent.IsZero() {
		m.change(ctx, (*reconcile.Attachment).NoteAnswer)
	}
	m.note(ctx, func(f *state.Findings) { f.ProbeFails = false })
	m.health.nextProbe = time.Now().Add(probeInterval)
	m.observe()
}

func (m *monitor) unanswered(ctx context.Context, why error) {
	if m.health.failures++; m.health.failures == 1 {
		m.log.Warn("the tunnel is unanswered: "+fault.Message(why), "server", m.record.Applied.Choices.Server)
	}
	m.mtu.stop()
	// A new server that only shakes hands must not pass for an answer.
	m.note(ctx, func(f *state.Findings) { f.ProbeFails = m.record.Applied.Spec.Probe.IsValid() })
	m.syncAlone(ctx, MoveSilent)
}
