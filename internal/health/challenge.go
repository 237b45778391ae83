package health

import "time"

// A server ignores a handshake that follows another within 20 ms.
const shortestPause = 50 * time.Millisecond

// firstPauses are the waits between handshakes while the round trip is not known, in milliseconds; the last repeats.
// Each handshake voids the one before, so the many short ones are for a lossy path and the long ones for a slow one.
var firstPauses = []time.Duration{300, 300, 400, 500, 500, 1000, 2000, 5000}

// A LivenessCheck finds out whether a tunnel's server answers, by handshakes.
type LivenessCheck struct {
	// Since is the time after which a completed handshake counts.
	Since time.Time
	// It fails once Deadline has passed and so many Tries have failed. A caller that is slow, or kept from the
	// tunnel by a lock, thus takes nothing from the server.
	Deadline time.Time
	Tries    int
	// RoundTrip is zero where it is not known.
	RoundTrip time.Duration

	made int
	// tried is when the last handshake began, and due when it has failed.
	tried, due time.Time
}

// Step returns [Answered] or [Unanswered] in the end. A [Snapshot] may come before its pause is over.
func (c *LivenessCheck) Step(now time.Time, event Event) Action {
	switch event := event.(type) {
	case Snapshot:
		return c.look(now, event)
	case Initiated:
		pause := c.pause(now)
		c.made++
		c.Tries--
		c.tried = now
		c.due = now.Add(pause)
		return Action{Verb: Wait, Pause: pause}
	}
	return Action{Verb: AskEngine}
}

func (c *LivenessCheck) look(now time.Time, l Snapshot) Action {
	cause := Silence
	for _, p := range l.Peers {
		if p.Timestamps.Replied.After(c.tried.Add(-slack)) && c.made > 0 {
			cause = Rejected
		}
	}
	switch {
	case l.handshake().After(c.Since) || !l.canShakeHands():
		return Action{Verb: Answered}
	case now.Before(c.due):
		return Action{Verb: Wait, Pause: c.due.Sub(now)}
	case c.Tries <= 0 && !now.Before(c.Deadline):
		return Action{Verb: Unanswered, Cause: cause}
	case c.made == 0 && !l.HasAnswered():
		// A first handshake may be under way, which must not be ended at once.
		return Action{Verb: TriggerHandshake}
	}
	// The reply may be to a handshake that this side had given up too soon.
	if cause == Rejected && c.RoundTrip != 0 {
		c.RoundTrip = max(c.RoundTrip, min(2*max(c.RoundTrip, shortestPause), 500*time.Millisecond))
	}
	return Action{Verb: ForceHandshake}
}

// pause spreads the tries over the time that is left, but gives each a round trip and a half.
func (c *LivenessCheck) pause(now time.Time) time.Duration {
	left := c.Deadline.Sub(now)
	least := max(c.RoundTrip*3/2, shortestPause)
	if c.RoundTrip == 0 {
		least = firstPauses[min(c.made, len(firstPauses)-1)] * time.Millisecond
	}
	if c.Tries <= 0 {
		return max(min(least, left), shortestPause)
	}
	return max(least, left/time.Duration(c.Tries))
}
