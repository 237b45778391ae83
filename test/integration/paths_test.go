package integration

import (
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// upload sends more than fits into the buffers on the way. It asks for no echo: the lab's gateway is a
// stock wireguard-go, which cannot send what does not fit its path.
func upload(l *lab.Lab, w *lab.Workload) {
	l.Helper()
	const size = 8 << 20
	var sink net.Listener
	var conn net.Conn
	l.Internet.Must(func() (err error) { sink, err = net.Listen("tcp", lab.Inside4+":0"); return err })
	defer sink.Close()
	w.Must(func() (err error) {
		conn, err = net.DialTimeout("tcp", sink.Addr().String(), 2*lab.Timeout)
		return err
	})
	defer conn.Close()
	go func() { _, _ = conn.Write(make([]byte, size)) }()
	server, err := sink.Accept()
	require.NoError(l, err)
	defer server.Close()
	// Only a stall fails. An emulated machine may take its time.
	const step = 64 << 10
	for range size / step {
		require.NoError(l, server.SetDeadline(time.Now().Add(lab.Timeout)))
		_, err = io.CopyN(io.Discard, server, step)
		require.NoError(l, err)
	}
}

func narrowUplink(l *lab.Lab, mtu int) {
	l.Node.SetMTU("uplink", mtu)
	l.Internet.SetMTU("node", mtu)
}

func TestTunnelFitsTheRouteToItsEndpoint(t *testing.T) {
	for name, tt := range map[string]struct {
		narrow func(*lab.Lab, *lab.Workload)
		mtu    int
	}{
		"a route's MTU, as under Cilium": {func(_ *lab.Lab, w *lab.Workload) {
			w.Must(func() error { return netlink.RouteReplace(&netlink.Route{Gw: net.ParseIP("10.88.0.1"), MTU: 1450}) })
		}, 1370},
		"another interface, as under Multus": {func(_ *lab.Lab, w *lab.Workload) { w.SetMTU("eth0", 1450) }, 1370},
		"the node's uplink":                  {func(l *lab.Lab, _ *lab.Workload) { narrowUplink(l, 1460) }, 1380},
		"too narrow for IPv6":                {func(l *lab.Lab, _ *lab.Workload) { narrowUplink(l, 1300) }, 1280},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			l.Secret("vpn")
			w := l.Network().Attach()
			tt.narrow(l, w)
			w.IfName = "net1"
			w.SetArgs(vpn)
			l.Network(JSON{"delegate": JSON{"bridge": "kb1", "ipam": JSON{"type": "static", "addresses": []JSON{{"address": "10.89.0.2/24"}}}}}).MustAdd(w)
			assert.Equal(t, tt.mtu, w.Link("wg0").Attrs().MTU)
			upload(l, w)
			assert.NotContains(t, l.Ctl(0, "sync"), "link settings")
		})
	}
}

func TestTunnelCarriesAnMTUThatDoesNotFit(t *testing.T) {
	for name, tt := range map[string]struct {
		bridge, uplink int
		endpoint       string
	}{
		"the underlay": {1450, 1500, lab.Endpoint4}, "the uplink": {1500, 1460, lab.Endpoint4}, "the uplink, over IPv6": {1500, 1460, lab.Endpoint6},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			narrowUplink(l, tt.uplink)
			l.Secret("vpn", endpointAt(tt.endpoint), func(c *lab.Client) { c.Extra = "MTU = 1420" })
			w := l.Network(JSON{"delegate": l.Bridge(JSON{"mtu": tt.bridge})}).Attach(vpn)
			assert.Contains(t, l.Printed(), "the MTU 1420 does not fit")
			upload(l, w)
		})
	}
}

func TestTunnelFlagsAnEndpointWithoutARoute(t *testing.T) {
	for name, ipv4Only := range map[string]func(*lab.Lab) JSON{
		"in the workload": func(l *lab.Lab) JSON {
			return JSON{"delegate": l.Bridge(JSON{"ipam": JSON{"type": "host-local", "dataDir": l.Path("leases"), "subnet": "10.88.0.0/16"}})}
		},
		"on the node": func(l *lab.Lab) JSON {
			l.Node.Sysctl("ipv6/conf/uplink/disable_ipv6", "1")
			return JSON{"masquerade": true}
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			l.Secret("vpn", endpointAt(lab.Endpoint6))
			l.Network(ipv4Only(l)).Attach(vpn)
			assert.Contains(t, l.Printed(), "no route to the tunnel's endpoint")
			assert.Equal(t, []reconcile.Flag{"unanswered"}, list(l, 1)[0].Flags)
		})
	}
}

