package integration

import (
	"net"
	"net/netip"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// WireGuard sends to wherever a peer was last heard from, and a session outlives a change of
// key or endpoint by minutes.
func TestTunnelIsNotPulledBackByAFormerEndpoint(t *testing.T) {
	for name, move := range map[string][2]string{"IPv4": {lab.Outside4, lab.Endpoint4}, "IPv6": {lab.Outside6, lab.Endpoint6}} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			relay(l, move[0], move[1])
			former := l.Secret("vpn", endpointAt(move[0]))
			w := l.Network().Attach(vpn)
			w.SeenAs(lab.Inside4)
			client := l.Gateway.NewClient()
			endpointAt(move[1])(client)
			l.Store("vpn", client.File()+"[Peer]\nPublicKey = "+l.Gateway.NewClient().Key.PublicKey().String())
			l.Ctl(0, "sync")
			w.SeenAs(lab.Inside4)

			l.Internet.RequireBlocked(lab.Call{Network: "udp", Addr: former.Addr4}, w.Host, func() { w.SeenAs(lab.Inside4) })
			assert.Equal(t, move[1], list(l, 0)[0].Tunnel.Endpoint.Addr().String())
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
			assert.Contains(t, l.Ctl(0, "sync"), "nothing")
		})
	}
}

func TestTunnelMovesFromIPv4ToIPv6(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network().Attach(vpn)
	w.SeenAs(lab.Inside4)
	endpointAt(lab.Endpoint6)(client)
	l.Store("vpn", client.File())
	l.Ctl(0, "sync")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	report := list(l, 0)[0].Tunnel
	assert.Equal(t, lab.Endpoint6, report.Endpoint.Addr().String())
	assert.Zero(t, report.Stopped, "datagrams to another address than the endpoint's")
}

func TestTunnelAnswersAPeerThatHasLostItsEndpoint(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", func(c *lab.Client) { c.Extra = "ListenPort = 5000" })
	w := l.Network().Attach(vpn, "KEYBRIDGE_INBOUND=all")
	w.Serve(client.Addr4, lab.Port)
	w.SeenAs(lab.Inside4)
	file, _, _ := strings.Cut(client.File(), "Endpoint")
	l.Store("vpn", file)
	l.Ctl(0, "sync")
	assert.Contains(t, l.Ctl(0, "sync"), "nothing")
	assert.Equal(t, lab.Gateway4, l.Gateway.SeenAs(client.Addr4))
	assert.Zero(t, l.InClear())
}

// relay gives the gateway a second endpoint, for one caller.
func relay(l *lab.Lab, at, gateway string) {
	var conn *net.UDPConn
	l.Internet.Must(func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(at), Port: lab.GatewayPort})
		return err
	})
	l.Cleanup(func() { _ = conn.Close() })
	go func() {
		var caller netip.AddrPort
		behind, buffer := netip.AddrPortFrom(netip.MustParseAddr(gateway), lab.GatewayPort), make([]byte, 2048)
		for n, from, err := conn.ReadFromUDPAddrPort(buffer); err == nil; n, from, err = conn.ReadFromUDPAddrPort(buffer) {
			to := caller
			if from != behind {
				caller, to = from, behind
			}
			_, _ = conn.WriteToUDPAddrPort(buffer[:n], to)
		}
	}()
}

func endpointAt(addr string) func(*lab.Client) {
	return func(c *lab.Client) { c.Endpoint = net.JoinHostPort(addr, strconv.Itoa(lab.GatewayPort)) }
}
