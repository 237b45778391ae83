package integration

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestTunnelSkipsDeadServersInOneFailover(t *testing.T) {
	l := newLab(t)
	first, gone, spare := l.NewGateway(), l.NewGateway(), l.NewGateway()
	accounts := accountsAt(first)
	for range 20 {
		accounts = append(accounts, gone.NewClient())
	}
	wrongKey := spare.NewClient()
	wrongKey.Preshared[0]++
	accounts = append(accounts, wrongKey, spare.NewClient())
	gone.Stop()
	probes := gone.Initiations()
	_, get := startAgent(l, "--interval", "1000h")
	w := attachTo(l, accounts, "KEYBRIDGE_FAILOVER=1s")
	w.SeenAs(lab.Inside4)
	w.Trickle(lab.Inside4, lab.Port)
	defer w.Flood(gone.Endpoint, underlay4)()
	first.Stop()
	w.AwaitSeenAs(lab.Inside4, spare.Endpoint)

	awaitFlags(l, w)
	tunnel := reportOf(l, w).Tunnel
	assert.Equal(t, 1, tunnel.Failovers)
	assert.Equal(t, "022.conf", tunnel.Server)
	assert.GreaterOrEqual(t, probes.Packets(), uint64(20))
	why := `000.conf at ` + first.Endpoint + `:51820 has been silent for [\d.]+m?s, and 022.conf has answered in \d`
	assert.Regexp(t, `last failover .*`+why, l.Ctl(0, "show", w.ContainerID))
	assert.Regexp(t, `round trip +\d+ ms`, l.Ctl(0, "show", w.ContainerID))
	assert.Regexp(t, `the tunnel has failed over: `+why, l.Printed())
	assert.Contains(t, get("/metrics"), `keybridge_store_fetches_total{outcome="ok",store="file"} 1`+"\n")
	assert.Zero(t, l.InClear())
}

func TestTunnelStaysThroughAFaultOfTheNode(t *testing.T) {
	l := newLab(t)
	first, spare := l.NewGateway(), l.NewGateway()
	startAgent(l, "--interval", "1000h")
	w := attachTo(l, accountsAt(first, spare), "KEYBRIDGE_FAILOVER=1s")
	conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	w.Trickle(lab.Inside4, lab.Port)

	restore := l.Node.DropForwarded()
	awaitFlags(l, w, "unanswered")
	time.Sleep(5 * time.Second)
	restore()
	awaitFlags(l, w)
	lab.RequireEcho(t, conn, 1000)

	reloadFirewall(l)
	l.Node.ForgetFlows()
	l.Eventually("the rule is back", func() bool { return strings.Contains(l.Printed(), "masquerade") })
	w.AwaitSeenAs(lab.Inside4, first.Endpoint)
	lab.RequireEcho(t, conn, 1000)
	assert.Zero(t, reportOf(l, w).Tunnel.Failovers)
}

func TestTunnelStaysWithFailoverOff(t *testing.T) {
	l := newLab(t)
	first, spare := l.NewGateway(), l.NewGateway()
	probes := spare.Initiations()
	startAgent(l, "--interval", "1000h")
	w := attachTo(l, accountsAt(first, spare), "KEYBRIDGE_FAILOVER=off")
	w.Trickle(lab.Inside4, lab.Port)
	first.Stop()
	awaitFlags(l, w, "unanswered")
	assert.NotContains(t, l.Ctl(0, "sync"), "moved")
	assert.Zero(t, probes.Packets())
	l.Ctl(0, "sync", "--next", w.ContainerID)
	w.AwaitSeenAs(lab.Inside4, spare.Endpoint)
	assert.Positive(t, probes.Packets())

	w.SetArgs("KEYBRIDGE_SECRET={workload}", "KEYBRIDGE_FAILOVER=500ms")
	_, err := l.Network().Add(w)
	require.ErrorContains(t, err, "1s to 10m")
}

