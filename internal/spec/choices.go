package spec

import (
	"fmt"
	"net/netip"
	"slices"
)

// Engine is an implementation of WireGuard.
type Engine string

// The engines. Only a configuration can say auto or none, and only a member has hub.
const (
	EngineAuto      Engine = "auto"
	EngineKernel    Engine = "kernel"
	EngineUserspace Engine = "userspace"
	EngineHub       Engine = "hub"
	EngineNone      Engine = "none"
)

// Choices is what was picked at run time. A sync keeps each choice for as long as the spec allows it.
type Choices struct {
	Engine Engine `json:"engine"`
	// Server is the name of the spec's server that is in use.
	Server string `json:"server"`
	// Endpoints holds where each peer is reached, by its public key. A peer that has lost its
	// Host keeps its entry, because a device cannot forget an endpoint.
	Endpoints map[string]netip.AddrPort `json:"endpoints,omitempty"`
	// MTU is the link's. It is zero while there is no underlay to fit it to.
	MTU int `json:"mtu,omitempty"`
	// ProbedMTU is the MTU at which the path has been probed, or zero. PathMTU is the most that
	// got through, if that was less.
	ProbedMTU int     `json:"probedMTU,omitempty"`
	PathMTU   int     `json:"pathMTU,omitempty"`
	Forwarded Mapping `json:"forwarded,omitzero"`
}

// Mapping is a forwarded port, or zero. A gateway sends what comes to Public on to Internal, which was
// asked for, or to Public whatever was asked.
type Mapping struct {
	Public   uint16 `json:"public"`
	Internal uint16 `json:"internal"`
}

// Tunnel is a spec with its choices.
type Tunnel struct {
	Spec    *Spec
	Choices Choices
}

// Server returns the server in use.
func (t *Tunnel) Server() *Server { return t.Spec.Server(t.Choices.Server) }

// Endpoints returns where the tunnel reaches those peers that have a host.
func (t *Tunnel) Endpoints() (endpoints []netip.AddrPort) {
	for _, peer := range t.Server().Peers {
		if peer.Host != "" {
			endpoints = append(endpoints, t.Choices.Endpoints[peer.PublicKey])
		}
	}
	return endpoints
}

// A Path is the way that a tunnel takes. What has been found out about a tunnel, such as a silence or an
// MTU, holds only while its path is the same.
type Path struct{ link, server, hops string }

// Path returns the tunnel's present path.
func (t *Tunnel) Path() Path {
	server := t.Server()
	return Path{t.Spec.Link, server.Name, fmt.Sprint(server.Addresses, t.Endpoints(), server.Gateway)}
}

// HasAddress reports whether the tunnel has that address at this server, with whatever prefix length.
func (s *Server) HasAddress(address netip.Prefix) bool {
	return slices.ContainsFunc(s.Addresses, func(own netip.Prefix) bool { return own.Addr() == address.Addr() })
}

// HasKeys is false for a tunnel that comes from a record. A member has them while it is admitted.
func (t *Tunnel) HasKeys() bool { return t.Server().HasKey() || t.Spec.Member.IsAdmitted }

// Hosts holds the addresses of endpoints' names, IPv4 first.
type Hosts map[string][]netip.Addr

// Proposal is a spec as it has just been fetched, with what it takes to decide on it.
type Proposal struct {
	Spec *Spec
	// Server names the one to use, and Hosts has the addresses of its endpoints. Hosts is nil until they
	// have been looked up.
	Server string
	Hosts  Hosts
	// Zones is what the settings ask for. The spec has them only while it protects DNS.
	Zones []Zone
	// Waived is what the settings take out of the tunnel, whatever the secret says.
	Waived Protection
	// HubRetains is what the secret of a member's hub has given up by what may be an accident.
	HubRetains Protection
	// IsFromFiles is set for the file store, whose secrets can be read half written.
	IsFromFiles bool
	// Unselected holds the servers that the settings have left out.
	Unselected []Server
	// Unfinished holds the servers whose files lack a final line break, each with the key on its last line.
	Unfinished map[string]string
	// Unusable says why each of the secret's other files is no server.
	Unusable map[string]error
}

// ShutDockerResolver sends only the names of neighbouring containers to Docker's resolver.
func (p *Proposal) ShutDockerResolver() {
	p.Spec.ShutsDockerResolver = true
	p.Zones = append([]Zone{DockerZone}, p.Zones...)
	if p.Spec.ProtectsDNS {
		p.Spec.Zones = p.Zones
	}
}
