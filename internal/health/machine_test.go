package health

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const second = time.Second

// A world is a tunnel with its server and its agent, on a clock that only the test moves.
type world struct {
	Machine
	now, wake time.Time
	peer      Peer
	silent    time.Time

	// These say how the workload, the path and the server behave.
	sends, oneWay, dead, rejected, probeFails bool
	roundTrip                                 time.Duration
	// lockWait is how long each handshake waits for another call.
	lockWait time.Duration

	// reply is when the answer to the last handshake arrives, or zero.
	reply    time.Time
	counts   map[Verb]int
	verdicts []verdict
}

type verdict struct {
	after time.Duration
	cause Cause
}

func newWorld(change func(*world)) *world {
	w := &world{now: now, peer: Peer{HasHost: true}, roundTrip: 10 * time.Millisecond, counts: map[Verb]int{}}
	change(w)
	return w
}

// settled returns a world whose tunnel has passed its first challenge.
func settled(change func(*world)) *world {
	w := newWorld(change)
	w.run(time.Minute)
	w.verdicts, w.counts = nil, map[Verb]int{}
	return w
}

func (w *world) hear(authentic bool) {
	w.peer.Notes = Notes{Sent: w.peer.Notes.Sent, Heard: w.now}
	if authentic {
		w.peer.Received += 32
	}
}

// tick lets 10 ms pass. A server acknowledges a one-way flow after 10 s, and a session is renewed after 2 minutes.
func (w *world) tick() {
	w.now = w.now.Add(10 * time.Millisecond)
	n := &w.peer.Notes
	if !w.reply.IsZero() && !w.now.Before(w.reply) {
		w.reply = time.Time{}
		w.hear(!w.rejected)
		if !w.rejected {
			w.peer.Handshake = w.now
		}
	}
	if !w.sends || w.peer.Handshake.IsZero() {
		return
	}
	n.Sent = w.now
	if n.Waiting.IsZero() {
		n.Waiting = w.now
	}
	if !w.dead && (!w.oneWay || w.now.Sub(n.Waiting) >= 10*second) {
		w.hear(!w.rejected)
	}
	if !w.dead && !w.rejected && w.now.Sub(w.peer.Handshake) > 2*time.Minute {
		w.peer.Handshake = w.now
	}
}

func (w *world) initiate() {
	w.now = w.now.Add(w.lockWait)
	w.peer.Transmitted += initiationSize
	if w.peer.Notes.Calling.IsZero() {
		w.peer.Notes.Calling = w.now
	}
	w.reply = time.Time{}
	if !w.dead {
		w.reply = w.now.Add(w.roundTrip)
	}
}

func (w *world) run(length time.Duration) {
	for start := w.now; w.now.Sub(start) < length; w.tick() {
		if !w.now.Before(w.wake) {
			w.watch(start)
		}
	}
}

// watch is the agent's task.
func (w *world) watch(start time.Time) {
	var event Event = Glance{w.peer.Notes}
	for {
		action := w.Step(w.now, event)
		w.counts[action.Verb]++
		switch action.Verb {
		case AskEngine:
			event = Look{Peers: []Peer{w.peer}, Silent: w.silent}
			continue
		case TriggerHandshake, ForceHandshake:
			w.initiate()
			event = Initiated{}
			continue
		case Probe:
			event = Probed(!w.probeFails && !w.dead)
			continue
		case Answered:
			w.silent = time.Time{}
		case Unanswered:
			w.silent = w.now
			w.verdicts = append(w.verdicts, verdict{w.now.Sub(start), action.Cause})
		}
		w.wake = w.now.Add(action.Pause)
		return
	}
}

func TestHealthyTunnelIsLeftAlone(t *testing.T) {
	for name, tt := range map[string]struct {
		world      func(*world)
		handshakes int
	}{
		"idle":           {func(*world) {}, 0},
		"in use":         {func(w *world) { w.sends = true }, 0},
		"with a probe":   {func(w *world) { w.HasProbe = true }, 0},
		"a one-way flow": {func(w *world) { w.sends, w.oneWay = true, true }, 6},
		"a slow path":    {func(w *world) { w.sends, w.roundTrip = true, 1500*time.Millisecond }, 0},
	} {
		w := settled(tt.world)
		w.run(time.Hour)
		assert.Empty(t, w.verdicts, name)
		assert.Equal(t, tt.handshakes, w.counts[ForceHandshake], name)
		assert.True(t, w.ProbePassed(), name)
		assert.LessOrEqual(t, w.counts[AskEngine], 100, "%s: the engine is asked about once a minute", name)
	}
}

func TestIdleTunnelRests(t *testing.T) {
	w := settled(func(*world) {})
	w.run(time.Hour)
	assert.Equal(t, int(time.Hour/restInterval), w.counts[Wait])
	assert.True(t, w.IsCalm())
}

