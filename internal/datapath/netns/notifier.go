package netns

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// routeGroups are those of links, and of the addresses, routes and rules of both families.
const routeGroups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV4_RULE |
	unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV6_ROUTE | 1<<(unix.RTNLGRP_IPV6_RULE-1)

// The kernel's notifications, by netlink protocol.
var (
	nftablesGroup = map[int]uint32{unix.NETLINK_NETFILTER: 1 << (unix.NFNLGRP_NFTABLES - 1)}
	bothGroups    = map[int]uint32{unix.NETLINK_NETFILTER: nftablesGroup[unix.NETLINK_NETFILTER], unix.NETLINK_ROUTE: routeGroups}
)

// A Notifier hears of changes to the links, the routing and the nftables, and of packets, in any number of namespaces, in one goroutine.
type Notifier struct {
	epoll *os.File
	fd    int

	mu sync.Mutex
	// listeners has what to call for each socket.
	listeners map[int]func()
}

// NewNotifier returns one that runs until [Notifier.Close].
func NewNotifier() (*Notifier, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(fd, true) // So Go's poller waits for it, and no thread does.
	n := &Notifier{epoll: os.NewFile(uintptr(fd), "epoll"), fd: fd, listeners: map[int]func(){}}
	raw, err := n.epoll.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, n.epoll.Close())
	}
	go func() { _ = raw.Read(n.deliver) }()
	return n, nil
}

// Close ends the notifications.
func (n *Notifier) Close() { _ = n.epoll.Close() }

// Subscribe has changed called after each change in ns. changed must not wait. The namespace lives at least until stop.
func (n *Notifier) Subscribe(ns *NS, changed func()) (stop func(), err error) {
	return n.subscribe(ns, bothGroups, changed)
}

// SubscribeNode is [Notifier.Subscribe] for the node's own nftables.
func (n *Notifier) SubscribeNode(changed func()) (stop func(), err error) {
	return n.subscribe(Own(), nftablesGroup, changed)
}

func (n *Notifier) subscribe(ns *NS, groups map[int]uint32, changed func()) (stop func(), err error) {
	var sockets []int
	stop = func() {
		for _, fd := range sockets {
			n.drop(fd)
		}
	}
	err = ns.Do(func() error {
		for protocol, group := range groups {
			fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
			if err != nil {
				return err
			}
			sockets = append(sockets, fd)
			if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: group}); err != nil {
				return err
			}
			if err := n.listen(fd, unix.EPOLLIN, changed); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		stop()
		return nil, fmt.Errorf("cannot listen for changes in the namespace: %w", err)
	}
	return stop, nil
}

// firstByte is a socket filter that keeps nothing else of a packet.
var firstByte = []unix.SockFilter{{Code: unix.BPF_RET | unix.BPF_K, K: 1}}

// Tripwire has passed called once, at the next packet through a link or when that goes. Until stop, each packet costs a copy.
func (n *Notifier) Tripwire(ns *NS, linkName string, passed func()) (stop func(), err error) {
	link, err := ns.Netlink.LinkByName(linkName)
	if err != nil {
		return nil, err
	}
	var fd int
	err = ns.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("cannot listen for packets, which takes the capability NET_RAW: %w", err)
	}
	all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	err = errors.Join(
		unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &firstByte[0]}),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: link.Attrs().Index}),
		n.listen(fd, unix.EPOLLIN|unix.EPOLLONESHOT, passed),
	)
	if err != nil {
		n.drop(fd)
		return nil, fmt.Errorf("cannot listen for packets: %w", err)
	}
	return func() { n.drop(fd) }, nil
}

func (n *Notifier) listen(fd int, events uint32, listener func()) error {
	// Only that something has come counts, and an overflow says so too.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.listeners[fd] = listener
	return unix.EpollCtl(n.fd, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: events, Fd: int32(fd)})
}

// drop does not wait for the kernel, which takes milliseconds to close a packet socket.
func (n *Notifier) drop(fd int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.listeners, fd)
	_ = unix.EpollCtl(n.fd, unix.EPOLL_CTL_DEL, fd, nil)
	go func() { _ = unix.Close(fd) }()
}

// deliver serves the sockets that have a message, until none has.
func (n *Notifier) deliver(epoll uintptr) (done bool) {
	var events [64]unix.EpollEvent
	for {
		count, err := unix.EpollWait(int(epoll), events[:], 0)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if count <= 0 {
			return false
		}
		for _, event := range events[:count] {
			n.take(int(event.Fd))
		}
	}
}

// take drops one message, and calls the socket's listener.
func (n *Notifier) take(fd int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	changed := n.listeners[fd]
	if changed == nil {
		return // It has just been closed.
	}
	var first [1]byte
	_, _ = unix.Read(fd, first[:])
	changed()
}
