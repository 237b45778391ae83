package integration

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file tests what a gateway tells its operator.

func awaitLog(l *lab.Lab, g *lab.TicketGateway, pattern string) {
	l.Helper()
	l.Eventually("the gateway has logged "+pattern, func() bool { return regexp.MustCompile(pattern).MatchString(g.Log()) })
}

func metricsOf(g *lab.TicketGateway) string { return g.Get(gatewayPages + "/metrics") }

func TestGatewayThatStandsBySaysSo(t *testing.T) {
	l := newLab(t)
	r := l.NewReplicas()
	ticket := r.Declare("billing-2027")
	r.B.Configure("uplink", r.Endpoint+"/32")
	assert.Contains(t, r.B.Ctl(0, "list"), "not running")
	body, _ := lab.Enrolment(1)
	status, _ := r.B.Start().Request(l.Node, lab.TokenOf(t, ticket), body)
	assert.Equal(t, http.StatusServiceUnavailable, status)
	assert.Contains(t, r.B.Log(), "ticketName=billing-2027 outcome=standby")
	assert.Contains(t, r.B.Ctl(0, "list"), "stands by for billing")

	l.Store("vpn", ticket)
	_, err := l.Network(lab.Listed(r.B)).Add(l.Workload(vpn))
	lab.RequireCode(t, err, 11, "does not have the profile's source")
	assert.Equal(t, 2, strings.Count(r.B.Log(), "outcome=standby"), "the node asks a standby once")
}

func TestTunnelOfARemovedProfileEndsBeforeTheRestart(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	removed, kept := byHand(l, g, "billing", 1), byHand(l, g, "open", 2)
	removed.SeenAs(lab.Inside4)
	g.Config["profiles"] = JSON{"open": JSON{}}
	g.Config["subnets"] = []string{"10.78.0.0/15", "fd78::/64"}
	g.WriteConfig()
	awaitLog(l, g, "msg=reloaded|not reloaded")
	removed.RequireBlocked(lab.Call{Network: "udp", Addr: lab.Inside4}, l.Internet, func() { kept.SeenAs(lab.Inside4) })
	assert.Contains(t, metricsOf(g), "restart_needed 1")
	g.Stop(syscall.SIGTERM)
	assert.Contains(t, metricsOf(g.Start()), "restart_needed 0")
}

func TestReplicasShowWhetherTheirFilesAgree(t *testing.T) {
	l := newLab(t)
	r := l.NewReplicas()
	l.Store("vpn", r.Declare("old"))
	r.Declare("new")
	r.MoveTo(r.A)
	info := func(g *lab.TicketGateway) string {
		return regexp.MustCompile(`keybridge_gateway_info\{.*`).FindString(metricsOf(g))
	}
	require.NotEmpty(t, info(r.A.Start()))
	assert.Equal(t, info(r.A), info(r.B.Start()), "each has a stateDir of its own")
	l.Network(lab.Listed(r.A)).Attach(vpn)
	assert.Regexp(t, `ticket_leases\{profile="billing",ticket="new"\} 0\n.*ticket="old"\} 1`, metricsOf(r.A))

	delete(r.Billing["tickets"].(JSON), "old")
	r.A.WriteConfig()
	l.Eventually("they differ", func() bool { return info(r.A) != info(r.B) })
	r.B.WriteConfig()
	l.Eventually("they agree", func() bool { return info(r.A) == info(r.B) })
}

func TestGatewayKeepsItsIdentity(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway(JSON{"identityFile": l.Path("servers", "installed")})
	l.WriteFile("servers/installed", "")
	first := l.Path("servers", "first")
	g.Ctl(0, "identity", first)
	assert.Contains(t, g.Ctl(1, "identity"), "has an identity already")
	assert.Contains(t, g.Ctl(1, "identity", l.Path("servers", "second")), "has an identity already")
	l.Store("vpn", g.Ticket("--declare", "billing-2027", "billing")) // The identity is not at hand.

	other := l.NewReplicas().A.Config["identityFile"].(string)
	const mismatch = "not the one with the configuration's fingerprint"
	assert.Contains(t, g.Ctl(1, "ticket", "--declare", "other", "--identity", other, "billing"), mismatch)
	require.NoError(t, os.Rename(other, l.Path("servers", "installed")))
	assert.Contains(t, g.Ctl(1, "validate"), mismatch)
	assert.Contains(t, g.Ctl(1, "serve"), mismatch)

	require.NoError(t, os.Rename(first, l.Path("servers", "installed")))
	g.Host.Start(g.Command("serve"))
	l.Eventually("it is healthy", func() bool { return g.Get(gatewayPages+"/healthz") == "ok\n" })
	assert.Equal(t, g.Source4, l.Network(lab.Listed(g)).Attach(vpn).SeenAs(lab.Inside4))
	assert.Contains(t, g.Ctl(1, "identity", l.Path("servers", "installed")), "is left as it is")
}