func TestTunnelStaysOnceEveryServerFailsItsProbe(t *testing.T) {
	l := newLab(t)
	startAgent(l, "--interval", "1000h")
	w := attachTo(l, accountsAt(l.NewGateway(), l.NewGateway()), "KEYBRIDGE_PROBE="+lab.Inside4+":1", "KEYBRIDGE_FAILOVER=1s")
	l.Eventually("it has tried the other", func() bool { time.Sleep(time.Second); return reportOf(l, w).Tunnel.Failovers == 1 })
	assert.Contains(t, reportOf(l, w).Tunnel.LastFailover.Why, "has failed the probe")
	awaitFlags(l, w, "unanswered")
	time.Sleep(10 * time.Second)
	assert.Equal(t, 1, reportOf(l, w).Tunnel.Failovers)
}

func TestTunnelTriesNoKeyThatAnotherHoldsThere(t *testing.T) {
	l := newLab(t)
	first, taken, free := l.NewGateway(), l.NewGateway(), l.NewGateway()
	startAgent(l, "--interval", "1000h")
	// One key is the other workload's alone, and both have one that is good at every server.
	held, everywhere := taken.NewClient(), first.NewClient()
	atTaken := everywhere.At(taken)
	holders := []*lab.Workload{attachTo(l, []*lab.Client{held}), attachTo(l, []*lab.Client{atTaken})}
	w := attachTo(l, []*lab.Client{everywhere}, "KEYBRIDGE_FAILOVER=1s")
	require.NoError(t, os.Remove(l.Path("secrets", "default", w.ContainerID+".conf")))
	l.StoreServers(w.ContainerID, everywhere, held, atTaken, free.NewClient())
	l.Ctl(0, "sync")
	for _, holder := range holders {
		holder.SeenAs(lab.Inside4)
		awaitLastHandshake(l, holder)
	}
	probes := taken.Initiations()
	w.Trickle(lab.Inside4, lab.Port)
	first.Stop()
	w.AwaitSeenAs(lab.Inside4, free.Endpoint)
	assert.Zero(t, probes.Packets())
}

func TestTunnelReplicasFailOverToKeysOfTheirOwn(t *testing.T) {
	l := newLab(t)
	first, spare := l.NewGateway(), l.NewGateway()
	startAgent(l, "--interval", "1000h")
	l.StoreServers("vpn", accountsAt(first, first, first, spare, spare, spare)...)
	var replicas []*lab.Workload
	for range 3 {
		w := l.Network().Attach(vpn, "KEYBRIDGE_FAILOVER=1s")
		w.Trickle(lab.Inside4, lab.Port)
		replicas = append(replicas, w)
	}
	first.Stop()
	servers := map[string]bool{}
	for _, w := range replicas {
		w.AwaitSeenAs(lab.Inside4, spare.Endpoint)
		servers[reportOf(l, w).Tunnel.Server] = true
	}
	assert.Len(t, servers, 3)
}

func TestDistantServerUnderLoadPassesItsHandshakeProbe(t *testing.T) {
	for _, roundTrip := range []time.Duration{400 * time.Millisecond, 900 * time.Millisecond} {
		t.Run(roundTrip.String(), func(t *testing.T) {
			l := newLab(t)
			first, distant := l.NewGateway(), l.NewGateway()
			accounts := accountsAt(first, distant)
			relay := l.Relay(lab.GatewayPort, distant, roundTrip)
			relay.DemandCookies(distant)
			accounts[1].Endpoint = relay.Endpoint
			startAgent(l, "--interval", "1000h")
			w := attachTo(l, accounts, "KEYBRIDGE_FAILOVER=1s")
			w.SeenAs(lab.Inside4)
			w.Trickle(lab.Inside4, lab.Port)
			first.Stop()
			l.Eventually("the tunnel has moved", func() bool { return strings.Contains(l.Printed(), "001.conf has answered in") })
		})
	}
}
