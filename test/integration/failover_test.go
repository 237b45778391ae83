package integration

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func named(c *lab.Client) { c.Endpoint = fmt.Sprint(lab.GatewayName, ":", lab.GatewayPort) }

func TestTunnelFailsOver(t *testing.T) {
	l := newLab(t)
	dying, blackholed, forgetful, spare := l.NewGateway(), l.NewGateway(), l.NewGateway(), l.NewGateway()
	agent, _ := startAgent(l, "--interval", "1000h")
	fine := healthyWorkloads(l, spare)

	different := accountsAt(dying, spare)
	different[0].Extra, different[1].Extra = "DNS = "+lab.Inside4, "MTU = 1300\nDNS = "+lab.Gateway4
	forgotten := accountsAt(forgetful, spare)
	moving := map[string]*lab.Workload{
		"a server that dies":        attachTo(l, different),
		"a key that is forgotten":   attachTo(l, forgotten),
		"a server that only greets": attachTo(l, accountsAt(blackholed, spare), "KEYBRIDGE_PROBE="+lab.Inside4+":7"),
	}
	for _, w := range moving {
		require.NotEqual(t, spare.Endpoint, w.SeenAs(lab.Inside4))
		w.Trickle(lab.Inside4, lab.Port)
		defer w.Flood(lab.Outside4, reportOf(l, w).Addresses[0].Addr().String())()
	}
	dying.Stop()
	forgotten[0].Rekey()
	blackholed.Sysctl("ipv4/ip_forward", "0")
	for _, w := range moving {
		w.AwaitSeenAs(lab.Inside4, spare.Endpoint)
		awaitFlags(l, w)
	}
	w := moving["a server that dies"]
	assert.Equal(t, 1300, w.Link("wg0").Attrs().MTU)
	answer, err := w.Ask(lab.Call{Network: "udp", Addr: lab.Inside4, Port: 53})
	require.NoError(t, err)
	assert.Equal(t, lab.Gateway4, answer.Server, "a query to the resolver that the workload was given")

	// The first servers come back, and the tunnels stay where they are.
	dying.Start()
	stopAgent(l, agent)
	_, get := startAgent(l, "--interval", "1000h")
	assert.NotContains(t, l.Ctl(0, "sync"), "moved")
	l.Network(allowAll).MustAdd(w)
	for name, w := range moving {
		require.NoError(t, l.Network().Check(w), name)
		assert.Equal(t, spare.Endpoint, w.SeenAs(lab.Inside4), name)
	}
	assert.Regexp(t, w.ContainerID+` .* 001.conf `, l.Ctl(0, "list"))
	metrics := get("/metrics")
	assert.Len(t, regexp.MustCompile(`keybridge_tunnel_moves_total.* 1\n`).FindAllString(metrics, -1), len(moving))
	assert.Len(t, regexp.MustCompile(`keybridge_tunnel_moves_total.* 0\n`).FindAllString(metrics, -1), len(fine), "a tunnel has moved without need")
	assert.Len(t, regexp.MustCompile(`keybridge_tunnel_answering.* 1\n`).FindAllString(metrics, -1), len(moving)+len(fine))
	assert.Zero(t, l.InClear())
}

func TestTunnelReturnsAfterAllItsServersWereDead(t *testing.T) {
	l := newLab(t)
	first, second := l.NewGateway(), l.NewGateway()
	resolver, accounts := l.Resolver(first.Endpoint), accountsAt(first, second)
	named(accounts[0])
	_, get := startAgent(l, "--interval", "1000h")
	w := attachTo(l, accounts)
	w.Trickle(lab.Inside4, lab.Port)
	w.SeenAs(lab.Inside4)
	first.Stop()
	second.Stop()
	awaitFlags(l, w, "unanswered")
	assert.Zero(t, reportOf(l, w).Tunnel.Failovers)
	assert.Regexp(t, `keybridge_tunnel_answering.* 0\n(?s:.*)keybridge_tunnel_up.* 1\n`, get("/metrics"))
	w.RequireBlocked(lab.Call{Addr: lab.Inside4}, l.Internet, func() { l.Gateway.SeenAs(lab.Inside4) })

	second.Start()
	w.AwaitSeenAs(lab.Inside4, second.Endpoint)
	awaitFlags(l, w)
	assert.Equal(t, 1, reportOf(l, w).Tunnel.Failovers)
	assert.Contains(t, get("/metrics"), `keybridge_store_fetches_total{outcome="ok",store="file"} 1`+"\n", "one for the whole outage")
	assert.LessOrEqual(t, int(resolver.Queries.Load()), 2*8, "one look-up for each search, in two families")
	assert.Zero(t, l.InClear())
}

func TestTunnelWithOneServerHealsItself(t *testing.T) {
	l := newLab(t)
	relay(l, lab.Outside4, lab.Endpoint4)
	l.Resolver(lab.Outside4, lab.Endpoint4)
	startAgent(l, "--interval", "1000h")
	twoAddresses := l.Gateway.NewClient()
	named(twoAddresses)
	byName, behindNAT := attachTo(l, []*lab.Client{twoAddresses}), attachTo(l, accountsAt(l.Gateway))
	for _, w := range []*lab.Workload{byName, behindNAT} {
		w.Trickle(lab.Inside4, lab.Port)
		w.SeenAs(lab.Inside4)
	}
	inUse := reportOf(l, byName).Tunnel.Endpoint.Addr().String()
	l.Node.DropForwarded(lab.From(underlay4), lab.To(inUse))
	var flows []*netlink.ConntrackFlow
	l.Node.Must(func() (err error) {
		flows, err = netlink.ConntrackTableList(netlink.ConntrackTable, netlink.FAMILY_V4)
		return err
	})
	lost := slices.IndexFunc(flows, func(f *netlink.ConntrackFlow) bool { return f.Forward.SrcIP.String() == "10.88.0.3" })
	l.Node.DropForwarded(lab.From("10.88.0.3"), lab.FromPort(flows[lost].Forward.SrcPort))

	byName.AwaitSeenAs(lab.Inside4, twoAddresses.Addr4)
	behindNAT.AwaitSeenAs(lab.Inside4, "10.77.0.3")
	assert.NotEqual(t, inUse, reportOf(l, byName).Tunnel.Endpoint.Addr().String())
	assert.Zero(t, reportOf(l, behindNAT).Tunnel.Failovers)
	assert.NotContains(t, l.Ctl(0, "sync"), "peers", "the address that answers is kept")
	assert.Zero(t, l.InClear())
}

