package health

import "time"

// This file is what a machine makes of a tunnel's probe. If the probe fails, a handshake succeeds and the probe
// fails again, the server is blackholed, and the tunnel fails over.

const (
	probeInterval = 5 * time.Second
	// Once every server has failed alike, or maxAlike of them, the fault is the probe's own host. The tunnel
	// then stays, and tries the others again after alikeLasts.
	maxAlike, alikeLasts = 8, time.Hour
)

type probing struct {
	// running is set while a probe is under way. confirming is set if that probe follows a failure and a handshake.
	running, confirming bool
	nextProbe           time.Time
	// probeFailed is the outcome of the last probe. failedSince is when the probes began to fail.
	probeFailed bool
	failedSince time.Time
	probePassed bool
	// left counts the blackholed servers that the tunnel has left since the probe last succeeded. It left the last at leftAt.
	left   int
	leftAt time.Time
}

// ProbePassed reports whether the probe has succeeded on this path, or there is none.
func (m *Machine) ProbePassed() bool { return m.probePassed || !m.HasProbe }

// afterReset returns what still holds on another path.
func (p probing) afterReset() probing { return probing{left: p.left, leftAt: p.leftAt} }

func (m *Machine) startsProbe(now time.Time) bool {
	if !m.HasProbe || m.running || now.Before(m.nextProbe) {
		return false
	}
	m.running = true
	m.confirming = m.probeFailed
	m.nextProbe = now.Add(probeInterval)
	return true
}

func (m *Machine) probed(now time.Time, passed bool) Action {
	confirmed := m.confirming
	m.running = false
	m.confirming = false
	if !m.probeFailed {
		m.failedSince = now
	}
	m.probeFailed = !passed
	if passed {
		m.probePassed = true
		m.left = 0
	}
	switch {
	case m.stage != watching || m.failures > 0:
		return Action{Verb: AskEngine}
	case passed && m.verdict != 0:
		m.verdict = 0
		return Action{Verb: Answered, Pause: verdictPause}
	case passed:
		return Action{Verb: Wait, Pause: slack}
	case !confirmed:
		m.begin(now, now.Add(-m.limit()/2))
		return Action{Verb: AskEngine}
	}
	m.cause = ProbeFails
	m.since = m.failedSince
	m.found = false
	if !m.maySearch(now) || m.failedAlike(now) {
		return m.conclude(now)
	}
	m.stage = searching
	return m.about(now, Search)
}

func (m *Machine) failedAlike(now time.Time) bool {
	if now.Sub(m.leftAt) > alikeLasts {
		m.left = 0
	}
	// A name may have more addresses than the one in use.
	return m.left >= max(min(m.Servers, maxAlike)-1, 1)
}

func (m *Machine) leaveBlackholed(now time.Time) {
	m.left++
	m.leftAt = now
}
