package firewall

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Policy is all that the kill switch's rules depend on.
type Policy struct {
	Link string
	spec.Protection
	// Endpoints is where the tunnel's own datagrams may go.
	Endpoints []netip.AddrPort
	Addresses []netip.Prefix
	DNS       []netip.Addr
	Inbound   spec.Ports
	Status    uint16
	// HasForwarder sends every query there. Resolvers is those of the zones.
	HasForwarder bool
	Resolvers    []netip.AddrPort
	// ShutsDockerResolver leaves that to the forwarder.
	ShutsDockerResolver bool
	// Forwarded is the provider's port, which arrives at ForwardTo.
	Forwarded spec.Mapping
	ForwardTo uint16
	// Hub is nil except in a hub.
	Hub *spec.Hub
}

// PolicyOf returns a tunnel's policy.
func PolicyOf(t *spec.Tunnel) Policy {
	server := t.Server()
	var resolvers []netip.AddrPort
	for _, zone := range t.Spec.Zones {
		resolvers = append(resolvers, zone.Resolver)
	}
	inbound := t.Spec.Inbound
	// Only the hub knows the forwarded port's number. It delivers no other port that is not the member's.
	if t.Spec.IsMember() && t.Spec.Forward.Wanted {
		inbound = spec.Ports{All: true}
	}
	return Policy{
		Resolvers: sorted(resolvers), Forwarded: t.Choices.Forwarded, ForwardTo: cmp.Or(t.Spec.Forward.Port, t.Choices.Forwarded.Public),
		Link: t.Spec.Link, Protection: t.Spec.Protection, Endpoints: sorted(slices.Collect(maps.Values(t.Choices.Endpoints))),
		Addresses: server.Addresses, DNS: server.DNS, Inbound: inbound, Status: t.Spec.Status,
		ShutsDockerResolver: t.Spec.ShutsDockerResolver, Hub: t.Spec.Hub, HasForwarder: t.Spec.HasForwarder(),
	}
}

// Replacing returns the policy for the time in which p replaces old. It protects what either
// does, and lets the tunnel reach the endpoints of both.
func (p Policy) Replacing(old Policy) Policy {
	p.Protection = cidr.Either(p.Protection, old.Protection)
	p.Endpoints = sorted(slices.Concat(p.Endpoints, old.Endpoints))
	return p
}

// Exceeds reports whether p protects or admits more than next, which it includes.
func (p Policy) Exceeds(next Policy) bool {
	return !cidr.Without(p.Protection, next.Protection).IsEmpty() || len(p.Endpoints) > len(next.Endpoints)
}

func sorted(endpoints []netip.AddrPort) []netip.AddrPort {
	slices.SortFunc(endpoints, netip.AddrPort.Compare)
	return slices.Compact(endpoints)
}
