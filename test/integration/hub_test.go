package integration

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file tests what a hub does for its members while they run, and what it keeps from them.

// forged returns a frame that a member with NET_RAW sends into its link.
func forged(source, addr string) lab.Frame {
	at := func(addr string) netip.AddrPort { return netip.AddrPortFrom(netip.MustParseAddr(addr), 4000) }
	return lab.Frame{Link: "wg0", NextHop: datapath.MemberMAC, From: at(source), To: at(addr)}
}

func TestTunnelKeepsItsMembersApart(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network(allowAll)
	w, other := network.Attach(vpn, share), network.Attach(vpn, share, "KEYBRIDGE_INBOUND=7/tcp,7/udp")
	hub := l.Hub()
	for family, addr := range protected {
		own, its := linkAddress(w, addr), linkAddress(other, addr)
		tunnelAddr := []string{client.Addr4, client.Addr6}[family]
		other.Serve(its, lab.Port)
		control := func() { w.SeenAs(addr); requireReached(l, tunnelAddr, lab.Port, its) }
		control()
		for _, network := range []string{"tcp", "udp"} {
			w.RequireBlocked(lab.Call{Network: network, Addr: its}, other.Host, control)
			w.RequireBlocked(lab.Call{Network: network, Addr: tunnelAddr}, other.Host, control)
			w.RequireBlocked(lab.Call{Network: network, Addr: tunnelAddr}, hub, control)
			w.RequireBlocked(lab.Call{Network: network, Addr: spec.AddressesOf(spec.HubNumber)[family].String()}, hub, control)
		}

		arrivals := l.Internet.Arrivals()
		for _, source := range []string{its, tunnelAddr, resolvers[family]} {
			w.SendFrame(forged(source, addr))
			control()
			assert.Zero(t, arrivals.Packets(), "sent as %s", source)
		}
		w.SendFrame(forged(own, addr))
		l.Eventually("a frame with its own address arrives", func() bool { return arrivals.Packets() == 1 })

		// The provider addresses a member that has opened no port.
		w.Serve(own, lab.Port)
		client.Attract(netip.PrefixFrom(netip.MustParseAddr(own), netip.MustParseAddr(own).BitLen()).String())
		l.Gateway.RequireBlocked(lab.Call{Addr: own}, w.Host, control)
	}
	assert.Zero(t, l.InClear())
}

// requireReached has the provider call a port of the tunnel's, which must lead to the server at that address.
func requireReached(l *lab.Lab, addr string, port uint16, server string) {
	l.Helper()
	for _, network := range []string{"tcp", "udp"} {
		answer, err := l.Gateway.Ask(lab.Call{Network: network, Addr: addr, Port: port})
		require.NoError(l, err)
		require.Equal(l, server, answer.Server)
	}
}

func TestTunnelOfAHubFailsClosedAndIsRebuilt(t *testing.T) {
	faults := map[string]func(*lab.Lab){
		"link":      func(l *lab.Lab) { l.Hub().DeleteLink("wg0") },
		"engine":    func(l *lab.Lab) { l.KillTunnel(l.Hub()) },
		"table":     func(l *lab.Lab) { l.Hub().FlushFirewall() },
		"all of it": func(l *lab.Lab) { l.Hub().FlushFirewall(); l.KillTunnel(l.Hub()) },
		"namespace": func(l *lab.Lab) { l.Hub().Destroy() },
		"uplink":    func(l *lab.Lab) { l.Hub().DeleteLink("eth0") },
	}
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client, network := l.Secret("vpn", split), l.Network(allowAll)
			members := []*lab.Workload{network.Attach(vpn, share), network.Attach(vpn, share)}
			w := members[0]
			own := [2]string{linkAddress(w, lab.Inside4), linkAddress(w, lab.Inside6)}
			for _, addr := range protected {
				w.SeenAs(addr)
			}
			fault(l)
			for family, addr := range protected {
				w.Attempt(lab.Call{Addr: addr})
				w.Attempt(lab.Call{Network: "udp", Addr: addr})
				if w.Link("wg0") != nil {
					w.SendFrame(forged(own[family], resolvers[family])) // The tunnel has no route to that.
				}
			}
			assert.NotEmpty(t, reportOf(l, w).Flags)
			assert.Zero(t, l.InClear())
			require.Equal(t, lab.Node4, w.SeenAs(lab.Outside4))
			assert.Positive(t, l.InClear(), "the control")

			startAgent(l, "--interval", "1000h")
			for _, w := range members {
				w.AwaitSeenAs(lab.Inside4, client.Addr4)
				w.AwaitSeenAs(lab.Inside6, client.Addr6)
				awaitFlags(l, w)
			}
			// The agent also mends it while it watches.
			w.Trickle(lab.Inside4, lab.Port)
			time.Sleep(time.Second) // By then nothing that the first repair has set off is due.
			fault(l)
			l.Eventually("the hub is whole again", func() bool { return len(l.Hubs()) == 1 && len(reportOf(l, w).Flags) == 0 })
			for _, w := range members {
				w.AwaitSeenAs(lab.Inside4, client.Addr4)
			}
			assert.Equal(t, own[0], linkAddress(w, lab.Inside4))
			assert.Zero(t, l.InClear())
		})
	}
}

