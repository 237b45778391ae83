package health

import (
	"slices"
	"time"
)

// This file is how a machine watches a tunnel that seems well, until it has a reason for a liveness check.

const (
	// A tunnel is called unanswered after verdictAfter at the latest, even if it fails over later. The liveness check
	// begins when half of that time is over.
	verdictAfter = 4 * time.Second
	// A ticket's tunnel is checked after enrolAfter instead, since enrolling again does its connections no harm.
	enrolAfter = 500 * time.Millisecond
	// Its gateway is asked first, and gets gatewayPatience to answer. After a takeover the check could only fail, and
	// those of a full node would take the processors from the enrolments.
	gatewayPatience = 100 * time.Millisecond
	// snapshotInterval is how often the engine of a tunnel in use is asked.
	snapshotInterval = time.Minute
	// A tunnel is idle once no packet has passed for idleAfter.
	idleAfter, idlePause = 12 * time.Second, time.Hour
	// Data that leaves within ackTime after an answer may be just its acknowledgement, which gets no reply. The server
	// confirms such data with a keepalive after ten seconds, so the machine waits for keepaliveWithin.
	ackTime, keepaliveWithin = 400 * time.Millisecond, 11 * time.Second
	// A tunnel that hears no data, because its flow is one-way or it only listens, is checked every recheckInterval.
	recheckInterval = 25 * time.Second
	// While one peer has answered within otherPeerCounts, the silence of another peer is ignored.
	otherPeerCounts = 3 * time.Minute
)

// Settings is what a machine knows of its tunnel.
type Settings struct {
	// Failover is zero for a tunnel that never fails over.
	Failover          time.Duration
	HasProbe, Listens bool
	Servers           int
	// Enrols is set for a ticket's tunnel.
	Enrols bool
}

// A Machine follows one tunnel. Its zero value is ready once it has its settings.
type Machine struct {
	Settings

	// last is the latest snapshot, which was taken at lastAt.
	last      Snapshot
	lastAt    time.Time
	roundTrip time.Duration
	// polled is when the timestamps were last read. busy is when data has last passed either way, and heard when it has last come.
	polled, busy, heard time.Time
	// waiting is when data began to go unanswered, or zero. firstSeen is when a poll first showed that.
	waiting, firstSeen time.Time
	// unconfirmed is when data has left that not even a keepalive has followed.
	unconfirmed time.Time
	// oneWay is set when data has gone unanswered although the server passed the liveness check. It lasts until data comes back.
	oneWay bool
	// doubted is the time of the last [Machine.Doubt].
	doubted time.Time
	// asked is when the machine has last said [AskGateway].
	asked time.Time

	outage
	probing
}

// Step takes what has been seen or done, and says what to do next.
func (m *Machine) Step(now time.Time, event Event) Action {
	if s, ok := event.(Snapshot); ok && s.RoundTrip() != 0 {
		m.roundTrip = s.RoundTrip()
	}
	if passed, ok := event.(Probed); ok {
		return m.probed(now, bool(passed))
	}
	if m.stage != watching {
		return m.pursue(now, event)
	}
	switch event := event.(type) {
	case Poll:
		return m.poll(now, event)
	case Snapshot:
		return m.snapshot(now, event)
	case Woken:
		m.polled = now
		m.busy = now
		return Action{Verb: Wait, Pause: slack}
	}
	return Action{Verb: AskEngine}
}

// Reset is for a tunnel that has got another path or another engine. What was found about the former no longer counts.
func (m *Machine) Reset() {
	*m = Machine{Settings: m.Settings, probing: m.afterReset()}
}

// Doubt has the tunnel checked unless it completes a handshake after a time, as when its server has been replaced.
func (m *Machine) Doubt(since time.Time) { m.doubted = since }

// Verdict is zero unless the last one was against the tunnel.
func (m *Machine) Verdict() Cause { return m.verdict }

