package main

import (
	"net/netip"

	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// tunnelView is a tunnel as explain shows it: with the first of its choices, and without its keys.
type tunnelView struct {
	Name       string `json:"name"`
	PublicKey  string `json:"publicKey"`
	ListenPort uint16 `json:"listenPort,omitempty"`
	// MTU is zero unless one was given.
	MTU       int            `json:"mtu"`
	Addresses []netip.Prefix `json:"addresses"`
	Peers     []peerView     `json:"peers"`
	Protected []netip.Prefix `json:"protected"`
	Routed    []netip.Prefix `json:"routed"`
	DNS       []netip.Addr   `json:"dns,omitempty"`
	Search    []string       `json:"search,omitempty"`
	Inbound   spec.Ports     `json:"inbound"`
	// Servers names all of them. The rest describes the first.
	Servers []string `json:"servers"`
	// Ticket is set if the secret is a ticket. Its key, addresses and routes are not known before ADD enrols it.
	Ticket *ticketView `json:"ticket,omitempty"`
}

type ticketView struct {
	ID      string `json:"id"`
	Gateway string `json:"gateway"`
}

type peerView struct {
	PublicKey string         `json:"publicKey"`
	Endpoint  netip.AddrPort `json:"endpoint,omitzero"`
}

func viewOf(p *spec.Proposal) *tunnelView {
	if p == nil {
		return nil
	}
	s := p.Spec.Server(p.Server)
	v := &tunnelView{
		Name: p.Spec.Link, PublicKey: s.PublicKey, ListenPort: s.ListenPort, MTU: s.MTU, Addresses: s.Addresses,
		Protected: p.Spec.Protected, Routed: s.Routed, DNS: s.DNS, Search: s.Search, Inbound: p.Spec.Inbound,
	}
	if s.CanEnrol() {
		v.Ticket = &ticketView{s.Ticket.ID, wgconf.Endpoint{Host: s.Peers[0].Host, Port: s.Peers[0].Port}.String()}
	}
	for _, server := range p.Spec.Servers {
		v.Servers = append(v.Servers, server.Name)
	}
	for _, peer := range s.Peers {
		view := peerView{PublicKey: peer.PublicKey}
		if addrs := p.Hosts[peer.Host]; len(addrs) > 0 {
			view.Endpoint = netip.AddrPortFrom(addrs[0], peer.Port)
		}
		v.Peers = append(v.Peers, view)
	}
	return v
}
