package lab

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

var ruleTables atomic.Int32

// AddRule puts one IPv4 rule into a table of its own.
func (h *Host) AddRule(hook *nftables.ChainHook, rule ...expr.Any) (remove func()) {
	return h.addRule(nftables.TableFamilyIPv4, hook, rule)
}

func (h *Host) addRule(family nftables.TableFamily, hook *nftables.ChainHook, rule []expr.Any) (remove func()) {
	table := &nftables.Table{Family: family, Name: fmt.Sprint("lab", ruleTables.Add(1))}
	chain := &nftables.Chain{Table: table, Name: "rule", Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityFilter}
	switch rule[len(rule)-1].(type) {
	case *expr.Masq:
		chain.Type, chain.Priority = nftables.ChainTypeNAT, nftables.ChainPriorityNATSource
	case *expr.NAT:
		chain.Type, chain.Priority = nftables.ChainTypeNAT, nftables.ChainPriorityNATDest
	}
	change := func(f func(*nftables.Conn)) {
		h.Must(func() error { c := new(nftables.Conn); f(c); return c.Flush() })
	}
	change(func(c *nftables.Conn) {
		c.AddTable(table)
		c.AddRule(&nftables.Rule{Table: table, Chain: c.AddChain(chain), Exprs: rule})
	})
	return func() { change(func(c *nftables.Conn) { c.DelTable(table) }) }
}

// DropForwarded drops, without a word, the IPv4 packets that a router would pass on and that match.
func (h *Host) DropForwarded(matches ...[]expr.Any) (remove func()) {
	return h.AddRule(nftables.ChainHookForward, append(slices.Concat(matches...), &expr.Verdict{Kind: expr.VerdictDrop})...)
}

func field(base expr.PayloadBase, offset uint32, value []byte) []expr.Any {
	return []expr.Any{&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: uint32(len(value))}, &expr.Cmp{Register: 1, Data: value}}
}

// Redirect sends what comes for one IPv4 address on to another, as publishing a container's port does.
func (h *Host) Redirect(from, to string) {
	h.AddRule(nftables.ChainHookPrerouting, append(To(from),
		&expr.Immediate{Register: 1, Data: netip.MustParseAddr(to).AsSlice()}, &expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1})...)
}

// From matches a source address.
func From(addr string) []expr.Any {
	return field(expr.PayloadBaseNetworkHeader, 12, netip.MustParseAddr(addr).AsSlice())
}

// To matches a destination address.
func To(addr string) []expr.Any {
	return field(expr.PayloadBaseNetworkHeader, 16, netip.MustParseAddr(addr).AsSlice())
}

// ComesBy matches the link on which a packet has arrived.
func ComesBy(link string) []expr.Any {
	return []expr.Any{&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: []byte(link + "\x00")}}
}

// FromPort matches a source port.
func FromPort(port uint16) []expr.Any {
	return field(expr.PayloadBaseTransportHeader, 0, binary.BigEndian.AppendUint16(nil, port))
}

// ToTCPPort matches a segment's destination.
func ToTCPPort(port uint16) []expr.Any {
	isTCP := []expr.Any{&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, &expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_TCP}}}
	return append(isTCP, field(expr.PayloadBaseTransportHeader, 2, binary.BigEndian.AppendUint16(nil, port))...)
}

// Transport matches WireGuard's data and keepalives, but not its handshakes.
func Transport() []expr.Any { return field(expr.PayloadBaseTransportHeader, 8, []byte{4, 0, 0, 0}) }

// Initiations counts the first messages of handshakes that reach this host over IPv4.
func (h *Host) Initiations() *Arrivals {
	port := field(expr.PayloadBaseTransportHeader, 2, binary.BigEndian.AppendUint16(nil, GatewayPort))
	kind := field(expr.PayloadBaseTransportHeader, 8, []byte{1, 0, 0, 0})
	return h.Count(nftables.ChainHookInput, map[nftables.TableFamily][]expr.Any{nftables.TableFamilyIPv4: slices.Concat(port, kind)})
}

// BlackHole makes the way to the gateway narrower than it looks: a router fragments what is larger, and
// a firewall behind it drops fragments.
func (l *Lab) BlackHole(mtu int) {
	l.Internet.SetMTU("gateway", mtu)
	l.Gateway.AddRule(nftables.ChainHookPrerouting,
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 6, Len: 2},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 2, Mask: []byte{0x3f, 0xff}, Xor: []byte{0, 0}},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: []byte{0, 0}}, &expr.Verdict{Kind: expr.VerdictDrop})
}

// OneIn matches every nth packet.
func OneIn(n uint32) []expr.Any {
	return []expr.Any{&expr.Numgen{Register: 1, Modulus: n, Type: unix.NFT_NG_INCREMENTAL}, &expr.Cmp{Register: 1, Data: make([]byte, 4)}}
}

// Trickle sends a datagram ten times a second until the test ends. The lab's servers answer at [Port].
func (h *Host) Trickle(addr string, port uint16) {
	var conn *net.UDPConn
	h.Must(func() (err error) { conn, err = net.ListenUDP("udp", nil); return err })
	h.t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for err := error(nil); !errors.Is(err, net.ErrClosed); time.Sleep(100 * time.Millisecond) {
			_, err = conn.WriteToUDPAddrPort([]byte("?"), netip.AddrPortFrom(netip.MustParseAddr(addr), port))
		}
	}()
}

// Discard takes datagrams at a port, and answers none.
func (h *Host) Discard(port uint16) {
	var conn *net.UDPConn
	h.Must(func() (err error) { conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: int(port)}); return err })
	h.t.Cleanup(func() { _ = conn.Close() })
}

// AwaitSeenAs repeats a short call until the server at addr sees this host come from an address.
func (h *Host) AwaitSeenAs(addr, want string) {
	h.t.Helper()
	for deadline := time.Now().Add(3 * Timeout); ; time.Sleep(20 * time.Millisecond) {
		answer, err := h.Ask(Call{Addr: addr, Timeout: 500 * time.Millisecond})
		if answer.Caller == want {
			return
		}
		require.True(h.t, time.Now().Before(deadline), "%s sees %q and not %s: %v", addr, answer.Caller, want, err)
	}
}

// ForgetFlows empties the host's conntrack table, as a NAT does that restarts.
func (h *Host) ForgetFlows() {
	h.Must(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) })
}