// IsCalm reports whether nothing speaks against the tunnel.
func (m *Machine) IsCalm() bool { return m.stage == watching && m.verdict == 0 && !m.probeFailed }

// missesData reports whether data has gone unanswered in a flow that is not known to be one-way.
func (m *Machine) missesData() bool { return !m.waiting.IsZero() && !m.oneWay }

// Busy returns when a packet was last seen to pass.
func (m *Machine) Busy() time.Time { return m.busy }

// limit is how long data may go unanswered before the verdict.
func (m *Machine) limit() time.Duration {
	if m.Failover == 0 {
		return verdictAfter
	}
	return min(m.Failover, verdictAfter)
}

// checkAfter is how long data may go unanswered before the liveness check.
func (m *Machine) checkAfter() time.Duration {
	if m.Enrols {
		return enrolAfter
	}
	return m.limit() / 2
}

func (m *Machine) poll(now time.Time, poll Poll) Action {
	suspicion := m.suspect(now, poll)
	if m.Enrols && suspicion.isDue(now) && m.missesData() && m.asked.Before(m.firstSeen) {
		m.asked = now
		return Action{Verb: AskGateway, Pause: gatewayPatience}
	}
	isStale := m.lastAt.IsZero() || m.busy.After(m.lastAt) && now.Sub(m.lastAt) >= snapshotInterval
	// Only the engine knows whether a handshake has been completed.
	hasInitiation := slices.ContainsFunc(poll, func(t Timestamps) bool { return latest(t.Called, t.Asked).After(m.lastAt.Add(-slack)) })
	if suspicion.isDue(now) || isStale || hasInitiation {
		return Action{Verb: AskEngine}
	}
	return m.keepWatching(now, suspicion)
}

func (m *Machine) snapshot(now time.Time, s Snapshot) Action {
	heardOnlyNoise := m.heardOnlyNoise(now, s)
	m.last = s
	m.lastAt = now
	suspicion := m.suspect(now, s.timestamps())
	s.Verdict = 0 // It is this machine's own.
	isUnanswered := len(s.timestamps()) == 1 && s.Unanswered(now) != 0
	switch {
	case suspicion.isDue(now):
		m.begin(now, suspicion.since)
	case m.verdict != 0 && m.verdict != ProbeFails:
		m.begin(now, m.since)
	case !s.HasAnswered() || heardOnlyNoise || isUnanswered:
		// A new tunnel is checked too, so that an unknown key shows before the workload's first packet.
		m.begin(now, now)
	default:
		return m.keepWatching(now, suspicion)
	}
	return m.pursue(now, s)
}

// heardOnlyNoise reports whether datagrams have come since the last snapshot, and the engine has accepted none of them.
func (m *Machine) heardOnlyNoise(now time.Time, s Snapshot) bool {
	heard := slices.ContainsFunc(s.timestamps(), func(t Timestamps) bool { return t.Heard.After(m.lastAt.Add(slack)) })
	sameCount := func(a, b Peer) bool { return a.Received == b.Received }
	return heard && now.Sub(m.lastAt) >= time.Second && slices.EqualFunc(s.Peers, m.last.Peers, sameCount)
}

// A suspicion says since when an answer is missing, and when that calls for a liveness check. It is zero if none is missing.
type suspicion struct{ since, due time.Time }

func (s *suspicion) isDue(now time.Time) bool { return !s.since.IsZero() && !now.Before(s.due) }

// raise keeps the suspicion that is due first.
func (s *suspicion) raise(since, due time.Time) {
	if s.since.IsZero() || due.Before(s.due) {
		*s = suspicion{since, due}
	}
}

// suspect reads the timestamps of all endpoints.
func (m *Machine) suspect(now time.Time, poll Poll) (s suspicion) {
	for _, t := range poll {
		m.busy = latest(m.busy, t.Sent, t.Heard)
		m.heard = latest(m.heard, t.Heard)
	}
	poll = relevant(now, poll)
	for _, t := range poll {
		m.suspectData(now, t, &s)
		m.suspectHandshakes(now, t, &s)
	}
	if !slices.ContainsFunc(poll, m.expectsData) {
		m.waiting = time.Time{}
	}
	m.polled = now
	return s
}

