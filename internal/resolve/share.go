package resolve

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// ShareWhen says when a workload that does not set share joins a hub. The front ends set it.
type ShareWhen string

// The cases beside never.
const (
	// ShareOneFile is for a secret that is one WireGuard file, on a network for which the hub's can stand in.
	ShareOneFile ShareWhen = "oneFile"
	// ShareHeldKey is for a key that a hub holds already.
	ShareHeldKey ShareWhen = "hubHasKey"
)

// MayMakeHub reports whether the workload joins a hub, or does so if its network allows that.
func (w *Workload) MayMakeHub() bool {
	if w.Values.Share != settings.ShareUnset {
		return w.Values.Share == settings.ShareYes
	}
	p := w.Proposal
	isOneFile := len(p.Spec.Servers) == 1 && len(p.Unselected) == 0 && !p.Spec.HasTicket()
	// With a ListenPort, the peer may call the workload's own address.
	return w.policy.ShareWhen == ShareOneFile && isOneFile && p.Spec.Servers[0].ListenPort == 0
}

// HubName is the same for the workloads of one state folder that read one secret and choose the same servers.
func (w *Workload) HubName(stateDir string) string {
	p := w.policy
	parts := []string{stateDir, p.StoreType, p.OrchestratorType, w.Location, p.Field}
	// A file's location is its whole path. Elsewhere it holds only for one server, and under Nomad for one namespace.
	if p.StoreType != "file" {
		sections := strictjson.ParseStored(p.Raw)
		parts = append(parts, string(sections.Raw("store")), string(sections.Raw("orchestrator")))
	}
	if p.StoreType == "nomad" {
		parts = append(parts, w.Secret.Namespace)
	}
	// A gateway admits a hub by the identity that it enrols with, so no other may be its member.
	if w.Item.Profile != "" || p.Orchestrated() && w.Proposal.Spec.HasTicket() {
		parts = append(parts, w.Secret.Namespace, w.Secret.Workload, w.Item.Profile)
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q", parts, w.Values.Servers))
	return fmt.Sprintf("hub-%x", sum[:12])
}

// ProposeMember makes a member's spec from its settings and from the tunnel of its hub. It has nothing of the hub's server
// that a failover would change, unless the next server has other routes or DNS servers.
func ProposeMember(hub *spec.Tunnel, member spec.Member, link string, values settings.Values) (*spec.Proposal, error) {
	at := hub.Server()
	file := &wgconf.Config{Addresses: at.Addresses, DNS: at.DNS, Search: at.Search}
	for _, peer := range at.Peers {
		file.Peers = append(file.Peers, wgconf.Peer{Endpoint: wgconf.Endpoint{Host: peer.Host}, AllowedIPs: peer.AllowedIPs})
	}
	bypassed := bypassBeside(hub.Spec.Names, values)
	l, err := layOut("hub", file, settings.Values{Bypass: bypassed, DNS: values.DNS, Zones: values.Zones})
	if err != nil {
		return nil, err
	}
	server := spec.Server{Name: l.Name, MTU: hub.Choices.MTU, DNS: l.DNS, Search: l.Search}
	// The hub's own addresses are in the tunnel, since its ICMP errors come from them.
	var ofHub []netip.Prefix
	for i, addr := range spec.AddressesOf(member.Number) {
		if slices.ContainsFunc(at.Addresses, spec.FamilyOf(addr).Overlaps) {
			server.Addresses = append(server.Addresses, cidr.Single(addr))
			ofHub = append(ofHub, cidr.Single(spec.AddressesOf(spec.HubNumber)[i]))
		}
	}
	server.Routed = cidr.Union(l.Routed, ofHub)
	bypass := spec.Protection{Protected: l.narrowBypass(bypassed, at.DNS), ProtectsDNS: values.DNS == settings.DNSKeep}
	protection := cidr.Without(cidr.Without(hub.Spec.Protection, hub.Spec.Retained), bypass)
	p := &spec.Proposal{
		Spec: &spec.Spec{
			Link: link, Member: member, Servers: []spec.Server{server},
			Protection: cidr.Either(protection, spec.Protection{Protected: ofHub}),
			Inbound:    values.Inbound, Forward: values.Forward, Status: uint16(values.Status),
		},
		Server: server.Name, Hosts: spec.Hosts{}, Zones: values.Zones, Waived: waivedBy(values), HubRetains: hub.Spec.Retained,
	}
	if p.Spec.ProtectsDNS {
		p.Spec.Zones = values.Zones
	}
	return p, nil
}
