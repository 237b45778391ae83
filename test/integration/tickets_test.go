package integration

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file tests the node's side of tickets, and gateway_test.go the gateway's.

// noteKey adds the key that a workload's engine has to those that must not be found anywhere else.
func noteKey(l *lab.Lab, w *lab.Workload) {
	d, err := engineOf(l, w).Device()
	require.NoError(l, err)
	l.Issued(d.PrivateKey)
}

func TestTunnelsShareATicket(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway(JSON{"dns": []string{"10.78.0.1"}})
	path, network := l.Store("vpn", g.Ticket("billing")), l.Network(lab.Listed(g))
	g.Start().Serve("10.78.0.1", 53)

	conflist := l.WriteFile("net.d/lab.conflist", string(network.Bytes))
	assert.Equal(t, "valid\n", l.Ctl(0, "validate", path, conflist))
	assert.Contains(t, l.Ctl(1, "validate", path, l.WriteFile("other.conflist", string(l.Network().Bytes))), "add it to gateways")
	id := g.List().Tickets[0].ID
	assert.Contains(t, l.Ctl(0, "explain", conflist, "--fetch", "--args", vpn), id)
	assert.Contains(t, l.Ctl(0, "doctor", conflist), "accepts connections")
	assert.Empty(t, g.List().Leases, "only ADD enrols")

	replicas := []*lab.Workload{l.Workload(vpn), l.Workload(vpn), l.Workload(vpn, "KEYBRIDGE_WAIT=20s")}
	require.NoError(t, lab.Each(replicas, func(w *lab.Workload) error { _, err := network.Add(w); return err }))
	seen := map[string]bool{}
	for _, w := range replicas {
		assert.Equal(t, []string{g.Source4, g.Source6}, []string{w.SeenAs(lab.Inside4), w.SeenAs(lab.Inside6)})
		answer, err := w.Ask(lab.Call{Network: "udp", Addr: lab.Outside4, Port: 53})
		require.NoError(t, err)
		assert.Equal(t, "10.78.0.1", answer.Server)
		seen[answer.Caller] = true
		require.NoError(t, network.Check(w))
		noteKey(l, w)
	}
	assert.Len(t, seen, 3)
	assert.Contains(t, l.Ctl(0, "list"), "ticket:"+id)

	before := g.List()
	assert.Equal(t, []string{"10.78.0.1"}, network.MustAdd(replicas[0]).DNS.Nameservers)
	assert.Equal(t, 3, strings.Count(l.Ctl(0, "sync"), "nothing"))
	for i, lease := range g.List().Leases {
		assert.Equal(t, before.Leases[i].PublicKey, lease.PublicKey)
	}

	// Another ticket of the profile keeps each address.
	conn, _, err := replicas[0].Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer conn.Close()
	l.Store("vpn", g.Ticket("billing"))
	l.Ctl(0, "sync")
	assert.Contains(t, g.Ctl(0, "revoke", id), "ended 0 leases")
	lab.RequireEcho(t, conn, 1000)

	for profile, want := range map[string][2]string{"open": {g.Own4, g.Own6}, "partner": {g.Own4, lab.Node6}} {
		l.Store(profile, g.Ticket(profile))
		w := network.Attach("KEYBRIDGE_SECRET=" + profile)
		assert.Equal(t, want[0], w.SeenAs(lab.Inside4))
		assert.Zero(t, l.InClear())
		assert.Equal(t, want[1], w.SeenAs(lab.Inside6))
		l.InClear()
		replicas = append(replicas, w)
	}
	metrics := g.Get("http://127.0.0.1:9764/metrics")
	assert.Contains(t, metrics, `keybridge_gateway_leases{profile="billing"} 3`)
	for _, name := range captures(`[ (](keybridge_gateway_\w+)`, l.Shipped("deploy/prometheus/alerts.yaml")) {
		// These have a series only for what this gateway lacks: a ticket that expires, a name, a provider, a connection.
		if !regexp.MustCompile(`expiry|name_stale|via_up|(gateway|unanswered)_connections`).MatchString(name) {
			assert.Contains(t, metrics, "\n"+name, "an alert uses it")
		}
	}
	assert.Equal(t, 5, strings.Count(g.Log(), "msg=enrolled")-strings.Count(g.Log(), "outcome=unchanged")-strings.Count(g.Log(), "outcome=new-key"))

	g.Stop(syscall.SIGTERM)
	assert.Contains(t, l.Ctl(1, "doctor", conflist), "check that keybridge-gateway runs")
	require.NoError(t, lab.Each(replicas, network.Del))
	l.RequireClean(replicas...)
	g.Ctl(0, "down")
	assert.Empty(t, g.Contents())
}

