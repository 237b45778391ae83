package state

import (
	"cmp"
	"encoding/json"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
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

func encodeRecord(r *Record) (out record4, err error) {
	out = record4{Format: Format, Applied: encodeRevision(r.Applied), Pending: encodeRevision(r.Pending), Status: encodeStatus(r.Status)}
	out.Attachment = attachment3{
		Network: r.Network, ContainerID: r.ContainerID, IfName: r.IfName, Name: r.Name, Phase: string(r.Phase), Added: r.Added,
		NetNS:   netns2{r.NetNS.Path, netnsID1(r.NetNS.ID), view2(r.NetNS.View)},
		CNIPath: r.CNIPath, Delegate: (*delegate1)(r.Delegate), FailedReleases: r.FailedReleases, Masquerade: r.Masquerade,
	}
	if r.Result != nil {
		out.Attachment.Result, err = json.Marshal(r.Result)
	}
	return out, err
}

func (r record4) decode() (out *Record, err error) {
	a := r.Attachment
	out = &Record{Applied: r.Applied.decode(), Pending: r.Pending.decode(), Status: r.Status.decode()}
	out.Attachment = Attachment{
		Key: Key{a.Network, a.ContainerID, a.IfName}, Name: a.Name, Phase: Phase(a.Phase), Added: a.Added,
		NetNS:   netns.Ref{Path: a.NetNS.Path, ID: netns.ID(a.NetNS.netnsID1), View: netns.View(a.NetNS.View)},
		CNIPath: a.CNIPath, Delegate: (*Delegate)(a.Delegate), FailedReleases: a.FailedReleases, Masquerade: a.Masquerade,
	}
	if a.Result != nil {
		err = json.Unmarshal(a.Result, &out.Result)
	}
	return out, err
}

func encodeStatus(s Status) status3 {
	return status3{
		Cut: s.Revoked, Rotations: s.Rotations, Moves: s.Failovers, LastMove: move3(s.LastFailover), Mute: s.Blackholed,
		Silent: s.Silent, Tried: s.Tried,
		NoStatus: s.NoStatus, NoPort: s.NoPort, LeaseEnds: s.LeaseEnds, NotEnrolled: s.NotEnrolled,
	}
}

func (s status3) decode() Status {
	// Without the names, a new field fails to compile here.
	return Status{
		s.Cut, s.Rotations, s.Moves, Failover(s.LastMove), s.Mute, s.Silent, s.Tried, s.NoStatus, s.NoPort, s.LeaseEnds, s.NotEnrolled,
	}
}

func encodeRevision(r *Revision) *revision4 {
	if r == nil {
		return nil
	}
	out := new(revision4)
	out.revision3 = revision3{Settings: each(r.Settings, encodeSetting), Tunnel: encodeTunnel(r.Tunnel), Installed: digests2(r.Installed)}
	if s := r.Secret; s != nil {
		out.Secret = &secret2{secret1{identity1(s.Identity), s.Name, s.Version, s.Lookup}, s.Folder}
		out.SecretMark = s.Mark
	}
	if r.Tunnel == nil {
		return out
	}
	if retained := r.Tunnel.Spec.Retained; !retained.IsEmpty() {
		out.Retained = protection4(retained)
	}
	for _, server := range r.Tunnel.Spec.Servers {
		if server.Ticket.BlocksOtherTraffic {
			out.BlockingServers = append(out.BlockingServers, server.Name)
		}
	}
	return out
}

func (r *revision4) decode() *Revision {
	if r == nil {
		return nil
	}
	out := &Revision{Tunnel: r.Tunnel.decode(), Installed: Digests(r.Installed)}
	out.Settings = each(r.Settings, setting1.decode)
	if s := r.Secret; s != nil {
		out.Secret = &Secret{store.Ref{Identity: identity.Identity(s.identity1), Name: s.Name}, s.Version, s.Folder, r.SecretMark, s.Lookup}
	}
	if out.Tunnel == nil {
		return out
	}
	s := out.Tunnel.Spec
	s.Retained = spec.Protection(r.Retained)
	for i, server := range s.Servers {
		s.Servers[i].Ticket.BlocksOtherTraffic = slices.Contains(r.BlockingServers, server.Name)
	}
	return out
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

func encodeTunnel(t *spec.Tunnel) *tunnel3 {
	if t == nil {
		return nil
	}
	s, c := t.Spec, t.Choices
	return &tunnel3{
		spec3{spec2: spec2{
			Link: s.Link, Servers: each(s.Servers, encodeServer), Protected: s.Protected, ProtectsDNS: s.ProtectsDNS,
			Probe: s.Probe, Status: s.Status, Forward: forward2(s.Forward),
			Zones:   each(s.Zones, func(z spec.Zone) zone2 { return zone2(z) }),
			Inbound: ports1{s.Inbound.All, each(s.Inbound.Ranges, func(r spec.PortRange) portRange1 { return portRange1(r) })},
		}, Failover: int64(s.Failover), ShutsDockerResolver: s.ShutsDockerResolver, Omitted: s.Omitted, Order: string(s.Order)},
		choices3{
			Engine: string(c.Engine), Server: c.Server, Endpoints: c.Endpoints, MTU: c.MTU,
			ProbedMTU: c.ProbedMTU, PathMTU: c.PathMTU, Forwarded: mapping2(c.Forwarded),
		},
	}
}

func (t *tunnel3) decode() *spec.Tunnel {
	if t == nil {
		return nil
	}
	s, c := t.Spec, t.Choices
	ranges := each(s.Inbound.Ranges, func(r portRange1) spec.PortRange { return spec.PortRange(r) })
	return &spec.Tunnel{
		Spec: &spec.Spec{
			Link: s.Link, Servers: each(s.Servers, server2.decode),
			Protection: spec.Protection{Protected: s.Protected, ProtectsDNS: s.ProtectsDNS},
			Probe:      s.Probe, Failover: spec.Failover(s.Failover), Status: s.Status, Forward: spec.Forward(s.Forward),
			Zones:   each(s.Zones, func(z zone2) spec.Zone { return spec.Zone(z) }),
			Inbound: spec.Ports{All: s.Inbound.All, Ranges: ranges}, ShutsDockerResolver: s.ShutsDockerResolver,
			Omitted: s.Omitted, Order: spec.Order(s.Order),
		},
		Choices: spec.Choices{
			Engine: spec.Engine(c.Engine), Server: c.Server, Endpoints: c.Endpoints, MTU: c.MTU,
			ProbedMTU: c.ProbedMTU, PathMTU: c.PathMTU, Forwarded: spec.Mapping(c.Forwarded),
		},
	}
}

func encodeServer(s spec.Server) server2 {
	out := server2{
		Name: s.Name, PublicKey: s.PublicKey, ListenPort: s.ListenPort, MTU: s.MTU, Addresses: s.Addresses,
		Peers: each(s.Peers, encodePeer), Routed: s.Routed, DNS: s.DNS, Search: s.Search, Gateway: s.Gateway,
	}
	if t := s.Ticket; t.ID != "" {
		out.Ticket = &ticket2{t.ID, t.KeyMade, t.KeyLifetime, s.Protects.Protected, s.Protects.ProtectsDNS}
	}
	return out
}

func (s server2) decode() spec.Server {
	t := cmp.Or(s.Ticket, new(ticket2))
	return spec.Server{
		Name: s.Name, PublicKey: s.PublicKey, ListenPort: s.ListenPort, MTU: s.MTU, Addresses: s.Addresses,
		Peers: each(s.Peers, peer2.decode), Routed: s.Routed, DNS: s.DNS, Search: s.Search, Gateway: s.Gateway,
		Protects: spec.Protection{Protected: t.Protected, ProtectsDNS: t.ProtectsDNS},
		Ticket:   spec.Ticket{ID: t.ID, KeyMade: t.KeyMade, KeyLifetime: t.KeyLifetime},
	}
}

func encodePeer(p spec.Peer) peer2 {
	return peer2{p.PublicKey, p.PresharedID, p.Host, p.Port, p.AllowedIPs, p.Keepalive}
}

func (p peer2) decode() spec.Peer {
	return spec.Peer{
		PublicKey: p.PublicKey, PresharedID: p.PresharedID, Host: p.Host, Port: p.Port, AllowedIPs: p.AllowedIPs, Keepalive: p.Keepalive,
	}
}
