// Package tunnel brings a workload's WireGuard link, addresses and routes in line with a plan.
//
// Each part is first compared and then mended, so one piece of code serves a first ADD, a
// repeated one, CHECK and sync, and what is already right is never touched.
package tunnel

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/config"
	"github.com/keybridge-cni/keybridge/internal/firewall"
	"github.com/keybridge-cni/keybridge/internal/plan"
	"github.com/keybridge-cni/keybridge/internal/sandbox"
	"github.com/keybridge-cni/keybridge/internal/worker"
)

// Overhead is what WireGuard adds to a packet over IPv6, the larger case.
const Overhead = 80

// Tunnel is one attachment's tunnel.
type Tunnel struct {
	NS   *sandbox.NS
	Plan *plan.Tunnel
	// Engine is kernel or userspace.
	Engine config.Engine
	// Owner becomes the link's alias.
	Owner  string
	Worker worker.Worker
	// Helpers is passed to a worker at its start. It may be nil.
	Helpers *os.File
}

// A difference is one way in which the namespace departs from the plan.
type difference struct {
	// part is a word for reports: "addresses", "routes".
	part string
	mend func() error
}

// mend applies differences in order, and returns the parts that it changed.
func mend(differences []difference) (parts []string, err error) {
	for _, d := range differences {
		if err := d.mend(); err != nil {
			return parts, fmt.Errorf("cannot set the tunnel's %s: %w", d.part, err)
		}
		if !slices.Contains(parts, d.part) {
			parts = append(parts, d.part)
		}
	}
	return parts, nil
}

// Device returns the live device, or says why there is none.
func (t *Tunnel) Device() (*wgtypes.Device, error) {
	link, err := t.NS.Link(t.Plan.Name)
	if err != nil {
		return nil, err
	} else if link == nil || link.Type() != t.engine().linkType() {
		return nil, fmt.Errorf("the tunnel's link %s is missing", t.Plan.Name)
	}
	return t.engine().device()
}

// Stands reports whether there is a working link that can take the plan.
func (t *Tunnel) Stands() bool {
	d, err := t.Device()
	return err == nil && (t.Engine == config.EngineKernel || !t.movesPort(d))
}

// Start makes the link, unless it stands. It carries nothing until [Tunnel.Converge].
func (t *Tunnel) Start() (started bool, err error) {
	if t.Stands() {
		return false, nil
	}
	if err := t.Remove(); err != nil {
		return false, err
	}
	if err := t.engine().create(t.Plan.ListenPort); err != nil {
		return false, fmt.Errorf("cannot make the tunnel's link %s: %w", t.Plan.Name, err)
	}
	return true, nil
}

// A comparison finds the differences in one part of the tunnel.
type comparison func(netlink.Link) ([]difference, error)

// Converge gives the started link its addresses, routes, keys and peers.
func (t *Tunnel) Converge() (changed []string, err error) {
	// The link goes first: its MTU decides whether it has IPv6.
	return t.converge(t.compareLink, t.compareAddresses, t.compareRouting, t.compareDevice)
}

// Prepare does the part of [Tunnel.Converge] that needs no underlay, on a link that is new.
// [Tunnel.Finish] does the rest.
func (t *Tunnel) Prepare() error {
	_, err := t.converge(t.compareLink, t.compareAddresses, t.compareRouting)
	if err == nil {
		_, err = mend([]difference{t.setKey()})
	}
	return err
}

// Finish follows [Tunnel.Prepare]. If the MTU is now too small for IPv6, the kernel removes it.
func (t *Tunnel) Finish() error {
	_, err := t.converge(t.compareLink, t.compareDevice)
	return err
}

func (t *Tunnel) converge(comparisons ...comparison) (changed []string, err error) {
	for _, compare := range comparisons {
		link, err := t.NS.Netlink.LinkByName(t.Plan.Name)
		if err != nil {
			return changed, fmt.Errorf("the tunnel's link %s has gone: %w", t.Plan.Name, err)
		}
		differences, err := compare(link)
		if err != nil {
			return changed, err
		}
		parts, err := mend(differences)
		if changed = append(changed, parts...); err != nil {
			return changed, err
		}
	}
	return changed, nil
}

// Verify says how the tunnel differs from a plan without keys. It changes nothing.
func (t *Tunnel) Verify() error {
	d, err := t.Device()
	if err != nil {
		return err
	} else if d.PublicKey.String() != t.Plan.PublicKey || len(d.Peers) != len(t.Plan.Peers) {
		return errors.New("the tunnel's key or peers have been changed")
	}
	link, err := t.NS.Netlink.LinkByName(t.Plan.Name)
	if err != nil {
		return err
	}
	for _, compare := range []comparison{t.compareLink, t.compareAddresses, t.compareRouting} {
		if differences, err := compare(link); err != nil {
			return err
		} else if len(differences) > 0 {
			return fmt.Errorf("the tunnel's %s differ from what was set", differences[0].part)
		}
	}
	return nil
}

// Remove takes the link and its worker away. Protected destinations become unreachable.
func (t *Tunnel) Remove() error {
	if err := t.Worker.Stop(); err != nil {
		return err
	}
	link, err := t.NS.Link(t.Plan.Name)
	if link == nil || !t.owns(link) {
		return err
	}
	if err := t.NS.Netlink.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("cannot remove the tunnel's link: %w", err)
	}
	return nil
}

// owns is also true of a link that a killed ADD had no time to mark.
func (t *Tunnel) owns(link netlink.Link) bool {
	alias := link.Attrs().Alias
	return IsTunnel(link) && (alias == t.Owner || alias == "")
}

// IsTunnel reports whether link is of a kind that one of the engines makes.
func IsTunnel(link netlink.Link) bool {
	return link.Type() == kernel{}.linkType() || link.Type() == userspace{}.linkType()
}

// Reaches reports whether the tunnel's own datagrams have a route to addr.
func (t *Tunnel) Reaches(addr netip.Addr) bool {
	_, err := t.NS.Netlink.RouteGetWithOptions(addr.AsSlice(), &netlink.RouteGetOptions{Mark: firewall.Mark})
	return err == nil
}