func TestTunnelOfATicketOverIPv6(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway(JSON{"subnets": []string{"fd78::/64"}, "profiles": JSON{"open": JSON{}}})
	g.Config["endpoint"] = fmt.Sprintf("[%s]:%d", g.Own6, lab.GatewayPort)
	l.Store("vpn", g.Start().Ticket("open"))
	w := l.Network(lab.Listed(g)).Attach(vpn)
	assert.Equal(t, g.Own6, w.SeenAs(lab.Inside6))
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4})
}

func TestTunnelOfATicketGetsNewKeys(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway(JSON{"profiles": JSON{"open": JSON{"keyLifetime": "5s"}}}).Start()
	l.Store("vpn", g.Ticket("open"))
	w := l.Network(lab.Listed(g)).Attach(vpn)
	conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer conn.Close()
	first := g.List().Leases[0]
	noteKey(l, w)
	defer w.Flood(lab.Outside4, "10.88.0.2")()

	startAgent(l, "--interval", "1000h")
	l.Eventually("the agent has replaced the key twice", func() bool {
		lab.RequireEcho(t, conn, 1000)
		return strings.Count(g.Log(), "outcome=new-key") >= 2
	})
	l.KillTunnel(w.Host)
	l.Ctl(0, "sync")
	lab.RequireEcho(t, conn, 1000)
	noteKey(l, w)
	leases := g.List().Leases
	require.Len(t, leases, 1)
	assert.Equal(t, first.Addresses, leases[0].Addresses)
	assert.NotEqual(t, first.PublicKey, leases[0].PublicKey)
	assert.GreaterOrEqual(t, reportOf(l, w).Tunnel.Rotations, 2)
	assert.Zero(t, l.InClear())
}

func TestTunnelMovesToAStandbyGateway(t *testing.T) {
	l := newLab(t)
	main, standby := l.NewTicketGateway().Start(), l.NewTicketGateway(JSON{"subnets": []string{"10.79.0.0/24"}, "profiles": JSON{
		"partner": JSON{"destinations": []string{"203.0.113.0/25"}},
	}}).Start()
	l.WriteFile("secrets/default/vpn/a.conf", main.Ticket("billing"))
	network := l.Network(lab.Listed(main, standby))
	w := network.Attach(vpn)
	// On a slow machine, an ADD that had both tickets could give the first up for the standby.
	l.WriteFile("secrets/default/vpn/b.conf", standby.Ticket("partner"))
	l.Ctl(0, "sync")
	startAgent(l, "--interval", "1000h")
	assert.Equal(t, main.Source4, w.SeenAs(lab.Inside4))
	assert.Empty(t, standby.List().Leases)

	w.Trickle(lab.Inside4, lab.Port)
	defer w.Flood(lab.Outside4, "10.88.0.2")()
	main.Stop(syscall.SIGKILL)
	main.Ctl(0, "down")
	w.AwaitSeenAs(lab.Inside4, standby.Own4)
	awaitFlags(l, w)
	assert.NotRegexp(t, "no longer protects|blocked", l.Ctl(0, "sync"))
	// The standby carries less, and what the first has carried stays protected.
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Outside4})
	assert.Equal(t, standby.Own4, network.Attach(vpn).SeenAs(lab.Inside4), "an ADD while the first is away")

	main.Start()
	l.Eventually("it has moved back", func() bool {
		l.Ctl(lab.AnyCode, "sync", "--next", w.ContainerID)
		return reportOf(l, w).Tunnel.Server == "a.conf"
	})
	assert.Equal(t, main.Source4, w.SeenAs(lab.Outside4))
}

func TestTunnelOfARevokedTicketStops(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	path, network := l.Store("vpn", g.Ticket("billing")), l.Network(lab.Listed(g))
	l.Store("other", g.Ticket("billing"))
	w, other := network.Attach(vpn), network.Attach("KEYBRIDGE_SECRET=other")
	w.SeenAs(lab.Inside4)

	assert.Contains(t, g.Ctl(0, "revoke", path), "ended 1 leases")
	w.RequireBlocked(lab.Call{Network: "udp", Addr: lab.Inside4}, l.Internet, func() { other.SeenAs(lab.Inside4) })
	assert.Contains(t, g.Ctl(1, "revoke", path), "there is no ticket")
	_, err := network.Add(l.Workload(vpn))
	lab.RequireCode(t, err, 100, "has been revoked")
	assert.Contains(t, l.Ctl(1, "sync"), "has been revoked")
	assert.Contains(t, reportOf(l, w).Reasons[reconcile.FlagNotEnrolled], "has been revoked")

	l.Store("vpn", g.Ticket("billing"))
	l.Ctl(0, "sync")
	assert.Equal(t, g.Source4, w.SeenAs(lab.Inside4))
	awaitFlags(l, w)

	// The kernel's link carries on without the gateway, and a revocation must reach it too.
	g.Stop(syscall.SIGTERM)
	g.Ctl(0, "revoke", path)
	w.RequireBlocked(lab.Call{Network: "udp", Addr: lab.Inside4}, l.Internet, func() {
		if lab.Engine != "kernel" {
			g.Start()
			l.Ctl(0, "sync", other.ContainerID)
		}
		other.AwaitSeenAs(lab.Inside4, g.Source4)
	})
	assert.Zero(t, l.InClear())
}

