package state

import (
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file has the current format. Most of a Record is stored as it is, and these types hold the fields that are laid out differently.

type storedRecord struct {
	Format     int              `json:"format"`
	Attachment storedAttachment `json:"attachment"`
	Applied    *storedRevision  `json:"applied,omitempty"`
	Pending    *storedRevision  `json:"pending,omitempty"`
	Status     Status           `json:"status"`
}

type storedAttachment struct {
	Attachment
	Namespace storedNamespace `json:"namespace"`
}

type storedNamespace struct {
	Path string `json:"path"`
	netns.ID
	View storedView `json:"view,omitzero"`
}

type storedView struct {
	Mounts string `json:"mounts"`
	Folder string `json:"folder"`
}

type storedRevision struct {
	Settings   settings.Merged `json:"settings,omitempty"`
	Secret     *Secret         `json:"secret,omitempty"`
	SecretMark string          `json:"secretMark,omitempty"`
	Tunnel     *storedTunnel   `json:"tunnel,omitempty"`
	Installed  Digests         `json:"installed,omitzero"`
	Retained   spec.Protection `json:"retained,omitzero"`
	// BlockingServers names the tickets whose profile blocks other traffic.
	BlockingServers []string `json:"blockingServers,omitempty"`
}

type storedTunnel struct {
	Spec    storedSpec   `json:"spec"`
	Choices spec.Choices `json:"choices"`
}

type storedSpec struct {
	spec.Spec
	StoredServers []storedServer `json:"servers"`
}

type storedServer struct {
	spec.Server
	Grant storedGrant `json:"ticket,omitzero"`
}

// A storedGrant keeps what a ticket protects, because only its gateway could say that again.
type storedGrant struct {
	spec.Ticket
	spec.Protection
}

func encodeRecord(r *Record) storedRecord {
	namespace := storedNamespace{r.NetNS.Path, r.NetNS.ID, storedView(r.NetNS.View)}
	return storedRecord{Format, storedAttachment{r.Attachment, namespace}, encodeRevision(r.Applied), encodeRevision(r.Pending), r.Status}
}

func (r storedRecord) decode() *Record {
	out := &Record{r.Attachment.Attachment, r.Applied.decode(), r.Pending.decode(), r.Status}
	namespace := r.Attachment.Namespace
	out.NetNS = netns.Ref{Path: namespace.Path, ID: namespace.ID, View: netns.View(namespace.View)}
	return out
}

func encodeRevision(r *Revision) *storedRevision {
	if r == nil {
		return nil
	}
	out := &storedRevision{Settings: r.Settings, Secret: r.Secret, Installed: r.Installed}
	if r.Secret != nil {
		out.SecretMark = r.Secret.Mark
	}
	if r.Tunnel == nil {
		return out
	}
	s := storedSpec{Spec: *r.Tunnel.Spec}
	if !s.Retained.IsEmpty() {
		out.Retained = s.Retained
	}
	for _, server := range s.Servers {
		stored := storedServer{Server: server}
		if server.Ticket.ID != "" {
			stored.Grant = storedGrant{server.Ticket, server.Protects}
		}
		if server.Ticket.BlocksOtherTraffic {
			out.BlockingServers = append(out.BlockingServers, server.Name)
		}
		s.StoredServers = append(s.StoredServers, stored)
	}
	out.Tunnel = &storedTunnel{s, r.Tunnel.Choices}
	return out
}

func (r *storedRevision) decode() *Revision {
	if r == nil {
		return nil
	}
	out := &Revision{Inputs: Inputs{r.Settings, r.Secret}, Installed: r.Installed}
	if r.Secret != nil {
		out.Secret.Mark = r.SecretMark
	}
	if r.Tunnel == nil {
		return out
	}
	s := r.Tunnel.Spec.Spec
	s.Retained = r.Retained
	for _, stored := range r.Tunnel.Spec.StoredServers {
		server := stored.Server
		server.Protects = stored.Grant.Protection
		server.Ticket = stored.Grant.Ticket
		server.Ticket.BlocksOtherTraffic = slices.Contains(r.BlockingServers, server.Name)
		s.Servers = append(s.Servers, server)
	}
	out.Tunnel = &spec.Tunnel{Spec: &s, Choices: r.Tunnel.Choices}
	return out
}
