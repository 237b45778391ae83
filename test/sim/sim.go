// Package sim is a datapath without a network, for tests of package reconcile and of the agent. It needs no root, starts
// no goroutine, and takes its time from package time, so it runs under testing/synctest.
//
//	network := new(sim.Network)
//	node := reconcile.Node{Dir: dir, Log: log, LockTimeout: time.Minute, OpenDatapath: network.Open}
//	ns := network.NewNamespace() // ns.Ref goes into the record.
//
// It has no DNS forwarder and no masquerade rules, so a record must ask for neither.
package sim

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// RoundTrip is how long a probe takes that is answered. The tunnel's own handshakes take no time.
const RoundTrip = 10 * time.Millisecond

// A Step is one operation on a namespace.
type Step string

// The steps that change a namespace, and those that only read it.
const (
	InstallKillSwitch Step = "install the kill switch"
	RemoveKillSwitch  Step = "remove the kill switch"
	FilterFrames      Step = "filter frames"
	SetRoutes         Step = "set the routes"
	CreateLink        Step = "create the link"
	RemoveLink        Step = "remove the link"
	SetLink           Step = "set the link's MTU"
	SetAddresses      Step = "set the addresses"
	Configure         Step = "set the key and peers"
	ForgetKeys        Step = "forget the keys"
	TriggerHandshake  Step = "trigger a handshake"
	ForceHandshake    Step = "force a handshake"
	ChangePort        Step = "change the port"

	Validate       Step = "validate"
	ReadDevice     Step = "read the device"
	ReadTimestamps Step = "read the timestamps"
)

// A Network is a node's namespaces and the servers that they reach. Set its hooks before it is used. Each may be nil,
// and each is called from many goroutines, without a lock held.
type Network struct {
	// Before runs before each step, and its error fails that step. It may sleep, read ns, or panic to imitate a kill.
	Before func(ns *Namespace, step Step) error
	// Answers says whether the server at an endpoint answers a public key, which is in base64. Nil answers all.
	Answers func(endpoint netip.AddrPort, publicKey string) bool
	// Forwards says whether a server that answers also passes a TCP probe on. Nil passes all.
	Forwards func(endpoint netip.AddrPort) bool
	// Routed says whether the workloads have a route to an address. Nil routes all.
	Routed func(netip.Addr) bool

	namespaces sync.Map
	mu         sync.Mutex
	made       uint64
}

// NewNamespace makes one that has an interface with an MTU of 1500, and no tunnel.
func (n *Network) NewNamespace() *Namespace {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.made++
	ref := netns.Ref{Path: fmt.Sprint("/nonexistent/sim-", n.made), ID: netns.ID{Boot: "sim", Cookie: n.made}}
	ns := &Namespace{Ref: ref, network: n, traffic: map[netip.AddrPort]firewall.Traffic{}}
	n.namespaces.Store(ref.ID, ns)
	return ns
}

// Open is for [reconcile.Node.OpenDatapath].
func (n *Network) Open(ref netns.Ref) (reconcile.Datapath, error) {
	ns, found := n.namespaces.Load(ref.ID)
	if !found {
		return nil, netns.ErrGone
	}
	return ns.(*Namespace), nil
}

func (n *Network) answers(endpoint netip.AddrPort, key wgtypes.Key) bool {
	return n.isRouted(endpoint.Addr()) && (n.Answers == nil || n.Answers(endpoint, key.String()))
}

func (n *Network) isRouted(addr netip.Addr) bool { return n.Routed == nil || n.Routed(addr) }

// A Namespace is a [reconcile.Datapath]. It may be used from many goroutines.
type Namespace struct {
	Ref     netns.Ref
	network *Network

	mu      sync.Mutex
	state   State
	digest  string
	traffic map[netip.AddrPort]firewall.Traffic
	// sessions has the peers with which the device has one.
	sessions []wgtypes.Key
}

// State is what a namespace has at one moment.
type State struct {
	// Owner and Policy are the kill switch's. Policy is nil without one.
	Owner  string
	Policy *firewall.Policy
	// Routes has the destinations that lead into the tunnel, or nowhere.
	Routes []netip.Prefix
	// Device is nil without a link.
	Device    *wgtypes.Device
	MTU       int
	Addresses []netip.Prefix
}

// State returns a copy.
func (ns *Namespace) State() State {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	s := ns.state
	if s.Device != nil {
		s.Device = new(*s.Device)
		s.Device.Peers = slices.Clone(s.Device.Peers)
	}
	return s
}

// Damage changes the namespace behind keybridge's back, as by setting Policy or Device to nil.
func (ns *Namespace) Damage(change func(*State)) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	change(&ns.state)
}

// Delete ends the namespace, so that it cannot be opened again.
func (ns *Namespace) Delete() { ns.network.namespaces.Delete(ns.Ref.ID) }

