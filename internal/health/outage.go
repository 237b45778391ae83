package health

import "time"

// This file is what a machine does from a suspicion to its verdict:
//
//	a few handshakes --> other servers are tried --> more handshakes --> a failover, if another has answered
//
// An answer at any point ends it. So a tunnel fails over only to a server that has answered, and only if its own
// server still does not answer after that.

const (
	// With a fifth of all packets lost on each way, all these tries fail once in 200,000 times.
	firstTries, lastTries = 4, 8
	// blindTries takes the place of lastTries while the round trip is not known, and the pauses are long.
	blindTries = 3
	// searchAhead is how much earlier than the failover the search begins.
	searchAhead = verdictAfter / 2
	// While no server answers, a round takes longer after every failuresPerStep, up to longestRound.
	failuresPerStep, longestRound = 4, 20 * time.Second
	// answerPoll is how soon the return of a server is seen in such a round.
	answerPoll = 500 * time.Millisecond
	// verdictPause lets the handshake that follows a failover finish.
	verdictPause = 100 * time.Millisecond
)

type stage int

const (
	watching stage = iota
	firstCheck
	searching
	lastCheck
)

// An outage is the time from a suspicion until the tunnel answers or fails over.
type outage struct {
	stage stage
	check LivenessCheck
	// since is when the answer that is missing was due, and cause what the last liveness check has found.
	since time.Time
	cause Cause
	// The latest round began at began, and is to have its verdict at end.
	began, end time.Time
	// found is set when its search has found another server.
	found bool
	// verdict is that of the last round, and failures counts the rounds in a row that have failed.
	verdict  Cause
	failures int
}

// begin starts a round.
func (m *Machine) begin(now, since time.Time) {
	if m.failures == 0 {
		m.since = since
	}
	m.stage = firstCheck
	m.confirming = false
	m.doubted = time.Time{}
	m.began = now
	m.end = m.roundEnd(now)
	m.check = LivenessCheck{Since: m.last.handshake(), Deadline: now.Add(m.end.Sub(now) / 3), Tries: firstTries, RoundTrip: m.roundTrip}
}

func (m *Machine) roundEnd(now time.Time) time.Time {
	if m.failures == 0 {
		return m.since.Add(m.limit())
	}
	end := now.Add(min(verdictAfter<<min(m.failures/failuresPerStep, 8), longestRound))
	mayFailOver := m.since.Add(m.Failover)
	switch {
	case m.Failover == 0 || !now.Before(mayFailOver):
		return end
	case m.maySearch(now):
		return mayFailOver
	case end.Before(mayFailOver.Add(-searchAhead)):
		return end
	}
	return mayFailOver.Add(-searchAhead)
}

func (m *Machine) maySearch(now time.Time) bool {
	return m.Failover != 0 && (m.Failover <= verdictAfter || now.Sub(m.since) >= m.Failover-searchAhead)
}

// pursue takes the round one step on.
func (m *Machine) pursue(now time.Time, event Event) Action {
	if roundTrip, ok := event.(Searched); ok {
		return m.searched(now, time.Duration(roundTrip))
	}
	action := m.check.Step(now, event)
	switch {
	case action.Verb == Answered:
		return m.answered(now, event.(Snapshot))
	case action.Verb != Unanswered:
		action.Pause = min(action.Pause, answerPoll)
		return action
	}
	m.cause = action.Cause
	if m.stage == lastCheck {
		return m.conclude(now)
	}
	m.stage = searching
	if m.maySearch(now) {
		return m.about(now, Search)
	}
	return m.about(now, Renew)
}

func (m *Machine) about(now time.Time, verb Verb) Action {
	return Action{Verb: verb, Pause: verdictPause, Cause: m.cause, Silence: now.Sub(m.since)}
}

// searched gives the present server its last tries. Each gets at least the round trip that another server has just needed.
func (m *Machine) searched(now time.Time, roundTrip time.Duration) Action {
	m.found = roundTrip != 0
	if m.cause == ProbeFails {
		return m.conclude(now)
	}
	m.stage = lastCheck
	c := &m.check
	c.RoundTrip = max(c.RoundTrip, roundTrip)
	c.Deadline = m.end
	c.Tries = lastTries
	switch {
	case m.found:
		c.Deadline = m.since.Add(m.Failover)
	case m.failures > 0 || c.RoundTrip == 0:
		c.Tries = blindTries
	}
	return Action{Verb: AskEngine}
}

func (m *Machine) conclude(now time.Time) Action {
	m.stage = watching
	m.lastAt = time.Time{}
	m.verdict = m.cause
	if m.cause != ProbeFails {
		m.failures++
	}
	if !m.found {
		return m.about(now, Unanswered)
	}
	if m.cause == ProbeFails {
		m.leaveBlackholed(now)
	}
	return m.about(now, FailOver)
}

// answered follows a handshake. If the probe has failed, the verdict stays until the probe succeeds too.
func (m *Machine) answered(now time.Time, s Snapshot) Action {
	m.oneWay = !m.waiting.IsZero() || m.oneWay
	m.waiting = time.Time{}
	m.last = s
	m.lastAt = now
	m.stage = watching
	m.failures = 0
	if m.probeFailed {
		m.nextProbe = now
		return Action{Verb: Wait, Pause: verdictPause}
	}
	m.verdict = 0
	return Action{Verb: Answered, Pause: verdictPause}
}
