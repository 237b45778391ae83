package worker

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

const (
	// The kernel segments and joins at most this many datagrams, of this size together.
	maxSegments, maxDatagram = 64, 65535 - 20 - 8
	socketBuffer             = 7 << 20
)

// A bind is the tunnel's UDP socket, for both address families. It is opened and marked once, before
// root is given up.
//
// wireguard-go's own cannot serve. It drops every batch whose datagrams are larger than the path's MTU,
// and after a failover from IPv4 it sends to a wrong IPv6 address.
type bind struct {
	socket *net.UDPConn
	raw    syscall.RawConn
	link   *link
	opened bool
	// While paused is locked, the reader hands nothing over.
	paused sync.Mutex

	// These are the reader's: the last datagram, and what has not been handed over of it.
	datagram, control, rest []byte
	segment                 int
	sender                  *endpoint
}

func newBind(port, mark int, l *link) (b *bind, err error) {
	b = &bind{link: l, datagram: make([]byte, 1<<16), control: make([]byte, 128)}
	b.socket, err = net.ListenUDP("udp", &net.UDPAddr{Port: port})
	if err == nil {
		b.raw, err = b.socket.SyscallConn()
	}
	if err != nil {
		return nil, err
	}
	return b, datapath.WithFd(b.socket, func(fd int) error {
		// The tunnel works without any of these. Forcing a buffer's size takes root of the whole node.
		for _, option := range [][3]int{
			{unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer}, {unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer},
			{unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer}, {unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, socketBuffer},
			{unix.SOL_UDP, unix.UDP_GRO, 1}, {unix.SOL_IP, unix.IP_PKTINFO, 1}, {unix.SOL_IPV6, unix.IPV6_RECVPKTINFO, 1},
			// Routers may fragment, as they may for the kernel's WireGuard.
			{unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DONT},
		} {
			_ = unix.SetsockoptInt(fd, option[0], option[1], option[2])
		}
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, mark)
	})
}

// Open starts the reader. A later call for no port in particular moves the socket to another.
func (b *bind) Open(port uint16) ([]conn.ReceiveFunc, uint16, error) {
	err := datapath.WithFd(b.socket, func(fd int) error {
		if b.opened && port == 0 {
			_ = datapath.Disconnect(fd) // A port that was asked for stays.
			// One of these is of its family.
			_ = unix.Bind(fd, &unix.SockaddrInet6{})
			_ = unix.Bind(fd, &unix.SockaddrInet4{})
		}
		local, err := unix.Getsockname(fd)
		own, _ := readEndpoint(local, nil)
		port = own.to.Port()
		b.opened = true
		return err
	})
	return []conn.ReceiveFunc{b.receive}, port, errors.Join(err, b.socket.SetReadDeadline(time.Time{}))
}

// Close only stops the reader, since no other socket could be marked.
func (b *bind) Close() error { return b.socket.SetReadDeadline(time.Unix(1, 0)) }

func (*bind) SetMark(uint32) error { return nil }
func (*bind) BatchSize() int       { return conn.IdealBatchSize }

func (*bind) ParseEndpoint(text string) (conn.Endpoint, error) {
	to, err := netip.ParseAddrPort(text)
	return &endpoint{to: to}, err
}

// carriesPacket is false for handshakes and keepalives, which come from no link and go to none.
func carriesPacket(datagram []byte) bool {
	return len(datagram) > device.MessageKeepaliveSize && datagram[0] == device.MessageTransportType
}

// receive waits for a datagram, and adds those that are there already.
func (b *bind) receive(buffers [][]byte, sizes []int, senders []conn.Endpoint) (n int, err error) {
	b.link.inbound.await(buffers)
	for ; n < len(buffers); n++ {
		if len(b.rest) == 0 {
			if n > len(buffers)-maxSegments {
				break
			}
			err := b.read(n == 0)
			if errors.Is(err, os.ErrDeadlineExceeded) {
				return 0, net.ErrClosed
			}
			if err != nil {
				break
			}
		}
		sizes[n] = copy(buffers[n], b.rest[:min(b.segment, len(b.rest))])
		senders[n] = b.sender
		b.rest = b.rest[sizes[n]:]
		b.link.inbound.admit(buffers[n], carriesPacket(buffers[n][:sizes[n]]))
	}
	b.paused.Lock()
	defer b.paused.Unlock()
	return n, nil
}

func (b *bind) read(wait bool) (err error) {
	var size, controlSize int
	var sender unix.Sockaddr
	waitErr := b.raw.Read(func(fd uintptr) bool {
		size, controlSize, _, sender, err = unix.Recvmsg(int(fd), b.datagram, b.control, 0)
		return !wait || !errors.Is(err, unix.EAGAIN)
	})
	if waitErr != nil || err != nil {
		return cmp.Or(waitErr, err)
	}
	b.sender, b.segment = readEndpoint(sender, b.control[:controlSize])
	b.rest = b.datagram[:size]
	b.segment = cmp.Or(b.segment, size)
	return nil
}

// Send hands each run of datagrams of one size to the kernel at once.
func (b *bind) Send(datagrams [][]byte, to conn.Endpoint) error {
	packets := 0
	for _, datagram := range datagrams {
		if carriesPacket(datagram) {
			packets++
		}
	}
	if datagrams[0][0] == device.MessageTransportType {
		b.link.countAnswer()
	}
	return b.link.outbound.write(packets, func() (err error) {
		for n := 0; len(datagrams) > 0 && err == nil; datagrams = datagrams[n:] {
			n = runLength(datagrams)
			err = b.send(datagrams[:n], to.(*endpoint))
		}
		return err
	})
}

// runLength counts the datagrams that can leave together. Only the last may be shorter than the first.
func runLength(datagrams [][]byte) int {
	size := len(datagrams[0])
	n := 1
	most := min(len(datagrams), maxSegments, maxDatagram/size)
	for n < most && len(datagrams[n-1]) == size && len(datagrams[n]) <= size {
		n++
	}
	return n
}

func (b *bind) send(run [][]byte, to *endpoint) (err error) {
	control := to.control()
	if len(run) > 1 {
		header := unix.Cmsghdr{Level: unix.SOL_UDP, Type: unix.UDP_SEGMENT}
		header.SetLen(unix.CmsgLen(2))
		message := make([]byte, unix.CmsgSpace(2))
		*(*unix.Cmsghdr)(unsafe.Pointer(&message[0])) = header
		binary.NativeEndian.PutUint16(message[unix.CmsgLen(0):], uint16(len(run[0])))
		control = append(control, message...)
	}
	waitErr := b.raw.Write(func(fd uintptr) bool {
		_, err = unix.SendmsgBuffers(int(fd), run, control, datapath.Sockaddr(to.to), 0)
		return !errors.Is(err, unix.EAGAIN)
	})
	if waitErr != nil || err == nil || len(run) == 1 {
		return cmp.Or(waitErr, err)
	}
	// The kernel fragments no run, and segments none for a link without checksum offload.
	for i := range run {
		if err := b.send(run[i:i+1], to); err != nil {
			return err
		}
	}
	return nil
}
