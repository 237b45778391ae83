package health

import "time"

const (
	// probePause separates the connections of a challenge.
	probePause = 500 * time.Millisecond
	// The engine is asked for the outcome of a handshake soon, and then ever less often.
	shortestPoll, longestPoll = 2 * time.Millisecond, 250 * time.Millisecond
)

// handshakePauses are the waits between the handshakes of a challenge, in milliseconds; the last repeats. Each
// handshake voids the one before, so the many short ones are for a lossy path and the long ones for a slow one.
var handshakePauses = []time.Duration{300, 300, 400, 500, 500, 1000, 2000, 5000}

// A Challenge finds out whether a tunnel answers: by a handshake, and then by its probe if it has one.
type Challenge struct {
	// Since is the time after which a handshake counts.
	Since    time.Time
	HasProbe bool
	// Left is the time that the server still has. Only waiting for it uses that up, so a caller that is
	// slow, or kept from the tunnel by a lock, does not shorten it.
	Left time.Duration

	handshakes int
	shookHands bool
	// tried is when the last handshake or connection began, and due when the next may.
	tried, due time.Time
}

// Step returns [Answered] or [Unanswered] in the end.
func (c *Challenge) Step(now time.Time, event Event) Action {
	switch event := event.(type) {
	case Look:
		return c.look(now, event)
	case Initiated:
		pause := handshakePauses[min(c.handshakes, len(handshakePauses)-1)] * time.Millisecond
		c.handshakes++
		c.tried = now
		return c.pause(now, pause)
	case Probed:
		if event {
			return Action{Verb: Answered}
		}
		c.Left -= now.Sub(c.tried)
		return c.pause(now, probePause)
	}
	return Action{Verb: AskEngine}
}

func (c *Challenge) look(now time.Time, l Look) Action {
	answers := l.handshake().After(c.Since) || !l.canShakeHands()
	switch {
	case answers && !c.HasProbe:
		return Action{Verb: Answered}
	case answers && !c.shookHands:
		c.shookHands = true
		c.Left += max(c.due.Sub(now), 0)
		return c.probe(now)
	case now.Before(c.due):
		return c.wait(now)
	case c.Left > 0 && c.shookHands:
		return c.probe(now)
	case c.Left > 0 && c.handshakes == 0 && !l.HasAnswered():
		// A first handshake may be under way. A server ignores one that follows another at once.
		return Action{Verb: TriggerHandshake}
	case c.Left > 0:
		return Action{Verb: ForceHandshake}
	case c.shookHands:
		return Action{Verb: Unanswered, Cause: ProbeFails}
	case l.Unanswered(now) == Rejected:
		return Action{Verb: Unanswered, Cause: Rejected}
	}
	return Action{Verb: Unanswered, Cause: Silence}
}

func (c *Challenge) probe(now time.Time) Action {
	c.tried = now
	return Action{Verb: Probe}
}

func (c *Challenge) pause(now time.Time, pause time.Duration) Action {
	pause = min(pause, max(c.Left, 0))
	c.Left -= pause
	c.due = now.Add(pause)
	return c.wait(now)
}

func (c *Challenge) wait(now time.Time) Action {
	poll := min(max(now.Sub(c.tried), shortestPoll), longestPoll)
	return Action{Verb: Wait, Pause: min(poll, c.due.Sub(now))}
}