func TestFaultIsFound(t *testing.T) {
	for name, tt := range map[string]struct {
		before, fault func(*world)
		within        time.Duration
		cause         Cause
	}{
		"a server that dies":          {func(w *world) { w.sends = true }, func(w *world) { w.dead = true }, 9 * second, Silence},
		"before the first request":    {func(*world) {}, func(w *world) { w.dead, w.sends = true, true }, 15 * second, Silence},
		"under a known one-way flow":  {func(w *world) { w.sends, w.oneWay = true, true }, func(w *world) { w.dead = true }, 19 * second, Silence},
		"only the probe fails":        {func(w *world) { w.HasProbe = true }, func(w *world) { w.probeFails = true }, 15 * second, ProbeFails},
		"datagrams that nobody takes": {func(w *world) { w.sends = true }, func(w *world) { w.rejected = true }, 130 * second, Silence},
	} {
		w := settled(tt.before)
		tt.fault(w)
		w.run(tt.within)
		require.NotEmpty(t, w.verdicts, name)
		assert.Equal(t, tt.cause, w.verdicts[0].cause, name)
		assert.False(t, w.IsCalm(), name)

		w.dead, w.probeFails, w.rejected = false, false, false
		w.run(10 * second)
		assert.Zero(t, w.Failures(), name)
	}
}

func TestNewTunnelIsTriedAtOnce(t *testing.T) {
	w := newWorld(func(*world) {})
	w.run(second)
	assert.Equal(t, []int{1, 0, 1}, []int{w.counts[TriggerHandshake], w.counts[ForceHandshake], w.counts[Answered]})

	w = newWorld(func(w *world) { w.rejected, w.HasProbe = true, true })
	w.run(9 * second)
	assert.Equal(t, []verdict{{8 * second, Rejected}}, w.verdicts)
	assert.False(t, w.ProbePassed())
}

func TestTunnelThatCallsNobodyNeedsNoHandshake(t *testing.T) {
	w := newWorld(func(w *world) { w.peer.HasHost, w.silent = false, now })
	w.run(time.Minute)
	assert.Equal(t, []int{0, 1}, []int{w.counts[TriggerHandshake] + w.counts[ForceHandshake], w.counts[Answered]})
}

func TestDeadServersAreTriedEverMoreSlowly(t *testing.T) {
	w := newWorld(func(w *world) { w.dead = true })
	w.run(time.Hour)
	require.Less(t, len(w.verdicts), 75, "moves, and so fetches, in an hour")
	last := w.verdicts[len(w.verdicts)-2:]
	assert.Equal(t, longestChallenge+verdictPause, last[1].after-last[0].after)
}

func TestVerdictIsOnlyAboutItsOwnPath(t *testing.T) {
	w := newWorld(func(w *world) { w.dead = true })
	w.run(4900 * time.Millisecond)
	w.Moved()
	w.dead = false
	w.run(time.Minute)
	assert.Empty(t, w.verdicts)
}

func TestWaitingForTheLockDoesNotCountAgainstTheServer(t *testing.T) {
	w := newWorld(func(w *world) { w.lockWait, w.roundTrip = 10*second, 1500*time.Millisecond })
	w.run(5 * time.Minute)
	assert.Empty(t, w.verdicts)
	assert.Equal(t, 1, w.counts[Answered])
}

func TestSuspect(t *testing.T) {
	flow := Notes{Heard: ago(4), Waiting: ago(4), Sent: now}
	for name, tt := range map[string]struct {
		notes   Glance
		machine Machine
		want    suspicion
	}{
		"never used":              {Glance{{}}, Machine{}, none},
		"idle":                    {Glance{{Sent: ago(901), Heard: ago(900)}}, Machine{}, none},
		"a last ACK":              {Glance{{Heard: ago(9.1), Sent: ago(9)}}, Machine{}, none},
		"its keepalive is late":   {Glance{{Heard: ago(12.1), Sent: ago(12)}}, Machine{}, overdue},
		"a flow, for a moment":    {Glance{{Heard: ago(1), Waiting: ago(1), Sent: now}}, Machine{suspected: soon}, soon},
		"a flow, at first sight":  {Glance{flow}, Machine{}, soon},
		"a flow":                  {Glance{flow}, Machine{suspected: soon}, early},
		"a known one-way flow":    {Glance{flow}, Machine{oneWayUntil: now.Add(second)}, none},
		"a handshake":             {Glance{{Calling: ago(4)}}, Machine{}, overdue},
		"another peer answers":    {Glance{{Calling: ago(40)}, {Heard: ago(20)}}, Machine{}, none},
		"another peer has before": {Glance{{Calling: ago(40)}, {Heard: ago(900)}}, Machine{}, overdue},
	} {
		assert.Equal(t, tt.want, tt.machine.suspect(now, tt.notes), name)
	}
}

func TestLookThatIsUnansweredStartsAChallenge(t *testing.T) {
	look := one(Peer{Handshake: ago(5)})
	look.Unrouted = true
	assert.Equal(t, ForceHandshake, new(Machine).Step(now, look).Verb)
}
