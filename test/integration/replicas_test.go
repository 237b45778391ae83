package integration

import (
	"net/http"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/test/lab"
)

const gatewayPages = "http://127.0.0.1:9764"

func enrolments(g *lab.TicketGateway, w *lab.Workload) int {
	return len(regexp.MustCompile(`msg=enrolled .* id=`+w.ContainerID+` `).FindAllString(g.Log(), -1))
}

func TestTunnelFollowsItsGatewayToAnotherReplica(t *testing.T) {
	l := newLab(t)
	r := l.NewReplicas()
	r.Billing["logConnections"] = true
	r.A.WriteConfig()
	l.Store("vpn", r.Declare("billing-2027"))
	r.A.Start()
	r.B.Start()
	assert.Contains(t, r.A.Get(gatewayPages+"/readyz"), "lacks the source of billing")
	r.MoveTo(r.A)
	startAgent(l, "--interval", "1000h")
	network := l.Network(lab.Listed(r.A))
	busy, idle := network.Attach(vpn, "K8S_POD_NAME=web-7d4b9"), network.Attach(vpn)
	assert.Equal(t, "ok\n", r.A.Get(gatewayPages+"/readyz"))
	streams := l.Streams(busy.Host, idle.Host)

	// This is all that a partner has.
	seenAs := streams[0].Far.RemoteAddr().String()
	assert.Contains(t, seenAs, r.Source)
	line := `msg=connection protocol=tcp source=` + regexp.QuoteMeta(seenAs) + ` .*ticketName=billing-2027 namespace=default workload=web-7d4b9 id=` + busy.ContainerID
	l.Eventually("the log names the workload", func() bool { return regexp.MustCompile(line).MatchString(r.A.Log()) })

	// The second move comes right after the first.
	for _, active := range []*lab.TicketGateway{r.B, r.A} {
		before := enrolments(active, idle)
		r.MoveTo(active)
		// The far side speaks first, and must not be told that the connection is unknown.
		_, err := streams[1].Far.Write([]byte{1})
		require.NoError(t, err)
		require.NoError(t, lab.Pass(streams[0].Near, streams[0].Far, lab.Timeout))
		l.Eventually("the idle one has enrolled too", func() bool { return enrolments(active, idle) > before })
		assert.Len(t, active.List().Leases, 2)
		require.NoError(t, lab.Pass(streams[1].Near, streams[1].Far, lab.Timeout))
		assert.Equal(t, r.Source, idle.SeenAs(lab.Inside4))
	}
	assert.Zero(t, reportOf(l, busy).Tunnel.Failovers)
	assert.Zero(t, l.InClear())
}

// A replica that returns has its leases but no sessions, so a handshake can succeed before any enrolment has told of the new term.
func TestTunnelFollowsAReplicaThatStillKnowsItsKey(t *testing.T) {
	l := newLab(t)
	r := l.NewReplicas()
	l.Store("vpn", r.Declare("billing-2027"))
	r.A.Start()
	r.MoveTo(r.A)
	startAgent(l, "--interval", "1000h")
	network := l.Network(lab.Listed(r.A))
	busy, idle := network.Attach(vpn), network.Attach(vpn)
	streams := l.Streams(busy.Host, idle.Host)

	admitEnrolments := l.Internet.DropForwarded(lab.To(r.Endpoint), lab.ToTCPPort(lab.GatewayPort))
	r.MoveTo(r.B)
	l.Eventually("it stands by", func() bool { return r.A.Get(gatewayPages+"/readyz") != "ok\n" })
	r.A.List() // It waits for the gateway's lock.
	r.MoveTo(r.A)
	l.Eventually("it serves again", func() bool { return r.A.Get(gatewayPages+"/readyz") == "ok\n" })
	before := enrolments(r.A, idle)
	require.NoError(t, lab.Pass(streams[0].Near, streams[0].Far, lab.Timeout))
	time.Sleep(2 * resolve.EnrolShare) // The enrolment that is under way fails.

	admitEnrolments()
	l.Eventually("the idle one has enrolled", func() bool { return enrolments(r.A, idle) > before })
	require.NoError(t, lab.Pass(streams[1].Far, streams[1].Near, lab.Timeout))
	assert.Zero(t, l.InClear())
}

