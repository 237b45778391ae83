// Package health decides whether a tunnel answers. It has no I/O and no clock: a caller shows it what
// the kill switch and the engine say, and does what it asks for.
//
// [Snapshot.Unanswered] judges one look, for list and the status port. A [LivenessCheck] makes a tunnel send what
// a live server must answer. A [Machine] follows a tunnel over time for the agent, and decides when to challenge it.
//
// Only what the engine has authenticated is an answer: a completed handshake, or received bytes. The kill
// switch's notes tell when datagrams have passed, and anybody can send one.
package health

import (
	"slices"
	"time"
)

const (
	// A tunnel is unanswered after silenceLimit. WireGuard starts a handshake after 15 s of unanswered
	// data, and repeats it every 5 s, so by then three have failed, and it has been calling for callingLimit.
	silenceLimit, callingLimit = 27 * time.Second, 10 * time.Second
	// slack covers the kernel's clock tick in a note.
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

// Timestamps is when the kill switch has last seen each kind of datagram pass between the tunnel and one endpoint.
// Each time may be zero.
type Timestamps struct {
	// Sent and Heard are for data, and Kept for a keepalive of the peer's.
	Sent, Heard, Kept time.Time
	// Called is for a handshake of the tunnel's, and Calling for the first of a run of them.
	Called, Calling time.Time
	// Replied is for the peer's reply to one, and Asked for a handshake that the peer begins.
	Replied, Asked time.Time
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }

// callingSince returns when the handshakes began that have failed since the last completed one, or zero.
func (n Timestamps) callingSince(completed time.Time) time.Time {
	if latest(n.Called, n.Calling).After(completed.Add(slack)) {
		return latest(n.Calling, completed)
	}
	return time.Time{}
}

// Peer is one of a tunnel's, as the engine and the kill switch know it.
type Peer struct {
	// HasHost is false for a peer that calls first.
	HasHost bool
	// Timestamps is zero for such a peer, and for one that has roamed.
	Timestamps Timestamps
	// Handshake is when the last one was completed.
	Handshake             time.Time
	Received, Transmitted int64
	Keepalive             time.Duration
}

// Snapshot is all that can be seen of a tunnel at one moment.
type Snapshot struct {
	Peers []Peer
	// NoTimestamps is set for a kill switch that takes none, and Unrouted for an endpoint without a route.
	NoTimestamps, Unrouted bool
	// Added and Silent are the record's.
	Added, Silent time.Time
	// Verdict is what a running agent has found.
	Verdict Cause
}

// Unanswered is zero for a tunnel that is idle, and for one whose peer only acknowledges a one-way flow.
func (l Snapshot) Unanswered(now time.Time) Cause {
	if l.Unrouted {
		return NoRoute
	}
	if l.Verdict != 0 {
		return l.Verdict
	}
	for _, p := range l.Peers {
		if l.isSilent(p, now) {
			return p.cause()
		}
	}
	if l.handshake().Before(l.Silent) {
		return Silence
	}
	return 0
}

// RoundTrip returns how long the latest handshake took, to within a tick of the kernel's clock. It is zero if that is not known.
func (l Snapshot) RoundTrip() (longest time.Duration) {
	for _, p := range l.Peers {
		took := p.Handshake.Sub(p.Timestamps.Called)
		if !p.Handshake.IsZero() && took > -slack && took < handshakeLife {
			longest = max(longest, took, time.Millisecond)
		}
	}
	return longest
}

// HasAnswered reports whether the tunnel has had a handshake, or has nobody to ask for one.
func (l Snapshot) HasAnswered() bool { return !l.canShakeHands() || !l.handshake().IsZero() }

func (l Snapshot) canShakeHands() bool {
	return slices.ContainsFunc(l.Peers, func(p Peer) bool { return p.HasHost })
}

// handshake returns the latest with any peer.
func (l Snapshot) handshake() (at time.Time) {
	for _, p := range l.Peers {
		at = latest(at, p.Handshake)
	}
	return at
}

// notes returns those of the peers that have a host.
func (l Snapshot) notes() (notes Poll) {
	for _, p := range l.Peers {
		if p.HasHost {
			notes = append(notes, p.Timestamps)
		}
	}
	return notes
}

func (l Snapshot) isSilent(p Peer, now time.Time) bool {
	if l.NoTimestamps {
		return p.triesInVain(now, l.Added)
	}
	n := p.Timestamps
	calling := n.callingSince(p.Handshake)
	// A session outlasts the first failures to renew it.
	inSession := now.Sub(p.Handshake) < sessionLife
	if calling.IsZero() || now.Sub(calling) < callingLimit || inSession && now.Sub(n.Heard) < callingLimit {
		return false
	}
	answered := latest(n.Heard, n.Kept, p.Handshake)
	lostData := inSession && n.Sent.After(answered) && now.Sub(answered) >= silenceLimit
	return lostData || now.Sub(calling) >= silenceLimit || p.cause() == Rejected
}

// cause is that of a peer whose handshakes fail.
func (p Peer) cause() Cause {
	n := p.Timestamps
	if n.Replied.After(p.Handshake.Add(slack)) && n.Called.Sub(n.Replied) < slack {
		return Rejected
	}
	return Silence
}

// triesInVain goes by the engine alone. An idle tunnel has old handshakes too, so only one that is known to be trying counts.
func (p Peer) triesInVain(now, added time.Time) bool {
	if p.Handshake.IsZero() {
		return p.Transmitted > 0 && now.Sub(added) > silenceLimit
	}
	return p.Keepalive > 0 && now.Sub(p.Handshake) > sessionLife+p.Keepalive
}
