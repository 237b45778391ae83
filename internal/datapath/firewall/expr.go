package firewall

import (
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// A clause is one match or action of a rule, such as "oifname lo" or "accept".
type clause []expr.Any

// family holds what differs between IPv4 and IPv6 in a rule.
type family struct {
	// suffix ends the names of the family's sets.
	suffix                  string
	protocol                byte
	size, headerSize        uint32
	saddr, daddr            uint32
	addrType                nftables.SetDatatype
	icmp, echo, unreachable byte
	multicast               netip.Prefix
}

var (
	ipv4 = family{
		"4", unix.NFPROTO_IPV4, 4, 20, 12, 16, nftables.TypeIPAddr, unix.IPPROTO_ICMP, 8, 3, netip.MustParsePrefix("224.0.0.0/4"),
	}
	ipv6 = family{
		"6", unix.NFPROTO_IPV6, 16, 40, 8, 24, nftables.TypeIP6Addr, unix.IPPROTO_ICMPV6, 128, 1, netip.MustParsePrefix("ff00::/8"),
	}
	families = []family{ipv4, ipv6}

	transports = []string{"udp", "tcp"}
	protocols  = map[string]byte{"tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP}

	accept = clause{&expr.Verdict{Kind: expr.VerdictAccept}}
	drop   = clause{&expr.Verdict{Kind: expr.VerdictDrop}}
)

func familyOf(addr netip.Addr) family {
	if addr.Is4() {
		return ipv4
	}
	return ipv6
}

// tag ends a rule's comment with the family.
func (f family) tag(why string) string { return why + ", IPv" + f.suffix }

func u32(n uint32) []byte  { return binaryutil.NativeEndian.PutUint32(n) }
func be16(n uint16) []byte { return binaryutil.BigEndian.PutUint16(n) }

func equal(load expr.Any, data ...byte) clause {
	return clause{load, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: data}}
}

// masked compares what load gives, under mask, with data.
func masked(load expr.Any, mask []byte, op expr.CmpOp, data []byte) clause {
	return clause{
		load,
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))},
		&expr.Cmp{Op: op, Register: 1, Data: data},
	}
}

func between(load expr.Any, first, last []byte) clause {
	return clause{load, &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: first, ToData: last}}
}

func meta(key expr.MetaKey) *expr.Meta { return &expr.Meta{Key: key, Register: 1} }
func ct(key expr.CtKey) *expr.Ct       { return &expr.Ct{Key: key, Register: 1} }

func header(base expr.PayloadBase, offset, size uint32) *expr.Payload {
	return &expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: size}
}

func transport(offset, size uint32) *expr.Payload {
	return header(expr.PayloadBaseTransportHeader, offset, size)
}

func (f family) address(offset uint32) *expr.Payload {
	return header(expr.PayloadBaseNetworkHeader, offset, f.size)
}

// Interfaces are matched by name, which a revived tunnel keeps.
func from(name string) clause { return equal(meta(expr.MetaKeyIIFNAME), []byte(name+"\x00")...) }
func via(name string) clause  { return equal(meta(expr.MetaKeyOIFNAME), []byte(name+"\x00")...) }

func notFrom(name string) clause { return negate(from(name)) }
func notVia(name string) clause  { return negate(via(name)) }

// TCP's flags.
const fin, syn, rst, ack = 0x01, 0x02, 0x04, 0x10

func tcpFlags(mask, want byte) clause {
	return append(protocol(unix.IPPROTO_TCP), masked(transport(13, 1), []byte{mask}, expr.CmpOpEq, []byte{want})...)
}

func sourcePort() expr.Any { return transport(0, 2) }

func (f family) is() clause           { return equal(meta(expr.MetaKeyNFPROTO), f.protocol) }
func protocol(number byte) clause     { return equal(meta(expr.MetaKeyL4PROTO), number) }
func marked(mark uint32) clause       { return equal(meta(expr.MetaKeyMARK), u32(mark)...) }
func ports(first, last uint16) clause { return between(transport(2, 2), be16(first), be16(last)) }

func icmpTypes(f family, first, last byte) clause {
	return slices.Concat(f.is(), protocol(f.icmp), between(transport(0, 1), []byte{first}, []byte{last}))
}

