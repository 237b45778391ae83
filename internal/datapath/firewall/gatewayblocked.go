package firewall

import (
	"encoding/binary"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// This file refuses what a profile forbids, so that the caller gets an error at once, and notes it for the gateway's log.

const (
	// The set of each family remembers so many blocked connections, each for so long. Further ones are refused without a note.
	maxBlocked, blockedLasts = 4096, 3 * time.Second
	// A value in a set's key takes whole registers of this size.
	registerSize = 4
)

func blockedSet(table *nftables.Table, generation string, f family) *nftables.Set {
	key := nftables.MustConcatSetType(f.addrType, f.addrType, nftables.TypeInetProto, nftables.TypeInetService, nftables.TypeInetService)
	return &nftables.Set{
		Table: table, Name: "blocked" + f.suffix + "-" + generation, KeyType: key,
		Dynamic: true, HasTimeout: true, Timeout: blockedLasts, Size: maxBlocked,
	}
}

// blockedKey loads a packet's source, destination, protocol, source port and destination port.
func (f family) blockedKey() clause {
	source, destination := f.address(f.saddr), f.address(f.daddr)
	protocol, from, to := meta(expr.MetaKeyL4PROTO), transport(0, 2), transport(2, 2)
	destination.DestRegister = register(f.size)
	protocol.Register = register(2 * f.size)
	from.DestRegister = register(2*f.size + registerSize)
	to.DestRegister = register(2*f.size + 2*registerSize)
	return clause{source, destination, protocol, from, to}
}

// register returns the one at an offset in bytes.
func register(offset uint32) uint32 { return unix.NFT_REG32_00 + offset/registerSize }

// blockChain returns the chain to which forbidden packets jump.
func (r *ruleset) blockChain(generation string, p GatewayPolicy) *chain {
	c := r.chain("block", "", nil, nil)
	for _, own := range p.Addresses {
		f := familyOf(own.Addr())
		blocked := r.addSet(blockedSet(r.table, generation, f), nil)
		c.add(f.tag("note it"), f.is(), addTo(blocked, f.blockedKey()...))
	}
	c.add("reset it", protocol(unix.IPPROTO_TCP), clause{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	c.add("refuse it", clause{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED}})
	return c
}

// Blocked returns the connections that have been refused in the last few seconds. They have no NAT.
func (g *Gateway) Blocked() (blocked []Connection) {
	for _, f := range families {
		elements, _ := g.conn.GetSetElements(blockedSet(g.table, g.generation, f)) // A family without a subnet has no set.
		for _, e := range elements {
			source, _ := netip.AddrFromSlice(e.Key[:f.size])
			destination, _ := netip.AddrFromSlice(e.Key[f.size : 2*f.size])
			protocol, ports := e.Key[2*f.size], e.Key[2*f.size+registerSize:]
			if protocol != unix.IPPROTO_TCP && protocol != unix.IPPROTO_UDP {
				clear(ports)
			}
			blocked = append(blocked, Connection{
				Protocol: protocol,
				From:     netip.AddrPortFrom(source, binary.BigEndian.Uint16(ports)),
				To:       netip.AddrPortFrom(destination, binary.BigEndian.Uint16(ports[registerSize:])),
			})
		}
	}
	return blocked
}
