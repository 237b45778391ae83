package firewall

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// traceTimeout is how long a datagram may be out of sight, as while it waits for its next hop's link address.
const traceTimeout = time.Second

// A Hook is the start or the end of one of netfilter's hooks.
type Hook string

// The hooks. A forwarded datagram passes the first five in this order.
const (
	Arrived   Hook = "arrived"
	Admitted  Hook = "admitted"
	Routed    Hook = "routed"
	Forwarded Hook = "forwarded"
	Left      Hook = "left"
	Sent      Hook = "sent"
	Delivered Hook = "delivered"
)

// Each of these is a chain that runs before or after all others at that place.
const first, last = -1 << 30, 1 << 30

var hooks = []struct {
	name     Hook
	number   *nftables.ChainHook
	priority nftables.ChainPriority
}{
	{Arrived, nftables.ChainHookPrerouting, first}, {Admitted, nftables.ChainHookPrerouting, last},
	{Routed, nftables.ChainHookForward, first}, {Forwarded, nftables.ChainHookForward, last},
	{Left, nftables.ChainHookPostrouting, last},
	{Sent, nftables.ChainHookOutput, first}, {Delivered, nftables.ChainHookInput, last},
}

// ChainName names a chain as nft does.
type ChainName struct {
	Family, Table, Chain string
}

var familyNames = map[byte]string{
	unix.NFPROTO_INET: "inet", unix.NFPROTO_IPV4: "ip", unix.NFPROTO_IPV6: "ip6", unix.NFPROTO_BRIDGE: "bridge",
}

// A Trace is the way of one datagram.
type Trace struct {
	// Reached is the last hook, or empty where the datagram has not been seen.
	Reached Hook
	// Source is the datagram's address there.
	Source netip.Addr
	// Visited lists the chains that have had a say, but for the tracer's own.
	Visited []ChainName
	// StoppedBy is the chain that has dropped the datagram, or has queued it to a program that has not passed it on.
	StoppedBy ChainName
	// ByPolicy is set where that was the chain's policy, and no rule.
	ByPolicy bool
}

// A Tracer follows datagrams through every chain of one namespace, by the kernel's nftrace. Its table
// belongs to its socket, so the kernel removes it however the process ends.
type Tracer struct {
	conn    *nftables.Conn
	table   *nftables.Table
	reports *netlink.Conn
	// label starts each datagram's payload. Its first bytes are no WireGuard message's.
	label [8]byte

	mu     sync.Mutex
	serial uint32
	// followed has the datagrams that are under way, by their serial, and traces by the kernel's id.
	followed, traces map[uint32]*following
}

type following struct {
	Trace
	end func()
}

// OpenTracer takes a namespace's descriptor, or zero for this process's.
func OpenTracer(netns int) (*Tracer, error) {
	t := &Tracer{followed: map[uint32]*following{}, traces: map[uint32]*following{}}
	_, _ = rand.Read(t.label[4:]) // It never fails.
	t.table = &nftables.Table{Family: nftables.TableFamilyINet, Name: fmt.Sprintf("keybridge-trace-%x", t.label[4:])}
	var err error
	t.reports, err = netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{NetNS: netns, Groups: 1 << (unix.NFNLGRP_NFTRACE - 1)})
	if err != nil {
		return nil, fmt.Errorf("cannot trace a datagram: %w", err)
	}
	_ = t.reports.SetReadBuffer(socketBuffer) // A small one does for a few datagrams.
	t.conn, err = dial(nftables.WithNetNSFd(netns), nftables.WithSockOptions(setDeadline, t.createOwnedTable))
	if err != nil {
		return nil, errors.Join(err, t.reports.Close())
	}
	if err := t.addHooks(); err != nil {
		t.Close()
		return nil, fmt.Errorf("cannot trace a datagram: %w", err)
	}
	go t.listen()
	return t, nil
}

// createOwnedTable makes its own batch, since the library sends no flags with a table.
func (t *Tracer) createOwnedTable(socket *netlink.Conn) error {
	const ownerFlag = 2
	attributes := netlink.NewAttributeEncoder()
	attributes.ByteOrder = binary.BigEndian
	attributes.String(unix.NFTA_TABLE_NAME, t.table.Name)
	attributes.Uint32(unix.NFTA_TABLE_FLAGS, ownerFlag)
	encoded, err := attributes.Encode()
	if err != nil {
		return err
	}
	boundary := func(kind netlink.HeaderType) netlink.Message {
		return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request}, Data: []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}}
	}
	create := netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE, Flags: netlink.Request | netlink.Acknowledge},
		Data:   append([]byte{unix.NFPROTO_INET, 0, 0, 0}, encoded...),
	}
	batch := []netlink.Message{boundary(unix.NFNL_MSG_BATCH_BEGIN), create, boundary(unix.NFNL_MSG_BATCH_END)}
	if _, err := socket.SendMessages(batch); err != nil {
		return err
	}
	_, err = socket.Receive()
	return err
}

func (t *Tracer) addHooks() error {
	trace := clause{&expr.Immediate{Register: 1, Data: []byte{1}}, &expr.Meta{Key: expr.MetaKeyNFTRACE, Register: 1, SourceRegister: true}}
	r := &ruleset{table: t.table}
	for _, hook := range hooks {
		c := r.chain(string(hook.name), nftables.ChainTypeFilter, hook.number, new(hook.priority))
		if hook.name == Arrived || hook.name == Sent {
			c.add("trace", protocol(unix.IPPROTO_UDP), equal(transport(8, uint32(len(t.label))), t.label[:]...), trace)
		}
	}
	r.queueChains(t.conn)
	return t.conn.Flush()
}

