package lab

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// Port is where the lab's servers answer, over TCP and UDP.
const Port = 7

// Serve answers at addr over TCP and UDP with a line: the caller's address, then its own.
// TCP then echoes what it gets.
func (h *Host) Serve(addr string, port uint16) {
	at := netip.AddrPortFrom(netip.MustParseAddr(addr), port).String()
	var stream net.Listener
	var datagrams net.PacketConn
	h.Must(func() (err error) {
		if stream, err = net.Listen("tcp", at); err == nil {
			datagrams, err = net.ListenPacket("udp", at)
		}
		return err
	})
	h.t.Cleanup(func() { _, _ = stream.Close(), datagrams.Close() })
	line := func(caller net.Addr) []byte {
		return fmt.Appendf(nil, "%s %s\n", netip.MustParseAddrPort(caller.String()).Addr().Unmap(), addr)
	}
	go func() {
		for conn, err := stream.Accept(); err == nil; conn, err = stream.Accept() {
			go func() {
				defer conn.Close()
				_, _ = conn.Write(line(conn.RemoteAddr()))
				_, _ = io.Copy(conn, conn)
			}()
		}
	}()
	go func() {
		buffer := make([]byte, 2048)
		for _, caller, err := datagrams.ReadFrom(buffer); err == nil; _, caller, err = datagrams.ReadFrom(buffer) {
			_, _ = datagrams.WriteTo(line(caller), caller)
		}
	}()
}

// Call is one attempt to reach a server. Only Addr is required.
type Call struct {
	// Network is "tcp" by default, or "udp". [Host.Attempt] takes "ping" too.
	Network string
	Addr    string
	Port    uint16
	// Source, Device and Mark are set on the socket.
	Source, Device string
	Mark           int
	// Timeout is the lab's by default.
	Timeout time.Duration
}

// Answer is what a server said.
type Answer struct {
	// Caller is the address that the server saw, and Server its own.
	Caller, Server string
}

// Dial connects, and reads the server's line.
func (h *Host) Dial(c Call) (conn net.Conn, answer Answer, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(c.Timeout, Timeout))
	defer cancel()
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		var err error
		controlErr := raw.Control(func(fd uintptr) {
			err = errors.Join(unix.BindToDevice(int(fd), c.Device), unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, c.Mark))
		})
		return errors.Join(controlErr, err)
	}}
	if c.Source != "" && c.Network == "udp" {
		dialer.LocalAddr = &net.UDPAddr{IP: net.ParseIP(c.Source)}
	} else if c.Source != "" {
		dialer.LocalAddr = &net.TCPAddr{IP: net.ParseIP(c.Source)}
	}
	to := netip.AddrPortFrom(netip.MustParseAddr(c.Addr), cmp.Or(c.Port, Port))
	if err = h.Do(func() (err error) {
		conn, err = dialer.DialContext(ctx, cmp.Or(c.Network, "tcp"), to.String())
		return err
	}); err != nil {
		return nil, answer, err
	}
	// A datagram may be lost to a handshake or to neighbour discovery, so it is repeated.
	var line string
	for err = os.ErrDeadlineExceeded; errors.Is(err, os.ErrDeadlineExceeded) && ctx.Err() == nil; {
		if c.Network == "udp" {
			if _, err = conn.Write([]byte("?")); err != nil {
				break
			}
		}
		_ = conn.SetReadDeadline(time.Now().Add(time.Second))
		line, err = bufio.NewReader(conn).ReadString('\n')
	}
	if err != nil {
		return nil, answer, errors.Join(err, conn.Close())
	}
	answer.Caller, answer.Server, _ = strings.Cut(strings.TrimSpace(line), " ")
	return conn, answer, conn.SetDeadline(time.Time{})
}

// Ask makes a call and hangs up. It waits for the server to do so too, so that no packet of this
// call is counted as the next one's.
func (h *Host) Ask(c Call) (Answer, error) {
	conn, answer, err := h.Dial(c)
	if err != nil {
		return answer, err
	}
	if stream, ok := conn.(*net.TCPConn); ok {
		_, _ = stream.CloseWrite(), stream.SetReadDeadline(time.Now().Add(cmp.Or(c.Timeout, time.Second)))
		_, _ = io.Copy(io.Discard, stream)
	}
	return answer, conn.Close()
}

