package reconcile

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

var (
	first4, second4 = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
	inner4, inner6  = netip.MustParsePrefix("10.77.0.2/32"), netip.MustParsePrefix("fd77::2/128")
	lent            = spec.Mapping{Public: 41234, Internal: 41234}
)

func at(addr netip.Addr, port uint16) map[string]netip.AddrPort {
	return map[string]netip.AddrPort{"peer": netip.AddrPortFrom(addr, port)}
}

func twoServers() *spec.Spec {
	server := spec.Server{
		Name: "a", PublicKey: "own", Addresses: []netip.Prefix{inner4, inner6}, Routed: everything.Protected,
		Peers: []spec.Peer{{PublicKey: "peer", Host: "a.example", Port: 51820}},
	}
	other := server
	other.Name = "b"
	other.Peers = []spec.Peer{{PublicKey: "peer", Host: "b.example", Port: 51820}}
	return &spec.Spec{Link: "wg0", Servers: []spec.Server{server, other}, Protection: everything}
}

// A choice is all that Choose is given. It starts as a sync that finds nothing new.
type choice struct {
	applied  *state.Revision
	wanted   Wanted
	observed Observed
}

func idleSync() *choice {
	inputs := func() state.Inputs { return state.Inputs{Secret: &state.Secret{Ref: store.Ref{Name: "vpn"}}} }
	choices := spec.Choices{Engine: spec.EngineKernel, Server: "a", Endpoints: at(second4, 51820), MTU: 1420, ProbedMTU: 1420, Forwarded: lent}
	hosts := spec.Hosts{"a.example": {first4, second4}, "b.example": {first4}}
	return &choice{
		&state.Revision{Inputs: inputs(), Tunnel: &spec.Tunnel{Spec: twoServers(), Choices: choices}},
		Wanted{Inputs: inputs(), Proposal: &spec.Proposal{Spec: twoServers(), Server: "a", Hosts: hosts}},
		Observed{Underlay: &Underlay{MTU: 1500, Routes: map[netip.Addr]Route{first4: {true, 1500}, second4: {true, 1500}}}},
	}
}

func (c *choice) server() *spec.Server {
	return c.wanted.Proposal.Spec.Server(c.wanted.Proposal.Server)
}

// adopting is what the agent hands in beside an observation.
func (c *choice) adopting() spec.Path {
	c.wanted = unchanged(c.applied)
	c.observed = Observed{}
	return c.applied.Tunnel.Path()
}

