package lab

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Port is where the lab's servers answer, over TCP and UDP.
const Port = 7

// Host is a network namespace, held by a mount as runtimes hold theirs.
type Host struct {
	Path string
	t    T
}

// NewHost makes a namespace at path, with its loopback up.
func NewHost(t T, path string) *Host {
	h := &Host{path, t}
	require.NoError(t, os.WriteFile(path, nil, 0o644))
	made := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := ns.GetCurrentNS()
		if err == nil {
			err = unix.Unshare(unix.CLONE_NEWNET)
		}
		if err == nil {
			err = errors.Join(unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, ""), home.Set(), home.Close())
		}
		if err == nil {
			runtime.UnlockOSThread()
		}
		made <- err
	}()
	require.NoError(t, <-made)
	t.Cleanup(h.Destroy)
	h.Must(func() error { return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}) })
	h.Sysctl("ipv6/conf/default/accept_dad", "0")
	return h
}

// HostAt stands for a namespace that a runtime has made.
func HostAt(t T, path string) *Host { return &Host{path, t} }

// Destroy drops the mount, as a runtime does that is done with a sandbox.
func (h *Host) Destroy() {
	_ = unix.Unmount(h.Path, unix.MNT_DETACH)
	_ = os.Remove(h.Path)
}

// Do runs f inside the namespace.
func (h *Host) Do(f func() error) error {
	return ns.WithNetNSPath(h.Path, func(ns.NetNS) error { return f() })
}

// Must is [Host.Do] for what cannot fail.
func (h *Host) Must(f func() error) {
	h.t.Helper()
	require.NoError(h.t, h.Do(f))
}

// Sysctl sets a value below /proc/sys/net.
func (h *Host) Sysctl(name, value string) {
	h.Must(func() error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) })
}

// Link returns the interface with that name, or nil.
func (h *Host) Link(name string) (link netlink.Link) {
	_ = h.Do(func() (err error) { link, err = netlink.LinkByName(name); return err })
	return link
}

// Configure brings an interface up with addresses.
func (h *Host) Configure(name string, addresses ...string) {
	link := h.Link(name)
	require.NotNil(h.t, link, name)
	h.Must(func() error {
		for _, address := range addresses {
			addr, err := netlink.ParseAddr(address)
			if err != nil {
				return err
			}
			addr.Flags = unix.IFA_F_NODAD
			if err := netlink.AddrReplace(link, addr); err != nil {
				return err
			}
		}
		return netlink.LinkSetUp(link)
	})
}

// Route adds a route through a gateway.
func (h *Host) Route(dst, via string) {
	_, network, err := net.ParseCIDR(dst)
	require.NoError(h.t, err)
	h.Must(func() error { return netlink.RouteAdd(&netlink.Route{Dst: network, Gw: net.ParseIP(via)}) })
}

func (h *Host) connect(name string, other *Host, otherName string) {
	peer, err := os.Open(other.Path)
	require.NoError(h.t, err)
	defer peer.Close()
	h.Must(func() error {
		veth := netlink.NewVeth(netlink.NewLinkAttrs())
		veth.Name, veth.PeerName, veth.PeerNamespace = name, otherName, netlink.NsFd(peer.Fd())
		return netlink.LinkAdd(veth)
	})
}

// Start runs a program in the namespace until the test ends, or stop is called.
func (h *Host) Start(cmd *exec.Cmd) (stop func()) {
	h.t.Helper()
	h.Must(cmd.Start)
	stop = func() {
		if cmd.ProcessState == nil {
			_ = cmd.Process.Kill()
			_ = cmd.Wait()
		}
	}
	h.t.Cleanup(stop)
	return stop
}

// Run runs a program in the namespace, and returns all that it printed.
func (h *Host) Run(cmd *exec.Cmd) (output string, err error) {
	err = h.Do(func() error {
		data, err := cmd.CombinedOutput()
		output = string(data)
		return err
	})
	return output, err
}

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
	// Network is "tcp" by default.
	Network string
	Addr    string
	Port    uint16
	// Source, Device and Mark are set on the socket.
	Source, Device string
	Mark           int
	// Brief is for a call that should fail, and is not worth a long wait.
	Brief bool
}

// Answer is what a server said.
type Answer struct {
	// Caller is the address that the server saw, and Server its own.
	Caller, Server string
}

// Dial connects, and reads the server's line.
func (h *Host) Dial(c Call) (conn net.Conn, answer Answer, err error) {
	wait := Patience
	if c.Brief {
		wait = 150 * time.Millisecond
	}
	ctx, cancel := context.WithTimeout(context.Background(), wait)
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
		_ = conn.SetReadDeadline(time.Now().Add(min(wait, time.Second)))
		line, err = bufio.NewReader(conn).ReadString('\n')
	}
	if err != nil {
		return nil, answer, errors.Join(err, conn.Close())
	}
	answer.Caller, answer.Server, _ = strings.Cut(strings.TrimSpace(line), " ")
	return conn, answer, conn.SetDeadline(time.Time{})
}

// Ask makes a call and hangs up.
func (h *Host) Ask(c Call) (Answer, error) {
	conn, answer, err := h.Dial(c)
	if err == nil {
		err = conn.Close()
	}
	return answer, err
}

// SeenAs returns the address that the server at addr sees this host come from.
func (h *Host) SeenAs(addr string) string {
	h.t.Helper()
	answer, err := h.Ask(Call{Addr: addr})
	require.NoError(h.t, err, "calling %s", addr)
	return answer.Caller
}

// Reaches reports whether a call that is expected to fail gets an answer.
func (h *Host) Reaches(c Call) bool {
	c.Brief = true
	_, err := h.Ask(c)
	return err == nil
}

// MTUTo returns the MTU of the link by which this host reaches addr.
func (h *Host) MTUTo(addr string) (mtu int) {
	h.Must(func() error {
		routes, err := netlink.RouteGet(net.ParseIP(addr))
		if err != nil {
			return err
		}
		link, err := netlink.LinkByIndex(routes[0].LinkIndex)
		if err == nil {
			mtu = link.Attrs().MTU
		}
		return err
	})
	return mtu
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
		for send() {
			time.Sleep(200 * time.Microsecond)
		}
	}()
	return func() { _, _ = sockets[0].Close(), sockets[1].Close() }
}

// RequireEcho sends size bytes to a lab server, and reads them back.
func RequireEcho(t T, conn net.Conn, size int) {
	t.Helper()
	sent, got := make([]byte, size), make([]byte, size)
	_, _ = rand.Read(sent)
	require.NoError(t, conn.SetDeadline(time.Now().Add(2*Patience)))
	go func() { _, _ = conn.Write(sent) }()
	_, err := io.ReadFull(conn, got)
	require.NoError(t, err)
	require.True(t, bytes.Equal(sent, got), "the echo differs")
}

// Get returns the body of a page, whatever its status, or nothing if there is no answer.
func (h *Host) Get(url string) string {
	client := http.Client{Timeout: Patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(_ context.Context, network, addr string) (conn net.Conn, err error) {
			err = h.Do(func() (err error) { conn, err = net.Dial(network, addr); return err })
			return conn, err
		},
	}}
	reply, err := client.Get(url)
	if err != nil {
		return ""
	}
	defer reply.Body.Close()
	body, _ := io.ReadAll(reply.Body)
	return string(body)
}
