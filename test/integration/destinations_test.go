package integration

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// The tests with a real resolver behind the gateway are in test/e2e.

const (
	partnerName = "api.partner.example"
	// ownResolver4 and ownResolver6 are the workload's, and tunnelResolver is the gateway's.
	ownResolver4, ownResolver6, tunnelResolver = "203.0.113.153", "2001:db8:6::53", "203.0.113.53"
)

// byName has a gateway whose profile billing reaches [partnerName] on the lab's port.
type byName struct {
	*lab.TicketGateway
	billing JSON
	// own knows the name too, as a public resolver would.
	own, gateways *lab.NameServer
}

func newByName(l *lab.Lab, more ...JSON) byName {
	l.Internet.Configure("lo", ownResolver4+"/32", ownResolver6+"/128", tunnelResolver+"/32")
	b := byName{own: l.Internet.NameServer(ownResolver4, 53), gateways: l.Internet.NameServer(tunnelResolver, 53)}
	l.Internet.NameServer(ownResolver6, 53)
	b.own.Know(partnerName, lab.Inside4)
	b.gateways.Know(partnerName, lab.Inside4)
	b.TicketGateway = l.NewTicketGateway(append(more, JSON{"resolvers": []string{tunnelResolver}, "nameSubnets": []string{"100.80.0.0/16"}})...)
	b.billing = JSON{"source": []string{b.Source4, b.Source6}, "destinations": []string{fmt.Sprint(partnerName, ":", lab.Port)}, "logConnections": true}
	b.Config["profiles"] = JSON{"billing": b.billing}
	l.Store("vpn", b.Start().Ticket("billing"))
	return b
}

func TestTunnelReachesAName(t *testing.T) {
	for name, tt := range map[string]struct {
		gateway JSON
		args    []string
		// others is who answers for the names that the gateway does not list.
		others map[string]string
	}{
		"its own resolver":      {others: map[string]string{ownResolver4: ownResolver4, ownResolver6: ownResolver6}},
		"the gateway's":         {gateway: JSON{"dns": []string{tunnelResolver}}, others: map[string]string{ownResolver4: tunnelResolver}},
		"dns is keep":           {JSON{"dns": []string{tunnelResolver}}, []string{"KEYBRIDGE_DNS=keep"}, map[string]string{ownResolver4: ownResolver4}},
		"a member":              {args: []string{"KEYBRIDGE_SHARE=true"}, others: map[string]string{ownResolver4: ownResolver4}},
		"its range is bypassed": {args: []string{"KEYBRIDGE_BYPASS=100.64.0.0/10"}, others: map[string]string{ownResolver4: ownResolver4}},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			b := newByName(l, tt.gateway)
			w := l.Network(lab.Listed(b.TicketGateway), allowAll).Attach(append(tt.args, vpn)...)
			var listed string
			for resolver, want := range tt.others {
				for _, network := range []string{"udp", "tcp"} {
					at := lab.Call{Network: network, Addr: resolver}
					assert.Equal(t, want, w.AnsweredBy(at, "other.example."), at)
					listed = w.AddressOf(at, "API.Partner.Example", lab.Inside4)
					require.True(t, strings.HasPrefix(listed, "100.80."), listed)
				}
			}
			assert.Equal(t, lab.Answer{Caller: b.Source4, Server: lab.Inside4}, w.AwaitAnswer(lab.Call{Addr: listed}))
			assert.NotContains(t, b.own.Log(), partnerName)
			line := fmt.Sprintf("destination=%s:%d name=%s", lab.Inside4, lab.Port, partnerName)
			l.Eventually("the log has the name", func() bool { return strings.Contains(b.Log(), line) })

			for _, closed := range []lab.Call{{Network: "udp", Addr: listed}, {Addr: listed, Port: lab.Port + 1}} {
				w.RequireBlocked(closed, l.Internet, func() { w.SeenAs(listed) })
			}
		})
	}
}

func TestTunnelIsRefusedAtOnceInTheFamilyThatANameLacks(t *testing.T) {
	l := newLab(t)
	b := newByName(l)
	w := l.Network(lab.Listed(b.TicketGateway)).Attach(vpn)
	listed := w.AddressOf(lab.Call{Addr: ownResolver4}, partnerName, lab.Inside6)
	require.True(t, netip.MustParseAddr(listed).IsPrivate())
	_, err := w.Ask(lab.Call{Addr: listed})
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}

