package worker

import "golang.zx2c4.com/wireguard/tun"

// A link is the TUN device as wireguard-go gets it: with the windows, and without its monitor, which
// would close the socket whenever the link goes down.
type link struct {
	tun.Device
	events            chan tun.Event
	outbound, inbound *window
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
