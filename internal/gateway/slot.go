package gateway

import (
	"encoding/binary"
	"net/netip"
)

// A Slot is an address's distance from the start of its subnet. A lease has the same in both families.
type Slot uint32

const (
	ownSlot, firstSlot Slot = 1, 2
	// maxHostBits gives as many peers as wireguard-go takes.
	maxHostBits = 16
)

// lastSlot leaves a subnet's broadcast address out.
func (f Fixed) lastSlot() Slot {
	bits := maxHostBits
	for _, subnet := range f.Subnets {
		if subnet.IsValid() {
			bits = min(bits, subnet.Addr().BitLen()-subnet.Bits())
		}
	}
	return 1<<bits - 2
}

// Addresses returns a slot's, with the lengths of their subnets.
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

// addrs is [Fixed.Addresses] without the lengths.
func (f Fixed) addrs(slot Slot) (addrs []netip.Addr) {
	for _, address := range f.Addresses(slot) {
		addrs = append(addrs, address.Addr())
	}
	return addrs
}