func TestTunnelOfAHubFailsOverForAllMembers(t *testing.T) {
	l := newLab(t)
	first, second := l.NewGateway(), l.NewGateway()
	accounts := accountsAt(first, second)
	accounts[0].Extra, accounts[1].Extra = "DNS = "+lab.Inside4, "MTU = 1300\nDNS = "+lab.Gateway4
	l.StoreServers("vpn", accounts...)
	_, get := startAgent(l, "--interval", "1000h")
	network := l.Network(allowAll)
	busy, idle := network.Attach(vpn, share), network.Attach(vpn, share, "KEYBRIDGE_STATUS=8099")
	status := func(want string) {
		t.Helper()
		l.Eventually("the status is "+want, func() bool { return strings.Contains(idle.Get("http://127.0.0.1:8099/healthz"), want) })
	}
	index := idle.Link("wg0").Attrs().Index
	require.Equal(t, first.Endpoint, busy.SeenAs(lab.Inside4))
	status("ok")
	busy.Trickle(lab.Inside4, lab.Port)

	first.Stop()
	second.Stop()
	awaitFlags(l, idle, "unanswered")
	status("unanswered")
	assert.Len(t, regexp.MustCompile(`keybridge_tunnel_answering.* 0\n`).FindAllString(get("/metrics"), -1), 3)
	assert.Regexp(t, `(?s)unanswered.*leaves the node`, l.Ctl(1, "show", idle.ContainerID))
	assert.Contains(t, l.Ctl(1, "doctor"), idle.ContainerID+":eth0: its server does not answer")

	second.Start()
	for _, w := range []*lab.Workload{busy, idle} {
		w.AwaitSeenAs(lab.Inside4, second.Endpoint)
		awaitFlags(l, w)
		l.Eventually("the member has the new MTU", func() bool { return w.Link("wg0").Attrs().MTU == 1300 })
		answer, err := w.Ask(lab.Call{Network: "udp", Addr: lab.Inside4, Port: 53})
		require.NoError(t, err)
		assert.Equal(t, lab.Gateway4, answer.Server, "a query to the resolver that the workload was given")
		assert.Equal(t, "001.conf", serverOf(l, w))
	}
	status("ok")
	assert.Equal(t, index, idle.Link("wg0").Attrs().Index)
	assert.Zero(t, l.InClear())
}

func TestTunnelOfAHubFollowsItsSecretForAllMembers(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn", split), l.Network(allowAll)
	startAgent(l, "--interval", "1000h")
	members := []*lab.Workload{network.Attach(vpn, share), network.Attach(vpn, share)}
	w := members[0]
	advances := download(l, w)
	advances()
	client.Rekey()
	client.AllowedIPs = lab.FullTunnel
	path := l.Store("vpn", client.File())
	for _, w := range members {
		w.AwaitSeenAs(lab.Outside4, client.Addr4)
	}
	advances()

	// Running members keep what the file gives up, and each lets go of it alone.
	split(client)
	l.InClear()
	l.Store("vpn", client.File())
	for _, w := range members {
		awaitFlags(l, w, "narrowed")
		l.RequireUnreached(w.Host, lab.Call{Addr: lab.Outside4})
	}
	assert.Equal(t, lab.Node4, network.Attach(vpn, share).SeenAs(lab.Outside4))
	l.Ctl(0, "sync", "--allow-narrower", members[1].ContainerID)
	assert.Equal(t, lab.Node4, members[1].SeenAs(lab.Outside4))
	l.Ctl(0, "sync")
	l.InClear()
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Outside4})

	require.NoError(t, os.Remove(path))
	awaitFlags(l, members[1], "cut")
	l.RequireUnreached(members[1].Host, lab.Call{Addr: lab.Inside4})
	l.Store("vpn", client.File())
	for _, w := range members {
		w.AwaitSeenAs(lab.Inside4, client.Addr4)
	}
	awaitFlags(l, members[1])
}

