package integration

import (
	"encoding/binary"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// A portGateway plays a provider's NAT-PMP for what miniupnpd cannot show. It gives one public port
// whatever is asked, for three seconds, and translates nothing.
type portGateway struct {
	port, result atomic.Uint32
	// silent is a gateway that restarts.
	silent atomic.Bool
}

func startPortGateway(l *lab.Lab, g *lab.Gateway, port uint32) *portGateway {
	p := new(portGateway)
	p.port.Store(port)
	var conn, other *net.UDPConn
	g.Must(func() (err error) {
		if conn, err = net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(lab.Gateway4), Port: 5351}); err == nil {
			other, err = net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(g.Endpoint), Port: 5351})
		}
		return err
	})
	l.Cleanup(func() { _, _ = conn.Close(), other.Close() })
	go func() {
		be, request := binary.BigEndian, make([]byte, 12)
		for _, caller, err := conn.ReadFrom(request); err == nil; _, caller, err = conn.ReadFrom(request) {
			reply := func(port uint32) []byte {
				head := be.AppendUint16([]byte{0, 128 + request[1]}, uint16(p.result.Load()))
				return be.AppendUint32(be.AppendUint16(append(head, 0, 0, 0, 1, request[4], request[5]), uint16(port)), min(be.Uint32(request[8:]), 3))
			}
			// Another host is always quicker.
			if _, _ = other.WriteTo(reply(22), caller); !p.silent.Load() {
				_, _ = conn.WriteTo(reply(p.port.Load()), caller)
			}
		}
	}()
	return p
}

func TestTunnelKeepsAForwardedPort(t *testing.T) {
	l := newLab(t)
	spare := l.NewGateway()
	gateway := startPortGateway(l, l.Gateway, 41234)
	startPortGateway(l, spare, 42000)
	accounts := accountsAt(l.Gateway, spare)
	for _, c := range accounts {
		withDNS(c)
	}
	fixedAccount := l.Gateway.NewClient()
	w := attachTo(l, accounts, "KEYBRIDGE_FORWARD=natpmp", "KEYBRIDGE_STATUS=8099")
	fixed := attachTo(l, []*lab.Client{fixedAccount}, "KEYBRIDGE_FORWARD=natpmp:6881@"+lab.Gateway4)
	addr := accounts[0].Addr4
	l.Eventually("the implied keepalive has made the tunnel known", func() bool { return !reportOf(l, w).Tunnel.LastHandshake.IsZero() })
	for _, port := range []uint16{22, 41234, 41235} {
		w.Serve(addr, port)
	}
	fixed.Serve(fixedAccount.Addr4, 6881)
	open := func(addr string, port uint16) {
		t.Helper()
		for _, network := range []string{"tcp", "udp"} {
			_, err := l.Gateway.Ask(lab.Call{Network: network, Addr: addr, Port: port})
			require.NoError(t, err)
		}
	}
	closed := func(w *lab.Workload, addr string, port uint16) {
		t.Helper()
		for _, network := range []string{"tcp", "udp"} {
			l.Gateway.RequireBlocked(lab.Call{Network: network, Addr: addr, Port: port}, w.Host, func() { requirePing(t, l.Gateway.Host, addr) })
		}
	}
	has := func(port int) {
		t.Helper()
		want := strings.Replace(fmt.Sprintf(`{"port":%d,"ports":[%[1]d]}`+"\n", port), "[0]", "[]", 1)
		l.Eventually("the port is "+want, func() bool {
			time.Sleep(100 * time.Millisecond)
			return w.Get("http://127.0.0.1:8099/v1/portforward") == want
		})
	}
	assert.Equal(t, []reconcile.Flag{"no-forwarded-port", "no-agent"}, reportOf(l, w).Flags)
	closed(w, addr, 41234)

	agent, get := startAgent(l, "--interval", "1000h")
	has(41234)
	awaitFlags(l, fixed)
	open(addr, 41234)
	open(fixedAccount.Addr4, 41234)
	closed(w, addr, 22)
	closed(fixed, fixedAccount.Addr4, 6881)
	assert.EqualValues(t, 41234, *reportOf(l, w).Tunnel.ForwardedPort)
	assert.Regexp(t, `keybridge_tunnel_forwarded_port.* 41234\n`, get("/metrics"))
	assert.NotContains(t, l.Ctl(0, "sync"), "kill switch")
	require.NoError(t, l.Network().Check(w))

	gateway.port.Store(41235)
	has(41235)
	open(addr, 41235)
	closed(w, addr, 41234)

	stopAgent(l, agent)
	open(addr, 41235)
	startAgent(l, "--interval", "1000h")
	has(41235)

	gateway.result.Store(2)
	l.Eventually("list says why there is no port", func() bool {
		return strings.Contains(reportOf(l, w).Reasons["no-forwarded-port"], "port forwarding is off for this key")
	})
	has(0)
	assert.Regexp(t, `keybridge_tunnel_forwarded_port.* 0\n`, get("/metrics"))
	closed(w, addr, 41235)
	gateway.result.Store(0)
	has(41235)

	gateway.silent.Store(true)
	has(0)
	gateway.port.Store(41234)
	gateway.silent.Store(false)
	has(41234)

	l.Ctl(0, "sync", "--next", w.ContainerID)
	has(42000)
	assert.Zero(t, l.InClear())

	l.Secret("vpn")
	_, err := l.Network().Add(l.Workload(vpn, "KEYBRIDGE_FORWARD=natpmp"))
	lab.RequireCode(t, err, 102, "natpmp@ADDRESS")
}