// relevant returns only the endpoint that has answered last, if that was a short while ago. Otherwise it returns all.
func relevant(now time.Time, poll Poll) Poll {
	if len(poll) < 2 {
		return poll
	}
	answered := func(t Timestamps) time.Time { return latest(t.Heard, t.Kept) }
	newest := slices.MaxFunc(poll, func(a, b Timestamps) int { return answered(a).Compare(answered(b)) })
	if now.Sub(answered(newest)) < otherPeerCounts {
		return Poll{newest}
	}
	return poll
}

func (m *Machine) expectsData(t Timestamps) bool {
	return t.Sent.After(latest(t.Heard.Add(ackTime), m.last.handshake().Add(slack)))
}

// suspectData looks for data that has had neither a reply nor a keepalive.
func (m *Machine) suspectData(now time.Time, t Timestamps, s *suspicion) {
	answered := latest(t.Heard, m.last.handshake())
	m.oneWay = m.oneWay && !t.Heard.After(m.began)
	if m.expectsData(t) {
		// The timestamp is that of the latest data. The first may have left at any time since the poll before.
		if m.waiting.IsZero() || m.waiting.Before(answered.Add(-slack)) {
			m.waiting = latest(answered, m.polled.Add(-ackTime))
			m.firstSeen = now
		}
		if m.oneWay {
			s.raise(now.Add(-m.checkAfter()), m.last.handshake().Add(recheckInterval))
		} else {
			replyDue := m.firstSeen.Add(m.roundTrip * 3 / 2)
			s.raise(m.waiting, latest(m.waiting.Add(m.checkAfter()), replyDue))
		}
	}
	confirmed := latest(answered.Add(slack), t.Kept)
	if t.Sent.After(confirmed) {
		if m.unconfirmed.Before(confirmed) {
			m.unconfirmed = t.Sent
		}
		s.raise(m.unconfirmed, m.unconfirmed.Add(keepaliveWithin))
	}
	if m.Listens {
		s.raise(now.Add(-m.checkAfter()), answered.Add(recheckInterval))
	}
}

// suspectHandshakes looks for a handshake that should have been completed.
func (m *Machine) suspectHandshakes(now time.Time, t Timestamps, s *suspicion) {
	completed := m.last.handshake()
	patience := max(m.checkAfter(), 2*m.roundTrip)
	if since := t.initiatingSince(completed); !since.IsZero() {
		s.raise(since, since.Add(patience))
	}
	// A server starts a handshake when it hears nothing, so the way to it may be lost.
	if t.Asked.After(completed.Add(slack)) {
		s.raise(t.Asked, t.Asked.Add(patience))
	}
	if m.doubted.After(completed) {
		s.raise(m.doubted, now)
	}
}

// keepWatching says when to poll next, for a tunnel that needs no liveness check yet.
func (m *Machine) keepWatching(now time.Time, s suspicion) Action {
	action := Action{Verb: Idle, Pause: idlePause}
	if now.Sub(m.lastAt) < slack {
		action = Action{Verb: Wait, Pause: slack} // A poll could not tell yet whether a handshake is newer than the snapshot.
	}
	if now.Sub(m.busy) < idleAfter || m.HasProbe {
		// No reply can be late before checkAfter has passed since the last data.
		action = Action{Verb: Wait, Pause: m.checkAfter()}
		for _, last := range []time.Time{m.busy, m.heard} {
			if untilLate := last.Add(m.checkAfter()).Sub(now); untilLate > 0 {
				action.Pause = untilLate
			}
		}
	}
	if !s.due.IsZero() {
		action.Pause = min(action.Pause, s.due.Sub(now))
	}
	if m.startsProbe(now) {
		action.Verb = Probe
	}
	return action
}
