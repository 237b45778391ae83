package forwarder

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

const (
	// Each way has this many sockets in each family, and so at most as many queries in flight.
	udpSockets, tcpSockets = 64, 8
	// maxWaiting bounds a way's queries, with those that wait for a socket.
	maxWaiting = 128
	// A server gets tryTimeout while there is another to ask. queryTimeout is below a resolver library's.
	tryTimeout, queryTimeout = 1500 * time.Millisecond, 4500 * time.Millisecond
	// passOver is how long a server that has failed is asked last.
	passOver = 15 * time.Second
)

// A way leads to resolvers, around the tunnel or through it. The kill switch knows its packets by their
// mark, which takes root to set. So all its sockets are made at the start, and connected anew for each query.
type way struct {
	pools   map[pool]chan *os.File
	waiting atomic.Int32
	// failed holds the time of each server's last failure.
	failed sync.Map
}

type pool struct{ six, tcp bool }

func newWay(mark int) (*way, error) {
	w := &way{pools: map[pool]chan *os.File{}}
	for _, p := range []pool{{false, false}, {false, true}, {true, false}, {true, true}} {
		family, kind, size := unix.AF_INET, unix.SOCK_DGRAM, udpSockets
		if p.six {
			family = unix.AF_INET6
		}
		if p.tcp {
			kind, size = unix.SOCK_STREAM, tcpSockets
		}
		w.pools[p] = make(chan *os.File, size)
		for range size {
			fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
			if errors.Is(err, unix.EAFNOSUPPORT) {
				delete(w.pools, p)
				break
			}
			if err == nil {
				err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, mark)
			}
			if err != nil {
				return nil, err
			}
			w.pools[p] <- os.NewFile(uintptr(fd), "upstream")
		}
	}
	return w, nil
}

// ask returns the first answer that is not a failure, else the last failure, else nil.
func (w *way) ask(query *dns.Msg, servers []netip.AddrPort, overTCP bool) (last *dns.Msg) {
	defer w.waiting.Add(-1)
	if w.waiting.Add(1) > maxWaiting {
		return nil
	}
	var fresh, stale []netip.AddrPort
	for _, server := range servers {
		at, ok := w.failed.Load(server)
		if ok && time.Since(at.(time.Time)) < passOver {
			stale = append(stale, server)
		} else {
			fresh = append(fresh, server)
		}
	}
	end := time.Now().Add(queryTimeout)
	for i, server := range append(fresh, stale...) {
		timeout := time.Until(end)
		if i < len(servers)-1 {
			timeout = min(timeout, tryTimeout)
		}
		if timeout <= 0 {
			break
		}
		reply, err := w.exchange(query, server, overTCP, timeout)
		if err != nil {
			w.failed.Store(server, time.Now())
			continue
		}
		w.failed.Delete(server)
		last = reply
		if reply.Rcode != dns.RcodeServerFailure && reply.Rcode != dns.RcodeRefused {
			break
		}
	}
	return last
}

func (w *way) exchange(query *dns.Msg, server netip.AddrPort, overTCP bool, timeout time.Duration) (*dns.Msg, error) {
	deadline := time.Now().Add(timeout)
	sockets := w.pools[pool{server.Addr().Is6(), overTCP}]
	if sockets == nil {
		return nil, unix.EAFNOSUPPORT
	}
	var socket *os.File
	select {
	case socket = <-sockets:
		defer func() { disconnect(socket); sockets <- socket }()
	case <-time.After(timeout):
		return nil, os.ErrDeadlineExceeded
	}
	data, err := query.Pack()
	if overTCP {
		data = append(binary.BigEndian.AppendUint16(nil, uint16(len(data))), data...)
	}
	err = cmp.Or(err, socket.SetDeadline(deadline), connect(socket, server))
	if err == nil {
		_, err = socket.Write(data)
	}
	for err == nil {
		var reply dns.Msg
		data, err = read(socket, overTCP, sizeOf(query))
		if err == nil && reply.Unpack(data) == nil && answers(&reply, query) {
			return &reply, nil
		}
	}
	return nil, err
}

// answers is false for what an earlier query has left in a socket, and for a forgery.
func answers(reply, query *dns.Msg) bool {
	if reply.Id != query.Id || !reply.Response {
		return false
	}
	if len(reply.Question) == 0 {
		return reply.Rcode != dns.RcodeSuccess
	}
	asked, answered := query.Question[0], reply.Question[0]
	return len(reply.Question) == 1 && strings.EqualFold(answered.Name, asked.Name) && answered.Qtype == asked.Qtype
}

func read(socket *os.File, overTCP bool, size int) ([]byte, error) {
	if !overTCP {
		// Some servers send more than they were offered.
		data := make([]byte, max(size, 1500))
		n, err := socket.Read(data)
		return data[:n], err
	}
	var length uint16
	if err := binary.Read(socket, binary.BigEndian, &length); err != nil {
		return nil, err
	}
	data := make([]byte, length)
	_, err := io.ReadFull(socket, data)
	return data, err
}

func connect(socket *os.File, server netip.AddrPort) error {
	return datapath.WithFd(socket, func(fd int) error {
		_, _ = unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR) // This clears the last connection's.
		return datapath.Ignore(unix.Connect(fd, datapath.Sockaddr(server)), unix.EINPROGRESS)
	})
}

func disconnect(socket *os.File) { _ = datapath.WithFd(socket, datapath.Disconnect) }
