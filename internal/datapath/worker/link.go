package worker

import (
	"sync"

	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"
)

// A link is the TUN device as wireguard-go gets it: with the windows, and without its monitor, which
// would close the socket whenever the link goes down.
type link struct {
	tun.Device
	events            chan tun.Event
	outbound, inbound *window
	answered          sync.Once
}

func (l *link) Events() <-chan tun.Event { return l.events }

func (l *link) Read(buffers [][]byte, sizes []int, offset int) (int, error) {
	l.outbound.await(buffers)
	n, err := l.Device.Read(buffers, sizes, offset)
	for _, buffer := range buffers[:n] {
		l.outbound.admit(buffer, true)
	}
	return n, err
}

func (l *link) Write(buffers [][]byte, offset int) (n int, err error) {
	err = l.inbound.write(len(buffers), func() (err error) { n, err = l.Device.Write(buffers, offset); return err })
	return n, err
}

// countAnswer makes the first handshake count as a received packet, as it does on the kernel's link.
// That counter is all that keybridgectl guard can see. The kernel drops the packet, an empty IPv4 header.
func (l *link) countAnswer() {
	l.answered.Do(func() {
		const offset = device.MessageTransportOffsetContent
		buffer := make([]byte, offset+20)
		buffer[offset] = 4 << 4
		_, _ = l.Device.Write([][]byte{buffer}, offset)
	})
}