func TestTunnelGivesOnlyResolversThatItReaches(t *testing.T) {
	l := newLab(t)
	for servers, want := range map[string][]string{"fe80::1, " + lab.Gateway6 + ", " + lab.Gateway4: {lab.Gateway4}, lab.Gateway6: nil} {
		l.Secret("vpn", onlyDNS(servers))
		w := l.Workload(vpn)
		w.Sysctl("ipv6/conf/default/disable_ipv6", "1")
		assert.Equal(t, want, l.Network().MustAdd(w).DNS.Nameservers)
	}
	assert.Equal(t, 1, strings.Count(l.Printed(), "only IPv6 DNS servers"))
}

func TestTunnelPassesOverADeadResolver(t *testing.T) {
	for name, tt := range map[string]struct{ network, dead, live, asked string }{
		// Dial repeats a datagram from one socket, as glibc does.
		"silent":       {"udp", "10.77.9.9", lab.Gateway4, lab.Outside4},
		"silent, IPv6": {"udp", "fd77::999", lab.Gateway6, lab.Outside6},
		"two silent":   {"udp", "10.77.9.9, 10.77.9.7", lab.Gateway4, lab.Outside4},
		"refusing":     {"udp", "10.77.9.8", lab.Gateway4, lab.Outside4},
		"refusing TCP": {"tcp", "10.77.9.8", lab.Gateway4, lab.Outside4},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			l.Gateway.Configure("lo", "10.77.9.8/32")
			l.Secret("vpn", onlyDNS(tt.dead+", "+tt.live))
			w := l.Network().Attach(vpn)
			w.SeenAs(lab.Inside4)
			call := lab.Call{Network: tt.network, Addr: tt.asked, Port: 53}
			// A gateway may say that there is no such host, and then the caller asks again.
			answer, err := w.Ask(call)
			for try := 0; err != nil && try < 2; try++ {
				require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
				answer, err = w.Ask(call)
			}
			require.NoError(t, err)
			assert.Equal(t, tt.live, answer.Server)
			assert.Zero(t, l.InClear())
		})
	}
	t.Run("a live first server gets every query", func(t *testing.T) {
		l := newLab(t)
		l.Secret("vpn", onlyDNS(lab.Gateway4+", "+lab.Inside4))
		w := l.Network().Attach(vpn)
		w.SeenAs(lab.Inside4)
		for i := range 30 {
			time.Sleep(100 * time.Millisecond) // Past the time in which a server has to answer.
			answer, err := w.Ask(lab.Call{Network: []string{"udp", "tcp"}[i%2], Addr: lab.Outside4, Port: 53})
			require.NoError(t, err)
			require.Equal(t, lab.Gateway4, answer.Server)
		}
		answer, err := w.Ask(lab.Call{Network: "udp", Addr: lab.Inside4, Port: 53})
		require.NoError(t, err)
		assert.Equal(t, lab.Inside4, answer.Server, "a server that is asked by its own address")
	})
}

func TestTunnelResetsAnInboundConnectionThatWasForgotten(t *testing.T) {
	for _, addr := range []string{underlay4, underlay6} {
		t.Run(addr, func(t *testing.T) {
			l := newLab(t)
			client := l.Secret("vpn")
			w := l.Network().Attach(vpn)
			w.Serve(addr, lab.Port)
			conn, _, err := l.Node.Dial(lab.Call{Addr: addr})
			require.NoError(t, err)
			defer conn.Close()
			// The port is still known in a new kill switch.
			withDNS(client)
			l.Store("vpn", client.File())
			assert.Contains(t, l.Ctl(0, "sync"), "kill switch")
			lab.RequireEcho(t, conn, 100)

			w.Must(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) })
			if _, err = conn.Write([]byte("?")); err == nil {
				_, err = conn.Read(make([]byte, 1))
			}
			require.ErrorIs(t, err, syscall.ECONNRESET)
		})
	}
}
