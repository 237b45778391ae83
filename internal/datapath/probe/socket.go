// Package probe sends from a workload's namespace, for what a tunnel's counters cannot tell, and for a forwarded
// port. Every socket but those to an endpoint is bound to the tunnel's link, so nothing that it sends can leave another way.
package probe

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// Tunnel is a link in a namespace.
type Tunnel struct {
	NetNS netns.Ref
	Link  string
}

// A socket is connected to one address.
type socket struct {
	*os.File
	// stop detaches it from its context.
	stop func() bool
}

// dial connects through the tunnel.
func (t Tunnel) dial(ctx context.Context, kind, protocol int, to netip.AddrPort) (*socket, error) {
	ns, err := t.NetNS.Open()
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	return dial(ctx, ns, kind, protocol, to, func(fd int) error { return unix.BindToDevice(fd, t.Link) })
}

// dial returns before a TCP connection is made. steer says which way the socket takes. Its calls fail once ctx has ended.
func dial(ctx context.Context, ns *netns.NS, kind, protocol int, to netip.AddrPort, steer func(fd int) error) (*socket, error) {
	family := unix.AF_INET6
	if to.Addr().Is4() {
		family = unix.AF_INET
	}
	var fd int
	if err := ns.Do(func() (err error) {
		fd, err = unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
		return err
	}); err != nil {
		return nil, err
	}
	err := steer(fd)
	if err == nil {
		err = datapath.Ignore(unix.Connect(fd, datapath.Sockaddr(to)), unix.EINPROGRESS)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	f := os.NewFile(uintptr(fd), "probe")
	return &socket{f, context.AfterFunc(ctx, func() { _ = f.Close() })}, nil
}

func (s *socket) close() {
	s.stop()
	_ = s.Close()
}

// Reaches reports whether a TCP connection can be made. It starts another every quarter of a second for three
// seconds, so that loss alone does not fail it.
func (t Tunnel) Reaches(ctx context.Context, to netip.AddrPort) bool {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	var connected atomic.Bool
	ticks := time.Tick(250 * time.Millisecond)
	for {
		go func() {
			if err := t.connect(ctx, to); err == nil {
				connected.Store(true)
				cancel()
			}
		}()
		select {
		case <-ctx.Done():
			return connected.Load()
		case <-ticks:
		}
	}
}

// connect makes a TCP connection, and hangs up.
func (t Tunnel) connect(ctx context.Context, to netip.AddrPort) error {
	s, err := t.dial(ctx, unix.SOCK_STREAM, 0, to)
	if err != nil {
		return err
	}
	defer s.close()
	raw, err := s.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	if raw.Write(func(fd uintptr) bool {
		if code, _ := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR); code != 0 {
			failure = unix.Errno(code)
		}
		_, pending := unix.Getpeername(int(fd))
		return failure != nil || pending == nil
	}) != nil {
		return os.ErrDeadlineExceeded
	}
	return failure
}
