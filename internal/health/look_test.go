package health

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

var now = time.Unix(1e9, 0)

func ago(seconds float64) time.Time { return now.Add(-time.Duration(seconds * float64(time.Second))) }

func one(p Peer) Look {
	p.HasHost = true
	return Look{Peers: []Peer{p}, Added: ago(1000)}
}

func TestUnanswered(t *testing.T) {
	with := func(l Look, change func(*Look)) Look { change(&l); return l }
	noNotes := func(l *Look) { l.NoNotes = true }
	well := one(Peer{Handshake: ago(60), Notes: Notes{Sent: ago(2), Heard: ago(2)}})
	for name, tt := range map[string]struct {
		look Look
		want Cause
	}{
		"never used":                    {one(Peer{}), ""},
		"in use":                        {well, ""},
		"idle for long":                 {one(Peer{Handshake: ago(900), Notes: Notes{Sent: ago(901), Heard: ago(900)}}), ""},
		"a one-way flow":                {one(Peer{Handshake: ago(60), Notes: Notes{Sent: now, Waiting: ago(9), Heard: ago(9)}}), ""},
		"calling, not for long":         {one(Peer{Handshake: ago(60), Notes: Notes{Waiting: ago(24), Calling: ago(9)}}), ""},
		"calling for long":              {one(Peer{Handshake: ago(60), Notes: Notes{Waiting: ago(28), Calling: ago(13)}}), Silence},
		"an answer that left no note":   {one(Peer{Handshake: ago(40), Notes: Notes{Calling: ago(40)}}), ""},
		"a first answer is rejected":    {one(Peer{Transmitted: 296, Notes: Notes{Heard: ago(1)}}), Rejected},
		"a new link with old notes":     {one(Peer{Transmitted: 148, Notes: Notes{Heard: ago(1)}}), ""},
		"a later answer is rejected":    {one(Peer{Handshake: ago(200), Notes: Notes{Heard: ago(1)}}), Rejected},
		"the engine is still at work":   {one(Peer{Handshake: ago(200), Notes: Notes{Heard: ago(0.01)}}), ""},
		"no route":                      {with(well, func(l *Look) { l.Unrouted = true }), NoRoute},
		"found silent, and only heard":  {with(well, func(l *Look) { l.Silent = ago(30) }), Silence},
		"found silent, and has shaken":  {with(well, func(l *Look) { l.Silent = ago(90) }), ""},
		"its probe fails":               {with(well, func(l *Look) { l.ProbeFails = true }), ProbeFails},
		"no notes, and idle":            {with(one(Peer{Handshake: ago(900)}), noNotes), ""},
		"no notes, and never answered":  {with(one(Peer{Transmitted: 148}), noNotes), Silence},
		"no notes, and keepalives fail": {with(one(Peer{Handshake: ago(900), Keepalive: 25 * time.Second}), noNotes), Silence},
	} {
		assert.Equal(t, tt.want, tt.look.Unanswered(now), name)
	}
}
