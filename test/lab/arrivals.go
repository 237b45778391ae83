package lab

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// Silence proves nothing on a busy machine. So a packet that should be blocked is tagged, its
// arrivals are counted where it would end, and the count is read after a control has got through.

// tag is a traffic class, which survives NAT and the tunnel, and comes back in a ping's reply.
const tag = 0xa0

// pings numbers them, so that conntrack takes each for a new flow.
var pings atomic.Int32

// Arrivals counts the tagged packets that get past a host's firewall.
type Arrivals struct {
	host   *Host
	tables []*nftables.Table
}

// Arrivals starts counting.
func (h *Host) Arrivals() *Arrivals {
	match := func(mask, value []byte) []expr.Any {
		return []expr.Any{
			&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Len: 2},
			&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 2, Mask: mask, Xor: []byte{0, 0}},
			&expr.Cmp{Register: 1, Data: value},
		}
	}
	return h.Count(nftables.ChainHookInput, map[nftables.TableFamily][]expr.Any{
		nftables.TableFamilyIPv4: match([]byte{0, 0xfc}, []byte{0, tag}),
		nftables.TableFamilyIPv6: match([]byte{0x0f, 0xc0}, []byte{tag >> 4, tag << 4 & 0xff}),
	})
}

// Count is [Host.Arrivals] for other packets, or another hook.
func (h *Host) Count(hook *nftables.ChainHook, matches map[nftables.TableFamily][]expr.Any) *Arrivals {
	a := &Arrivals{host: h}
	h.Must(func() error {
		var c nftables.Conn
		for family, match := range matches {
			table := c.AddTable(&nftables.Table{Family: family, Name: "arrivals"})
			c.DelTable(table)
			c.AddTable(table)
			c.AddObj(&nftables.CounterObj{Table: table, Name: "packets"})
			chain := c.AddChain(&nftables.Chain{Table: table, Name: "count", Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityRef(1000)})
			c.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(match, &expr.Objref{Type: int(nftables.ObjTypeCounter), Name: "packets"})})
			a.tables = append(a.tables, table)
		}
		return c.Flush()
	})
	return a
}

// Packets returns the count so far.
func (a *Arrivals) Packets() (packets uint64) {
	for _, table := range a.tables {
		a.host.Must(func() error {
			object, err := new(nftables.Conn).GetObject(&nftables.CounterObj{Table: table, Name: "packets"})
			if counter, ok := object.(*nftables.CounterObj); ok {
				packets += counter.Packets
			}
			return err
		})
	}
	return packets
}

// Tag has a connection's packets counted by [Arrivals].
func Tag(t T, conn syscall.Conn) {
	raw, err := conn.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Control(func(fd uintptr) { setTag(int(fd)) }))
}

// setTag sets both options, of which a socket may lack one.
func setTag(fd int) {
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TOS, tag)
	_ = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, tag)
}

func sockaddr(addr netip.Addr, port uint16) unix.Sockaddr {
	if addr.Is4() {
		return &unix.SockaddrInet4{Addr: addr.As4(), Port: int(port)}
	}
	return &unix.SockaddrInet6{Addr: addr.As16(), Port: int(port)}
}

// Attempt sends the first packet of a call, tagged. When it returns, the host has refused that
// packet or sent it.
func (h *Host) Attempt(c Call) {
	h.t.Helper()
	to := netip.MustParseAddr(c.Addr)
	family, ping, echo := unix.AF_INET, unix.IPPROTO_ICMP, icmp.Message{Type: ipv4.ICMPTypeEcho}
	if to.Is6() {
		family, ping, echo = unix.AF_INET6, unix.IPPROTO_ICMPV6, icmp.Message{Type: ipv6.ICMPTypeEchoRequest}
	}
	kind, protocol, payload, port := unix.SOCK_STREAM, 0, []byte("?"), cmp.Or(c.Port, Port)
	switch c.Network {
	case "udp":
		kind = unix.SOCK_DGRAM
	case "ping":
		echo.Body = &icmp.Echo{ID: int(pings.Add(1))}
		payload, _ = echo.Marshal(nil)
		kind, protocol, port = unix.SOCK_RAW, ping, 0
	}
	h.Must(func() error {
		fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		setTag(fd)
		err = errors.Join(unix.BindToDevice(fd, c.Device), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, c.Mark))
		if c.Source != "" {
			err = errors.Join(err, unix.Bind(fd, sockaddr(netip.MustParseAddr(c.Source), 0)))
		}
		// A refusal by a route or the firewall is what most attempts are after.
		if unix.Connect(fd, sockaddr(to, port)) == nil && kind != unix.SOCK_STREAM {
			_, _ = unix.Write(fd, payload)
		}
		return errors.Join(err, awaitNeighbours())
	})
}

// awaitNeighbours returns once no packet waits for its next hop's link address.
func awaitNeighbours() error {
	for ; ; time.Sleep(5 * time.Millisecond) {
		neighbours, err := netlink.NeighList(0, netlink.FAMILY_ALL)
		if !errors.Is(err, netlink.ErrDumpInterrupted) &&
			!slices.ContainsFunc(neighbours, func(n netlink.Neigh) bool { return n.State == netlink.NUD_INCOMPLETE }) {
			return err
		}
	}
}

// RequireBlocked makes an attempt, and fails if it has arrived at a host by the time that control
// has returned. control waits for something that gets through, by the same way where there is one.
func (h *Host) RequireBlocked(c Call, at *Host, control func()) {
	h.t.Helper()
	arrivals := at.Arrivals()
	h.Attempt(c)
	control()
	require.Zero(h.t, arrivals.Packets(), "%+v has arrived", c)
}

// RequireUnreached is [Host.RequireBlocked] for a workload that must reach a server of the
// internet neither through its tunnel nor around it. The control is the gateway's own call.
func (l *Lab) RequireUnreached(h *Host, c Call) {
	l.Helper()
	h.RequireBlocked(c, l.Internet, func() { l.Gateway.SeenAs(c.Addr) })
	require.Zero(l, l.InClear())
}
