package agent

import (
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestRallies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &monitor{Agent: new(Agent)}
		on := &trip{gateway: netip.MustParseAddrPort("192.0.2.1:51820")}
		m.trip.Store(on)
		g := m.gatewayAt(on.gateway)
		var rallies, late atomic.Int32
		ralliesAfter := func(terms ...string) int {
			for _, term := range terms {
				g.noteTerm(term, func(isLate bool) {
					rallies.Add(1)
					if isLate {
						late.Add(1)
					}
				})
			}
			synctest.Wait()
			return int(rallies.Swap(0))
		}
		assert.Zero(t, ralliesAfter(""), "a gateway without terms")
		assert.Equal(t, 1, ralliesAfter("a"))
		assert.Zero(t, ralliesAfter("b", "a", "b"), "replicas that answer by turns")

		assert.False(t, m.awaitsItsTurn(), "it has enrolled")
		on.enrolWith.Store(new(outageFetch))
		assert.True(t, m.awaitsItsTurn())
		time.Sleep(longestHold)
		assert.False(t, m.awaitsItsTurn(), "a failover must not wait for ever")

		time.Sleep(rallyPause)
		assert.Equal(t, 1, ralliesAfter(), "those terms get one rally after the pause")

		time.Sleep(rallyPause)
		assert.Zero(t, ralliesAfter("b"))
		assert.Equal(t, 1, ralliesAfter("c"))
		assert.EqualValues(t, 1, late.Load())
	})
}
