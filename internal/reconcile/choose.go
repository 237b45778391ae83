package reconcile

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Wanted is what a workload should have.
type Wanted struct {
	state.Inputs
	// Proposal is nil for a workload without a tunnel. Where it has no addresses for a host, the one in use stays.
	Proposal *spec.Proposal
	// Engine is empty to keep the one in use.
	Engine spec.Engine
	// AllowsNarrower lets go of what the secret has given up. AcceptsCutOff applies a file that looks cut off.
	AllowsNarrower, AcceptsCutOff bool
	// SkipsRepair leaves the namespace unread if the running tunnel has that revision already.
	SkipsRepair bool
}

// server returns the one that is selected.
func (w Wanted) server() *spec.Server { return w.Proposal.Spec.Server(w.Proposal.Server) }

// unchanged returns what a revision with a tunnel has already.
func unchanged(r *state.Revision) Wanted {
	return Wanted{Inputs: r.Inputs, Proposal: &spec.Proposal{Spec: r.Tunnel.Spec, Server: r.Tunnel.Choices.Server}}
}

// Observed is what has been found out about the tunnel's way. Each part may be nil.
type Observed struct {
	Underlay *Underlay
	MTU      *ProbedMTU
	Port     *ForwardedPort
}

// Underlay is the interface that the tunnel runs over.
type Underlay struct {
	MTU int
	// Routes has one for each address that an endpoint could have.
	Routes map[netip.Addr]Route
}

// Route is the way of the tunnel's own datagrams to one address.
type Route struct {
	Usable bool
	// MTU is zero where the workload has no route.
	MTU int
}

// ProbedMTU says that on a path, of packets of up to Probed bytes, those of up to Passed have got through.
type ProbedMTU struct {
	Path           spec.Path
	Probed, Passed int
}

// ForwardedPort is what the gateway on a path has lent, or zero.
type ForwardedPort struct {
	Path spec.Path
	spec.Mapping
}

// Choose returns the revision that follows applied, which may be nil, or says why wanted must not replace it.
// It keeps each choice for as long as the spec allows. An observation of another path than the chosen one is ignored.
func Choose(applied *state.Revision, wanted Wanted, observed Observed) (*state.Revision, error) {
	next := &state.Revision{Inputs: wanted.Inputs}
	p := wanted.Proposal
	if p == nil {
		return next, nil
	}
	from := tunnelOf(applied)
	whole := p.Spec
	var before spec.Choices
	if from != nil {
		if err := checkCutOff(from, wanted); err != nil {
			return nil, err
		}
		whole = retaining(from, wanted)
		before = from.Choices
	}

	to := &spec.Tunnel{
		Spec: abridged(whole, p.Server), Choices: spec.Choices{Engine: cmp.Or(wanted.Engine, before.Engine), Server: p.Server},
	}
	to.Choices.Endpoints = chooseEndpoints(to.Server().Peers, p.Hosts, before.Endpoints, observed.Underlay)
	if from != nil && slices.Equal(to.Endpoints(), from.Endpoints()) {
		inherit(to, from)
	}
	if probe := observed.MTU; probe != nil && probe.Path == to.Path() {
		to.Choices.ProbedMTU = probe.Probed
		switch {
		case probe.Passed < probe.Probed:
			to.Choices.PathMTU = probe.Passed
		case probe.Passed > to.Choices.PathMTU:
			to.Choices.PathMTU = 0
		}
	}
	if port := observed.Port; port != nil && port.Path == to.Path() {
		to.Choices.Forwarded = port.Mapping
	}
	to.Choices.MTU = chooseMTU(to, before.MTU, observed.Underlay)
	next.Tunnel = to
	return next, nil
}

// spareServers is how many beside the one in use a revision has, for a failover while the store is down.
const spareServers = 16

