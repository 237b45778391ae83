package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file tests that a tunnel is on the server that its user wants.

func TestTunnelPrefersTheServersThatAreListedFirst(t *testing.T) {
	l := newLab(t)
	gateways := map[string]*lab.Gateway{}
	for _, name := range []string{"at-1", "de-1", "pl-1", "pl-2"} {
		gateways[name] = l.NewGateway()
		l.WriteFile(archive+name+".conf", gateways[name].NewClient().File())
	}
	network := l.Network()
	other := network.Attach(vpn, "KEYBRIDGE_SERVERS=*,!at-*,!us-*")
	assert.Equal(t, gateways["de-1"].Endpoint, other.SeenAs(lab.Inside4))
	assert.Contains(t, l.Printed(), `!us-*\" of servers matches none`)
	require.NoError(t, network.Del(other))

	w := network.Attach(vpn, "KEYBRIDGE_SERVERS=pl-*,de-*", "KEYBRIDGE_ORDER=listed", "KEYBRIDGE_FAILOVER=1s")
	assert.Equal(t, gateways["pl-1"].Endpoint, w.SeenAs(lab.Inside4))
	for _, next := range []string{"pl-2", "de-1", "pl-1", "pl-2"} {
		assert.Contains(t, l.Ctl(0, "sync", "--next", w.ContainerID), "moved to "+next)
	}
	startAgent(l, "--interval", "1000h")
	w.Trickle(lab.Inside4, lab.Port)
	for _, failover := range [][2]string{{"pl-2", "pl-1"}, {"pl-1", "de-1"}} {
		gateways[failover[0]].Stop()
		w.AwaitSeenAs(lab.Inside4, gateways[failover[1]].Endpoint)
	}
}

func TestTunnelMovesOnlyToAServerThatAnswers(t *testing.T) {
	l := newLab(t)
	first, dead, third := l.NewGateway(), l.NewGateway(), l.NewGateway()
	w := attachTo(l, accountsAt(first, dead, third))
	dead.Stop()
	l.Ctl(0, "sync", "--next", w.ContainerID)
	assert.Equal(t, third.Endpoint, w.SeenAs(lab.Inside4))
	first.Stop()
	assert.Contains(t, l.Ctl(1, "sync", "--next", w.ContainerID), "none that answers")
	assert.Equal(t, third.Endpoint, w.SeenAs(lab.Inside4))
}

func TestTunnelLooksForAServerThatLendsAPort(t *testing.T) {
	for _, lastLends := range []bool{true, false} {
		t.Run(fmt.Sprint("the last lends one: ", lastLends), func(t *testing.T) {
			l := newLab(t)
			gateways := []*lab.Gateway{l.NewGateway(), l.NewGateway(), l.NewGateway()}
			for i, g := range gateways {
				if ports := startPortGateway(l, g, 42000); i < 2 || !lastLends {
					ports.result.Store(2)
				}
			}
			startAgent(l, "--interval", "1000h")
			w := attachTo(l, accountsAt(gateways...), "KEYBRIDGE_FORWARD=natpmp@"+lab.Gateway4)
			if lastLends {
				l.Eventually("it has the port", func() bool { return *reportOf(l, w).Tunnel.ForwardedPort == 42000 })
				assert.Equal(t, gateways[2].Endpoint, w.SeenAs(lab.Inside4))
				return
			}
			l.Eventually("it has tried all", func() bool {
				return strings.Contains(l.Ctl(lab.AnyCode, "show", w.ContainerID), "no server that was tried")
			})
			l.Eventually("the first has refused again", func() bool { return strings.Contains(reportOf(l, w).Reasons["no-forwarded-port"], "is off") })
			assert.Equal(t, gateways[0].Endpoint, w.SeenAs(lab.Inside4))
			assert.Equal(t, 3, reportOf(l, w).Tunnel.Failovers)
		})
	}
}