// A look-up that met a conntrack entry of the forwarder's would get the real address, and its connection would leave from the node.
func TestTunnelAlwaysGetsANameFromItsForwarder(t *testing.T) {
	l := newLab(t)
	b := newByName(l)
	w := l.Network(lab.Listed(b.TicketGateway)).Attach(vpn)
	w.Sysctl("ipv4/ip_local_port_range", "40000 40100")
	for range 300 {
		require.Equal(t, ownResolver4, w.AnsweredBy(lab.Call{Addr: ownResolver4}, "other.example."))
		require.Contains(t, w.AddressOf(lab.Call{Addr: ownResolver4}, partnerName, lab.Inside4), "100.80.")
	}
	b.Stop(syscall.SIGKILL)
	assert.Equal(t, ownResolver4, w.AnsweredBy(lab.Call{Addr: ownResolver4}, "other.example."), "with the gateway down")
}

func TestTunnelFollowsItsProfile(t *testing.T) {
	l := newLab(t)
	b := newByName(l)
	b.billing["destinations"] = []string{"192.0.2.200/32"}
	b.WriteConfig()
	l.Eventually("it has reloaded", func() bool { return strings.Contains(b.Log(), "reloaded") })
	startAgent(l, "--interval", "1000h")
	network := l.Network(lab.Listed(b.TicketGateway))
	workloads := []*lab.Workload{network.Attach(vpn), network.Attach(vpn, "KEYBRIDGE_SHARE=true")}
	lookUp := func(w *lab.Workload) string {
		return w.AddressOf(lab.Call{Addr: ownResolver4}, partnerName, lab.Inside4)
	}
	for _, w := range workloads {
		assert.Equal(t, lab.Inside4, lookUp(w))
		l.Eventually("the agent watches it", func() bool { return !strings.Contains(l.Ctl(lab.AnyCode, "list"), "no-agent") })
	}
	assert.Empty(t, l.Forwarders())
	awaitWaitingNode(l, b.TicketGateway)

	b.billing["destinations"] = []string{partnerName, lab.Inside6 + "/128"}
	b.WriteConfig()
	for _, w := range workloads {
		l.Eventually("it has the name", func() bool { return strings.HasPrefix(lookUp(w), "100.80.") })
		w.AwaitSeenAs(lookUp(w), b.Source4)
		w.AwaitSeenAs(lab.Inside6, b.Source6)
	}

	// A name that is taken out stays closed, and does not go back to its real address.
	b.billing["destinations"] = []string{lab.Inside6 + "/128"}
	b.WriteConfig()
	l.Eventually("the node knows", func() bool { return strings.Contains(l.Printed(), "keeps "+partnerName) })
	for _, w := range workloads {
		require.Contains(t, lookUp(w), "100.80.")
		_, err := w.Ask(lab.Call{Addr: lookUp(w), Timeout: lab.Timeout / 100})
		require.Error(t, err)
	}
	l.Ctl(0, "sync", "--allow-narrower")
	assert.Equal(t, lab.Inside4, lookUp(workloads[0]))
}

func awaitWaitingNode(l *lab.Lab, g *lab.TicketGateway) {
	l.Eventually("the agent waits for a change", func() bool {
		return strings.Contains(g.Get(gatewayPages+"/metrics"), "keybridge_gateway_waiting_nodes 1")
	})
}

func TestDestinationsHavePortsAndExceptions(t *testing.T) {
	l := newLab(t)
	const closed = "203.0.113.77"
	l.Internet.Configure("lo", closed+"/32")
	l.Internet.Serve(closed, lab.Port)
	destinations := []string{"203.0.113.0/24:1-7/udp", "!" + closed + "/32", fmt.Sprint("[2001:db8:5::/64]:", lab.Port)}
	g := l.NewTicketGateway(JSON{"profiles": JSON{"billing": JSON{"destinations": destinations, "otherTraffic": "block"}}}).Start()
	l.Store("vpn", g.Ticket("billing"))
	w := l.Network(lab.Listed(g)).Attach(vpn)
	assert.Equal(t, g.Own4, w.AwaitAnswer(lab.Call{Network: "udp", Addr: lab.Inside4}).Caller)
	assert.Equal(t, g.Own6, w.SeenAs(lab.Inside6))
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4})
	l.RequireUnreached(w.Host, lab.Call{Network: "udp", Addr: lab.Inside6})
	l.RequireUnreached(w.Host, lab.Call{Network: "udp", Addr: closed})
}
