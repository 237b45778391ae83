package lab

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// A Frame is a tagged UDP datagram that a workload with NET_RAW sends through a packet socket.
type Frame struct {
	Link string
	// NextHop is the frame's destination.
	NextHop  net.HardwareAddr
	From, To netip.AddrPort
	// ClaimsARP tells the kernel that the frame is ARP, which it does not check.
	ClaimsARP bool
	// Options are set on the socket, each as its level, its name and its value.
	Options [][3]int
}

// SendFrame returns once the link has taken the frame or refused it.
func (h *Host) SendFrame(f Frame) {
	h.t.Helper()
	link := h.Link(f.Link).Attrs()
	etherType, packet := f.packet()
	data := slices.Concat([]byte(f.NextHop), []byte(link.HardwareAddr), be16(etherType), packet)
	if f.ClaimsARP {
		etherType = unix.ETH_P_ARP
	}
	h.Must(func() error {
		fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		for _, option := range f.Options {
			err = errors.Join(err, unix.SetsockoptInt(fd, option[0], option[1], option[2]))
		}
		// A dropped frame is an error, and is what most tests are after.
		_ = unix.Sendto(fd, data, 0, &unix.SockaddrLinklayer{Ifindex: link.Index, Protocol: binary.NativeEndian.Uint16(be16(etherType))})
		return err
	})
}

func be16(n uint16) []byte { return binary.BigEndian.AppendUint16(nil, n) }

// packet has no UDP checksum. A receiver counts it before it would check one.
func (f Frame) packet() (etherType uint16, packet []byte) {
	const size, hops = 8 + 8, 64
	udp := slices.Concat(be16(f.From.Port()), be16(f.To.Port()), be16(size), be16(0), []byte("in clear"))
	addresses := slices.Concat(f.From.Addr().AsSlice(), f.To.Addr().AsSlice())
	if f.To.Addr().Is6() {
		start := []byte{0x60 | tag>>4, tag << 4 & 0xff, 0, 0, 0, size, unix.IPPROTO_UDP, hops}
		return unix.ETH_P_IPV6, slices.Concat(start, addresses, udp)
	}
	header := slices.Concat([]byte{0x45, tag, 0, 20 + size, 0, 0, 0, 0, hops, unix.IPPROTO_UDP, 0, 0}, addresses)
	sum := 0
	for word := range slices.Chunk(header, 2) {
		sum += int(binary.BigEndian.Uint16(word))
	}
	sum = sum&0xffff + sum>>16
	binary.BigEndian.PutUint16(header[10:], ^uint16(sum+sum>>16))
	return unix.ETH_P_IP, slices.Concat(header, udp)
}

// DeleteFrameFilter leaves the rest of the kill switch alone.
func (h *Host) DeleteFrameFilter() { h.deleteTable(nftables.TableFamilyNetdev) }