func TestTunnelIsMovedBySync(t *testing.T) {
	l := newLab(t)
	a, b, c := l.NewGateway(), l.NewGateway(), l.NewGateway()
	shared, unrouted := a.NewClient(), a.NewClient()
	endpointAt("2001:db8:2::2")(unrouted)
	l.Node.Sysctl("ipv6/conf/uplink/disable_ipv6", "1")
	w := attachTo(l, []*lab.Client{unrouted, shared, b.NewClient(), shared.At(c)})
	at := func(g *lab.Gateway) { t.Helper(); assert.Equal(t, g.Endpoint, w.SeenAs(lab.Inside4)) }

	assert.Contains(t, l.Ctl(0, "sync"), "moved to 001.conf")
	at(a)
	assert.Contains(t, l.Ctl(0, "sync"), "nothing")
	assert.Contains(t, l.Ctl(0, "sync", "--next", "work"), "moved to 002.conf")
	at(b)
	restore := takeStoreDown(l)
	assert.Contains(t, l.Ctl(1, "sync", "--next", w.ContainerID), "no other server", "no other has this key")
	at(b)
	restore()
	l.Ctl(0, "sync", "--next", w.ContainerID)
	at(c)
	restore = takeStoreDown(l)
	assert.Contains(t, l.Ctl(1, "sync", "--next", w.ContainerID), "moved to 001.conf", "it has the running keys")
	at(a)
	restore()

	// The file in use is half written, then renamed, then removed.
	path := "secrets/default/" + w.ContainerID + "/"
	l.WriteFile(path+"001.conf", shared.File()[:60])
	assert.Contains(t, l.Ctl(1, "sync"), "001.conf")
	at(a)
	require.NoError(t, os.Rename(l.WriteFile(path+"001.conf", shared.File()), l.Path(path+"zz.conf")))
	l.Ctl(0, "sync")
	assert.Equal(t, "zz.conf", reportOf(l, w).Tunnel.Server)
	require.NoError(t, errors.Join(os.Remove(l.Path(path+"zz.conf")), os.Remove(l.Path(path+"000.conf"))))
	l.Ctl(0, "sync")
	at(b)
	assert.Zero(t, reportOf(l, w).Tunnel.Rotations)
	assert.Zero(t, l.InClear())
	l.Ctl(2, "sync", "--next")
	l.Ctl(1, "sync", "nobody")
}

func TestTunnelProtectsWhatAnyOfItsServersDoes(t *testing.T) {
	l := newLab(t)
	accounts := accountsAt(l.Gateway, l.Gateway)
	split(accounts[0])
	w := attachTo(l, accounts)
	blocked := func() {
		w.RequireBlocked(lab.Call{Addr: lab.Outside4}, l.Internet, func() { w.SeenAs(lab.Inside4) })
	}
	blocked()
	path := l.WriteFile("secrets/default/"+w.ContainerID+"/001.conf", "[Interface]\n")
	assert.Contains(t, l.Ctl(0, "sync"), "blocked")
	blocked()
	require.NoError(t, os.Remove(path))
	l.Ctl(0, "sync")
	blocked()
	assert.Contains(t, l.Ctl(0, "sync", "--allow-narrower"), "no longer protects")
	assert.Equal(t, lab.Node4, w.SeenAs(lab.Outside4))
}

func TestTunnelReplicasShareAProvidersFolder(t *testing.T) {
	l := newLab(t)
	var accounts []*lab.Client
	for range 200 {
		accounts = append(accounts, l.Gateway.NewClient())
	}
	l.Resolver(lab.Endpoint4)
	accounts[1].Endpoint = "retired.example.net:51820"
	l.StoreServers("vpn", accounts...)
	l.WriteFile("secrets/default/vpn/000.conf", "client\ndev tun\n")
	l.WriteFile("secrets/default/vpn/README.txt", "Thank you.")
	network := l.Network()
	replicas := []*lab.Workload{l.Workload(vpn), l.Workload(vpn), l.Workload(vpn)}
	require.NoError(t, lab.Each(replicas, func(w *lab.Workload) error { _, err := network.Add(w); return err }))
	seen := func() map[string]bool {
		addrs := map[string]bool{}
		for _, w := range replicas {
			addrs[w.SeenAs(lab.Inside4)] = true
		}
		return addrs
	}
	assert.Len(t, seen(), 3)
	assert.Regexp(t, `000.conf.*passed over: this is an OpenVPN file`, l.Printed())
	l.Ctl(0, "sync", "--next", "workload-1", "workload-2", "workload-3")
	assert.Len(t, seen(), 3)
	assert.NotContains(t, l.Printed(), "the same WireGuard key")
	require.NoError(t, lab.Each(replicas, network.Del))
	l.RequireClean(replicas...)
}