func TestMembersGetAProbedMTU(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	l.BlackHole(1400)
	w := l.Network(allowAll).Attach(vpn, share)
	require.Equal(t, 1420, w.Link("wg0").Attrs().MTU)
	startAgent(l, "--interval", "1000h")
	l.Eventually("the member has the hub's MTU", func() bool { return w.Link("wg0").Attrs().MTU < 1400 })
	conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer conn.Close()
	lab.RequireEcho(t, conn, 100_000)
}

func TestTunnelOfAHubForwardsItsPortToOneMember(t *testing.T) {
	l := newLab(t)
	gateway := startPortGateway(l, l.Gateway, 41234)
	client, network := l.Secret("vpn", withDNS), l.Network(allowAll)
	startAgent(l, "--interval", "1000h")
	bystander := network.Attach(vpn, share, "KEYBRIDGE_INBOUND=8000-8010/tcp")
	start := func(port uint16) (*lab.Workload, string) {
		w := network.Attach(vpn, share, "KEYBRIDGE_FORWARD=natpmp", "KEYBRIDGE_STATUS=8099")
		l.Eventually("the member knows its port", func() bool {
			return strings.Contains(w.Get("http://127.0.0.1:8099/v1/portforward"), fmt.Sprint(port))
		})
		own := linkAddress(w, lab.Inside4)
		w.Serve(own, 41234)
		w.Serve(own, 41235)
		return w, own
	}
	w, own := start(41234)
	requireReached(l, client.Addr4, 41234, own)
	l.Eventually("list shows the port", func() bool { return *reportOf(l, w).Tunnel.ForwardedPort == 41234 })
	assert.Nil(t, reportOf(l, bystander).Tunnel.ForwardedPort)
	l.Gateway.RequireBlocked(lab.Call{Addr: client.Addr4, Port: 41235}, w.Host, func() { requireReached(l, client.Addr4, 41234, own) })

	for holder, arg := range map[*lab.Workload]string{w: "KEYBRIDGE_FORWARD=natpmp:6881", bystander: "KEYBRIDGE_INBOUND=8010/tcp"} {
		_, err := network.Add(l.Workload(vpn, share, arg))
		lab.RequireCode(t, err, 100, holder.ContainerID, "one member only")
	}

	// A caller that keeps sending through the restart reaches the new member.
	l.Gateway.Trickle(client.Addr4, 41234)
	toPort := map[nftables.TableFamily][]expr.Any{nftables.TableFamilyIPv4: lab.From(lab.Gateway4)}
	reached := w.Count(nftables.ChainHookInput, toPort)
	l.Eventually("the caller reaches the member", func() bool { return reached.Packets() > 0 })
	require.NoError(t, network.Del(w))
	w, own = start(41234)
	reached = w.Count(nftables.ChainHookInput, toPort)
	l.Eventually("the caller reaches the new member", func() bool { return reached.Packets() > 0 })
	requireReached(l, client.Addr4, 41234, own)

	gateway.port.Store(41235)
	l.Eventually("the port changes", func() bool { return *reportOf(l, w).Tunnel.ForwardedPort == 41235 })
	requireReached(l, client.Addr4, 41235, own)
	gateway.result.Store(2)
	awaitFlags(l, w, reconcile.FlagNoPort)
	assert.Empty(t, reportOf(l, bystander).Flags)
}

func TestMemberHasItsOwnZones(t *testing.T) {
	l := newZonesLabWith(t, []string{share})
	plain := l.Network(allowAll).Attach(vpn, share)
	for _, network := range []string{"udp", "tcp"} {
		call := lab.Call{Network: network, Addr: cluster}
		assert.Equal(t, cluster, l.w.AnsweredBy(call, "inside.cluster.local."))
		assert.Equal(t, provider4, l.w.AnsweredBy(call, "outside.example.net."))
		assert.Equal(t, provider4, plain.AnsweredBy(call, "another.cluster.local."))
	}
	assert.Len(t, l.Forwarders(), 1)
}

func TestHubReachesAnEndpointOverIPv6(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", endpointAt(lab.Endpoint6))
	l.Node.Sysctl("ipv6/conf/all/forwarding", "1")
	assert.Equal(t, client.Addr4, l.Network(allowAll).Attach(vpn, share, "KEYBRIDGE_WAIT=20s").SeenAs(lab.Inside4))
}