// do runs the hook, and then the step under the lock.
func (ns *Namespace) do(step Step, f func(*State) error) error {
	if before := ns.network.Before; before != nil {
		if err := before(ns, step); err != nil {
			return err
		}
	}
	ns.mu.Lock()
	defer ns.mu.Unlock()
	return f(&ns.state)
}

// difference returns a step that is to be made, unless the namespace is right already.
func (ns *Namespace) difference(isRight bool, part datapath.Part, step Step, change func(*State)) datapath.Differences {
	if isRight {
		return nil
	}
	apply := func() error {
		return ns.do(step, func(s *State) error {
			change(s)
			return nil
		})
	}
	return datapath.Differences{{Part: part, Apply: apply}}
}

// Owner implements [reconcile.Datapath].
func (ns *Namespace) Owner() (string, error) { return ns.State().Owner, nil }

func (ns *Namespace) isInstalled(digest string) bool {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	return ns.state.Policy != nil && ns.digest == digest
}

// Install implements [reconcile.Datapath].
func (ns *Namespace) Install(owner string, p firewall.Policy) (digest string, changed bool, err error) {
	digest = firewall.Digest(owner, p)
	if ns.isInstalled(digest) {
		return digest, false, nil
	}
	err = ns.do(InstallKillSwitch, func(s *State) error {
		if s.Owner != "" && s.Owner != owner {
			return firewall.ErrTaken
		}
		s.Owner = owner
		s.Policy = &p
		ns.digest = digest
		return nil
	})
	if err != nil {
		return "", false, err
	}
	return digest, true, nil
}

// FilterFrames implements [reconcile.Datapath].
func (ns *Namespace) FilterFrames(string) (bool, error) {
	return false, ns.do(FilterFrames, func(*State) error { return nil })
}

// Traffic implements [reconcile.Datapath].
func (ns *Namespace) Traffic(endpoints []netip.AddrPort) (found []firewall.Traffic, err error) {
	err = ns.do(ReadTimestamps, func(s *State) error {
		if s.Policy == nil {
			return errors.New("the kill switch is missing")
		}
		for _, endpoint := range endpoints {
			found = append(found, ns.traffic[endpoint])
		}
		return nil
	})
	return found, err
}

// Remove implements [reconcile.Datapath].
func (ns *Namespace) Remove() error {
	return ns.do(RemoveKillSwitch, func(s *State) error {
		s.Owner = ""
		s.Policy = nil
		clear(ns.traffic)
		return nil
	})
}

// Link implements [reconcile.Datapath].
func (ns *Namespace) Link(t *spec.Tunnel) reconcile.Link { return link{ns, t} }

// SetRoutes implements [reconcile.Datapath].
func (ns *Namespace) SetRoutes(t *spec.Tunnel) ([]datapath.Part, error) {
	var wanted []netip.Prefix
	if t != nil {
		wanted = t.Spec.Protected
	}
	isRight := slices.Equal(ns.State().Routes, wanted)
	return datapath.Apply(ns.difference(isRight, datapath.PartRoutes, SetRoutes, func(s *State) { s.Routes = wanted }))
}

// LinkMTU implements [reconcile.Datapath].
func (ns *Namespace) LinkMTU(string) (int, error) { return 1500, nil }

// IsRouted implements [reconcile.Datapath].
func (ns *Namespace) IsRouted(addr netip.Addr) bool { return ns.network.isRouted(addr) }

// MTUTo implements [reconcile.Datapath].
func (ns *Namespace) MTUTo(addr netip.Addr) int {
	if !ns.IsRouted(addr) {
		return 0
	}
	return 1500
}

// ProbeTCP implements [reconcile.Datapath].
func (ns *Namespace) ProbeTCP(ctx context.Context, _ string, _ netip.AddrPort) bool {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	forwards := ns.network.Forwards
	for {
		answered := ns.Send()
		if len(answered) > 0 && (forwards == nil || slices.ContainsFunc(answered, forwards)) {
			return sleep(ctx, RoundTrip)
		}
		if !sleep(ctx, 250*time.Millisecond) {
			return false
		}
	}
}

// ProbeHandshake implements [reconcile.Datapath].
func (ns *Namespace) ProbeHandshake(ctx context.Context, to netip.AddrPort, keys probe.Keys) (time.Duration, error) {
	if ns.State().Policy == nil {
		return 0, errors.New("the kill switch is missing")
	}
	if ns.network.answers(to, wgtypes.Key(keys.Private).PublicKey()) && sleep(ctx, RoundTrip) {
		return RoundTrip, nil
	}
	<-ctx.Done()
	return 0, probe.ErrNoReply
}

// Close implements [reconcile.Datapath].
func (ns *Namespace) Close() {}

// sleep returns false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
