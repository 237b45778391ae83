package state

import (
	"cmp"
	"net/netip"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// record1 is format 1. It has the attachment and the status at its top level, and one tunnel with one server.
type record1 struct {
	Attachment
	Status
	NetNSPath string          `json:"netns"`
	NetNSID   netns.ID        `json:"netnsID"`
	Settings  settings.Merged `json:"settings"`
	Secret    *Secret         `json:"secret"`
	Engine    spec.Engine     `json:"engine"`
	Tunnel    *tunnel1        `json:"tunnel"`
}

type tunnel1 struct {
	spec.Server
	Link      string         `json:"name"`
	OldPeers  []peer1        `json:"peers"`
	Protected []netip.Prefix `json:"protected"`
	Inbound   spec.Ports     `json:"inbound"`
}

type peer1 struct {
	PublicKey    string         `json:"publicKey"`
	Endpoint     netip.AddrPort `json:"endpoint"`
	LastEndpoint netip.AddrPort `json:"lastEndpoint"`
}

// migrate leaves the digests and the view of the namespace's path zero, since format 1 has neither.
func (old record1) migrate() record2 {
	r := record2{Status: old.Status, Settings: old.Settings, Secret: old.Secret}
	r.Attachment = old.Attachment
	r.Namespace = storedNamespace{Path: old.NetNSPath, ID: old.NetNSID}
	switch {
	case old.Tunnel == nil:
	case old.Phase == Adding:
		r.Pending = old.Tunnel.migrate(old.Engine)
	default:
		r.Applied = old.Tunnel.migrate(old.Engine)
	}
	return r
}

// migrate takes the MTU for a given one, and each endpoint's address for its host, since format 1
// does not tell. Both then stay as they are until the secret is read again.
func (t *tunnel1) migrate(engine spec.Engine) *tunnel2 {
	server := storedServer{Server: t.Server}
	choices := spec.Choices{Engine: engine, MTU: t.MTU, Endpoints: map[string]netip.AddrPort{}}
	for _, old := range t.OldPeers {
		peer := spec.Peer{PublicKey: old.PublicKey}
		if old.Endpoint.IsValid() {
			peer.Host = old.Endpoint.Addr().String()
			peer.Port = old.Endpoint.Port()
		}
		if endpoint := cmp.Or(old.Endpoint, old.LastEndpoint); endpoint.IsValid() {
			choices.Endpoints[old.PublicKey] = endpoint
		}
		server.Peers = append(server.Peers, peer)
	}
	protection := spec.Protection{Protected: t.Protected, ProtectsDNS: len(t.DNS) > 0}
	s := spec.Spec{Link: t.Link, Protection: protection, Inbound: t.Inbound}
	return &tunnel2{Spec: storedSpec{s, []storedServer{server}}, Choices: choices2{Choices: choices}}
}
