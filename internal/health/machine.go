package health

import (
	"slices"
	"time"
)

const (
	// A tunnel is unanswered after verdictAfter at the latest, however long it may then stay. It is
	// challenged half way there.
	verdictAfter = 4 * time.Second
	// enrolAfter takes the place of that half for a tunnel that enrols.
	enrolAfter = 500 * time.Millisecond
	// lookInterval is how often a tunnel in use has its engine asked.
	lookInterval = time.Minute
	// A tunnel rests once nothing has passed for restAfter.
	restAfter, restPause = 12 * time.Second, time.Hour
	// Data that leaves within ackTime of an answer may only acknowledge that. A server confirms it, or a
	// one-way flow, by a keepalive after ten seconds, so those get keptWithin.
	ackTime, keptWithin = 400 * time.Millisecond, 11 * time.Second
	// proofLasts is how long a handshake vouches for a tunnel that hears no data: a one-way flow, or a listener.
	proofLasts    = 25 * time.Second
	probeInterval = 5 * time.Second
	// otherPeerCounts is how long an answer from one peer keeps a tunnel from leaving for another's silence.
	otherPeerCounts = 3 * time.Minute
)

// Settings is what a machine knows of its tunnel.
type Settings struct {
	// Failover is zero for a tunnel that never moves.
	Failover          time.Duration
	HasProbe, Listens bool
	Servers           int
	// Enrols is set for a ticket's tunnel, whose cure costs its connections nothing.
	Enrols bool
}

// A Machine follows one tunnel. Its zero value is ready once it has its settings.
type Machine struct {
	Settings

	// last is the latest look, which was taken at looked.
	last      Snapshot
	looked    time.Time
	roundTrip time.Duration
	// glanced is when the notes were last read, and busy when they last told of a packet, and heard of data that came.
	glanced, busy, heard time.Time
	// waiting is when data began to go unanswered, or zero. firstSeen is when a glance first showed that.
	waiting, firstSeen time.Time
	// unconfirmed is when data is known to have left that not even a keepalive has followed.
	unconfirmed time.Time
	// oneWay is set from a challenge for such data that has passed, until data has come back since that began.
	oneWay bool

	outage
	probing
}

// Step takes what has been seen or done, and says what to do next.
func (m *Machine) Step(now time.Time, event Event) Action {
	if look, ok := event.(Snapshot); ok && look.RoundTrip() != 0 {
		m.roundTrip = look.RoundTrip()
	}
	if passed, ok := event.(Probed); ok {
		return m.probed(now, bool(passed))
	}
	if m.stage != watching {
		return m.pursue(now, event)
	}
	switch event := event.(type) {
	case Poll:
		return m.glance(now, event)
	case Snapshot:
		return m.look(now, event)
	case Woken:
		m.glanced = now
		m.busy = now
		return Action{Verb: Wait, Pause: slack}
	}
	return Action{Verb: AskEngine}
}

// Moved says that the tunnel is on another path, or has another engine. What was found of the former then does not count.
func (m *Machine) Moved() {
	*m = Machine{Settings: m.Settings, probing: m.afterMove()}
}

// Verdict is zero unless the last one was against the tunnel.
func (m *Machine) Verdict() Cause { return m.verdict }

// IsCalm reports whether nothing speaks against the tunnel.
func (m *Machine) IsCalm() bool { return m.stage == watching && m.verdict == 0 && !m.probeFailed }

// MissesData reports whether data has gone unanswered in a flow that is not known to be one-way.
func (m *Machine) MissesData() bool { return !m.waiting.IsZero() && !m.oneWay }

// Busy returns when a packet was last seen to pass.
func (m *Machine) Busy() time.Time { return m.busy }

// limit is how long data may go unanswered before the verdict.
func (m *Machine) limit() time.Duration {
	if m.Failover == 0 {
		return verdictAfter
	}
	return min(m.Failover, verdictAfter)
}

func (m *Machine) glance(now time.Time, notes Poll) Action {
	since, due := m.suspect(now, notes)
	inUse := m.busy.After(m.looked)
	// Only the engine can tell whether a handshake has been completed.
	shook := slices.ContainsFunc(notes, func(n Timestamps) bool { return latest(n.Called, n.Asked).After(m.looked.Add(-slack)) })
	if !since.IsZero() && !now.Before(due) || shook || m.looked.IsZero() || inUse && now.Sub(m.looked) >= lookInterval {
		return Action{Verb: AskEngine}
	}
	return m.keepWatch(now, due)
}

func (m *Machine) look(now time.Time, l Snapshot) Action {
	noise := m.heardOnlyNoise(now, l)
	m.last = l
	m.looked = now
	since, due := m.suspect(now, l.notes())
	l.Verdict = 0 // It is this machine's own.
	switch {
	case !since.IsZero() && !now.Before(due):
	case m.verdict != 0 && m.verdict != ProbeFails:
		since = m.since
	case !l.HasAnswered():
		since = now // A new tunnel is not left to find out at its first packet that its key is unknown.
	case noise || len(l.notes()) == 1 && l.Unanswered(now) != 0:
		since = now
	default:
		return m.keepWatch(now, due)
	}
	m.begin(now, since)
	return m.pursue(now, l)
}

