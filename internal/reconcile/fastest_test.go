package reconcile

import (
	"context"
	"fmt"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

func numbered(count int) []spec.Server {
	servers := make([]spec.Server, count)
	for i := range servers {
		servers[i] = spec.Server{Name: fmt.Sprintf("%04d", i), Protects: spec.Protection{Protected: []netip.Prefix{spec.AllIPv4}}}
	}
	return servers
}

func TestSpreadReachesEveryServer(t *testing.T) {
	for _, count := range []int{0, 1, 16, 17, 5000} {
		tried := map[string]bool{}
		for round := range count/fastestOf + 1 {
			some := spread(numbered(count), round)
			assert.LessOrEqual(t, len(some), fastestOf)
			for _, server := range some {
				tried[server.Name] = true
			}
		}
		assert.Len(t, tried, count)
	}
}

func TestQuickestGoesByTheRoundTrip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ms = time.Millisecond
		trials := map[string]struct{ lookUp, roundTrip time.Duration }{
			"0000": {0, 40 * ms}, "0001": {100 * ms, 10 * ms}, "0002": {0, time.Hour}, "0003": {0, ms},
		}
		var released []time.Duration
		try := func(ctx context.Context, server spec.Server) *Candidate {
			trial := trials[server.Name]
			select {
			case <-ctx.Done():
				return nil
			case <-time.After(trial.lookUp + trial.roundTrip):
				return &Candidate{RoundTrip: trial.roundTrip, Release: func() { released = append(released, trial.roundTrip) }}
			}
		}
		began := time.Now()
		best := quickest(t.Context(), numbered(4), try, func(find *Candidate) bool { return find.RoundTrip != ms })
		assert.Equal(t, 10*ms, best.RoundTrip)
		assert.Equal(t, []time.Duration{ms, 40 * ms}, released)
		assert.Equal(t, 40*ms+lateStart, time.Since(began))
	})
}

func TestAbridgedKeepsWhatProtectsMore(t *testing.T) {
	servers := numbered(100)
	servers[50].Protects = everything
	servers[60].Ticket.ID = "ticket"
	short := abridged(&spec.Spec{Servers: servers}, "0090")
	assert.Len(t, short.Servers, 1+spareServers+2)
	assert.Equal(t, 100, short.ServerCount())
	for _, name := range []string{"0090", "0006", "0050", "0060"} {
		assert.NotNil(t, short.Server(name), name)
	}
	// A record does not say what its servers protect.
	for i := range short.Servers {
		short.Servers[i].Protects = spec.Protection{}
	}
	assert.Equal(t, short, abridged(short, "0050"))
}
