package sockets

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"
)

// This file reads and writes TCP segments without data.

const (
	ipv4HeaderSize, ipv6HeaderSize, tcpHeaderSize = 20, 40, 20
	// These are offsets in the TCP header.
	sequenceAt, headerSizeAt, flagsAt, checksumAt = 4, 12, 13, 16

	flagSYN, flagACK = 0x02, 0x10
	hopLimit         = 64
)

// A segment is a TCP header with its options. Its ports and its checksum are filled in when it is sent.
type segment []byte

// challenge is a segment that does not belong into an open connection. The socket answers it with an ACK, by RFC 5961, and
// takes nothing from it. Unlike a SYN alone, it starts no connection in conntrack or at a listener.
func challenge() segment {
	s := make(segment, tcpHeaderSize)
	s[headerSizeAt] = tcpHeaderSize / 4 << 4
	s[flagsAt] = flagSYN | flagACK
	return s
}

// keepalive turns a socket's own ACK into the probe that TCP would send: one byte before all that the far side has confirmed.
func keepalive(ack segment, unacknowledged uint32) segment {
	probe := slices.Clone(ack)
	binary.BigEndian.PutUint32(probe[sequenceAt:], binary.BigEndian.Uint32(ack[sequenceAt:])-unacknowledged-1)
	return probe
}

// parseACK returns nil for any packet but an ACK without data. The sender is the flow's local end.
func parseACK(packet []byte) (flow, segment) {
	var addresses, s []byte
	switch {
	case len(packet) >= ipv4HeaderSize+tcpHeaderSize && packet[0] == 0x45 && packet[9] == unix.IPPROTO_TCP:
		addresses, s = packet[12:ipv4HeaderSize], packet[ipv4HeaderSize:]
	case len(packet) >= ipv6HeaderSize+tcpHeaderSize && packet[0]>>4 == 6 && packet[6] == unix.IPPROTO_TCP:
		addresses, s = packet[8:ipv6HeaderSize], packet[ipv6HeaderSize:]
	default:
		return flow{}, nil
	}
	if s[flagsAt] != flagACK || int(s[headerSizeAt]>>4)*4 != len(s) {
		return flow{}, nil
	}
	source, _ := netip.AddrFromSlice(addresses[:len(addresses)/2])
	destination, _ := netip.AddrFromSlice(addresses[len(addresses)/2:])
	from, to := binary.BigEndian.Uint16(s), binary.BigEndian.Uint16(s[2:])
	return flow{netip.AddrPortFrom(source, from), netip.AddrPortFrom(destination, to)}, slices.Clone(s)
}

// packet puts an IP header before the segment. The kernel fills in the length and the checksum of an IPv4 header.
func (s segment) packet(from, to netip.AddrPort) []byte {
	s = slices.Clone(s)
	addresses := slices.Concat(from.Addr().AsSlice(), to.Addr().AsSlice())
	binary.BigEndian.PutUint16(s, from.Port())
	binary.BigEndian.PutUint16(s[2:], to.Port())
	binary.BigEndian.PutUint16(s[checksumAt:], 0)
	pseudoHeader := append(slices.Clone(addresses), 0, unix.IPPROTO_TCP, 0, byte(len(s)))
	binary.BigEndian.PutUint16(s[checksumAt:], checksum(slices.Concat(pseudoHeader, s)))
	if from.Addr().Is4() {
		return slices.Concat([]byte{0x45, 0, 0, 0, 0, 0, 0, 0, hopLimit, unix.IPPROTO_TCP, 0, 0}, addresses, s)
	}
	return slices.Concat([]byte{0x60, 0, 0, 0, 0, byte(len(s)), unix.IPPROTO_TCP, hopLimit}, addresses, s)
}

// checksum is that of RFC 1071, for an even number of bytes.
func checksum(data []byte) uint16 {
	var sum uint32
	for word := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}