func TestTicketRefusals(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway(JSON{"subnets": []string{"10.78.0.0/29"}, "profiles": JSON{
		"open": JSON{}, "one": JSON{"maxPeers": 1}, "elsewhere": JSON{"from": []string{"198.51.100.0/24"}}, "here": JSON{"from": []string{"192.0.2.0/24"}},
	}}).Start()
	impostor, away := l.NewTicketGateway().Start(), l.NewTicketGateway()
	network, ticket := l.Network(lab.Listed(g, impostor, away), JSON{"timeout": "3s"}), g.Ticket("open")
	refused := func(network *lab.Network, text string, code uint, says string) {
		t.Helper()
		l.Store("vpn", text)
		w := l.Workload(vpn)
		_, err := network.Add(w)
		lab.RequireCode(t, err, code, says)
		assert.Empty(t, w.Contents())
	}
	refused(l.Network(), ticket, 100, "add it to gateways")
	refused(network, ticket[:strings.Index(ticket, "Token")+30], 102, "Token: must be 44")
	refused(network, strings.Replace(ticket, g.Own4, impostor.Own4, 1), 100, "its key is not the ticket's")
	assert.NotContains(t, g.Log()+impostor.Log(), "from=", "no request has arrived")
	refused(network, away.Ticket("open"), 11, "no answer in time")
	refused(network, g.Ticket("elsewhere"), 100, "outside the profile's from")
	l.RequireClean()

	for _, profile := range []string{"one", "here", "open", "open", "open"} {
		l.Store("vpn", g.Ticket(profile))
		network.Attach(vpn)
	}
	refused(network, g.Ticket("one"), 100, "has its maxPeers")
	refused(network, ticket, 100, "no address left")
	assert.Equal(t, 3, strings.Count(g.Log(), "msg=refused"))
}

// TestTicketGrantIsCheckedAsAFile needs a fake, since the real gateway sends nothing of the kind.
func TestTicketGrantIsCheckedAsAFile(t *testing.T) {
	l := newLab(t)
	var reply atomic.Value
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if text := reply.Load().(string); text == "redirect" {
			http.Redirect(w, r, "https://"+r.Host+"/elsewhere", http.StatusTemporaryRedirect)
		} else if text == "echo" {
			http.Error(w, "\x1b[2J"+r.Header.Get("Authorization"), http.StatusForbidden)
		} else {
			fmt.Fprint(w, text)
		}
	}))
	const endpoint = lab.Inside4 + ":51820"
	l.Internet.Must(func() (err error) { server.Listener, err = net.Listen("tcp", endpoint); return err })
	server.StartTLS()
	defer server.Close()
	token := l.Gateway.NewClient().Key
	l.Store("vpn", fmt.Sprintf("[Ticket]\nEndpoint = %s\nFingerprint = %s\nToken = %s\n", endpoint, enrol.Fingerprint(server.Certificate()), token))
	good := JSON{"publicKey": token.PublicKey().String(), "addresses": []string{"10.78.0.2/16"}, "allowedIPs": []string{"0.0.0.0/0"}}
	network := l.Network(JSON{"gateways": []string{endpoint}})
	for text, says := range map[string]string{
		"<html>": "cannot be read", "redirect": "answers 307", "echo": `\x1b[2JBearer [REDACTED]`, "{}": "Address: is missing",
		lab.Encode(good, JSON{"addresses": []string{"10.78.0.2/16\nPostUp = id"}}): "cannot be read",
		lab.Encode(good, JSON{"addresses": []string{"127.0.0.1/8"}}):               "cannot be an interface's address",
		lab.Encode(good, JSON{"allowedIPs": []string{}}):                           "no peer has any",
		lab.Encode(good, JSON{"dns": slices.Repeat([]string{"10.78.0.1"}, 33)}):    "the limit is 32",
	} {
		reply.Store(text)
		_, err := network.Add(l.Workload(vpn))
		require.ErrorContains(t, err, says)
	}
	l.RequireClean()
	reply.Store(lab.Encode(good, JSON{"dns": []string{"fe80::1%\n[Peer]"}, "endpoint": "192.0.2.9:1"}))
	assert.Equal(t, endpoint, reportOf(l, network.Attach(vpn)).Tunnel.Endpoint.String())
}
