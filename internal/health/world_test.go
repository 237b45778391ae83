package health

import (
	"math/rand/v2"
	"time"
)

const (
	second = time.Second
	tick   = 10 * time.Millisecond
)

// A world is a tunnel with its servers and its agent, on a clock that only the test moves.
type world struct {
	Machine
	now, wake time.Time
	peer      Peer
	random    *rand.Rand

	// These say how the workload, the path and the server behave. loss is for each way.
	sends, oneWay, dead, rejected, probeFails bool
	roundTrip                                 time.Duration
	loss                                      float64
	// spare is set while another server answers, and spareIsBlackholed if its probe fails too.
	spare, spareIsBlackholed bool
	// lockWait is how long each handshake waits for another call.
	lockWait time.Duration

	// Each of these is when something arrives, or zero: a handshake's reply, data, a keepalive, a probe's end.
	reply, data, keepalive, probeEnds time.Time
	inSession, isIdle                 bool
	counts                            map[Verb]int
	verdicts                          []verdict
}

type verdict struct {
	after time.Duration
	verb  Verb
	cause Cause
}

func newWorld(change func(*world)) *world {
	w := &world{now: now, peer: Peer{HasHost: true}, roundTrip: tick, spare: true, counts: map[Verb]int{}, random: rand.New(rand.NewPCG(1, 2))}
	w.Settings = Settings{Failover: 4 * second, Servers: 3}
	change(w)
	return w
}

// settled returns a world whose tunnel has passed its first liveness check.
func settled(change func(*world)) *world {
	w := newWorld(change)
	w.run(time.Minute)
	w.verdicts = nil
	w.counts = map[Verb]int{}
	return w
}

func (w *world) passes() bool { return w.random.Float64() >= w.loss }

func (w *world) isDue(at *time.Time) bool {
	due := !at.IsZero() && !w.now.Before(*at)
	if due {
		*at = time.Time{}
	}
	return due
}

// advance lets a tick pass. The workload sends ten times a second, and the engine calls every 5 s while it has no session.
func (w *world) advance() {
	w.now = w.now.Add(tick)
	n := &w.peer.Timestamps
	if w.isDue(&w.reply) {
		n.Replied = w.now
		if !w.rejected {
			w.peer.Handshake = w.now
			w.inSession = true
		}
	}
	if w.isDue(&w.data) {
		n.Heard = w.now
		if !w.rejected {
			w.peer.Received += 64
		}
	}
	if w.isDue(&w.keepalive) && !w.dead && w.passes() {
		n.Kept = w.now
		w.peer.Received += 32
	}
	if !w.sends || w.now.Sub(now)%(10*tick) != 0 {
		return
	}
	if (!w.inSession || w.now.Sub(w.peer.Handshake) > 2*time.Minute) && w.now.Sub(n.Called) >= 5*second {
		w.call()
	}
	if !w.inSession {
		return
	}
	n.Sent = w.now
	switch {
	case w.dead || !w.passes():
	case w.oneWay && w.keepalive.IsZero():
		w.keepalive = w.now.Add(10 * second)
	case !w.oneWay && w.data.IsZero() && w.passes():
		w.data = w.now.Add(w.roundTrip)
	}
}

// call voids the handshake before it.
func (w *world) call() {
	n := &w.peer.Timestamps
	if w.now.Sub(n.Called) > 7*second {
		n.Calling = w.now
	}
	n.Called = w.now
	w.reply = time.Time{}
	if !w.dead && w.passes() && w.passes() {
		w.reply = w.now.Add(w.roundTrip)
	}
}

func (w *world) sleep(length time.Duration) {
	for end := w.now.Add(length); w.now.Before(end); {
		w.advance()
	}
}

func (w *world) run(length time.Duration) {
	for start := w.now; w.now.Sub(start) < length; w.advance() {
		packet := w.peer.Timestamps.Sent.Equal(w.now) || w.sends && !w.inSession
		switch {
		case w.isIdle && packet:
			w.watch(start, Woken{})
		case w.isDue(&w.probeEnds):
			w.watch(start, Probed(!w.probeFails && !w.dead))
		case !w.now.Before(w.wake):
			w.watch(start, Poll{w.readTimestamps()})
		}
	}
}

// readTimestamps is off by up to a tick of the kernel's clock.
func (w *world) readTimestamps() Timestamps {
	n := w.peer.Timestamps
	if !n.Heard.IsZero() {
		n.Heard = n.Heard.Add(-time.Duration(w.random.Int64N(int64(tick))))
	}
	return n
}

// watch does what the agent would.
func (w *world) watch(start time.Time, event Event) {
	for {
		action := w.Step(w.now, event)
		w.counts[action.Verb]++
		w.isIdle = action.Verb == Idle
		switch action.Verb {
		case AskEngine:
			event = Snapshot{Peers: []Peer{w.peer}}
			continue
		case TriggerHandshake, ForceHandshake:
			w.sleep(w.lockWait)
			w.inSession = false
			w.call()
			event = Initiated{}
			continue
		case Renew, Search:
			event = w.search(action.Verb)
			continue
		case Probe:
			w.probeEnds = w.now.Add(w.roundTrip)
			if w.probeFails || w.dead {
				w.probeEnds = w.now.Add(3 * second)
			}
		case Unanswered, FailOver:
			w.verdicts = append(w.verdicts, verdict{w.now.Sub(start), action.Verb, action.Cause})
		}
		if action.Verb == FailOver {
			w.failOver()
		}
		w.wake = w.now.Add(action.Pause)
		return
	}
}

func (w *world) search(verb Verb) Searched {
	switch {
	case verb == Renew:
		return 0
	case w.spare:
		w.sleep(w.roundTrip)
		return Searched(w.roundTrip)
	}
	w.sleep(1500 * time.Millisecond)
	return 0
}

func (w *world) failOver() {
	w.Reset()
	w.dead, w.rejected, w.inSession = false, false, false
	w.probeFails = w.spareIsBlackholed
	w.peer = Peer{HasHost: true}
	w.reply, w.data, w.keepalive, w.probeEnds = time.Time{}, time.Time{}, time.Time{}, time.Time{}
}
