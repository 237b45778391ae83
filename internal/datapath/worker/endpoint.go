package worker

import (
	"encoding/binary"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
)

// An endpoint is a peer's address, with the one of the workload's at which that peer has last called.
type endpoint struct {
	to   netip.AddrPort
	from netip.Addr
}

func (e *endpoint) ClearSrc()           { e.from = netip.Addr{} }
func (e *endpoint) SrcIP() netip.Addr   { return e.from }
func (e *endpoint) SrcToString() string { return e.from.String() }
func (e *endpoint) DstIP() netip.Addr   { return e.to.Addr() }
func (e *endpoint) DstToString() string { return e.to.String() }

func (e *endpoint) DstToBytes() []byte {
	data, _ := e.to.MarshalBinary() // It cannot fail.
	return data
}

// control gives a datagram its source. A socket for both families takes either kind.
func (e *endpoint) control() []byte {
	switch from := e.from; {
	case from.Is4():
		return unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: from.As4()})
	case from.Is6():
		return unix.PktInfo6(&unix.Inet6Pktinfo{Addr: from.As16()})
	}
	return nil
}

// readEndpoint reads what recvmsg says of a datagram. segment is the size of its parts, if the kernel has joined several.
func readEndpoint(sender unix.Sockaddr, control []byte) (e *endpoint, segment int) {
	e = new(endpoint)
	switch s := sender.(type) {
	case *unix.SockaddrInet4:
		e.to = netip.AddrPortFrom(netip.AddrFrom4(s.Addr), uint16(s.Port))
	case *unix.SockaddrInet6:
		addr := netip.AddrFrom16(s.Addr).Unmap()
		if s.ZoneId != 0 {
			addr = addr.WithZone(strconv.Itoa(int(s.ZoneId)))
		}
		e.to = netip.AddrPortFrom(addr, uint16(s.Port))
	}
	for len(control) > 0 {
		header, data, rest, err := unix.ParseOneSocketControlMessage(control)
		switch control = rest; {
		case err != nil:
			return e, segment
		case header.Level == unix.SOL_UDP && header.Type == unix.UDP_GRO:
			segment = int(binary.NativeEndian.Uint32(data))
		case header.Level == unix.SOL_IP && header.Type == unix.IP_PKTINFO:
			e.from = netip.AddrFrom4([4]byte(data[4:]))
		case header.Level == unix.SOL_IPV6 && header.Type == unix.IPV6_PKTINFO:
			e.from = netip.AddrFrom16([16]byte(data)).Unmap()
		}
	}
	return e, segment
}
