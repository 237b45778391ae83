// Package wireguard keeps a workload's WireGuard link: its engine, addresses, keys and peers.
package wireguard

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Link is one attachment's WireGuard link, whether or not it exists.
type Link struct {
	NS *netns.NS
	// Tunnel may be nil for [Link.Remove].
	*spec.Tunnel
	// Owner becomes the link's alias.
	Owner  string
	Worker worker.Worker
	// Helpers is passed to a worker at its start. It may be nil.
	Helpers *os.File
	// Seen is shared by the links of one call. It may be nil.
	Seen *Sighting
	// Index, unless it is nil, is set to that of the link whenever this is found. A link that is made anew gets it back.
	Index *int
}

// lookUp returns nil if the link is missing.
func (l *Link) lookUp() (netlink.Link, error) {
	link, err := l.NS.Link(l.Spec.Link)
	if link != nil && l.Index != nil {
		*l.Index = link.Attrs().Index
	}
	return link, err
}

// FormerIndex returns the index that a new link is to have, or zero for any.
func (l *Link) FormerIndex() int {
	if l.Index == nil || *l.Index == 0 {
		return 0
	}
	if _, err := l.NS.Netlink.LinkByIndex(*l.Index); err == nil {
		return 0 // Another link has it by now.
	}
	return *l.Index
}

// A Sighting is the device as the engine has last shown it. It is forgotten when the device is changed.
type Sighting struct {
	link   string
	engine spec.Engine
	device *wgtypes.Device
}

func (l *Link) see(d *wgtypes.Device) {
	if l.Seen == nil {
		return
	}
	*l.Seen = Sighting{}
	if d != nil {
		*l.Seen = Sighting{l.Spec.Link, l.Choices.Engine, d}
	}
}

// Device returns the device as this call has last seen it, or says why there is none.
func (l *Link) Device() (*wgtypes.Device, error) {
	if s := l.Seen; s != nil && s.link == l.Spec.Link && s.engine == l.Choices.Engine {
		return s.device, nil
	}
	return l.LiveDevice()
}

// LiveDevice asks the engine in any case, as is needed for the counters.
func (l *Link) LiveDevice() (*wgtypes.Device, error) {
	l.see(nil)
	link, err := l.lookUp()
	if err != nil {
		return nil, err
	}
	if link == nil || link.Type() != l.engine().linkType() {
		return nil, fmt.Errorf("the tunnel's link %s is missing", l.Spec.Link)
	}
	d, err := l.engine().device()
	if err != nil {
		return nil, err
	}
	l.see(d)
	return d, nil
}

// changing returns the engine for a change of the device.
func (l *Link) changing() engine {
	l.see(nil)
	return l.engine()
}

// IsUp reports whether there is a working link that can take the tunnel.
func (l *Link) IsUp() bool {
	d, err := l.Device()
	return err == nil && (l.Choices.Engine == spec.EngineKernel || !l.needsOtherPort(d))
}

// Create makes the link, in the place of any that the attachment has. It has no address or key yet.
func (l *Link) Create() error {
	if err := l.Remove(); err != nil {
		return err
	}
	if err := l.changing().create(l.Server().ListenPort); err != nil {
		return fmt.Errorf("cannot make the tunnel's link %s: %w", l.Spec.Link, err)
	}
	return nil
}

// Remove takes the worker away, and the link under whatever name it has. Protected destinations
// become unreachable.
func (l *Link) Remove() error {
	l.see(nil)
	if err := l.Worker.Stop(); err != nil {
		return err
	}
	links, err := l.NS.Netlink.LinkList()
	for _, link := range links {
		if l.owns(link) {
			err = errors.Join(err, datapath.Ignore(l.NS.Netlink.LinkDel(link), unix.ENODEV))
		}
	}
	if err != nil {
		return fmt.Errorf("cannot remove the tunnel's link: %w", err)
	}
	return nil
}

// owns is also true of a link that a killed call had no time to label.
func (l *Link) owns(link netlink.Link) bool {
	attrs := link.Attrs()
	return IsTunnel(link) && (attrs.Alias == l.Owner || attrs.Alias == "" && l.Tunnel != nil && attrs.Name == l.Spec.Link)
}

// IsTunnel reports whether link is of a kind that one of the engines makes, or is a member's.
func IsTunnel(link netlink.Link) bool {
	return link.Type() == kernel{}.linkType() || link.Type() == userspace{}.linkType() || LeadsToHub(link)
}

// LeadsToHub reports whether link is a member's.
func LeadsToHub(link netlink.Link) bool {
	return link.Type() == "veth" && bytes.Equal(link.Attrs().HardwareAddr, datapath.MemberMAC)
}

// Find returns the first of links that is some attachment's tunnel, or nil.
func Find(links []netlink.Link) netlink.Link {
	for _, link := range links {
		if IsTunnel(link) && strings.HasPrefix(link.Attrs().Alias, datapath.OwnerPrefix) {
			return link
		}
	}
	return nil
}

func (l *Link) netlink() (netlink.Link, error) {
	link, err := l.lookUp()
	if link == nil {
		return nil, errors.Join(fmt.Errorf("the tunnel's link %s has gone", l.Spec.Link), err)
	}
	return link, nil
}
