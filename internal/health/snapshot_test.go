package health

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

var now = time.Unix(1e9, 0)

func ago(seconds float64) time.Time { return now.Add(-time.Duration(seconds * float64(time.Second))) }

func one(p Peer) Snapshot {
	p.HasHost = true
	return Snapshot{Peers: []Peer{p}}
}

func TestUnanswered(t *testing.T) {
	with := func(l Snapshot, change func(*Snapshot)) Snapshot { change(&l); return l }
	well := one(Peer{Handshake: ago(60), Timestamps: Timestamps{Sent: ago(2), Heard: ago(2)}})
	for name, tt := range map[string]struct {
		snapshot Snapshot
		want     Cause
	}{
		"never used":                   {one(Peer{}), 0},
		"in use":                       {well, 0},
		"idle for long":                {one(Peer{Handshake: ago(900), Timestamps: Timestamps{Sent: ago(901), Heard: ago(900)}}), 0},
		"a one-way flow":               {one(Peer{Handshake: ago(60), Timestamps: Timestamps{Sent: now, Kept: ago(9)}}), 0},
		"calling, not for long":        {one(Peer{Handshake: ago(60), Timestamps: Timestamps{Sent: now, Heard: ago(24), Calling: ago(9)}}), 0},
		"calling for long":             {one(Peer{Handshake: ago(60), Timestamps: Timestamps{Sent: now, Heard: ago(28), Calling: ago(13)}}), Silence},
		"a handshake that has ended":   {one(Peer{Handshake: ago(40), Timestamps: Timestamps{Calling: ago(40), Called: ago(40)}}), 0},
		"its answers are rejected":     {one(Peer{Timestamps: Timestamps{Calling: ago(11), Called: ago(1), Replied: ago(1)}}), Rejected},
		"a new link with old stamps":   {one(Peer{Timestamps: Timestamps{Heard: ago(1)}}), 0},
		"the engine is still at work":  {one(Peer{Handshake: ago(200), Timestamps: Timestamps{Calling: now, Called: now, Replied: now}}), 0},
		"no route":                     {with(well, func(l *Snapshot) { l.Unrouted = true }), NoRoute},
		"found silent, and only heard": {with(well, func(l *Snapshot) { l.Silent = ago(30) }), Silence},
		"found silent, and has shaken": {with(well, func(l *Snapshot) { l.Silent = ago(90) }), 0},
		"its probe fails":              {with(well, func(l *Snapshot) { l.Verdict = ProbeFails }), ProbeFails},
	} {
		assert.Equal(t, tt.want, tt.snapshot.Unanswered(now), name)
	}
}

func TestRoundTrip(t *testing.T) {
	assert.Equal(t, 250*time.Millisecond, one(Peer{Handshake: ago(1), Timestamps: Timestamps{Called: ago(1.25)}}).RoundTrip())
	assert.Zero(t, one(Peer{Handshake: ago(60), Timestamps: Timestamps{Called: ago(1)}}).RoundTrip(), "it has not been answered")
	assert.Zero(t, one(Peer{Handshake: ago(1), Timestamps: Timestamps{Called: ago(60)}}).RoundTrip(), "the peer has begun it")
}

func TestHandshakeFromBeforeTheClockWentBackIsNoAnswer(t *testing.T) {
	for isEstimated, want := range map[bool]Verb{false: Answered, true: ForceHandshake} {
		check := LivenessCheck{Since: ago(5), Deadline: now, Tries: 1}
		action := check.Step(now, one(Peer{Handshake: ago(4.99), IsEstimated: isEstimated}))
		assert.Equal(t, want, action.Verb)
	}
}
