// Package netns opens a workload's network namespace and tells it from every other.
package netns

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netlink"
	vns "github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// NetlinkTimeout bounds the wait for a reply from the kernel. That comes at once, unless it has been lost.
const NetlinkTimeout = time.Minute

// ErrGone marks a path that leads to no namespace, or to another than the one that is meant.
var ErrGone = errors.New("the namespace is gone")

// ID identifies a namespace for good. A path does not: /proc/138/ns/net can come to mean
// another tenant's, and the kernel reuses inode numbers.
type ID struct {
	// Boot is needed because cookies start again at each boot.
	Boot   string `json:"boot"`
	Cookie uint64 `json:"cookie"`
}

// NS is an open network namespace.
type NS struct {
	Path string
	ID   ID
	// Netlink speaks to the namespace's routing subsystem from any thread.
	Netlink netlinksafe.Handle
	handle  ns.NetNS
}

// BootID returns a text that is new at each boot.
var BootID = sync.OnceValues(func() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id)), err
})

// Open opens the namespace at path.
func Open(path string) (*NS, error) {
	handle, err := ns.GetNS(path)
	if err != nil {
		_, missing := errors.AsType[ns.NSPathNotExistErr](err)
		_, unmounted := errors.AsType[ns.NSPathNotNSErr](err)
		if missing || unmounted || errors.Is(err, fs.ErrNotExist) {
			return nil, fault.New(fault.BadNetNS, "%w: %q is not a network namespace", ErrGone, path)
		}
		return nil, fault.New(fault.BadNetNS, "cannot open the namespace %q: %w", path, err)
	}
	n := &NS{Path: path, handle: handle}
	if err := n.identify(); err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

// Own returns this process's namespace, for the gateway. It has no path or descriptor, and takes no right to enter another.
func Own() *NS { return &NS{Netlink: netlinksafe.Handle{Handle: new(netlink.Handle)}} }

// Reopen opens the namespace at path only if it is still the one with that id.
func Reopen(path string, id ID) (*NS, error) {
	n, err := Open(path)
	if err == nil && n.ID != id {
		n.Close()
		return nil, fault.New(fault.BadNetNS, "%w: %q now leads to another", ErrGone, path)
	}
	return n, err
}

func (n *NS) identify() (err error) {
	kind, err := unix.IoctlRetInt(n.Fd(), unix.NS_GET_NSTYPE)
	if err != nil || kind != unix.CLONE_NEWNET {
		return fault.New(fault.BadNetNS, "%w: %q is not a network namespace", ErrGone, n.Path)
	}
	node, err := cookie()
	if err != nil {
		return err
	}
	n.ID.Boot, err = BootID()
	if err != nil {
		return err
	}
	err = n.Do(func() (err error) {
		n.ID.Cookie, err = cookie()
		if err != nil {
			return err
		}
		n.Netlink, err = netlinksafe.NewHandle(unix.NETLINK_ROUTE)
		if err != nil {
			return err
		}
		return n.Netlink.SetSocketTimeout(NetlinkTimeout)
	})
	if err != nil {
		return fault.New(fault.BadNetNS, "cannot enter the namespace %q, which takes root: %w", n.Path, err)
	}
	if n.ID.Cookie == node {
		return fault.New(fault.BadNetNS, "%w: %q is the node's own namespace; give the workload one of its own", ErrGone, n.Path)
	}
	return nil
}

func cookie() (uint64, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	value, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err != nil {
		return 0, fmt.Errorf("cannot identify a namespace, which takes Linux 5.14 or later: %w", err)
	}
	return value, nil
}

// Supported says why this kernel's namespaces cannot be told apart. It needs no privilege.
func Supported() error {
	_, err := cookie()
	return err
}

// Fd is the namespace's descriptor.
func (n *NS) Fd() int { return int(n.handle.Fd()) }

// Do runs f on a thread inside the namespace. Sockets and processes that f makes stay there.
func (n *NS) Do(f func() error) error {
	if n.handle == nil {
		return f()
	}
	if !OwnsNode() {
		return n.DoAndDiscard(f) // A thread could not come back.
	}
	done := make(chan error)
	go func() { done <- n.doAndReturn(f) }()
	return <-done
}

// doAndReturn keeps its thread locked if that cannot return, so that the thread ends with the goroutine. The
// Do of the CNI plugins' library does the same with five times as many system calls.
func (n *NS) doAndReturn(f func() error) error {
	runtime.LockOSThread()
	home, err := vns.Get()
	if err != nil {
		return err
	}
	defer home.Close()
	if err := unix.Setns(n.Fd(), unix.CLONE_NEWNET); err != nil {
		return err
	}
	err = f()
	if vns.Set(home) == nil {
		runtime.UnlockOSThread()
	}
	return err
}

// DoAndDiscard is [NS.Do] on a thread that ends afterwards, so that f may change it for good.
func (n *NS) DoAndDiscard(f func() error) error {
	return onSpareThread(func() error {
		if err := unix.Setns(n.Fd(), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return f()
	})
}

// onSpareThread runs f on a thread that ends afterwards.
func onSpareThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			done <- f()
			return
		}
		// The first thread never ends, and stands for the whole process. While it is held, another is used.
		defer runtime.UnlockOSThread()
		done <- onSpareThread(f)
	}()
	return <-done
}

