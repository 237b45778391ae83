// Package health decides whether a tunnel answers. It has no I/O and no clock: a caller shows it what
// the kill switch and the engine say, and does what it asks for.
//
// [Look.Unanswered] judges one look, for list and the status port. A [Challenge] makes a tunnel send what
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
	// slack covers the kernel's clock tick in a note, and engineLag the engine's work on a datagram that has been noted.
	slack, engineLag = 50 * time.Millisecond, 250 * time.Millisecond
	// WireGuard gives up a session after sessionLife.
	sessionLife = 180 * time.Second
	// initiationSize is that of a handshake's first message.
	initiationSize = 148
)

// A Cause says why a tunnel is unanswered. It is empty for one that is not.
type Cause string

// The causes.
const (
	NoRoute    Cause = "there is no route to its endpoint"
	Silence    Cause = "its server does not answer"
	Rejected   Cause = "its server's answers are not authentic, as with a wrong PresharedKey"
	ProbeFails Cause = "its probe fails"
)

// Notes is what the kill switch has seen pass between the tunnel and one endpoint. Each time may be zero.
type Notes struct {
	// Sent is when data last left, and Heard when anything last came back.
	Sent, Heard time.Time
	// Waiting and Calling are when the first data and the first handshake left after which nothing came back.
	Waiting, Calling time.Time
}

// silentSince returns when the oldest datagram left after which nothing came back, or zero.
func (n Notes) silentSince() time.Time {
	times := []time.Time{n.Waiting, n.Calling}
	if n.Sent.After(n.Heard) {
		times = append(times, n.Sent)
	}
	times = slices.DeleteFunc(times, time.Time.IsZero)
	if len(times) == 0 {
		return time.Time{}
	}
	return slices.MinFunc(times, time.Time.Compare)
}

// Peer is one of a tunnel's, as the engine and the kill switch know it.
type Peer struct {
	// HasHost is false for a peer that calls first.
	HasHost bool
	// Notes is zero for such a peer, and for one that has roamed.
	Notes Notes
	// Handshake is when the last one was completed.
	Handshake             time.Time
	Received, Transmitted int64
	Keepalive             time.Duration
}

// Look is all that can be seen of a tunnel at one moment.
type Look struct {
	Peers []Peer
	// NoNotes is set for a kill switch that takes none, and Unrouted for an endpoint without a route.
	NoNotes, Unrouted bool
	// Added, Silent and ProbeFails are the record's.
	Added, Silent time.Time
	ProbeFails    bool
}

// Unanswered is empty for a tunnel that is idle, and for one whose peer only acknowledges a one-way flow.
func (l Look) Unanswered(now time.Time) Cause {
	switch {
	case l.Unrouted:
		return NoRoute
	case slices.ContainsFunc(l.Peers, func(p Peer) bool { return p.isRejected(now) }):
		return Rejected
	case slices.ContainsFunc(l.Peers, func(p Peer) bool { return l.isSilent(p, now) }):
		return Silence
	case l.handshake().Before(l.Silent):
		return Silence
	case l.ProbeFails:
		return ProbeFails
	}
	return ""
}

// HasAnswered reports whether the tunnel has had a handshake, or has nobody to ask for one.
func (l Look) HasAnswered() bool { return !l.canShakeHands() || !l.handshake().IsZero() }

func (l Look) canShakeHands() bool {
	return slices.ContainsFunc(l.Peers, func(p Peer) bool { return p.HasHost })
}

// handshake returns the latest with any peer.
func (l Look) handshake() (latest time.Time) {
	for _, p := range l.Peers {
		if p.Handshake.After(latest) {
			latest = p.Handshake
		}
	}
	return latest
}

func (l Look) isSilent(p Peer, now time.Time) bool {
	if l.NoNotes {
		return p.triesInVain(now, l.Added)
	}
	n := p.Notes
	// An answer that arrives while the kill switch is being replaced leaves no note.
	calling := !n.Calling.IsZero() && p.Handshake.Add(slack).Before(n.Calling)
	return calling && now.Sub(n.Calling) >= callingLimit && now.Sub(n.silentSince()) >= silenceLimit
}

// triesInVain goes by the engine alone. An idle tunnel has old handshakes too, so only one that is known to be trying counts.
func (p Peer) triesInVain(now, added time.Time) bool {
	if p.Handshake.IsZero() {
		return p.Transmitted > 0 && now.Sub(added) > silenceLimit
	}
	return p.Keepalive > 0 && now.Sub(p.Handshake) > sessionLife+p.Keepalive
}

// isRejected reports whether the last datagram from the peer came while no session could have taken it.
func (p Peer) isRejected(now time.Time) bool {
	n := p.Notes
	if n.Heard.IsZero() || !n.Calling.IsZero() || now.Sub(n.Heard) < engineLag {
		return false
	}
	if p.Handshake.IsZero() {
		// The notes outlast a link, so one initiation may be a new link's, with an answer to the old one.
		return p.Transmitted > initiationSize
	}
	return n.Heard.Sub(p.Handshake) > sessionLife
}
