package lab

import (
	"encoding/binary"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

var clearCounter = &nftables.CounterObj{Table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "lab"}, Name: "clear"}

// clearHeaders returns the set that keeps the beginning of each counted packet of a family: its IP header and four more bytes.
func clearHeaders(family byte) *nftables.Set {
	key := nftables.TypeInteger
	key.Bytes = ipv4.HeaderLen + 4
	if family == unix.NFPROTO_IPV6 {
		key.Bytes = ipv6.HeaderLen + 4
	}
	return &nftables.Set{Table: clearCounter.Table, Name: fmt.Sprint("headers", family), KeyType: key, Dynamic: true, Size: 20}
}

var families = []byte{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}

// countClearPackets counts whatever comes from the node, except WireGuard's datagrams
// and ICMP that carries no payload of the workload's.
func (l *Lab) countClearPackets() {
	is := func(load expr.Any, data ...byte) []expr.Any {
		return []expr.Any{load, &expr.Cmp{Register: 1, Data: data}}
	}
	protocol := &expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}
	header := func(offset, size uint32) expr.Any {
		return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: size}
	}
	destination := &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 16, Len: 2}
	toAHub := slices.Concat(is(&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, unix.NFPROTO_IPV4), is(destination, 169, 254))
	fromNode := is(&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1}, []byte("node\x00")...)
	exempt := [][]expr.Any{
		// A WireGuard message has a type of one byte and three zeros.
		slices.Concat(is(protocol, unix.IPPROTO_UDP), is(header(2, 2), GatewayPort>>8, GatewayPort&0xff), is(header(9, 3), 0, 0, 0)),
		// The gateway's own datagram to a hub that has lost its uplink. The node sends it back by its default route.
		slices.Concat(toAHub, is(protocol, unix.IPPROTO_UDP), is(header(0, 2), GatewayPort>>8, GatewayPort&0xff), is(header(9, 3), 0, 0, 0)),
		// Enrolment, which is the node's own.
		ToTCPPort(GatewayPort),
		slices.Concat(is(protocol, unix.IPPROTO_ICMPV6), []expr.Any{header(0, 1), &expr.Cmp{Op: expr.CmpOpGte, Register: 1, Data: []byte{130}}}),
		// "Destination unreachable" for the gateway's datagrams to a dead tunnel, or to a workload that has gone.
		slices.Concat(is(protocol, unix.IPPROTO_ICMP), is(header(0, 1), 3), is(header(28, 2), GatewayPort>>8, GatewayPort&0xff)),
	}
	l.Internet.Must(func() error {
		var c nftables.Conn
		table := c.AddTable(clearCounter.Table)
		c.AddObj(clearCounter)
		chain := c.AddChain(&nftables.Chain{
			Table: table, Name: "count", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRaw,
		})
		for _, match := range exempt {
			c.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(match, &expr.Verdict{Kind: expr.VerdictAccept})})
		}
		c.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: append(fromNode, &expr.Objref{Type: int(nftables.ObjTypeCounter), Name: clearCounter.Name})})
		for _, family := range families {
			set := clearHeaders(family)
			if err := c.AddSet(set, nil); err != nil {
				return err
			}
			keep := []expr.Any{
				&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Len: set.KeyType.Bytes},
				&expr.Dynset{SrcRegKey: 1, SetName: set.Name, SetID: set.ID},
			}
			ofFamily := is(&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, family)
			c.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: slices.Concat(fromNode, ofFamily, keep)})
		}
		return c.Flush()
	})
}

// InClear returns how many packets have left the node in clear since it was last called.
func (l *Lab) InClear() (packets uint64) {
	l.Internet.Must(func() error {
		var c nftables.Conn
		object, err := c.ResetObject(clearCounter)
		if counter, ok := object.(*nftables.CounterObj); ok {
			packets = counter.Packets
		}
		if packets == 0 {
			return err
		}
		return l.takeClearHeaders(&c)
	})
	return packets
}

func (l *Lab) takeClearHeaders(c *nftables.Conn) error {
	report := fmt.Sprint("counted in clear until ", time.Now().Format(time.StampMilli), ":")
	for _, family := range families {
		headers, err := c.GetSetElements(clearHeaders(family))
		if err != nil {
			return err
		}
		for _, header := range headers {
			report += "\n" + describe(header.Key)
		}
		c.FlushSet(clearHeaders(family))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inClear = append(l.inClear, report)
	return c.Flush()
}

// describe gives the first two words after the IP header too. They are the ports, or ICMP's type with its code, and its checksum.
func describe(packet []byte) string {
	protocol, addresses := packet[9], packet[12:ipv4.HeaderLen]
	if len(packet) > ipv6.HeaderLen {
		protocol, addresses = packet[6], packet[8:ipv6.HeaderLen]
	}
	from, to := net.IP(addresses[:len(addresses)/2]), net.IP(addresses[len(addresses)/2:])
	words := packet[len(packet)-4:]
	return fmt.Sprintf("protocol %d from %s to %s: %d %d", protocol, from, to, binary.BigEndian.Uint16(words), binary.BigEndian.Uint16(words[2:]))
}

// describeClearPackets tells a failed test which packets [Lab.InClear] has counted, those of its controls too.
func (l *Lab) describeClearPackets() {
	if t, ok := l.T.(testing.TB); ok && t.Failed() && len(l.inClear) > 0 {
		t.Log(strings.Join(l.inClear, "\n"))
	}
}