// OwnsNode is false in a user namespace that has no rights over the network which it is in, as under a rootless engine.
var OwnsNode = sync.OnceValue(func() bool {
	own, err := os.Open("/proc/self/ns/net")
	if err != nil {
		return true // Whatever needs /proc says so.
	}
	defer own.Close()
	owner, err := unix.IoctlRetInt(int(own.Fd()), unix.NS_GET_USERNS)
	if err == nil {
		_ = unix.Close(owner)
	}
	return !errors.Is(err, unix.EPERM)
})

// Link returns the interface with that name, or nil when there is none.
func (n *NS) Link(name string) (netlink.Link, error) {
	link, err := n.Netlink.LinkByName(name)
	if _, missing := errors.AsType[netlink.LinkNotFoundError](err); missing {
		return nil, nil
	}
	return link, err
}

// Addresses returns those of link, or with nil those of every interface.
func (n *NS) Addresses(link netlink.Link) (addresses []netlink.Addr, err error) {
	addresses, err = n.Netlink.AddrList(link, netlink.FAMILY_ALL)
	if !errors.Is(err, netlink.ErrDumpInterrupted) {
		return addresses, err
	}
	// Only this form of the call repeats a listing that a change has interrupted.
	err = n.Do(func() (err error) {
		addresses, err = netlinksafe.AddrList(link, netlink.FAMILY_ALL)
		return err
	})
	return addresses, err
}

// RaiseLoopback is for runtimes that call no loopback plugin.
func (n *NS) RaiseLoopback() error {
	return n.Netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}})
}

// HasIPv6 reports whether a link can have IPv6. It cannot where the kernel or the namespace has
// it turned off, or below an MTU of 1280.
func (n *NS) HasIPv6(link string) (has bool) {
	_ = n.Do(func() error {
		disabled, err := os.ReadFile("/proc/sys/net/ipv6/conf/" + link + "/disable_ipv6")
		has = string(disabled) == "0\n"
		return err
	})
	return has
}

// Close lets go of the namespace. n may be nil.
func (n *NS) Close() {
	if n != nil {
		n.Netlink.Close()
		_ = n.handle.Close()
	}
}

// New makes an empty namespace, which lasts until drop. Other processes reach it by path.
func New() (path string, drop func(), err error) {
	var handle vns.NsHandle
	err = onSpareThread(func() (err error) {
		handle, err = vns.New()
		return err
	})
	if err != nil {
		return "", nil, err
	}
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), handle), func() { _ = handle.Close() }, nil
}

// Scratch runs f on a [New] namespace that ends with the call.
func Scratch(f func(*NS) error) error {
	path, drop, err := New()
	if err != nil {
		return err
	}
	defer drop()
	n, err := Open(path)
	if err != nil {
		return err
	}
	defer n.Close()
	return f(n)
}
