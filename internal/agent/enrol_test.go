package agent

import (
	"net/netip"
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
		assert.False(t, g.beginsTerm(""), "a gateway without terms")
		assert.True(t, g.beginsTerm("a"))
		assert.False(t, g.beginsTerm("b"), "replicas that answer by turns")

		assert.False(t, m.awaitsItsTurn(), "it has enrolled")
		on.enrolWith.Store(new(outageFetch))
		assert.True(t, m.awaitsItsTurn())
		time.Sleep(longestHold)
		assert.False(t, m.awaitsItsTurn(), "a failover must not wait for ever")

		time.Sleep(rallyPause)
		assert.False(t, g.beginsTerm("a"))
		assert.True(t, g.beginsTerm("b"))
	})
}
