package state

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"time"
)

// These types are format 1, which has been released. Never change them.

type record1 struct {
	Network        string          `json:"network"`
	ContainerID    string          `json:"containerID"`
	IfName         string          `json:"ifname"`
	Phase          string          `json:"phase"`
	Added          time.Time       `json:"added"`
	NetNS          string          `json:"netns"`
	NetNSID        netnsID1        `json:"netnsID"`
	CNIPath        string          `json:"cniPath"`
	Delegate       *delegate1      `json:"delegate"`
	Result         json.RawMessage `json:"result"`
	FailedReleases int             `json:"failedReleases"`
	Masquerade     []netip.Prefix  `json:"masquerade"`
	Settings       []setting1      `json:"settings"`
	Secret         *secret1        `json:"secret"`
	Engine         string          `json:"engine"`
	Tunnel         *tunnel1        `json:"tunnel"`
	Cut            bool            `json:"cut"`
	Rotations      int             `json:"rotations"`
}

type netnsID1 struct {
	Boot   string `json:"boot"`
	Cookie uint64 `json:"cookie"`
}

type delegate1 struct {
	Type      string                     `json:"type"`
	IPAM      string                     `json:"ipam,omitempty"`
	HostRules bool                       `json:"hostRules,omitempty"`
	Args      string                     `json:"args,omitempty"`
	Config    map[string]json.RawMessage `json:"config"`
}

type setting1 struct {
	Name string `json:"name"`
	origin1
	Overrode []origin1 `json:"overrode,omitempty"`
}

type origin1 struct {
	Value  string `json:"value"`
	Source string `json:"source"`
	Job    bool   `json:"job,omitempty"`
}

type identity1 struct {
	Namespace string `json:"namespace"`
	Workload  string `json:"workload"`
	Group     string `json:"group,omitempty"`
	Index     string `json:"index,omitempty"`
	Pod       string `json:"pod,omitempty"`
	PodUID    string `json:"podUID,omitempty"`
}

type secret1 struct {
	identity1
	Name    string          `json:"name"`
	Version string          `json:"version"`
	Lookup  json.RawMessage `json:"lookup"`
}

type tunnel1 struct {
	Name       string         `json:"name"`
	PublicKey  string         `json:"publicKey"`
	ListenPort uint16         `json:"listenPort"`
	MTU        int            `json:"mtu"`
	Addresses  []netip.Prefix `json:"addresses"`
	Peers      []peer1        `json:"peers"`
	Protected  []netip.Prefix `json:"protected"`
	Routed     []netip.Prefix `json:"routed"`
	DNS        []netip.Addr   `json:"dns"`
	Search     []string       `json:"search"`
	Inbound    ports1         `json:"inbound"`
}

type peer1 struct {
	PublicKey    string         `json:"publicKey"`
	Endpoint     netip.AddrPort `json:"endpoint"`
	LastEndpoint netip.AddrPort `json:"lastEndpoint"`
}

type ports1 struct {
	All    bool         `json:"all,omitempty"`
	Ranges []portRange1 `json:"ranges,omitempty"`
}

type portRange1 struct {
	Protocol string `json:"protocol"`
	First    uint16 `json:"first"`
	Last     uint16 `json:"last"`
}

// migrate leaves the digests and the view of the namespace's path zero, since format 1 has neither.
func (old record1) migrate() record2 {
	r := record2{
		Format: 2, Network: old.Network, ContainerID: old.ContainerID, IfName: old.IfName, Phase: old.Phase, Added: old.Added,
		NetNS: netns2{Path: old.NetNS, netnsID1: old.NetNSID}, CNIPath: old.CNIPath, Delegate: old.Delegate, Result: old.Result,
		FailedReleases: old.FailedReleases, Masquerade: old.Masquerade,
		Settings: old.Settings, Cut: old.Cut, Rotations: old.Rotations,
	}
	if old.Secret != nil {
		r.Secret = &secret2{secret1: *old.Secret}
	}
	switch {
	case old.Tunnel == nil:
	case old.Phase == "adding":
		r.Pending = old.Tunnel.migrate(old.Engine)
	default:
		r.Applied = old.Tunnel.migrate(old.Engine)
	}
	return r
}

// migrate takes the MTU for a given one, and each endpoint's address for its host, since format 1
// does not tell. Both then stay as they are until the secret is read again.
func (t *tunnel1) migrate(engine string) *tunnel2 {
	server := server2{
		PublicKey: t.PublicKey, ListenPort: t.ListenPort, MTU: t.MTU,
		Addresses: t.Addresses, Routed: t.Routed, DNS: t.DNS, Search: t.Search,
	}
	choices := choices2{Engine: engine, MTU: t.MTU, Endpoints: map[string]netip.AddrPort{}}
	for _, old := range t.Peers {
		peer := peer2{PublicKey: old.PublicKey}
		if old.Endpoint.IsValid() {
			peer.Host = old.Endpoint.Addr().String()
			peer.Port = old.Endpoint.Port()
		}
		if endpoint := cmp.Or(old.Endpoint, old.LastEndpoint); endpoint.IsValid() {
			choices.Endpoints[old.PublicKey] = endpoint
		}
		server.Peers = append(server.Peers, peer)
	}
	return &tunnel2{
		Spec:    spec2{Link: t.Name, Servers: []server2{server}, Protected: t.Protected, ProtectsDNS: len(t.DNS) > 0, Inbound: t.Inbound},
		Choices: choices,
	}
}
