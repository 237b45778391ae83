package health

import (
	"slices"
	"time"
)

const (
	// GlanceInterval is how often a machine wants the notes, and lookInterval how often the engine's word.
	GlanceInterval, lookInterval = 2 * time.Second, time.Minute
	// A tunnel that has sent no data for restAfter has nothing to lose, and gets a glance every restInterval.
	restAfter, restInterval = 20 * time.Second, 8 * time.Second
	// A tunnel is challenged when a handshake, or data that keeps coming, has gone unanswered for
	// suspectAfter. A server acknowledges a one-way flow, or a last packet, only after ten seconds, so
	// that gets overdueAfter.
	suspectAfter, overdueAfter = 3 * time.Second, 11 * time.Second
	// oneWayFor is how long a tunnel that has passed an early challenge is spared the next.
	oneWayFor = 10 * time.Minute
	// challengeTime is how long a server has to answer, and probeTime what a probe gets on top.
	challengeTime, probeTime = 5 * time.Second, 3 * time.Second
	// The time doubles after every failuresPerRound challenges that have failed, up to longestChallenge.
	failuresPerRound, longestChallenge = 4, time.Minute
	probeInterval                      = 5 * time.Second
	// otherPeerCounts is how long an answer from one peer keeps a tunnel from leaving for another's silence.
	otherPeerCounts = 3 * time.Minute
	// verdictPause lets the handshake that follows a move finish.
	verdictPause = 100 * time.Millisecond
)

