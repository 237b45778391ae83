package state

import (
	"cmp"
	"encoding/json"
	"net/netip"
	"time"
)

// These types are format 2, which has been released. Never change them. What is the same as in format 1
// keeps its type from there.

type record2 struct {
	Format      int        `json:"format"`
	Network     string     `json:"network"`
	ContainerID string     `json:"containerID"`
	IfName      string     `json:"ifname"`
	Name        string     `json:"name,omitempty"`
	Phase       string     `json:"phase"`
	Added       time.Time  `json:"added,omitzero"`
	NetNS       netns2     `json:"namespace"`
	CNIPath     string     `json:"cniPath"`
	Delegate    *delegate1 `json:"delegate,omitempty"`
	// Result is in the form that the CNI specification gives it.
	Result         json.RawMessage `json:"result,omitempty"`
	FailedReleases int             `json:"failedReleases,omitempty"`
	Masquerade     []netip.Prefix  `json:"masquerade,omitempty"`
	Settings       []setting1      `json:"settings,omitempty"`
	Secret         *secret2        `json:"secret,omitempty"`
	Applied        *tunnel2        `json:"applied,omitempty"`
	Pending        *tunnel2        `json:"pending,omitempty"`
	Installed      digests2        `json:"installed,omitzero"`
	Cut            bool            `json:"cut,omitempty"`
	Rotations      int             `json:"rotations,omitempty"`
	Moves          int             `json:"moves,omitempty"`
	Silent         time.Time       `json:"silent,omitzero"`
	Findings       findings2       `json:"findings,omitzero"`
}

type findings2 struct {
	ProbeFails  bool   `json:"probeFails,omitempty"`
	NoStatus    string `json:"noStatus,omitempty"`
	NoPort      string `json:"noPort,omitempty"`
	LeaseEnds   int64  `json:"leaseEnds,omitempty"`
	NotEnrolled string `json:"notEnrolled,omitempty"`
}

type netns2 struct {
	Path string `json:"path"`
	netnsID1
	View view2 `json:"view,omitzero"`
}

type view2 struct {
	Mounts string `json:"mounts"`
	Folder string `json:"folder"`
}

type secret2 struct {
	secret1
	Folder string `json:"folder,omitempty"`
}

type digests2 struct {
	KillSwitch string    `json:"killSwitch"`
	Routing    [2]string `json:"routing"`
}

type tunnel2 struct {
	Spec    spec2    `json:"spec"`
	Choices choices2 `json:"choices"`
}

type spec2 struct {
	Link        string         `json:"link"`
	Servers     []server2      `json:"servers"`
	Protected   []netip.Prefix `json:"protected,omitempty"`
	ProtectsDNS bool           `json:"protectsDNS,omitempty"`
	Inbound     ports1         `json:"inbound"`
	Probe       netip.AddrPort `json:"probe,omitzero"`
	Status      uint16         `json:"status,omitempty"`
	Zones       []zone2        `json:"zones,omitempty"`
	Forward     forward2       `json:"forward,omitzero"`
}

type zone2 struct {
	Domain   string         `json:"domain"`
	Resolver netip.AddrPort `json:"resolver"`
}

type forward2 struct {
	Wanted bool   `json:"wanted"`
	Port   uint16 `json:"port,omitempty"`
}

type mapping2 struct {
	Public   uint16 `json:"public"`
	Internal uint16 `json:"internal"`
}

type server2 struct {
	Name       string         `json:"name"`
	PublicKey  string         `json:"publicKey"`
	ListenPort uint16         `json:"listenPort,omitempty"`
	MTU        int            `json:"mtu,omitempty"`
	Addresses  []netip.Prefix `json:"addresses"`
	Peers      []peer2        `json:"peers"`
	Routed     []netip.Prefix `json:"routed,omitempty"`
	DNS        []netip.Addr   `json:"dns,omitempty"`
	Search     []string       `json:"search,omitempty"`
	Gateway    netip.Addr     `json:"gateway,omitzero"`
	Ticket     *ticket2       `json:"ticket,omitempty"`
}

type ticket2 struct {
	ID          string         `json:"id"`
	KeyMade     int64          `json:"keyMade,omitempty"`
	KeyLifetime int64          `json:"keyLifetime,omitempty"`
	Protected   []netip.Prefix `json:"protected,omitempty"`
	ProtectsDNS bool           `json:"protectsDNS,omitempty"`
}

type peer2 struct {
	PublicKey   string         `json:"publicKey"`
	PresharedID int            `json:"presharedID,omitempty"`
	Host        string         `json:"host,omitempty"`
	Port        uint16         `json:"port,omitempty"`
	AllowedIPs  []netip.Prefix `json:"allowedIPs,omitempty"`
	Keepalive   uint16         `json:"keepalive,omitempty"`
}

type choices2 struct {
	Engine    string                    `json:"engine"`
	Server    string                    `json:"server"`
	Endpoints map[string]netip.AddrPort `json:"endpoints,omitempty"`
	MTU       int                       `json:"mtu,omitempty"`
	ProbedMTU int                       `json:"probedMTU,omitempty"`
	PathMTU   int                       `json:"pathMTU,omitempty"`
	Tried     []netip.Addr              `json:"tried,omitempty"`
	Forwarded mapping2                  `json:"forwarded,omitzero"`
}

// migrate gives both revisions the record's one secret and settings. A probe that fails was saved as a silence too,
// and the agent finds it again at its start.
func (r record2) migrate() record3 {
	out := record3{
		Format: 3,
		Attachment: attachment3{
			Network: r.Network, ContainerID: r.ContainerID, IfName: r.IfName, Name: r.Name, Phase: r.Phase, Added: r.Added,
			NetNS: r.NetNS, CNIPath: r.CNIPath, Delegate: r.Delegate, Result: r.Result,
			FailedReleases: r.FailedReleases, Masquerade: r.Masquerade,
		},
		Status: status3{
			Cut: r.Cut, Rotations: r.Rotations, Moves: r.Moves, Silent: r.Silent,
			Tried:    cmp.Or(r.Applied, r.Pending, new(tunnel2)).Choices.Tried,
			NoStatus: r.Findings.NoStatus, NotEnrolled: r.Findings.NotEnrolled,
			NoPort: r.Findings.NoPort, LeaseEnds: r.Findings.LeaseEnds,
		},
	}
	plain := r.Applied == nil && r.Pending == nil
	if r.Pending != nil || plain && r.Phase == "adding" {
		out.Pending = &revision3{Settings: r.Settings, Secret: r.Secret, Tunnel: r.Pending.migrate()}
	}
	if r.Applied != nil || out.Pending == nil {
		out.Applied = &revision3{Settings: r.Settings, Secret: r.Secret, Tunnel: r.Applied.migrate(), Installed: r.Installed}
	}
	// Format 2 kept a first tunnel for a running workload as pending alone. Going back would put that in clear.
	if out.Applied == nil && r.Phase == "ready" {
		out.Applied = out.Pending
	}
	return out
}

func (t *tunnel2) migrate() *tunnel3 {
	if t == nil {
		return nil
	}
	c := t.Choices
	return &tunnel3{Spec: spec3{spec2: t.Spec}, Choices: choices3{
		Engine: c.Engine, Server: c.Server, Endpoints: c.Endpoints, MTU: c.MTU,
		ProbedMTU: c.ProbedMTU, PathMTU: c.PathMTU, Forwarded: c.Forwarded,
	}}
}
