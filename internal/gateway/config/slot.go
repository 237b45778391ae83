package config

import (
	"encoding/binary"
	"net/netip"
	"slices"
)

// A Slot is an address's distance from the start of its subnet. A lease has the same in both families.
type Slot uint32

const (
	// OwnSlot is the slot of the gateway's own addresses.
	OwnSlot Slot = 1
	// FirstSlot is the first that a lease can have.
	FirstSlot Slot = 2
)

// maxHostBits gives as many peers as wireguard-go takes.
const maxHostBits = 16

// LastSlot leaves a subnet's broadcast address out.
func (f Fixed) LastSlot() Slot {
	bits := maxHostBits
	for _, subnet := range f.Subnets {
		if subnet.IsValid() {
			bits = min(bits, subnet.Addr().BitLen()-subnet.Bits())
		}
	}
	return 1<<bits - 2
}

// Addresses returns the addresses of a slot, with the prefix lengths of their subnets.
func (f Fixed) Addresses(slot Slot) (addresses []netip.Prefix) {
	for _, subnet := range f.Subnets {
		if subnet.IsValid() {
			bytes := subnet.Addr().AsSlice()
			tail := bytes[len(bytes)-4:]
			binary.BigEndian.PutUint32(tail, binary.BigEndian.Uint32(tail)+uint32(slot))
			addr, _ := netip.AddrFromSlice(bytes)
			addresses = append(addresses, netip.PrefixFrom(addr, subnet.Bits()))
		}
	}
	return addresses
}

// Addrs is [Fixed.Addresses] without the lengths.
func (f Fixed) Addrs(slot Slot) (addrs []netip.Addr) {
	for _, address := range f.Addresses(slot) {
		addrs = append(addrs, address.Addr())
	}
	return addrs
}

// SlotOf returns the slot of an address. ok is false for an address that no lease can have.
func (f Fixed) SlotOf(addr netip.Addr) (_ Slot, ok bool) {
	for _, subnet := range f.Subnets {
		if !subnet.Contains(addr) {
			continue
		}
		slot := Slot(lastWord(addr) - lastWord(subnet.Addr()))
		return slot, slot >= FirstSlot && slot <= f.LastSlot() && slices.Contains(f.Addrs(slot), addr)
	}
	return 0, false
}

func lastWord(addr netip.Addr) uint32 {
	bytes := addr.As16()
	return binary.BigEndian.Uint32(bytes[12:])
}

// Room returns how many leases the subnets hold.
func (f Fixed) Room() int { return int(f.LastSlot()-FirstSlot) + 1 }
