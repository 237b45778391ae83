package health

import "time"

// A server ignores a handshake that follows another within 20 ms.
const shortestPause = 50 * time.Millisecond

// firstPauses are the waits between handshakes while the round trip is not known, in milliseconds. The last one repeats.
// Each handshake cancels the one before it, so the many short pauses suit a lossy path and the long ones a slow path.
var firstPauses = []time.Duration{300, 300, 400, 500, 500, 1000, 2000, 5000}

// A LivenessCheck forces handshakes to find out whether a tunnel's server answers.
type LivenessCheck struct {
	// Since is the time after which a completed handshake counts.
	Since time.Time
	// The check fails only when Deadline has passed and so many Tries have failed. The server is therefore not
	// blamed if the caller is slow, or has to wait for a lock.
	Deadline time.Time
	Tries    int
	// RoundTrip is zero where it is not known.
	RoundTrip time.Duration

	// made counts the handshakes so far, and due is when the last of them has failed.
	made int
	due  time.Time
}

// Step returns [Answered] or [Unanswered] in the end. A [Snapshot] may come before a pause is over.
func (c *LivenessCheck) Step(now time.Time, event Event) Action {
	switch event := event.(type) {
	case Snapshot:
		return c.judge(now, event)
	case Initiated:
		pause := c.pause(now)
		c.made++
		c.Tries--
		c.due = now.Add(pause)
		return Action{Verb: Wait, Pause: pause}
	}
	return Action{Verb: AskEngine}
}

func (c *LivenessCheck) judge(now time.Time, s Snapshot) Action {
	cause := s.unanswered(c.Since)
	switch {
	case cause == 0 || !s.canShakeHands():
		return Action{Verb: Answered}
	case now.Before(c.due):
		return Action{Verb: Wait, Pause: c.due.Sub(now)}
	case c.Tries <= 0 && !now.Before(c.Deadline):
		return Action{Verb: Unanswered, Cause: cause}
	case c.made == 0 && !s.HasAnswered():
		// The tunnel's first handshake may be under way, and must not be cancelled at once.
		return Action{Verb: TriggerHandshake}
	}
	// The response may have been to a handshake that this side had given up too soon, so the next one gets longer.
	if cause == Rejected && c.made > 0 && c.RoundTrip != 0 {
		doubled := 2 * max(c.RoundTrip, shortestPause)
		c.RoundTrip = max(c.RoundTrip, min(doubled, 500*time.Millisecond))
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
