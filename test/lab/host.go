package lab

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"runtime"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Host is a network namespace, held by a mount as runtimes hold theirs.
type Host struct {
	Path string
	t    T
}

// NewHost makes a namespace at path, with its loopback up.
func NewHost(t T, path string) *Host {
	h := &Host{path, t}
	require.NoError(t, os.WriteFile(path, nil, 0o644))
	made := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := ns.GetCurrentNS()
		if err == nil {
			err = unix.Unshare(unix.CLONE_NEWNET)
		}
		if err == nil {
			err = errors.Join(unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, ""), home.Set(), home.Close())
		}
		if err == nil {
			runtime.UnlockOSThread()
		}
		made <- err
	}()
	require.NoError(t, <-made)
	t.Cleanup(h.Destroy)
	h.Must(func() error { return netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}) })
	h.Sysctl("ipv6/conf/default/accept_dad", "0")
	return h
}

// HostAt stands for a namespace that a runtime has made.
func HostAt(t T, path string) *Host { return &Host{path, t} }

// Destroy drops the mount, as a runtime does that is done with a sandbox.
func (h *Host) Destroy() {
	_ = unix.Unmount(h.Path, unix.MNT_DETACH)
	_ = os.Remove(h.Path)
}

// Do runs f inside the namespace.
func (h *Host) Do(f func() error) error {
	return ns.WithNetNSPath(h.Path, func(ns.NetNS) error { return f() })
}

// Must is [Host.Do] for what cannot fail.
func (h *Host) Must(f func() error) {
	h.t.Helper()
	require.NoError(h.t, h.Do(f))
}

// Sysctl sets a value below /proc/sys/net.
func (h *Host) Sysctl(name, value string) {
	h.Must(func() error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) })
}

// Link returns the interface with that name, or nil.
func (h *Host) Link(name string) (link netlink.Link) {
	_ = h.Do(func() (err error) { link, err = netlink.LinkByName(name); return err })
	return link
}

// Configure brings an interface up with addresses.
func (h *Host) Configure(name string, addresses ...string) {
	link := h.Link(name)
	require.NotNil(h.t, link, name)
	h.Must(func() error {
		for _, address := range addresses {
			addr, err := netlink.ParseAddr(address)
			if err != nil {
				return err
			}
			addr.Flags = unix.IFA_F_NODAD
			if err := netlink.AddrReplace(link, addr); err != nil {
				return err
			}
		}
		return netlink.LinkSetUp(link)
	})
}

// Route adds a route through a gateway.
func (h *Host) Route(dst, via string) {
	_, network, err := net.ParseCIDR(dst)
	require.NoError(h.t, err)
	h.Must(func() error { return netlink.RouteAdd(&netlink.Route{Dst: network, Gw: net.ParseIP(via)}) })
}

// connect makes a link with that name here, whose other end is the other's uplink.
func (h *Host) connect(name string, other *Host) {
	peer, err := os.Open(other.Path)
	require.NoError(h.t, err)
	defer peer.Close()
	h.Must(func() error {
		veth := netlink.NewVeth(netlink.NewLinkAttrs())
		veth.Name, veth.PeerName, veth.PeerNamespace = name, "uplink", netlink.NsFd(peer.Fd())
		return netlink.LinkAdd(veth)
	})
}

// Start runs a program in the namespace until the test ends, or stop is called.
func (h *Host) Start(cmd *exec.Cmd) (stop func()) {
	h.t.Helper()
	h.Must(cmd.Start)
	stop = func() {
		if cmd.ProcessState == nil {
			_ = cmd.Process.Kill()
			_ = cmd.Wait()
		}
	}
	h.t.Cleanup(stop)
	return stop
}

// Run runs a program in the namespace, and returns all that it printed.
func (h *Host) Run(cmd *exec.Cmd) (output string, err error) {
	err = h.Do(func() error {
		data, err := cmd.CombinedOutput()
		output = string(data)
		return err
	})
	return output, err
}

// MTUTo returns the MTU of the link by which this host reaches addr.
func (h *Host) MTUTo(addr string) (mtu int) {
	h.Must(func() error {
		routes, err := netlink.RouteGet(net.ParseIP(addr))
		if err != nil {
			return err
		}
		link, err := netlink.LinkByIndex(routes[0].LinkIndex)
		if err == nil {
			mtu = link.Attrs().MTU
		}
		return err
	})
	return mtu
}

// SetMTU changes a link's.
func (h *Host) SetMTU(name string, mtu int) {
	link := h.Link(name)
	h.Must(func() error { return netlink.LinkSetMTU(link, mtu) })
}

// Throttle limits what leaves by a link to so many bits a second.
func (h *Host) Throttle(name string, bits uint64) {
	attrs := netlink.QdiscAttrs{LinkIndex: h.Link(name).Attrs().Index, Parent: netlink.HANDLE_ROOT}
	h.Must(func() error {
		return netlink.QdiscReplace(&netlink.Tbf{QdiscAttrs: attrs, Rate: bits / 8, Limit: 64 << 20, Buffer: netlink.Xmittime(bits/8, 1<<16)})
	})
}