func TestTunnelStaysOffAGatewayWithoutItsSource(t *testing.T) {
	l := newLab(t)
	active := l.NewTicketGateway().Start()
	standby := l.NewTicketGateway(JSON{"requireSource": true, "profiles": JSON{"billing": JSON{"source": []string{active.Source4}}}}).Start()
	l.WriteFile(archive+"a.conf", active.Ticket("billing"))
	l.Store("standby", standby.Ticket("billing"))
	l.WriteFile(archive+"b.conf", standby.Ticket("billing"))
	network := l.Network(lab.Listed(active, standby))
	_, err := network.Add(l.Workload("KEYBRIDGE_SECRET=standby"))
	lab.RequireCode(t, err, 11, "does not have the profile's source")

	startAgent(l, "--interval", "1000h")
	w := network.Attach(vpn, "KEYBRIDGE_FAILOVER=1s")
	w.Trickle(lab.Inside4, lab.Port)
	active.Stop(syscall.SIGKILL)
	active.Ctl(0, "down")
	l.Eventually("the agent has asked the standby twice", func() bool { return strings.Count(standby.Log(), "outcome=standby") > 2 })
	awaitFlags(l, w, "unanswered")
	active.Start()
	w.AwaitSeenAs(lab.Inside4, active.Source4)
	assert.Zero(t, reportOf(l, w).Tunnel.Failovers)
	assert.Contains(t, standby.Get(gatewayPages+"/metrics"), `keybridge_gateway_serving{profile="billing"} 0`)
}

func TestTunnelEndsWithItsDeclaration(t *testing.T) {
	l := newLab(t)
	r := l.NewReplicas()
	g := r.A
	r.MoveTo(g)
	network := l.Network(lab.Listed(g))
	workloads := map[string]*lab.Workload{}
	for _, name := range []string{"kept", "removed", "expiring"} {
		l.Store(name, r.Declare(name, "--expires", "2099-01-01"))
	}
	g.Start()
	for _, name := range []string{"kept", "removed", "expiring"} {
		workloads[name] = network.Attach("KEYBRIDGE_SECRET=" + name)
		workloads[name].SeenAs(lab.Inside4)
	}
	assert.Contains(t, g.Get(gatewayPages+"/metrics"), `keybridge_gateway_ticket_expiry_timestamp_seconds{profile="billing",ticket="kept"} 4.0709088e+09`)
	assert.Contains(t, g.Ctl(1, "revoke", l.Path("secrets", "default", "kept.conf")), "remove that entry")
	assert.Contains(t, g.Ctl(1, "ticket", "billing"), "--declare")
	ends := func(name, why string) {
		t.Helper()
		g.WriteConfig()
		ended := regexp.MustCompile(`a lease has ended" why="` + why + `.* id=` + workloads[name].ContainerID + ` `)
		l.Eventually(why, func() bool { return ended.MatchString(g.Log()) })
		g.List() // It waits for the gateway's lock.
		workloads[name].RequireBlocked(lab.Call{Network: "udp", Addr: lab.Inside4}, l.Internet, func() { g.SeenAs(lab.Inside4) })
	}

	require.NoError(t, os.Truncate(g.WriteConfig(), 40))
	l.Eventually("a bad file is reported", func() bool { return strings.Contains(g.Get(gatewayPages+"/metrics"), "reload_failed 1") })
	assert.Equal(t, r.Source, workloads["removed"].SeenAs(lab.Inside4))

	tickets := r.Billing["tickets"].(JSON)
	delete(tickets, "removed")
	tickets["expiring"].(JSON)["expires"] = time.Now().Add(3 * time.Second).Format(time.RFC3339)
	ends("removed", "its ticket is no longer declared")
	ends("expiring", "its ticket has expired")
	_, err := network.Add(l.Workload("KEYBRIDGE_SECRET=expiring"))
	lab.RequireCode(t, err, 100, "the ticket has expired")
	assert.Equal(t, r.Source, workloads["kept"].SeenAs(lab.Inside4))

	r.Billing["from"] = []string{"198.51.100.0/24"}
	ends("kept", "its node is outside")
	assert.Zero(t, l.InClear())
}

