package state

import (
	"cmp"
	"encoding/json"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/settings"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file converts between a Record and the current format. Where it converts a struct whole, a
// new field on the other side fails to compile here.

func each[From, To any](list []From, convert func(From) To) (out []To) {
	for _, item := range list {
		out = append(out, convert(item))
	}
	return out
}

func encode2(r *Record) (out record2, err error) {
	out = record2{
		Format: Format, Network: r.Network, ContainerID: r.ContainerID, IfName: r.IfName, Name: r.Name, Phase: string(r.Phase), Added: r.Added,
		NetNS: netns2{r.NetNS.Path, netnsID1(r.NetNS.ID), view2(r.NetNS.View)}, CNIPath: r.CNIPath, Delegate: (*delegate1)(r.Delegate),
		FailedReleases: r.FailedReleases, Masquerade: r.Masquerade, Settings: each(r.Settings, encodeSetting),
		Applied: encodeTunnel2(r.Applied), Pending: encodeTunnel2(r.Pending), Installed: digests2(r.Installed), Cut: r.Cut, Rotations: r.Rotations,
		Moves: r.Moves, Silent: r.Silent, Findings: findings2(r.Findings),
	}
	if s := r.Secret; s != nil {
		out.Secret = &secret2{secret1{identity1(s.Identity), s.Name, s.Version, s.Lookup}, s.Folder}
	}
	if r.Result != nil {
		out.Result, err = json.Marshal(r.Result)
	}
	return out, err
}

func (r record2) decode() (out *Record, err error) {
	out = &Record{
		Key: Key{r.Network, r.ContainerID, r.IfName}, Name: r.Name, Phase: Phase(r.Phase), Added: r.Added,
		NetNS: netns.Ref{Path: r.NetNS.Path, ID: netns.ID(r.NetNS.netnsID1), View: netns.View(r.NetNS.View)}, CNIPath: r.CNIPath, Delegate: (*Delegate)(r.Delegate),
		FailedReleases: r.FailedReleases, Masquerade: r.Masquerade, Settings: each(r.Settings, setting1.decode),
		Applied: r.Applied.decode(), Pending: r.Pending.decode(), Installed: Digests(r.Installed), Cut: r.Cut, Rotations: r.Rotations,
		Moves: r.Moves, Silent: r.Silent, Findings: Findings(r.Findings),
	}
	if s := r.Secret; s != nil {
		out.Secret = &Secret{store.Ref{Identity: identity.Identity(s.identity1), Name: s.Name}, s.Version, s.Folder, s.Lookup}
	}
	if r.Result != nil {
		err = json.Unmarshal(r.Result, &out.Result)
	}
	return out, err
}

func encodeSetting(c settings.Choice) setting1 {
	encode := func(o settings.Origin) origin1 { return origin1{o.Value, string(o.Source), o.Job} }
	return setting1{string(c.Name), encode(c.Origin), each(c.Overrode, encode)}
}

func (s setting1) decode() settings.Choice {
	decode := func(o origin1) settings.Origin {
		return settings.Origin{Value: o.Value, Source: settings.Source(o.Source), Job: o.Job}
	}
	return settings.Choice{Name: settings.Name(s.Name), Origin: decode(s.origin1), Overrode: each(s.Overrode, decode)}
}

func encodeTunnel2(t *spec.Tunnel) *tunnel2 {
	if t == nil {
		return nil
	}
	s, c := t.Spec, t.Choices
	return &tunnel2{
		spec2{
			Link: s.Link, Servers: each(s.Servers, encodeServer2), Protected: s.Protected, ProtectsDNS: s.ProtectsDNS,
			Probe: s.Probe, Status: s.Status, Forward: forward2(s.Forward), Zones: each(s.Zones, func(z spec.Zone) zone2 { return zone2(z) }),
			Inbound: ports1{s.Inbound.All, each(s.Inbound.Ranges, func(r spec.PortRange) portRange1 { return portRange1(r) })},
		},
		choices2{
			Engine: string(c.Engine), Server: c.Server, Endpoints: c.Endpoints, MTU: c.MTU,
			ProbedMTU: c.ProbedMTU, PathMTU: c.PathMTU, Tried: c.Tried, Forwarded: mapping2(c.Forwarded),
		},
	}
}

func (t *tunnel2) decode() *spec.Tunnel {
	if t == nil {
		return nil
	}
	s, c := t.Spec, t.Choices
	return &spec.Tunnel{
		Spec: &spec.Spec{
			Link: s.Link, Servers: each(s.Servers, server2.decode), Protection: spec.Protection{Protected: s.Protected, ProtectsDNS: s.ProtectsDNS},
			Probe: s.Probe, Status: s.Status, Forward: spec.Forward(s.Forward), Zones: each(s.Zones, func(z zone2) spec.Zone { return spec.Zone(z) }),
			Inbound: spec.Ports{All: s.Inbound.All, Ranges: each(s.Inbound.Ranges, func(r portRange1) spec.PortRange { return spec.PortRange(r) })},
		},
		Choices: spec.Choices{
			Engine: spec.Engine(c.Engine), Server: c.Server, Endpoints: c.Endpoints, MTU: c.MTU,
			ProbedMTU: c.ProbedMTU, PathMTU: c.PathMTU, Tried: c.Tried, Forwarded: spec.Mapping(c.Forwarded),
		},
	}
}

func encodeServer2(s spec.Server) server2 {
	var ticket *ticket2
	if t := s.Ticket; t.ID != "" {
		ticket = &ticket2{t.ID, t.KeyMade, t.KeyLifetime, s.Protects.Protected, s.Protects.ProtectsDNS}
	}
	return server2{
		Name: s.Name, PublicKey: s.PublicKey, ListenPort: s.ListenPort, MTU: s.MTU, Addresses: s.Addresses, Routed: s.Routed, DNS: s.DNS, Search: s.Search,
		Gateway: s.Gateway, Ticket: ticket,
		Peers: each(s.Peers, func(p spec.Peer) peer2 {
			return peer2{PublicKey: p.PublicKey, PresharedID: p.PresharedID, Host: p.Host, Port: p.Port, AllowedIPs: p.AllowedIPs, Keepalive: p.Keepalive}
		}),
	}
}

func (s server2) decode() spec.Server {
	t := cmp.Or(s.Ticket, new(ticket2))
	return spec.Server{
		Name: s.Name, PublicKey: s.PublicKey, ListenPort: s.ListenPort, MTU: s.MTU, Addresses: s.Addresses, Routed: s.Routed, DNS: s.DNS, Search: s.Search,
		Gateway: s.Gateway, Protects: spec.Protection{Protected: t.Protected, ProtectsDNS: t.ProtectsDNS},
		Ticket: spec.Ticket{ID: t.ID, KeyMade: t.KeyMade, KeyLifetime: t.KeyLifetime},
		Peers: each(s.Peers, func(p peer2) spec.Peer {
			return spec.Peer{PublicKey: p.PublicKey, PresharedID: p.PresharedID, Host: p.Host, Port: p.Port, AllowedIPs: p.AllowedIPs, Keepalive: p.Keepalive}
		}),
	}
}
