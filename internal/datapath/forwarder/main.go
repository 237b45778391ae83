package forwarder

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/daemon"
)

const (
	// maxQueries bounds those that are read and not yet answered, and the connections. It is more than
	// both ways admit, so that one way's silence does not stop the other.
	maxQueries  = 2*maxWaiting + 64
	idleTimeout = 10 * time.Second
	// udpSize is the largest message over UDP, in either direction.
	udpSize = 4096
)

// RunIfAsked never returns in a process that [Forwarder.Replace] has started. Every program that
// starts forwarders calls it first.
func RunIfAsked() { daemon.RunIfAsked(kind, setUp) }

// onLoopback binds IPv4 sockets to that link. Otherwise they could not answer a query whose source is a resolver's address.
var onLoopback = net.ListenConfig{Control: func(network, _ string, conn syscall.RawConn) (err error) {
	if strings.HasSuffix(network, "6") {
		return nil
	}
	controlErr := conn.Control(func(fd uintptr) { err = unix.BindToDevice(int(fd), "lo") })
	return cmp.Or(controlErr, err)
}}

func setUp(_ string, args []string) (serve func(), err error) {
	r, err := newRouter(args, os.NewFile(daemon.FileFd, tableFile))
	if err != nil {
		return nil, err
	}
	var loops []func()
	for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
		at := netip.AddrPortFrom(addr, datapath.ForwarderPort)
		datagrams, err := onLoopback.ListenPacket(context.Background(), "udp", at.String())
		if addr.Is6() && (errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT)) {
			continue
		}
		streams, streamErr := onLoopback.Listen(context.Background(), "tcp", at.String())
		err = cmp.Or(err, streamErr)
		if err != nil {
			return nil, err
		}
		loops = append(loops, func() { r.serveUDP(datagrams.(*net.UDPConn)) })
		loops = append(loops, func() { r.serveTCP(netutil.LimitListener(streams, maxQueries)) })
	}
	return func() {
		// A forwarder that has lost one of its sockets should be seen as dead.
		ended := make(chan struct{})
		for _, loop := range loops {
			go func() { loop(); ended <- struct{}{} }()
		}
		<-ended
	}, nil
}

// serveUDP leaves what it has no room for in the socket's queue.
func (r *router) serveUDP(conn *net.UDPConn) {
	room := make(chan struct{}, maxQueries)
	for buffer := make([]byte, udpSize); ; {
		room <- struct{}{}
		n, client, err := conn.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return
		}
		go func(query []byte) {
			defer func() { <-room }()
			if reply := r.answer(query, client.Addr(), false); reply != nil {
				_, _ = conn.WriteToUDPAddrPort(reply, client)
			}
		}(bytes.Clone(buffer[:n]))
	}
}

func (r *router) serveTCP(listener net.Listener) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer client.Close()
			source := client.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
			for conn := (&dns.Conn{Conn: client}); client.SetDeadline(time.Now().Add(idleTimeout)) == nil; {
				query, err := conn.ReadMsgHeader(nil)
				if err != nil {
					return
				}
				reply := r.answer(query, source, true)
				if reply == nil || client.SetDeadline(time.Now().Add(idleTimeout)) != nil {
					return
				}
				_, _ = conn.Write(reply) // The next read fails too.
			}
		}()
	}
}