func state(bits uint32) clause { return masked(ct(expr.CtKeySTATE), u32(bits), expr.CmpOpNeq, u32(0)) }

// isRedirected matches a connection whose destination has been translated.
func isRedirected() clause {
	const destinationNAT = 1 << 5 // IPS_DST_NAT
	return masked(ct(expr.CtKeySTATUS), u32(destinationNAT), expr.CmpOpNeq, u32(0))
}

// hasBit matches a bit of the connection's mark, and setBit sets one.
func hasBit(bit uint32) clause { return masked(ct(expr.CtKeyMARK), u32(bit), expr.CmpOpNeq, u32(0)) }

func setBit(bit uint32) clause {
	return clause{
		ct(expr.CtKeyMARK),
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: u32(^bit), Xor: u32(bit)},
		&expr.Ct{Key: expr.CtKeyMARK, Register: 1, SourceRegister: true},
	}
}

func to(addr netip.Addr) clause {
	f := familyOf(addr)
	return append(f.is(), equal(f.address(f.daddr), addr.AsSlice()...)...)
}

func fromAddress(addr netip.Addr) clause {
	f := familyOf(addr)
	return append(f.is(), equal(f.address(f.saddr), addr.AsSlice()...)...)
}

// inPrefix compares the address at offset with prefix. The family must have been matched.
func inPrefix(offset uint32, op expr.CmpOp, prefix netip.Prefix) clause {
	return masked(familyOf(prefix.Addr()).address(offset), netipx.PrefixIPNet(prefix).Mask, op, prefix.Addr().AsSlice())
}

func lookup(set *nftables.Set) *expr.Lookup {
	return &expr.Lookup{SourceRegister: 1, SetName: set.Name, SetID: set.ID}
}

// in matches what key loads against a set.
func in(set *nftables.Set, key ...expr.Any) clause { return append(slices.Clone(key), lookup(set)) }

// negate turns the last match of a clause round, which is one of [in] or [equal].
func negate(c clause) clause {
	switch match := c[len(c)-1].(type) {
	case *expr.Lookup:
		match.Invert = true
	case *expr.Cmp:
		match.Op = expr.CmpOpNeq
	}
	return c
}

// addTo puts what key loads into a dynamic set, where it is not there yet.
func addTo(set *nftables.Set, key ...expr.Any) clause {
	return change(unix.NFT_DYNSET_OP_ADD, set, 0, key)
}

// renew also restarts the timeout of an element that is there. Zero is the set's timeout.
//
// No rule deletes an element, since kernels before 6.1.56 and 6.5 never free that one. It is made to expire instead.
func renew(set *nftables.Set, timeout time.Duration, key ...expr.Any) clause {
	return change(unix.NFT_DYNSET_OP_UPDATE, set, timeout, key)
}

func change(operation uint32, set *nftables.Set, timeout time.Duration, key clause) clause {
	return append(slices.Clone(key), &expr.Dynset{SrcRegKey: 1, SetName: set.Name, SetID: set.ID, Operation: operation, Timeout: timeout})
}

func (f family) fromEndpoint(set *nftables.Set) clause { return f.endpoint(f.saddr, 0, set) }
func (f family) toEndpoint(set *nftables.Set) clause   { return f.endpoint(f.daddr, 2, set) }

// endpoint matches the address and the port at these offsets together.
func (f family) endpoint(addrOffset, portOffset uint32, set *nftables.Set) clause {
	return slices.Concat(f.is(), in(set, f.endpointKey(addrOffset, portOffset)...))
}

func (f family) endpointKey(addrOffset, portOffset uint32) clause {
	port := transport(portOffset, 2)
	port.DestRegister = unix.NFT_REG32_00 + f.size/4
	if f.size == 16 {
		port.DestRegister = unix.NFT_REG_2
	}
	return clause{f.address(addrOffset), port}
}

func redirect(addr netip.Addr) clause {
	return clause{
		&expr.Immediate{Register: 1, Data: addr.AsSlice()},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(familyOf(addr).protocol), RegAddrMin: 1},
	}
}
