package firewall

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
)

// This file translates the addresses that stand for names to the real ones. Conntrack keeps the translation of an
// open connection, whatever the name says later.

// Targets maps each address that stands for a name to the name's real addresses in that family, sorted. There may be none.
type Targets map[netip.Addr][]netip.Addr

const (
	// A connection goes to one of a name's addresses by these bits of its source port. So a client's next try may get
	// another, and another replica chooses the same. Linux gives connections even ports, so the last bit is left out.
	portBits, portChoices = 0b1110, 8
	// translatedBit is set on the connections to names.
	translatedBit = datapath.GatewayMark
)

// namesMap returns a profile's map for one family, with those of targets that are in that family.
func namesMap(table *nftables.Table, generation, profile string, f family, targets Targets) set {
	s := set{Set: &nftables.Set{
		Table: table, Name: fmt.Sprintf("%s-names%s-%s", profile, f.suffix, generation),
		IsMap: true, KeyType: f.endpointType(), DataType: f.addrType,
	}}
	for addr, real := range targets {
		if familyOf(addr) != f || len(real) == 0 {
			continue
		}
		for choice := range portChoices {
			element := endpointElement(netip.AddrPortFrom(addr, uint16(choice<<1)))
			element.Val = real[choice%len(real)].AsSlice()
			s.elements = append(s.elements, element)
		}
	}
	return s
}

// translateNames adds the rules of one profile's names in a family. member matches the profile's peers.
func (r *ruleset) translateNames(c gatewayChains, generation string, p Profile, f family, member clause) {
	var prefixes []netip.Prefix
	for addr := range p.Targets {
		prefixes = append(prefixes, cidr.Single(addr))
	}
	listed := r.intervals(p.Name+"-"+generation+"-listed", f, prefixes)
	if listed == nil {
		return
	}
	names := namesMap(r.table, generation, p.Name, f, p.Targets)
	r.addSet(names.Set, names.elements)
	key := f.endpointKey(f.daddr, 0)
	port := key[1].(*expr.Payload).DestRegister
	const target = unix.NFT_REG_3
	choose := clause{
		&expr.Bitwise{SourceRegister: port, DestRegister: port, Len: 2, Mask: be16(portBits), Xor: be16(0)},
		&expr.Lookup{SourceRegister: 1, DestRegister: target, IsDestRegSet: true, SetName: names.Name, SetID: names.ID},
	}
	translate := clause{&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.protocol), RegAddrMin: target}}
	c.names.add(f.tag(p.Name), member, key, choose, setBit(translatedBit), translate)

	// A client then tries the name's other family at once.
	why := f.tag(p.Name + ", a name without an address")
	untranslated := slices.Concat(member, in(listed, f.address(f.daddr)))
	c.forward.add(why, untranslated, protocol(unix.IPPROTO_TCP), clause{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	c.forward.add(why, untranslated, clause{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_HOST_UNREACH}})
}

// Retarget gives one name of a profile's other real addresses, in one step. Both take the name's part of the profile's targets.
func (g *Gateway) Retarget(profile string, before, after Targets) error {
	if maps.EqualFunc(before, after, slices.Equal) {
		return nil
	}
	var err error
	for _, f := range families {
		old, next := namesMap(g.table, g.generation, profile, f, before), namesMap(g.table, g.generation, profile, f, after)
		for i := range old.elements {
			old.elements[i].Val = nil
		}
		if len(old.elements) > 0 {
			err = errors.Join(err, g.conn.SetDeleteElements(old.Set, old.elements))
		}
		if len(next.elements) > 0 {
			err = errors.Join(err, g.conn.SetAddElements(next.Set, next.elements))
		}
	}
	if err := errors.Join(err, g.conn.Flush()); err != nil {
		return g.failed(err)
	}
	return nil
}