func TestTunnelGatewayTranslatesOnlyItsPeers(t *testing.T) {
	l := newLab(t)
	r := l.NewReplicas()
	g, stranger := r.A, r.B
	r.MoveTo(g)
	l.Store("vpn", r.Declare("billing"))
	g.Sysctl("ipv4/ip_forward", "1")
	g.Start()
	w := l.Network(lab.Listed(g)).Attach(vpn)
	stranger.Route(lab.Inside4+"/32", g.Own4)
	g.Sysctl("ipv4/conf/all/rp_filter", "0")
	g.Sysctl("ipv4/conf/uplink/rp_filter", "0")
	g.Sysctl("ipv4/conf/all/send_redirects", "0")
	g.Sysctl("ipv4/conf/uplink/send_redirects", "0")
	leased := g.List().Leases[0].Addresses[0].String()
	stranger.Configure("lo", leased+"/32")
	assert.Equal(t, stranger.Own4, stranger.SeenAs(lab.Inside4), "the control")
	stranger.RequireBlocked(lab.Call{Network: "udp", Addr: lab.Inside4, Source: leased}, l.Internet, func() { w.SeenAs(lab.Inside4) })

	// Strict filters pass what is allowed.
	for _, link := range []string{"all", "uplink"} {
		g.Sysctl("ipv4/conf/"+link+"/rp_filter", "1")
	}
	assert.Equal(t, r.Source, w.SeenAs(lab.Inside4))
}

func TestTunnelGatewayForwardsNothingWithoutItsTable(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	w := byHand(l, g, "billing", 1)
	addrs := []string{lab.Inside4, lab.Inside6}
	for _, addr := range addrs {
		w.SeenAs(addr)
	}
	// The link must go on carrying while nothing restores the table.
	release := g.HoldTable()
	for _, addr := range addrs {
		before := g.Received("kbgw0")
		w.RequireBlocked(lab.Call{Network: "udp", Addr: addr}, l.Internet, func() {
			l.Eventually("the link has carried it", func() bool { return g.Received("kbgw0") > before })
			g.SeenAs(addr)
		})
	}
	release()
	w.AwaitSeenAs(lab.Inside4, g.Source4)
	assert.Equal(t, g.Source6, w.SeenAs(lab.Inside6))
}

func TestTunnelOfAProfileThatBlocksOtherTraffic(t *testing.T) {
	l := newLab(t)
	partner := JSON{"destinations": []string{"203.0.113.0/24"}, "otherTraffic": "block"}
	g := l.NewTicketGateway(JSON{"profiles": JSON{"partner": partner}}).Start()
	l.Store("vpn", g.Ticket("partner"))
	w := l.Network(lab.Listed(g)).Attach(vpn)
	assert.Equal(t, g.Own4, w.SeenAs(lab.Outside4))
	partner["destinations"] = []string{"203.0.113.0/25"}
	g.WriteConfig()
	l.Eventually("it has reloaded", func() bool { return strings.Contains(g.Log(), "msg=reloaded") })
	assert.Contains(t, l.Ctl(0, "sync"), "nothing")
	w.RequireBlocked(lab.Call{Addr: lab.Outside4}, l.Internet, func() { w.SeenAs(lab.Inside4) })
	assert.Zero(t, l.InClear())
}

func TestGatewayKeepsNamesAsText(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	body, _ := lab.Enrolment(1, JSON{"workload": JSON{"name": "a\nmsg=forged \x1b[2J", "node": strings.Repeat("n", 700)}})
	status, _ := g.Request(l.Node, lab.TokenOf(t, g.Ticket("open")), body)
	require.Equal(t, http.StatusOK, status)
	assert.Regexp(t, `workload="a\?msg=forged \?\[2J" id="" node=n{128} identity=`, g.Log())
	assert.Contains(t, g.Ctl(0, "list"), "a?msg=forged ?[2J")
}

func TestGatewayIsBackedUpWhileItRuns(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	l.Store("vpn", g.Ticket("billing"))
	network := l.Network(lab.Listed(g))
	w := network.Attach(vpn)
	backup, err := g.Command("backup").Output()
	require.NoError(t, err)
	before := g.List()
	g.Stop(syscall.SIGTERM)
	g.Ctl(0, "down")
	g.Config["stateDir"] = l.Path("servers", "restored")
	l.WriteFile("servers/restored/gateway.db", string(backup))
	assert.Equal(t, before.Leases[0].PublicKey, g.Start().List().Leases[0].PublicKey)
	assert.Equal(t, g.Source4, network.Attach(vpn).SeenAs(lab.Inside4))
	require.NoError(t, network.Del(w))

	// Another identity would make the stored ticket void.
	g.Stop(syscall.SIGTERM)
	g.Config["identityFile"] = l.NewReplicas().A.Config["identityFile"]
	g.WriteConfig()
	assert.Contains(t, g.Ctl(1, "serve"), "would stop working")
}