// abridged keeps a large secret from filling the record. Beyond the spare servers, it keeps a server only if that protects
// something which the others do not, or if that is unknown, as for a ticket or for a server that comes from a record.
func abridged(s *spec.Spec, inUse string) *spec.Spec {
	count := len(s.Servers)
	if count <= spareServers+1 {
		return s
	}
	first := slices.IndexFunc(s.Servers, func(server spec.Server) bool { return server.Name == inUse })
	out := *s
	out.Servers = nil
	var protected spec.Protection
	for i := range count {
		server := s.Servers[(first+i)%count]
		isUnknown := server.Protects.IsEmpty() || server.Ticket.ID != ""
		if i > spareServers && !isUnknown && cidr.Without(server.Protects, protected).IsEmpty() {
			out.Omitted++
			continue
		}
		out.Servers = append(out.Servers, server)
		protected = cidr.Either(protected, server.Protects)
	}
	slices.SortFunc(out.Servers, func(a, b spec.Server) int { return cmp.Compare(a.Name, b.Name) })
	return &out
}

func tunnelOf(r *state.Revision) *spec.Tunnel {
	if r == nil {
		return nil
	}
	return r.Tunnel
}

// chooseEndpoints picks among the addresses of each peer's host: the one that is in use, or else
// the first that the workload has a route to. A peer without a host keeps the one that is in use.
func chooseEndpoints(peers []spec.Peer, hosts spec.Hosts, inUse map[string]netip.AddrPort, underlay *Underlay) map[string]netip.AddrPort {
	usable := func(addr netip.Addr) bool { return underlay == nil || underlay.Routes[addr].Usable }
	chosen := map[string]netip.AddrPort{}
	for _, peer := range peers {
		endpoint := inUse[peer.PublicKey]
		addrs := hosts[peer.Host]
		switch {
		case len(addrs) == 0:
		case slices.Contains(addrs, endpoint.Addr()):
			endpoint = netip.AddrPortFrom(endpoint.Addr(), peer.Port)
		default:
			first := max(0, slices.IndexFunc(addrs, usable))
			endpoint = netip.AddrPortFrom(addrs[first], peer.Port)
		}
		if endpoint.IsValid() {
			chosen[peer.PublicKey] = endpoint
		}
	}
	return chosen
}

// inherit keeps what is known of the way to the endpoints, which both tunnels share.
func inherit(to, from *spec.Tunnel) {
	to.Choices.ProbedMTU = from.Choices.ProbedMTU
	to.Choices.PathMTU = from.Choices.PathMTU
	if to.Server().Gateway == from.Server().Gateway && slices.Equal(to.Server().Addresses, from.Server().Addresses) {
		to.Choices.Forwarded = from.Choices.Forwarded
	}
}

// chooseMTU never changes one that somebody gave. Without an underlay it starts from the one in use.
func chooseMTU(t *spec.Tunnel, inUse int, underlay *Underlay) int {
	if given := t.Server().MTU; given != 0 {
		return given
	}
	mtu := inUse
	if underlay != nil {
		mtu = underlay.fit(t)
	}
	// Below IPv6's least MTU, a tunnel without IPv4 would lose all its addresses.
	hasIPv4 := slices.ContainsFunc(t.Server().Addresses, spec.AllIPv4.Overlaps)
	if found := t.Choices.PathMTU; found != 0 && (hasIPv4 || found >= spec.MinIPv6MTU) {
		return min(mtu, found)
	}
	return mtu
}

// fit returns the MTU that the narrowest route to an endpoint leaves for the tunnel.
func (u *Underlay) fit(t *spec.Tunnel) int {
	narrowest := 0
	for _, endpoint := range t.Choices.Endpoints {
		if mtu := u.Routes[endpoint.Addr()].MTU; mtu > 0 {
			narrowest = min(cmp.Or(narrowest, mtu), mtu)
		}
	}
	// Fragments are the lesser evil beside the loss of IPv6 to a narrow spot further on.
	least := spec.MinMTU
	if u.MTU-spec.Overhead >= spec.MinIPv6MTU && slices.ContainsFunc(t.Server().Addresses, spec.AllIPv6.Overlaps) {
		least = spec.MinIPv6MTU
	}
	return max(least, min(cmp.Or(narrowest, u.MTU)-spec.Overhead, spec.MaxMTU))
}
