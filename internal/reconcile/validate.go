package reconcile

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// validate returns the tunnel to change to, or says why the proposal cannot replace what runs.
// It changes nothing.
func (t *transition) validate() (*spec.Tunnel, error) {
	if t.from != nil && !t.Force {
		if err := checkNarrowing(t.from, t.Proposal); err != nil {
			return nil, err
		}
	}
	if t.Underlay != nil {
		return t.choose(func(netip.Addr) bool { return true }), nil // The rest has to wait for the interface.
	}
	if owner, err := t.killSwitch.Owner(); err != nil {
		return nil, err
	} else if owner != "" && owner != t.Record.Owner() {
		return nil, firewall.ErrTaken
	}
	to, err := t.fit()
	if err == nil && t.NoRevive && to.Choices.Engine == spec.EngineUserspace && !t.link(to).IsUp() {
		return nil, errors.New("the tunnel needs a new worker, which would end with this process: restart the workload, or run keybridgectl sync on the node")
	}
	return to, err
}

// fit makes the choices that depend on the underlay, and checks that the tunnel can work over it.
func (t *transition) fit() (*spec.Tunnel, error) {
	to := t.choose(t.reaches)
	if err := t.fitMTU(to); err != nil {
		return nil, err
	}
	return to, t.link(to).Validate()
}

func (t *transition) choose(reachable func(netip.Addr) bool) *spec.Tunnel {
	var before spec.Choices
	if running := cmp.Or(t.from, t.Record.Pending); running != nil {
		before.Engine = running.Choices.Engine
	}
	if t.from != nil {
		before = t.from.Choices
	}
	to := &spec.Tunnel{Spec: t.Proposal.Spec, Choices: spec.Choices{Engine: cmp.Or(t.Engine, before.Engine), Server: t.Proposal.Server}}
	to.Choices.Endpoints = chooseEndpoints(to.Server().Peers, t.hosts(to.Server()), before.Endpoints, reachable)
	to.Choices.MTU, to.Choices.Tried = to.Server().MTU, t.tried
	// What is known of the path holds for as long as the tunnel stays on it.
	if t.from != nil && !t.moves && slices.Equal(to.Called(), t.from.Called()) {
		to.Choices.ProbedMTU, to.Choices.PathMTU, to.Choices.Tried = before.ProbedMTU, before.PathMTU, before.Tried
		if to.Server().Gateway == t.from.Server().Gateway && slices.Equal(to.Server().Addresses, t.from.Server().Addresses) {
			to.Choices.Forwarded = before.Forwarded
		}
	}
	return to
}

func (t *transition) hosts(server *spec.Server) spec.Hosts {
	if !t.KeepEndpoints || t.from == nil {
		return t.Proposal.Hosts
	}
	hosts := maps.Clone(t.Proposal.Hosts)
	for _, peer := range server.Peers {
		if was, kept := findPeer(t.from.Server(), peer.PublicKey); kept && peer.Host != "" && was.Host == peer.Host {
			hosts[peer.Host] = []netip.Addr{t.from.Choices.Endpoints[peer.PublicKey].Addr()}
		}
	}
	return hosts
}

// chooseEndpoints picks among the addresses of each peer's host: the one that is in use, or else
// the first that the workload has a route to. A peer without a host keeps the one that is in use.
func chooseEndpoints(peers []spec.Peer, hosts spec.Hosts, inUse map[string]netip.AddrPort, reachable func(netip.Addr) bool) map[string]netip.AddrPort {
	chosen := map[string]netip.AddrPort{}
	for _, peer := range peers {
		endpoint, addrs := inUse[peer.PublicKey], hosts[peer.Host]
		switch {
		case len(addrs) == 0:
		case slices.Contains(addrs, endpoint.Addr()):
			endpoint = netip.AddrPortFrom(endpoint.Addr(), peer.Port)
		case len(addrs) == 1:
			endpoint = netip.AddrPortFrom(addrs[0], peer.Port)
		default:
			endpoint = netip.AddrPortFrom(addrs[max(0, slices.IndexFunc(addrs, reachable))], peer.Port)
		}
		if endpoint.IsValid() {
			chosen[peer.PublicKey] = endpoint
		}
	}
	return chosen
}