func TestChoose(t *testing.T) {
	elsewhere := func(c *spec.Choices) { c.Endpoints, c.ProbedMTU, c.Forwarded = at(first4, 51820), 0, spec.Mapping{} }
	same := func(*spec.Choices) {}
	tests := []struct {
		name  string
		given func(*choice)
		// want says how the choices differ from those of idleSync.
		want func(*spec.Choices)
	}{
		{"nothing new", func(*choice) {}, same},
		{"a first tunnel takes the first address", func(c *choice) { c.applied, c.wanted.Engine = nil, spec.EngineKernel }, elsewhere},
		{"a first tunnel for a plain workload", func(c *choice) { c.applied.Tunnel, c.wanted.Engine = nil, spec.EngineKernel }, elsewhere},
		{"a draft has no MTU", func(c *choice) { c.applied, c.wanted.Engine, c.observed = nil, spec.EngineKernel, Observed{} },
			func(c *spec.Choices) { elsewhere(c); c.MTU = 0 }},
		{"another engine", func(c *choice) { c.wanted.Engine = spec.EngineUserspace }, func(c *spec.Choices) { c.Engine = spec.EngineUserspace }},
		{"a move", func(c *choice) { c.wanted.Proposal.Server = "b" }, func(c *spec.Choices) { elsewhere(c); c.Server = "b" }},
		{"the name has lost the address", func(c *choice) { c.wanted.Proposal.Hosts["a.example"] = []netip.Addr{first4} }, elsewhere},
		{"an address without a route is passed over", func(c *choice) {
			c.applied.Tunnel.Choices.Endpoints = nil
			c.observed.Underlay.Routes[first4] = Route{}
		}, func(c *spec.Choices) { c.ProbedMTU, c.Forwarded = 0, spec.Mapping{} }},
		{"without any route, the first", func(c *choice) { c.applied.Tunnel.Choices.Endpoints, c.observed.Underlay.Routes = nil, nil }, elsewhere},
		{"another port", func(c *choice) { c.server().Peers[0].Port = 53 }, func(c *spec.Choices) { elsewhere(c); c.Endpoints = at(second4, 53) }},
		{"a peer that calls first has no endpoint", func(c *choice) { c.server().Peers = append(c.server().Peers, spec.Peer{PublicKey: "x"}) }, same},
		{"a peer that has lost its host keeps its endpoint", func(c *choice) { c.server().Peers[0].Host = "" },
			func(c *spec.Choices) { c.ProbedMTU, c.Forwarded = 0, spec.Mapping{} }},

		{"a given MTU", func(c *choice) { c.server().MTU, c.applied.Tunnel.Choices.PathMTU = 1400, 1328 },
			func(c *spec.Choices) { c.MTU, c.PathMTU = 1400, 1328 }},
		{"a narrower route", func(c *choice) { c.observed.Underlay.Routes[second4] = Route{true, 1450} }, func(c *spec.Choices) { c.MTU = 1370 }},
		{"a narrow spot does not cost IPv6", func(c *choice) { c.observed.Underlay.Routes[second4] = Route{true, 1300} },
			func(c *spec.Choices) { c.MTU = 1280 }},
		{"a narrow interface does", func(c *choice) { c.observed.Underlay = &Underlay{MTU: 1300} }, func(c *spec.Choices) { c.MTU = 1220 }},
		{"the least MTU", func(c *choice) { c.observed.Underlay = &Underlay{MTU: 600} }, func(c *spec.Choices) { c.MTU = spec.MinMTU }},
		{"the largest", func(c *choice) { c.observed.Underlay = &Underlay{MTU: 1 << 17} }, func(c *spec.Choices) { c.MTU = spec.MaxMTU }},
		{"a black hole is remembered", func(c *choice) { c.applied.Tunnel.Choices.PathMTU = 1328 },
			func(c *spec.Choices) { c.MTU, c.PathMTU = 1328, 1328 }},
		{"and forgotten in a move", func(c *choice) { c.applied.Tunnel.Choices.PathMTU, c.wanted.Proposal.Server = 1328, "b" },
			func(c *spec.Choices) { elsewhere(c); c.Server = "b" }},
		{"a probe that passes", func(c *choice) {
			c.applied.Tunnel.Choices.ProbedMTU = 0
			path := c.adopting()
			c.observed.MTU = &ProbedMTU{path, 1420, 1420}
		}, same},
		{"a probe that finds a black hole", func(c *choice) { path := c.adopting(); c.observed.MTU = &ProbedMTU{path, 1420, 1200} },
			func(c *spec.Choices) { c.MTU, c.PathMTU = 1200, 1200 }},
		{"a tunnel with only IPv6 keeps that", func(c *choice) {
			c.applied.Tunnel.Server().Addresses = []netip.Prefix{inner6}
			path := c.adopting()
			c.observed.MTU = &ProbedMTU{path, 1420, 1200}
		}, func(c *spec.Choices) { c.PathMTU = 1200 }},
		{"a probe of a former path", func(c *choice) { c.adopting(); c.observed.MTU = &ProbedMTU{spec.Path{}, 1420, 1200} }, same},

		{"a port that has lapsed", func(c *choice) { path := c.adopting(); c.observed.Port = &ForwardedPort{Path: path} },
			func(c *spec.Choices) { c.Forwarded = spec.Mapping{} }},
		{"a port of a former path", func(c *choice) { c.adopting(); c.observed.Port = &ForwardedPort{Mapping: spec.Mapping{Public: 22}} }, same},
		{"a port does not follow to another address", func(c *choice) { c.server().Addresses = []netip.Prefix{inner4} },
			func(c *spec.Choices) { c.Forwarded = spec.Mapping{} }},
		{"nor to another gateway", func(c *choice) { c.server().Gateway = first4 }, func(c *spec.Choices) { c.Forwarded = spec.Mapping{} }},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			c, want := idleSync(), idleSync().applied.Tunnel.Choices
			tt.given(c)
			tt.want(&want)
			next, err := Choose(c.applied, c.wanted, c.observed)
			require.NoError(t, err)
			assert.Equal(t, want, next.Tunnel.Choices)
			assert.Equal(t, c.wanted.Inputs, next.Inputs)
			assert.Same(t, c.wanted.Proposal.Spec, next.Tunnel.Spec)
		})
	}
}

func TestChooseLeavesItsArgumentsAlone(t *testing.T) {
	c, untouched := idleSync(), idleSync()
	c.wanted.Proposal.Server, untouched.wanted.Proposal.Server = "b", "b"
	_, err := Choose(c.applied, c.wanted, c.observed)
	require.NoError(t, err)
	assert.Equal(t, untouched, c)
}

func TestChooseWithoutATunnel(t *testing.T) {
	wanted := Wanted{Inputs: idleSync().wanted.Inputs}
	next, err := Choose(nil, wanted, Observed{})
	require.NoError(t, err)
	assert.Equal(t, &state.Revision{Inputs: wanted.Inputs}, next)
}

func TestStatusAfterAChange(t *testing.T) {
	before := state.Status{Revoked: true, Tried: []netip.Addr{first4}}
	from := idleSync().applied.Tunnel
	assert.Equal(t, before, statusAfter(before, from, from), "a repair")
	assert.Equal(t, before, statusAfter(before, nil, from))

	to := idleSync().applied.Tunnel
	to.Server().PublicKey = "new"
	to.Server().PrivateKey = running(t, head+peer+wide+endpoint).Server().PrivateKey
	assert.Equal(t, state.Status{Rotations: 1, Tried: before.Tried}, statusAfter(before, from, to), "a new key from the secret")
	to.Spec.Servers[1] = *to.Server()
	to.Spec.Servers[1].Name = "b"
	to.Choices = spec.Choices{Server: "b", Endpoints: at(first4, 51820)}
	assert.Zero(t, statusAfter(before, from, to), "a move")
}
