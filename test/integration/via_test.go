package integration

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/gateway/via"
	"github.com/keybridge-cni/keybridge/test/lab"
)

const asTorrents = "KEYBRIDGE_SECRET=profile:torrents"

// viaProvider returns the keys of a gateway whose profile torrents leaves through the secret provider.
func viaProvider(l *lab.Lab) JSON {
	return JSON{
		"secretsDir": l.Path("secrets", "default"), "clusters": JSON{"prod": JSON{}},
		"profiles": JSON{"torrents": JSON{"via": "provider", "admit": []string{"prod/*/*"}}, "open": JSON{}},
	}
}

// startWithTunnels also has the hubs removed when the test ends.
func startWithTunnels(l *lab.Lab, g *lab.TicketGateway) {
	g.Start()
	l.Cleanup(func() {
		_ = g.Process.Process.Kill()
		_ = g.Process.Wait()
		g.Ctl(0, "down")
		assert.Empty(l, hubsOf(l, g))
		assert.Nil(l, g.Link(via.LinkOf("kbgw0", "provider")))
	})
}

func hubsOf(l *lab.Lab, g *lab.TicketGateway) (hubs []*lab.Host) {
	paths, _ := filepath.Glob(g.Config["stateDir"].(string) + "/via/_hub/*/netns")
	for _, path := range paths {
		hubs = append(hubs, lab.HostAt(l, path))
	}
	return hubs
}

func awaitServing(l *lab.Lab, g *lab.TicketGateway) {
	l.Eventually("the gateway serves", func() bool { return g.Get(gatewayPages+"/readyz") == "ok\n" })
}

func TestTunnelsLeaveThroughAProvider(t *testing.T) {
	l := newLab(t)
	const providerDNS = "10.77.53.1"
	spare := l.NewGateway()
	first, second := l.Gateway.NewClient(), spare.NewClient()
	first.Extra = "DNS = " + providerDNS
	l.Gateway.Configure("lo", providerDNS+"/32")
	l.Gateway.NameServer(providerDNS, 53)
	l.StoreServers("provider", first, second)
	g := l.NewTicketGateway(viaProvider(l), JSON{"dns": []string{lab.Inside4}})
	network := l.Network(l.NodeTicket(g.ClusterTicket("prod-2027")), lab.Listed(g))
	startWithTunnels(l, g)
	awaitServing(l, g)
	l.Store("vpn", g.Ticket("open"))
	direct := network.Attach(vpn)
	var workloads []*lab.Workload
	for range envInt(t, "KEYBRIDGE_VIA_WORKLOADS", 3) {
		workloads = append(workloads, network.Attach(asTorrents))
	}
	for _, w := range workloads {
		w.AwaitSeenAs(lab.Inside4, first.Addr4)
		assert.Equal(t, first.Addr6, w.SeenAs(lab.Inside6))
	}
	assert.Equal(t, providerDNS, workloads[0].AnsweredBy(lab.Call{Addr: lab.Inside4}, "example.net."))
	assert.Equal(t, g.Own4, direct.SeenAs(lab.Inside4))
	assert.Contains(t, g.Get(gatewayPages+"/metrics"), `keybridge_gateway_via_up{via="provider"} 1`)
	assert.NotContains(t, g.Log(), "msg=restored")

	l.Gateway.Stop()
	for _, w := range workloads {
		w.AwaitSeenAs(lab.Inside4, spare.Endpoint)
	}
	require.NoError(t, os.RemoveAll(l.Path("secrets", "default", "provider")))
	l.Eventually("the tunnel is cut", func() bool { return strings.Contains(g.Log(), "its secret has been deleted") })
	workloads[0].RequireBlocked(lab.Call{Addr: lab.Inside4}, l.Internet, func() { direct.SeenAs(lab.Inside4) })
	assert.Zero(t, l.InClear())
}

func TestTunnelsNeverLeaveTheirGatewayInClear(t *testing.T) {
	l := newLab(t)
	account := l.Gateway.NewClient()
	l.Store("provider", account.File())
	g := l.NewTicketGateway(viaProvider(l))
	network := l.Network(l.NodeTicket(g.ClusterTicket("prod-2027")), lab.Listed(g))
	startWithTunnels(l, g)
	awaitServing(l, g)
	startAgent(l, "--interval", "1000h")
	l.Store("vpn", g.Ticket("open"))
	w, direct := network.Attach(asTorrents), network.Attach(vpn)
	inClear := l.Internet.Count(nftables.ChainHookPrerouting, map[nftables.TableFamily][]expr.Any{
		nftables.TableFamilyIPv4: append(lab.ComesBy(g.Uplink()), lab.To(lab.Inside4)...),
	})
	w.Trickle(lab.Inside4, lab.Port)
	defer w.Flood(lab.Inside4, "")()
	hub := func() *lab.Host { return hubsOf(l, g)[0] }
	for i, fault := range []func(){
		func() { l.KillTunnel(hub()) },
		func() { hub().FlushFirewall() },
		func() { hub().Destroy() },
		func() { g.DeleteLink(via.LinkOf("kbgw0", "provider")) },
		g.FlushFirewall,
		func() {
			g.Stop(syscall.SIGKILL)
			g.DeleteLink(via.LinkOf("kbgw0", "provider"))
			w.Attempt(lab.Call{Addr: lab.Inside4})
			g.FlushFirewall()
			w.Attempt(lab.Call{Addr: lab.Inside4})
			g.Start()
		},
	} {
		w.AwaitSeenAs(lab.Inside4, account.Addr4)
		fault()
		w.AwaitSeenAs(lab.Inside4, account.Addr4)
		require.Zero(t, inClear.Packets(), "after fault %d", i)
	}
	direct.AwaitSeenAs(lab.Inside4, g.Own4)
	assert.NotZero(t, inClear.Packets(), "the control")
}

func TestTunnelOfAProviderMovesWithTheActiveReplica(t *testing.T) {
	l := newLab(t)
	account := l.Gateway.NewClient()
	l.Store("provider", account.File())
	r := l.NewReplicas(viaProvider(l))
	network := l.Network(l.NodeTicket(r.A.ClusterTicket("prod-2027")))
	r.B.Config["clusters"] = r.A.Config["clusters"]
	startWithTunnels(l, r.A)
	startWithTunnels(l, r.B)
	r.MoveTo(r.A)
	awaitServing(l, r.A)
	startAgent(l, "--interval", "1000h")
	w := network.Attach(asTorrents)
	w.AwaitSeenAs(lab.Inside4, account.Addr4)
	assert.Empty(t, hubsOf(l, r.B))

	r.MoveTo(r.B)
	l.Eventually("the first has let go", func() bool { return len(hubsOf(l, r.A)) == 0 })
	w.AwaitSeenAs(lab.Inside4, account.Addr4)
	assert.Len(t, r.B.List().Leases, 1)
}