// heardOnlyNoise reports whether datagrams have come since the last look, of which the engine has taken none.
func (m *Machine) heardOnlyNoise(now time.Time, l Snapshot) bool {
	heard := slices.ContainsFunc(l.notes(), func(n Timestamps) bool { return n.Heard.After(m.looked.Add(slack)) })
	sameCount := func(a, b Peer) bool { return a.Received == b.Received }
	return heard && now.Sub(m.looked) >= time.Second && slices.EqualFunc(l.Peers, m.last.Peers, sameCount)
}

// suspect reads the notes. It returns since when an answer is missing, or zero, and when that calls for a challenge.
func (m *Machine) suspect(now time.Time, notes Poll) (since, due time.Time) {
	before := m.glanced
	m.glanced = now
	for _, n := range notes {
		m.busy = latest(m.busy, n.Sent, n.Heard)
		m.heard = latest(m.heard, n.Heard)
	}
	// Where some peer answers, another's silence is no reason to leave.
	notes = slices.Clone(notes)
	slices.SortFunc(notes, func(a, b Timestamps) int { return latest(b.Heard, b.Kept).Compare(latest(a.Heard, a.Kept)) })
	if len(notes) > 1 && now.Sub(latest(notes[0].Heard, notes[0].Kept)) < otherPeerCounts {
		notes = notes[:1]
	}
	expects := false
	for _, n := range notes {
		s, d := m.missing(now, before, n)
		expects = expects || m.expectsData(n)
		if !s.IsZero() && (since.IsZero() || d.Before(due)) {
			since, due = s, d
		}
	}
	if !expects {
		m.waiting = time.Time{}
	}
	return since, due
}

func (m *Machine) expectsData(n Timestamps) bool {
	return n.Sent.After(latest(n.Heard.Add(ackTime), m.last.handshake().Add(slack)))
}

// missing is [Machine.suspect] for one endpoint. The glance before was at before.
func (m *Machine) missing(now, before time.Time, n Timestamps) (since, due time.Time) {
	consider := func(s, d time.Time) {
		if since.IsZero() || d.Before(due) {
			since, due = s, d
		}
	}
	silence := m.suspectAfter()
	patience := max(silence, 2*m.roundTrip)
	shook := m.last.handshake()
	answered := latest(n.Heard, shook)
	m.oneWay = m.oneWay && !n.Heard.After(m.began)

	if m.expectsData(n) {
		// Nothing tells when the first of that data left. It gets a round trip from now, in case it has only just.
		if m.waiting.Before(answered.Add(-slack)) || m.waiting.IsZero() {
			m.waiting = latest(answered, before.Add(-ackTime))
			m.firstSeen = now
		}
		grace := m.firstSeen.Add(m.roundTrip * 3 / 2)
		if m.oneWay {
			consider(now.Add(-silence), shook.Add(proofLasts))
		} else {
			consider(m.waiting, latest(m.waiting.Add(silence), grace))
		}
	}
	if confirmed := latest(answered.Add(slack), n.Kept); n.Sent.After(confirmed) {
		if m.unconfirmed.Before(confirmed) {
			m.unconfirmed = n.Sent
		}
		consider(m.unconfirmed, m.unconfirmed.Add(keptWithin))
	}
	if calling := n.callingSince(shook); !calling.IsZero() {
		consider(calling, calling.Add(patience))
	}
	// A server begins a handshake when it hears nothing, so the way to it may be lost.
	if n.Asked.After(shook.Add(slack)) {
		consider(n.Asked, n.Asked.Add(patience))
	}
	if m.Listens {
		consider(now.Add(-silence), answered.Add(proofLasts))
	}
	return since, due
}

// keepWatch is for a tunnel that needs no challenge before due, which may be zero.
func (m *Machine) keepWatch(now, due time.Time) Action {
	action := Action{Verb: Rest, Pause: restPause}
	if now.Sub(m.busy) < restAfter || m.HasProbe {
		// Data can have gone unanswered for no longer than since the last of it was heard.
		silence := m.suspectAfter()
		action = Action{Verb: Wait, Pause: silence}
		for _, last := range []time.Time{m.busy, m.heard} {
			if untilLate := last.Add(silence).Sub(now); untilLate > 0 {
				action.Pause = untilLate
			}
		}
	}
	if !due.IsZero() {
		action.Pause = min(action.Pause, due.Sub(now))
	}
	if m.startsProbe(now) {
		action.Verb = Probe
	}
	return action
}

// suspectAfter is how long traffic may go unanswered without a challenge.
func (m *Machine) suspectAfter() time.Duration {
	if m.Enrols {
		return enrolAfter
	}
	return m.limit() / 2
}