func TestGatewayServesNoMetricsOnASource(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway(JSON{"metrics": ":9764", "requireSource": true})
	g.Config["profiles"].(JSON)["payroll"] = JSON{"source": []string{"192.0.2.99"}}
	g.Start()
	for _, page := range []string{"/metrics", "/readyz"} {
		assert.Contains(t, l.Internet.Get("http://"+g.Own4+":9764"+page), "payroll", "the control")
		assert.NotContains(t, l.Internet.Get("http://"+g.Source4+":9764"+page), "payroll")
		assert.NotContains(t, l.Internet.Get("http://["+g.Source6+"]:9764"+page), "payroll")
	}
	assert.Equal(t, "ok\n", l.Internet.Get("http://"+g.Source4+":9764/healthz"))
}

func TestTunnelIsRefusedWhatItsProfileForbids(t *testing.T) {
	l := newLab(t)
	destinations := []string{fmt.Sprint(lab.Inside4, "/32:", lab.Port), fmt.Sprint("[", lab.Inside6, "/128]:", lab.Port)}
	g := l.NewTicketGateway(JSON{"profiles": JSON{"billing": JSON{"destinations": destinations, "logConnections": true}}}).Start()
	l.Store("vpn", g.Ticket("billing"))
	w := l.Network(lab.Listed(g)).Attach(vpn, "K8S_POD_NAME=web-7d4b9")
	for addr, refusal := range map[string]error{lab.Inside4: syscall.EHOSTUNREACH, lab.Inside6: syscall.EACCES} {
		w.SeenAs(addr)
		_, err := w.Ask(lab.Call{Addr: addr, Port: 25, Timeout: lab.Timeout / 10})
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
		_, err = w.Ask(lab.Call{Network: "udp", Addr: addr, Timeout: lab.Timeout / 10})
		require.ErrorIs(t, err, refusal)
		w.RequireBlocked(lab.Call{Network: "udp", Addr: addr}, l.Internet, func() { w.SeenAs(addr) })
		awaitLog(l, g, `msg=blocked protocol=tcp destination=\[?`+addr+`\]?:25 .* workload=web-7d4b9 `)
	}

	for port := range uint16(200) {
		w.Attempt(lab.Call{Addr: lab.Inside4, Port: 1000 + port})
	}
	counted := regexp.MustCompile(`blocked_connections_total\{profile="billing"\} 2\d\d\n`)
	l.Eventually("all are counted", func() bool { return counted.MatchString(metricsOf(g)) })
	assert.Less(t, strings.Count(g.Log(), "msg=blocked"), 100)
}

func TestTunnelGatewaySaysWhenItsLogIsIncomplete(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway(JSON{"profiles": JSON{"billing": JSON{"logConnections": true}}}).Start()
	w := byHand(l, g, "billing", 1)
	assert.NotContains(t, g.Log(), "incomplete")
	g.Stop(syscall.SIGKILL)
	if lab.Engine == "userspace" {
		assert.NotContains(t, g.Start().Log(), "incomplete", "its link has ended with it")
		return
	}
	w.SeenAs(lab.Inside4)
	g.Start()
	awaitLog(l, g, `the log of connections is incomplete" from=2\S+ to=2\S+ why="the kernel's link`)
}

func TestTunnelThatOnlyReadsOutlastsATakeover(t *testing.T) {
	for name, args := range map[string][]string{"a tunnel of its own": {vpn}, "a member": {vpn, "KEYBRIDGE_SHARE=true"}} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			r := l.NewReplicas()
			l.Store("vpn", r.Declare("billing"))
			r.MoveTo(r.A)
			r.B.Start()
			startAgent(l, "--interval", "1000h")
			stream := l.Streams(l.Network(lab.Listed(r.A.Start()), allowAll).Attach(args...).Host)[0]
			awaitWaitingNode(l, r.A)

			r.Cut(r.A)
			r.MoveTo(r.B)
			require.NoError(t, lab.Pass(stream.Far, stream.Near, lab.Timeout))
			assert.Zero(t, l.InClear())
		})
	}
}
