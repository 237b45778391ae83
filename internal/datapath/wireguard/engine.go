package wireguard

import (
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const tunPath = "/dev/net/tun"

// An engine makes a WireGuard link and talks to the device behind it.
type engine interface {
	// linkType is netlink's name for the kind of link that create makes.
	linkType() string
	create(listenPort uint16) error
	device() (*wgtypes.Device, error)
	configure(wgtypes.Config) error
	// endSessions makes the device, which has this key, shake hands before it sends again. Neither
	// engine has a verb for it, but both do so when they are given a key that differs from theirs.
	endSessions(wgtypes.Key) error
	// changePort gives the device another random port.
	changePort() error
}

// ChooseEngine resolves auto, and checks that the node can run the engine.
func ChooseEngine(wanted spec.Engine) (spec.Engine, error) {
	if wanted != spec.EngineUserspace {
		// Asking for the family also loads the module.
		_, err := netlink.GenlFamilyGet(unix.WG_GENL_NAME)
		if err == nil {
			return spec.EngineKernel, nil
		}
		if wanted == spec.EngineKernel {
			return "", fault.New(fault.BadConfig,
				"tunnel.engine is kernel, but this kernel has no WireGuard: install the module, or use auto")
		}
	}
	if err := unix.Access(tunPath, unix.R_OK|unix.W_OK); err != nil {
		return "", fault.New(fault.BadConfig, "the userspace engine cannot use %s (%w): load the module tun or wireguard", tunPath, err)
	}
	return spec.EngineUserspace, nil
}

func (l *Link) engine() engine {
	if l.Choices.Engine == spec.EngineKernel {
		return kernel{l}
	}
	return userspace{l}
}

type kernel struct{ *Link }

func (kernel) linkType() string { return "wireguard" }

// create makes the link inside the namespace, where its socket then stays.
func (k kernel) create(uint16) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = k.Spec.Link
	attrs.Index = k.FormerIndex()
	return k.NS.Netlink.LinkAdd(&netlink.Wireguard{LinkAttrs: attrs})
}

func (k kernel) device() (d *wgtypes.Device, err error) {
	err = k.with(func(c *wgctrl.Client, name string) (err error) {
		d, err = c.Device(name)
		return err
	})
	return d, err
}

func (k kernel) configure(config wgtypes.Config) error {
	return k.with(func(c *wgctrl.Client, name string) error { return c.ConfigureDevice(name, config) })
}

// endSessions sets a bit that is clear in the kernel's copy of any key. The kernel compares it, and clears it again.
func (k kernel) endSessions(key wgtypes.Key) error {
	key[0] |= 1
	return k.configure(wgtypes.Config{PrivateKey: &key})
}

func (k kernel) changePort() error { return k.configure(wgtypes.Config{ListenPort: new(0)}) }

func (k kernel) with(f func(c *wgctrl.Client, name string) error) error {
	// Should the link vanish, wgctrl would go on to a userspace device of that name on the
	// node. The kernel stops reading at the NUL, but no socket's name can match it.
	name := k.Spec.Link + "\x00"
	name = name[:min(len(name), unix.IFNAMSIZ-1)]
	return k.NS.Do(func() error {
		client, err := wgctrl.New()
		if err != nil {
			return err
		}
		defer client.Close()
		return f(client, name)
	})
}

type userspace struct{ *Link }

func (userspace) linkType() string { return "tuntap" }

// create makes a link that lasts as long as the worker does.
func (u userspace) create(listenPort uint16) error {
	return u.NS.DoAndDiscard(func() error {
		fd, err := u.openTUN()
		if err != nil {
			return err
		}
		tun := os.NewFile(uintptr(fd), tunPath)
		defer tun.Close()
		return u.Worker.Start(tun, listenPort, u.NS.Path, u.Helpers)
	})
}

// openTUN makes the link in the calling thread's namespace. It lasts as long as the descriptor.
func (l *Link) openTUN() (fd int, err error) {
	request, err := unix.NewIfreq(l.Spec.Link)
	if err != nil {
		return 0, err
	}
	fd, err = unix.Open(tunPath, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", tunPath, err)
	}
	if index := l.FormerIndex(); index != 0 {
		_ = unix.IoctlSetPointerInt(fd, unix.TUNSETIFINDEX, index) // With another index, the link still carries.
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR | unix.IFF_TUN_EXCL)
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return 0, errors.Join(fmt.Errorf("cannot make a TUN device: %w", err), unix.Close(fd))
	}
	// With a link-local address it would solicit routers for ever, and never be idle. The kernel's has none either.
	if link, _ := l.NS.Link(l.Spec.Link); link != nil {
		_ = l.NS.Netlink.LinkSetIP6AddrGenMode(link, nl.IN6_ADDR_GEN_MODE_NONE) // It fails without IPv6.
	}
	return fd, nil
}

func (u userspace) device() (*wgtypes.Device, error)      { return u.Worker.Device() }
func (u userspace) configure(config wgtypes.Config) error { return u.Worker.Configure(config) }

func (u userspace) endSessions(key wgtypes.Key) error { return u.Worker.EndSessions(key) }
func (u userspace) changePort() error                 { return u.Worker.ChangePort() }
