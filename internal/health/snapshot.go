// Package health decides whether a tunnel answers. It has no I/O and no clock: a caller shows it what
// the kill switch and the engine say, and does what it asks for.
//
// A live server completes a handshake, so a peer is unanswered when it has completed none since one was due. That one
// predicate serves three callers. [Snapshot.Unanswered] goes by the handshakes that WireGuard starts by itself, for list
// and the status port. A [LivenessCheck] forces handshakes, for ADD and the agent. A [Machine] follows a tunnel over
// time, and decides when the agent makes such a check.
//
// The kill switch's timestamps say when datagrams have passed. They can raise a suspicion, but they are no
// answer, since anybody can send a datagram.
package health

import (
	"slices"
	"time"
)

const (
	// WireGuard starts a handshake after 15 s of unanswered data, and repeats it every 5 s. After silenceLimit three of
	// those have failed, and it has been trying for initiatingLimit.
	silenceLimit, initiatingLimit = 27 * time.Second, 10 * time.Second
	// slack allows for the kernel's clock tick in a timestamp.
	slack = 30 * time.Millisecond
	// WireGuard gives up a handshake after handshakeLife, and a session after sessionLife.
	handshakeLife, sessionLife = 5 * time.Second, 180 * time.Second
)

// A Cause says why a tunnel is unanswered. It is zero for one that is not. Its number is shown to other processes.
type Cause uint8

// The causes.
const (
	NoRoute Cause = iota + 1
	Silence
	Rejected
	ProbeFails
)

func (c Cause) String() string {
	return map[Cause]string{
		NoRoute:    "there is no route to its endpoint",
		Silence:    "its server does not answer",
		Rejected:   "its server's answers are not authentic, as with a wrong PresharedKey",
		ProbeFails: "its probe fails",
	}[c]
}

// Timestamps says when the kill switch has last seen each kind of datagram between the tunnel and one endpoint.
// Each time may be zero.
type Timestamps struct {
	// Sent and Heard are for data, and Kept for a keepalive from the peer.
	Sent, Heard, Kept time.Time
	// Called is for the tunnel's latest handshake initiation, and Calling for the first in a row of them.
	Called, Calling time.Time
	// Replied is for the peer's response to one, and Asked for an initiation from the peer.
	Replied, Asked time.Time
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

// initiatingSince returns when the tunnel began the handshakes that have failed since the last completed one, or zero.
func (t Timestamps) initiatingSince(completed time.Time) time.Time {
	if latest(t.Called, t.Calling).After(completed.Add(slack)) {
		return latest(t.Calling, completed)
	}
	return time.Time{}
}

// Peer is one peer of a tunnel, as the engine and the kill switch know it.
type Peer struct {
	// HasHost is false for a peer without an endpoint, which has to call first.
	HasHost bool
	// Timestamps is zero for such a peer, and for one that has roamed.
	Timestamps Timestamps
	// Handshake is when the last one was completed.
	Handshake time.Time
	// IsEstimated is set if the clock has gone back since then. Handshake is then a timestamp, which differs a little at each reading.
	IsEstimated bool
	Received    int64
}

// unanswered is the predicate: it says why the peer has completed no handshake after a time, or is zero if it has.
func (p Peer) unanswered(since time.Time) Cause {
	switch {
	case p.Handshake.After(since) && !p.IsEstimated:
		return 0
	case p.isRejected():
		return Rejected
	}
	return Silence
}

// isRejected reports whether the latest initiation has had a response which the engine has not accepted.
func (p Peer) isRejected() bool {
	t := p.Timestamps
	return t.Replied.After(p.Handshake.Add(slack)) && t.Called.Sub(t.Replied) < slack
}

// overdueSince returns when WireGuard began handshakes that should have succeeded by now, or zero.
func (p Peer) overdueSince(now time.Time) time.Time {
	t := p.Timestamps
	since := t.initiatingSince(p.Handshake)
	if since.IsZero() || now.Sub(since) < initiatingLimit {
		return time.Time{}
	}
	// A session outlasts the first failures to renew it.
	inSession := now.Sub(p.Handshake) < sessionLife
	if inSession && now.Sub(t.Heard) < initiatingLimit {
		return time.Time{}
	}
	answered := latest(t.Heard, t.Kept, p.Handshake)
	losesData := inSession && t.Sent.After(answered) && now.Sub(answered) >= silenceLimit
	if losesData || now.Sub(since) >= silenceLimit || p.isRejected() {
		return since
	}
	return time.Time{}
}

// Snapshot is all that can be seen of a tunnel at one moment.
type Snapshot struct {
	Peers []Peer
	// NoTimestamps is set where the kill switch is missing, and Unrouted for an endpoint without a route.
	NoTimestamps, Unrouted bool
	// Silent is when a sync has last found the tunnel unanswered, or zero.
	Silent time.Time
	// Verdict is what a running agent has found.
	Verdict Cause
}

// Unanswered is zero for a tunnel that is idle, and for one whose peer only acknowledges a one-way flow.
func (s Snapshot) Unanswered(now time.Time) Cause {
	if s.Unrouted {
		return NoRoute
	}
	if s.Verdict != 0 {
		return s.Verdict
	}
	for _, p := range s.Peers {
		if since := p.overdueSince(now); !since.IsZero() {
			return p.unanswered(since)
		}
	}
	if s.Silent.IsZero() {
		return 0
	}
	return s.unanswered(s.Silent)
}

// unanswered is zero if any peer has completed a handshake after a time.
func (s Snapshot) unanswered(since time.Time) Cause {
	cause := Silence
	for _, p := range s.Peers {
		switch p.unanswered(since) {
		case 0:
			return 0
		case Rejected:
			cause = Rejected
		}
	}
	return cause
}

// RoundTrip returns how long the latest handshake took, to within a tick of the kernel's clock. It is zero if that is not known.
func (s Snapshot) RoundTrip() (longest time.Duration) {
	for _, p := range s.Peers {
		took := p.Handshake.Sub(p.Timestamps.Called)
		if !p.Handshake.IsZero() && took > -slack && took < handshakeLife {
			longest = max(longest, took, time.Millisecond)
		}
	}
	return longest
}

// HasAnswered reports whether the tunnel has had a handshake, or has nobody to ask for one.
func (s Snapshot) HasAnswered() bool { return !s.canShakeHands() || !s.handshake().IsZero() }

// HasShakenHandsSince reports whether any peer has completed a handshake after a time.
func (s Snapshot) HasShakenHandsSince(since time.Time) bool { return s.unanswered(since) == 0 }

func (s Snapshot) canShakeHands() bool {
	return slices.ContainsFunc(s.Peers, func(p Peer) bool { return p.HasHost })
}

// handshake returns the latest with any peer.
func (s Snapshot) handshake() (at time.Time) {
	for _, p := range s.Peers {
		at = latest(at, p.Handshake)
	}
	return at
}

// timestamps returns those of the peers that have a host.
func (s Snapshot) timestamps() (poll Poll) {
	for _, p := range s.Peers {
		if p.HasHost {
			poll = append(poll, p.Timestamps)
		}
	}
	return poll
}
