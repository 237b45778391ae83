package reconcile

import (
	"context"
	"net/netip"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/datapath/sockets"
	"github.com/keybridge-cni/keybridge/internal/datapath/veth"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Datapath is a workload's namespace, as far as a change of its tunnel needs it. Package test/sim has one without a network.
// The two probes may run in many goroutines at once, and beside the other methods, which may not.
type Datapath interface {
	// These are the methods of [firewall.KillSwitch].
	Owner() (string, error)
	Install(owner string, p firewall.Policy) (digest string, changed bool, err error)
	FilterFrames(tunnel string) (changed bool, err error)
	Traffic(endpoints []netip.AddrPort) ([]firewall.Traffic, error)
	Remove() error

	Link(t *spec.Tunnel) Link
	// SetRoutes takes nil where there are to be none, and returns the parts that it has changed.
	SetRoutes(t *spec.Tunnel) ([]datapath.Part, error)
	// LinkMTU returns zero if there is no such interface.
	LinkMTU(name string) (int, error)
	// IsRouted reports whether the tunnel's own datagrams have a route to addr, and MTUTo returns that route's MTU or zero.
	IsRouted(addr netip.Addr) bool
	MTUTo(addr netip.Addr) int

	// ProbeTCP reports whether a connection can be made through the link. It tries for up to three seconds.
	ProbeTCP(ctx context.Context, link string, to netip.AddrPort) bool
	// ProbeHandshake shakes hands with a server beside the tunnel until ctx ends, and returns the round trip.
	ProbeHandshake(ctx context.Context, to netip.AddrPort, keys probe.Keys) (time.Duration, error)

	// These are the functions of package sockets. The last two may run beside each other.
	AbandonAddresses(addresses []netip.Prefix) error
	AbortStuckCalls(ctx context.Context, addresses []netip.Prefix) error
	ProbeConnections(ctx context.Context, t *spec.Tunnel, abortsSilent bool) (aborted int, err error)
	Close()
}

// Link has the methods of [wireguard.Link] and [veth.Member].
type Link interface {
	Validate() error
	IsUp() bool
	LostIPv6() bool
	Create() error
	Remove() error
	CompareSettings() (datapath.Differences, error)
	CompareAddresses() (datapath.Differences, error)
	Device() (*wgtypes.Device, error)
	LiveDevice() (*wgtypes.Device, error)
	Configure() ([]datapath.Part, error)
	ForgetKeys() (changed bool, err error)
	TriggerHandshake() error
	ForceHandshake() error
	ChangePort() (changed bool, err error)
}

// linux is the real [Datapath].
type linux struct {
	*firewall.KillSwitch
	a *Attachment
}

func (l linux) Link(t *spec.Tunnel) Link {
	a := l.a
	link := &wireguard.Link{NS: a.NS, Tunnel: t, Owner: a.Record.Owner(), Worker: a.worker(), Seen: &a.seen}
	if a.Entry != nil {
		link.Helpers = a.Entry.Helpers
		link.Index = &a.Record.Status.LinkIndex
	}
	if t != nil && t.Spec.IsMember() {
		return veth.Member{Link: link, HubPath: a.Dir.HubNamespace(t.Spec.Member.Hub)}
	}
	return link
}

func (l linux) SetRoutes(t *spec.Tunnel) ([]datapath.Part, error) {
	return datapath.Converge(l.a.routing(t).Compare)
}

func (l linux) LinkMTU(name string) (int, error) {
	link, err := l.a.NS.Link(name)
	if link == nil {
		return 0, err
	}
	return link.Attrs().MTU, nil
}

// IsRouted also asks the node for a route, if the node masquerades the workload.
func (l linux) IsRouted(addr netip.Addr) bool {
	return routing.RoutedInWorkload(l.a.NS, addr) && (len(l.a.Record.Masquerade) == 0 || routing.RoutedOnNode(addr))
}

func (l linux) MTUTo(addr netip.Addr) int { return routing.MTUTo(l.a.NS, addr) }

func (l linux) ProbeTCP(ctx context.Context, link string, to netip.AddrPort) bool {
	return probe.Tunnel{NetNS: l.a.NS.Ref(), Link: link}.Reaches(ctx, to)
}

// ProbeHandshake opens a netlink socket of its own. On a shared one, two goroutines would take each other's replies.
func (l linux) ProbeHandshake(ctx context.Context, to netip.AddrPort, keys probe.Keys) (time.Duration, error) {
	killSwitch, err := firewall.Open(l.a.NS)
	if err != nil {
		return 0, err
	}
	defer killSwitch.Close()
	if err := killSwitch.AdmitHandshakeProbe(to); err != nil {
		return 0, err
	}
	return probe.Handshake(ctx, l.a.NS, to, keys)
}

func (l linux) AbandonAddresses(addresses []netip.Prefix) error {
	return sockets.Abandon(l.a.NS, addresses)
}

func (l linux) AbortStuckCalls(ctx context.Context, addresses []netip.Prefix) error {
	return sockets.AbortStuckCalls(ctx, l.a.NS, addresses)
}

func (l linux) ProbeConnections(ctx context.Context, t *spec.Tunnel, abortsSilent bool) (aborted int, err error) {
	return sockets.Tunnel{NS: l.a.NS, Link: t.Spec.Link, Addresses: t.Server().Addresses}.Probe(ctx, abortsSilent)
}

func (l linux) Close() {
	l.KillSwitch.Close()
	l.a.NS.Close()
}
