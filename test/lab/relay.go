package lab

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
	"golang.zx2c4.com/wireguard/device"
)

// A Relay is a long and lossy way to a gateway.
type Relay struct {
	// Endpoint takes the gateway's place in a WireGuard file.
	Endpoint string
	// Loss is the share of the datagrams that each way loses, in percent.
	Loss atomic.Int32
	// Copies is how often each handshake response arrives again, over the next 40 ms.
	Copies atomic.Int32

	host  *Host
	delay time.Duration
	// cookies is nil unless the relay stands in for a server under load.
	cookies atomic.Pointer[device.CookieChecker]
}

// Relay passes datagrams on from a port of [Outside4], so that they come back after roundTrip.
func (l *Lab) Relay(port uint16, to *Gateway, roundTrip time.Duration) *Relay {
	at := netip.AddrPortFrom(netip.MustParseAddr(Outside4), port)
	r := &Relay{Endpoint: at.String(), host: l.Internet, delay: roundTrip / 2}
	front := r.listen(net.UDPAddrFromAddrPort(at))
	behind := netip.AddrPortFrom(netip.MustParseAddr(to.Endpoint), GatewayPort)
	// Like a NAT, it has a socket for each caller.
	sockets := map[netip.AddrPort]*net.UDPConn{}
	go r.pass(front, func(caller netip.AddrPort) (*net.UDPConn, netip.AddrPort) {
		if sockets[caller] == nil {
			sockets[caller] = r.listen(nil)
			go r.pass(sockets[caller], func(netip.AddrPort) (*net.UDPConn, netip.AddrPort) { return front, caller })
		}
		return sockets[caller], behind
	})
	return r
}

// DemandCookies answers each handshake that has no cookie with one, as the gateway would under load. No real server stays so on demand.
func (r *Relay) DemandCookies(g *Gateway) {
	cookies := new(device.CookieChecker)
	cookies.Init(device.NoisePublicKey(g.key.PublicKey()))
	r.cookies.Store(cookies)
}

// cookieFor returns nil for a datagram that may pass.
func (r *Relay) cookieFor(datagram []byte, from netip.AddrPort) []byte {
	cookies, caller := r.cookies.Load(), []byte(from.String())
	if cookies == nil || len(datagram) != device.MessageInitiationSize || cookies.CheckMAC2(datagram, caller) {
		return nil
	}
	reply, err := cookies.CreateReply(datagram, binary.LittleEndian.Uint32(datagram[4:]), caller)
	require.NoError(r.host.t, err)
	data, _ := binary.Append(nil, binary.LittleEndian, reply)
	return data
}

func (r *Relay) listen(at *net.UDPAddr) (conn *net.UDPConn) {
	r.host.Must(func() (err error) { conn, err = net.ListenUDP("udp4", at); return err })
	r.host.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (r *Relay) pass(in *net.UDPConn, route func(from netip.AddrPort) (*net.UDPConn, netip.AddrPort)) {
	buffer := make([]byte, 2048)
	for n, from, err := in.ReadFromUDPAddrPort(buffer); err == nil; n, from, err = in.ReadFromUDPAddrPort(buffer) {
		if rand.Int32N(100) < r.Loss.Load() {
			continue
		}
		if cookie := r.cookieFor(buffer[:n], from); cookie != nil {
			time.AfterFunc(2*r.delay, func() { _, _ = in.WriteToUDPAddrPort(cookie, from) })
			continue
		}
		out, to := route(from)
		datagram := bytes.Clone(buffer[:n])
		time.AfterFunc(r.delay, func() { _, _ = out.WriteToUDPAddrPort(datagram, to) })
		if copies := r.Copies.Load(); n == device.MessageResponseSize {
			for i := range copies {
				later := 40 * time.Millisecond * time.Duration(i) / time.Duration(copies)
				time.AfterFunc(r.delay+later, func() { _, _ = out.WriteToUDPAddrPort(datagram, to) })
			}
		}
	}
}
