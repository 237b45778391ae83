package agent

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

func TestLease(t *testing.T) {
	// A reply lends a port for a minute, or fails. open and pause are what follows from it.
	type reply struct {
		port  uint16
		err   error
		open  uint16
		pause time.Duration
	}
	const s = time.Second
	silence, refusal := errors.New("no answer"), probe.ErrRefused
	for name, tt := range map[string]struct {
		held    uint16
		left    time.Duration
		replies []reply
	}{
		"renewed early, also with another number": {replies: []reply{{1, nil, 1, 24 * s}, {1, nil, 1, 24 * s}, {2, nil, 2, 24 * s}}},
		"refused at once, and asked ever more slowly": {replies: []reply{
			{1, nil, 1, 24 * s}, {0, refusal, 0, s}, {0, refusal, 0, 2 * s}, {0, silence, 0, 4 * s}, {0, refusal, 0, 8 * s},
			{0, refusal, 0, 16 * s}, {0, refusal, 0, 30 * s}, {0, refusal, 0, 30 * s}, {1, nil, 1, 24 * s}, {0, refusal, 0, s},
		}},
		"outlasts a silence until its end": {replies: []reply{
			{1, nil, 1, 24 * s}, {0, silence, 1, s}, {0, silence, 1, 2 * s}, {0, silence, 1, 4 * s}, {0, silence, 1, 8 * s},
			{0, silence, 1, 16 * s}, {0, silence, 1, 5 * s}, {0, silence, 0, 30 * s},
		}},
		"never lent":                  {replies: []reply{{0, silence, 0, s}}},
		"of an earlier agent":         {held: 7, left: 10 * s, replies: []reply{{0, silence, 7, s}}},
		"of an agent that ended long": {held: 7, left: -time.Hour, replies: []reply{{0, silence, 0, s}}},
	} {
		t.Run(name, func(t *testing.T) {
			now := time.Unix(1e9, 0)
			l := newLease(spec.Mapping{Public: tt.held}, now.Add(tt.left))
			wish := tt.held
			for i, r := range tt.replies {
				l.step(now, now, probe.Lease{Mapping: spec.Mapping{Public: r.port}, Lifetime: time.Minute}, r.err)
				wish = max(wish, r.port)
				assert.Equal(t, r.open, l.port().Public, "reply %d", i)
				assert.Equal(t, r.pause, l.due.Sub(now), "reply %d", i)
				assert.Equal(t, r.open == 0, l.why != nil, "reply %d", i)
				assert.Equal(t, wish, l.held.Public, "the port to ask for after reply %d", i)
				now = l.due
			}
		})
	}
}

func TestLeaseCountsFromItsRequest(t *testing.T) {
	asked := time.Unix(1e9, 0)
	l := newLease(spec.Mapping{}, time.Time{})
	l.step(asked, asked.Add(7*time.Second), probe.Lease{Mapping: spec.Mapping{Public: 1}, Lifetime: time.Minute}, nil)
	assert.Equal(t, asked.Add(time.Minute), l.ends)
}