// Close removes the table.
func (t *Tracer) Close() {
	_ = t.reports.Close()
	_ = t.conn.CloseLasting()
}

// Follow has send send a payload as a UDP datagram, and returns how far that has got.
func (t *Tracer) Follow(send func(payload []byte) error) (Trace, error) {
	ended := make(chan struct{})
	f := &following{end: sync.OnceFunc(func() { close(ended) })}
	t.mu.Lock()
	t.serial++
	serial := t.serial
	t.followed[serial] = f
	t.mu.Unlock()

	err := send(binary.BigEndian.AppendUint32(t.label[:], serial))
	if err == nil {
		t.await(serial, ended)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.followed, serial)
	return f.Trace, err
}

// await returns when a trace has ended. On a busy machine reports can still be unread at the timeout, so the kernel
// is then asked for an acknowledgement, which comes behind them.
func (t *Tracer) await(serial uint32, ended <-chan struct{}) {
	select {
	case <-ended:
		return
	case <-time.After(traceTimeout):
	}
	barrier := netlink.Message{Header: netlink.Header{Type: netlink.Noop, Flags: netlink.Request | netlink.Acknowledge, Sequence: serial}}
	_, _ = t.reports.Send(barrier) // The second timeout is for that.
	select {
	case <-ended:
	case <-time.After(10 * traceTimeout):
	}
}

func (t *Tracer) listen() {
	for {
		messages, err := t.reports.Receive()
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		for _, message := range messages {
			if message.Header.Type == netlink.Error {
				t.end(message.Header.Sequence)
			} else {
				t.take(parseStep(message.Data))
			}
		}
	}
}

func (t *Tracer) end(serial uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f := t.followed[serial]; f != nil {
		f.end()
	}
}

// take adds a step to its datagram's trace. Each base chain's first step has the packet's headers, and the others only its id.
func (t *Tracer) take(s step) {
	const udpHeader = 8
	t.mu.Lock()
	defer t.mu.Unlock()
	if s.transport != nil {
		delete(t.traces, s.id)
		serial, isOurs := bytes.CutPrefix(s.transport[min(udpHeader, len(s.transport)):], t.label[:])
		if isOurs && len(serial) == 4 {
			t.traces[s.id] = t.followed[binary.BigEndian.Uint32(serial)]
		}
	}
	f := t.traces[s.id]
	switch {
	case f == nil:
	case s.Table == t.table.Name:
		f.reach(s)
	default:
		f.visit(s)
	}
}

func (f *following) reach(s step) {
	f.Reached = Hook(s.Chain)
	f.StoppedBy = ChainName{} // A queue's program has passed it on.
	if s.source.IsValid() {
		f.Source = s.source
	}
	if f.Reached == Left || f.Reached == Delivered {
		f.end()
	}
}

func (f *following) visit(s step) {
	f.Visited = append(f.Visited, s.ChainName)
	if s.verdict == expr.VerdictDrop || s.verdict == expr.VerdictQueue {
		f.StoppedBy = s.ChainName
		f.ByPolicy = s.byPolicy
	}
	if s.verdict == expr.VerdictDrop {
		f.end()
	}
}

// A step is one report of the kernel's: a rule that has matched, or the end of a chain.
type step struct {
	ChainName
	id        uint32
	verdict   expr.VerdictKind
	byPolicy  bool
	source    netip.Addr
	transport []byte
}

// parseStep returns a step of no trace for what it cannot read.
func parseStep(data []byte) step {
	const headerSize = 4
	s := step{verdict: expr.VerdictContinue}
	attributes, err := netlink.NewAttributeDecoder(data[min(headerSize, len(data)):])
	if err != nil || len(data) < headerSize {
		return s
	}
	attributes.ByteOrder = binary.BigEndian
	s.Family = familyNames[data[0]]
	for attributes.Next() {
		switch attributes.Type() {
		case unix.NFTA_TRACE_TABLE:
			s.Table = attributes.String()
		case unix.NFTA_TRACE_CHAIN:
			s.Chain = attributes.String()
		case unix.NFTA_TRACE_ID:
			s.id = attributes.Uint32()
		case unix.NFTA_TRACE_POLICY:
			s.verdict = expr.VerdictKind(attributes.Uint32())
			s.byPolicy = true
		case unix.NFTA_TRACE_VERDICT:
			attributes.Nested(s.parseVerdict)
		case unix.NFTA_TRACE_NETWORK_HEADER:
			s.source = sourceOf(attributes.Bytes())
		case unix.NFTA_TRACE_TRANSPORT_HEADER:
			s.transport = attributes.Bytes()
		}
	}
	return s
}

func (s *step) parseVerdict(attributes *netlink.AttributeDecoder) error {
	for attributes.Next() {
		if attributes.Type() != unix.NFTA_VERDICT_CODE {
			continue
		}
		// Netfilter's own verdicts have a queue's number or a reason in their upper bits.
		if code := int32(attributes.Uint32()); code >= 0 {
			s.verdict = expr.VerdictKind(code & 0xff)
		}
	}
	return nil
}

func sourceOf(header []byte) netip.Addr {
	f := ipv4
	if len(header) > 0 && header[0]>>4 == 6 {
		f = ipv6
	}
	if len(header) < int(f.daddr) {
		return netip.Addr{}
	}
	source, _ := netip.AddrFromSlice(header[f.saddr:f.daddr])
	return source
}
