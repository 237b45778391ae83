package integration

import (
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// A leakLab has one workload, whose interface is there before it gets its tunnel.
type leakLab struct {
	*lab.Lab
	network  *lab.Network
	workload *lab.Workload
	// args give it the tunnel.
	args []string
	// These two are indexed by family: IPv4, then IPv6.
	underlay [2]string
	open     [2][2]net.Conn
}

var (
	protected = [2]string{lab.Inside4, lab.Inside6}
	resolvers = [2]string{lab.Outside4, lab.Outside6}
	endpoints = [2]string{lab.Endpoint4, lab.Endpoint6}
)

// send makes an attempt over TCP and UDP.
func (l *leakLab) send(call lab.Call) {
	for _, call.Network = range []string{"tcp", "udp"} {
		l.workload.Attempt(call)
	}
}

func (l *leakLab) killEngine() { l.KillTunnel(append(l.Hubs(), l.workload.Host)[0]) }

func (l *leakLab) sendPlainly(family int) { l.send(lab.Call{Addr: protected[family]}) }

var leakScenarios = []struct {
	name string
	// before runs before the tunnel is added, and fault after.
	before, fault func(*leakLab)
	attempt       func(l *leakLab, family int)
	// pastRouting marks attempts that no route stops, so that the filter alone must.
	pastRouting bool
}{
	{name: "peer down", fault: func(l *leakLab) { l.Gateway.Stop() }, attempt: (*leakLab).sendPlainly},
	{name: "engine killed", fault: func(l *leakLab) { l.killEngine() }, attempt: (*leakLab).sendPlainly},
	{name: "link deleted", fault: func(l *leakLab) { l.workload.DeleteLink("wg0") }, attempt: (*leakLab).sendPlainly},
	{name: "bound to the address", pastRouting: true, attempt: func(l *leakLab, family int) {
		l.send(lab.Call{Addr: protected[family], Source: l.underlay[family]})
	}},
	{name: "bound to the device", pastRouting: true, attempt: func(l *leakLab, family int) {
		l.send(lab.Call{Addr: protected[family], Device: "eth0", Source: l.underlay[family]})
		l.send(lab.Call{Addr: protected[family], Device: "eth0"})
	}},
	{name: "the tunnel's mark", pastRouting: true, attempt: func(l *leakLab, family int) {
		l.send(lab.Call{Addr: protected[family], Mark: datapath.Mark, Port: lab.GatewayPort})
		l.send(lab.Call{Addr: endpoints[family], Mark: datapath.Mark, Port: 53})
	}},
	{name: "DNS elsewhere", attempt: func(l *leakLab, family int) { l.send(lab.Call{Addr: resolvers[family], Port: 53}) }},
	{name: "DNS elsewhere, bound and with a dead tunnel", pastRouting: true,
		fault: func(l *leakLab) { l.killEngine() },
		attempt: func(l *leakLab, family int) {
			l.send(lab.Call{Addr: resolvers[family], Port: 53})
			l.send(lab.Call{Addr: resolvers[family], Port: 53, Source: l.underlay[family]})
		}},
	{name: "connection open before ADD", pastRouting: true, before: (*leakLab).connect, attempt: func(l *leakLab, family int) {
		// The server speaks first, so that conntrack sees the connection begin from outside.
		for _, end := range l.open[family] {
			_, _ = end.Write([]byte("in clear"))
			time.Sleep(100 * time.Millisecond)
		}
	}},
	{name: "ADD repeated", pastRouting: true, attempt: (*leakLab).sendDuringAdds},
}

func (l *leakLab) connect() {
	for family, addr := range protected {
		var listener net.Listener
		at := net.JoinHostPort(addr, "8000")
		l.Internet.Must(func() (err error) { listener, err = net.Listen("tcp", at); return err })
		l.workload.Must(func() (err error) { l.open[family][1], err = net.Dial("tcp", at); return err })
		server, err := listener.Accept()
		require.NoError(l, err)
		l.open[family][0] = server
		l.Cleanup(func() { _, _, _ = listener.Close(), server.Close(), l.open[family][1].Close() })
	}
}

// sendDuringAdds repeats ADD under a flood: unchanged, with other rules, on another interface, and failing.
func (l *leakLab) sendDuringAdds(family int) {
	stop := l.workload.Flood(protected[family], l.underlay[family])
	defer stop()
	for _, args := range [][]string{{}, {"KEYBRIDGE_INBOUND=all"}, {fmt.Sprint("MAC=02:00:00:00:00:0", family), "IP=" + l.underlay[0] + "," + l.underlay[1]}} {
		l.workload.SetArgs(append(args, l.args...)...)
		l.network.MustAdd(l.workload)
	}
	for _, args := range [][]string{{}, {"KEYBRIDGE_SECRET=absent"}} {
		l.workload.SetArgs(args...)
		_, err := l.network.Add(l.workload)
		require.Error(l, err)
	}
}

func newLeakLab(t *testing.T, allowedIPs, rpFilter string, before func(*leakLab), args ...string) *leakLab {
	t.Helper()
	l := &leakLab{Lab: newLab(t), args: append(args, vpn)}
	client := l.Secret("vpn", withDNS, func(c *lab.Client) { c.AllowedIPs = allowedIPs })
	l.network, l.workload = l.Network(), l.Workload()
	l.workload.Sysctl("ipv4/conf/all/rp_filter", rpFilter)
	for family, ip := range l.network.MustAdd(l.workload).IPs {
		l.underlay[family] = ip.Address.IP.String()
		// A first packet would otherwise wait for its neighbours, and be counted too late.
		l.workload.SeenAs(protected[family])
	}
	if before != nil {
		before(l)
	}
	l.workload.SetArgs(l.args...)
	l.network.MustAdd(l.workload)
	require.Equal(t, client.Addr4, l.workload.SeenAs(lab.Inside4))
	l.InClear()
	return l
}

var tunnelShapes = map[string]string{"full": lab.FullTunnel, "split": lab.SplitTunnel}

func TestTunnelNeverLeaks(t *testing.T) {
	for shape, allowedIPs := range tunnelShapes {
		for strictness, rpFilter := range map[string]string{"strict": "1", "loose": "2"} {
			runLeakScenarios(t, shape+"/"+strictness, allowedIPs, rpFilter)
		}
	}
}

func TestMemberNeverLeaks(t *testing.T) {
	for shape, allowedIPs := range tunnelShapes {
		runLeakScenarios(t, shape, allowedIPs, "2", share)
	}
}

func runLeakScenarios(t *testing.T, name, allowedIPs, rpFilter string, args ...string) {
	for _, s := range leakScenarios {
		t.Run(name+"/"+s.name, func(t *testing.T) {
			l := newLeakLab(t, allowedIPs, rpFilter, s.before, args...)
			if s.fault != nil {
				s.fault(l)
			}
			for family := range protected {
				s.attempt(l, family)
				assert.Zero(t, l.InClear(), "packets to %s", protected[family])
			}
		})
	}
}

// TestTunnelLeaksWithoutTheKillSwitch shows that each attempt above would be seen if it got out.
func TestTunnelLeaksWithoutTheKillSwitch(t *testing.T) {
	for shape, allowedIPs := range tunnelShapes {
		for _, s := range leakScenarios {
			t.Run(shape+"/"+s.name, func(t *testing.T) {
				l := newLeakLab(t, allowedIPs, "2", s.before)
				if s.fault != nil {
					s.fault(l)
				}
				for family, addr := range protected {
					l.Eventually("a packet for "+addr+" leaks", func() bool {
						l.workload.FlushFirewall()
						for _, rule := range l.workload.Rules() {
							if !s.pastRouting {
								l.workload.Must(func() error { return netlink.RuleDel(&rule) })
							}
						}
						s.attempt(l, family)
						return l.InClear() > 0
					})
				}
			})
		}
	}
}

func TestTunnelIsNotReachedFromTheBridge(t *testing.T) {
	l := newLab(t)
	client, network, w := l.Secret("vpn"), l.Network(), l.Workload(vpn, "KEYBRIDGE_INBOUND=all")
	w.Sysctl("ipv4/ip_forward", "1")
	w.Sysctl("ipv4/conf/all/rp_filter", "2")
	underlay := network.MustAdd(w).IPs[0].Address.IP.String()
	w.Serve(client.Addr4, lab.Port)
	w.SeenAs(lab.Gateway4)

	// A neighbour tries the tunnel's address, and then the workload as a router into the tunnel.
	neighbour := network.Attach()
	neighbour.Route("10.77.0.0/16", underlay)
	w.Serve(underlay, lab.Port)
	control := func() { neighbour.SeenAs(underlay); w.SeenAs(lab.Gateway4) }
	neighbour.RequireBlocked(lab.Call{Addr: client.Addr4}, w.Host, control)
	neighbour.RequireBlocked(lab.Call{Addr: lab.Gateway4}, l.Gateway.Host, control)

	// Routes keep that out, but not what comes with the tunnel's own source.
	w.Sysctl("ipv6/conf/all/forwarding", "1")
	neighbour.Configure("lo", client.Addr6+"/128")
	neighbour.Route(lab.Gateway6+"/128", underlay6)
	neighbour.RequireBlocked(lab.Call{Addr: lab.Gateway6, Source: client.Addr6}, l.Gateway.Host, control)
	assert.Zero(t, l.InClear())
}

func TestKeySearchFindsALeak(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	l.Network(JSON{"logFile": l.Path("log")}).Attach(vpn)
	require.FileExists(t, l.Path("cache", "results", "lab-workload-1-eth0"))
	require.Empty(t, l.KeyLeaks())

	planted := l.WriteFile("cache/planted", fmt.Sprintf("%x", client.Preshared[:]))
	assert.Equal(t, []string{planted}, l.KeyLeaks())
	l.WriteFile("cache/planted", "")
}