// SeenAs returns the address that the server at addr sees this host come from.
func (h *Host) SeenAs(addr string) string {
	h.t.Helper()
	answer, err := h.Ask(Call{Addr: addr})
	require.NoError(h.t, err, "calling %s", addr)
	return answer.Caller
}

// AwaitAnswer repeats a call until it is answered, whatever goes wrong before.
func (h *Host) AwaitAnswer(c Call) Answer {
	h.t.Helper()
	for deadline := time.Now().Add(2 * Timeout); ; time.Sleep(20 * time.Millisecond) {
		answer, err := h.Ask(c)
		if err == nil {
			return answer
		}
		require.True(h.t, time.Now().Before(deadline), "calling %s: %v", c.Addr, err)
	}
}

// Flood sends datagrams to addr until stop is called, both from source and from an unbound socket.
func (h *Host) Flood(addr, source string) (stop func()) {
	var sockets [2]*net.UDPConn
	to := &net.UDPAddr{IP: net.ParseIP(addr), Port: 9}
	for i, from := range []net.IP{nil, net.ParseIP(source)} {
		h.Must(func() (err error) { sockets[i], err = net.ListenUDP("udp", &net.UDPAddr{IP: from}); return err })
	}
	send := func() (open bool) {
		_, _ = sockets[0].WriteTo([]byte("in clear"), to)
		_, err := sockets[1].WriteTo([]byte("in clear"), to)
		return !errors.Is(err, net.ErrClosed)
	}
	send()
	go func() {
		// The pause grows on a slow machine, whose tunnels would otherwise drown and count as unanswered.
		for began := time.Now(); send(); began = time.Now() {
			time.Sleep(min(max(200*time.Microsecond, 10*time.Since(began)), 10*time.Millisecond))
		}
	}()
	return func() { _, _ = sockets[0].Close(), sockets[1].Close() }
}

// Blast sends to addr as fast as an unprivileged program can, 48 datagrams at a time, until stop is
// called. That returns how many it has sent.
func (h *Host) Blast(addr string) (stop func() int64) {
	const size, segments = 1300, 48
	var conn *net.UDPConn
	h.Must(func() (err error) { conn, err = net.ListenUDP("udp", nil); return err })
	raw, err := conn.SyscallConn()
	require.NoError(h.t, err)
	require.NoError(h.t, raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_SEGMENT, size) }))
	require.NoError(h.t, err)
	sent := make(chan int64)
	go func() {
		var count int64
		for block, err := make([]byte, size*segments), error(nil); !errors.Is(err, net.ErrClosed); {
			if _, err = conn.WriteToUDPAddrPort(block, netip.AddrPortFrom(netip.MustParseAddr(addr), 9)); err == nil {
				count += segments
			}
		}
		sent <- count
	}()
	return func() int64 { _ = conn.Close(); return <-sent }
}

// RequireEcho sends size bytes to a lab server, and reads them back.
func RequireEcho(t T, conn net.Conn, size int) {
	t.Helper()
	sent, got := make([]byte, size), make([]byte, size)
	_, _ = rand.Read(sent)
	require.NoError(t, conn.SetDeadline(time.Now().Add(2*Timeout)))
	go func() { _, _ = conn.Write(sent) }()
	_, err := io.ReadFull(conn, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(sent, got), "the echo differs")
}

// Get returns the body of a page, whatever its status, or nothing if there is no answer.
func (h *Host) Get(url string) string {
	reply, err := h.HTTP().Get(url)
	if err != nil {
		return ""
	}
	defer reply.Body.Close()
	body, _ := io.ReadAll(reply.Body)
	return string(body)
}

// HTTP returns a client in the namespace. It takes any certificate.
func (h *Host) HTTP() *http.Client {
	return &http.Client{Timeout: Timeout, Transport: &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true},
		DialContext: func(_ context.Context, network, addr string) (conn net.Conn, err error) {
			err = h.Do(func() (err error) { conn, err = net.Dial(network, addr); return err })
			return conn, err
		},
	}}
}