// A Machine follows one tunnel. Its zero value is ready, and is for a tunnel without a probe.
type Machine struct {
	HasProbe bool

	// challenge is nil while none runs. suspected is what has led to the last one.
	challenge *Challenge
	suspected suspicion
	// failures counts the challenges in a row that have failed.
	failures int
	// last is the latest look, which was taken at looked.
	last   Look
	looked time.Time
	// busy is when there was last a reason to glance often.
	busy                   time.Time
	oneWayUntil, nextProbe time.Time
	// probePassed is set once the probe has succeeded.
	probePassed bool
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

// Step takes what has been seen or done, and says what to do next.
func (m *Machine) Step(now time.Time, event Event) Action {
	if m.challenge != nil {
		return m.pursue(now, event)
	}
	switch event := event.(type) {
	case Glance:
		return m.glance(now, event)
	case Look:
		return m.look(now, event)
	case Probed:
		if event {
			m.probePassed = true
			return Action{Verb: Wait, Pause: GlanceInterval}
		}
		m.begin(overdue)
	}
	return Action{Verb: AskEngine}
}

// Moved says that the tunnel is on another path. A challenge of the former one then ends without a verdict.
func (m *Machine) Moved() {
	m.challenge = nil
	m.looked = time.Time{}
}

// IsCalm reports whether nothing speaks against the tunnel.
func (m *Machine) IsCalm() bool { return m.challenge == nil && m.failures == 0 && m.suspected == none }

// Failures counts the challenges in a row that have failed.
func (m *Machine) Failures() int { return m.failures }

// ProbePassed reports whether the probe has ever succeeded, or there is none.
func (m *Machine) ProbePassed() bool { return m.probePassed || !m.HasProbe }

func (m *Machine) glance(now time.Time, notes Glance) Action {
	// Only the engine can vouch for what is heard after the end of the session that is known.
	sessionEnd := m.last.handshake().Add(sessionLife)
	unvouched := slices.ContainsFunc(notes, func(n Notes) bool { return n.Heard.After(sessionEnd) && n.Heard.After(m.looked) })
	s := m.suspect(now, notes)
	if s >= early || unvouched || m.failures > 0 || now.Sub(m.looked) >= lookInterval {
		return Action{Verb: AskEngine}
	}
	return m.keepWatch(now, notes, s)
}

func (m *Machine) look(now time.Time, l Look) Action {
	var notes Glance
	for _, p := range l.Peers {
		if p.HasHost {
			notes = append(notes, p.Notes)
		}
	}
	s := m.suspect(now, notes)
	switch {
	case m.failures > 0 || !l.Silent.IsZero() || l.ProbeFails:
		s = overdue // Only a challenge takes a verdict back.
	case !l.HasAnswered():
		s = overdue // A new tunnel is not left to find out at its first packet that its key is unknown.
	case len(notes) == 1 && l.Unanswered(now) != "":
		s = overdue
	case m.heardOnlyNoise(now, l, notes):
		s = overdue
	}
	m.last = l
	m.looked = now
	if s < early {
		return m.keepWatch(now, notes, s)
	}
	m.begin(s)
	return m.pursue(now, l)
}

// heardOnlyNoise reports whether datagrams have come since the last look, of which the engine has taken none.
func (m *Machine) heardOnlyNoise(now time.Time, l Look, notes Glance) bool {
	heard := slices.ContainsFunc(notes, func(n Notes) bool { return n.Heard.After(m.looked.Add(slack)) })
	sameCount := func(a, b Peer) bool { return a.Received == b.Received }
	return heard && !m.looked.IsZero() && now.Sub(m.looked) >= GlanceInterval && slices.EqualFunc(l.Peers, m.last.Peers, sameCount)
}

// suspect reads the notes on each endpoint.
func (m *Machine) suspect(now time.Time, notes Glance) (worst suspicion) {
	for _, n := range notes {
		since := n.silentSince()
		others := slices.ContainsFunc(notes, func(other Notes) bool { return other != n && now.Sub(other.Heard) < otherPeerCounts })
		keepsComing := now.After(m.oneWayUntil) && n.Sent.Sub(since) > 500*time.Millisecond
		switch {
		case since.IsZero() || others:
		case now.Sub(since) >= overdueAfter || !n.Calling.IsZero() && now.Sub(n.Calling) >= suspectAfter:
			worst = overdue
		// A request that has only just left, after a pause, looks the same for one round trip. So it takes two glances.
		case keepsComing && now.Sub(since) >= suspectAfter && m.suspected == soon:
			worst = max(worst, early)
		case keepsComing || !n.Calling.IsZero():
			worst = max(worst, soon)
		}
	}
	return worst
}

// keepWatch is for a tunnel that needs no challenge.
func (m *Machine) keepWatch(now time.Time, notes Glance, s suspicion) Action {
	m.suspected = s
	sends := slices.ContainsFunc(notes, func(n Notes) bool { return n.Sent.After(m.busy) })
	if sends || s == soon || m.busy.IsZero() {
		m.busy = now
	}
	switch {
	case m.HasProbe && now.After(m.nextProbe):
		m.nextProbe = now.Add(probeInterval - GlanceInterval/2)
		return Action{Verb: Probe}
	case s == soon:
		return Action{Verb: Wait, Pause: GlanceInterval / 4}
	case m.HasProbe || now.Sub(m.busy) <= restAfter:
		return Action{Verb: Wait, Pause: GlanceInterval}
	}
	return Action{Verb: Wait, Pause: restInterval}
}

func (m *Machine) begin(s suspicion) {
	limit := challengeTime
	if m.HasProbe {
		limit += probeTime
	}
	rounds := min(m.failures/failuresPerRound, 8)
	m.challenge = &Challenge{Since: m.last.handshake(), HasProbe: m.HasProbe, Left: min(limit<<rounds, longestChallenge)}
	m.suspected = s
}

// pursue takes the challenge one step on, and learns from its verdict.
func (m *Machine) pursue(now time.Time, event Event) Action {
	action := m.challenge.Step(now, event)
	switch action.Verb {
	case Answered:
		if m.suspected == early {
			m.oneWayUntil = now.Add(oneWayFor)
		}
		m.failures = 0
		m.probePassed = true
		m.nextProbe = now.Add(probeInterval)
	case Unanswered:
		m.failures++
	default:
		return action
	}
	m.challenge = nil
	m.suspected = none
	m.looked = time.Time{}
	m.busy = now
	action.Pause = verdictPause
	return action
}
