// Package spec describes what a workload should have, and what was picked for it at run time.
//
// A [Spec] is made from the settings, the identity and the secret, and is never changed
// afterwards. [Choices] are picked by ADD and the agent. Together they are a [Tunnel], which is
// all that the datapath needs.
//
// The JSON tags are part of the state record's format, so they must not change.
package spec

import (
	"net/netip"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// Limits of a tunnel's MTU.
const (
	// MinMTU is the least that IPv4 hosts must accept.
	MinMTU = 576
	// MinIPv6MTU is the least at which a link has IPv6.
	MinIPv6MTU = 1280
	// Overhead is what WireGuard adds to a packet over IPv6, the larger case.
	Overhead = 80
	// MaxMTU fills the largest datagram.
	MaxMTU = 65535 - Overhead
)

// OverheadTo is what WireGuard adds on the way to an endpoint.
func OverheadTo(endpoint netip.Addr) int {
	if endpoint.Is4() {
		return Overhead - 20
	}
	return Overhead
}

// The whole of each address family.
var (
	AllIPv4 = netip.PrefixFrom(netip.IPv4Unspecified(), 0)
	AllIPv6 = netip.PrefixFrom(netip.IPv6Unspecified(), 0)
)

// FamilyOf returns [AllIPv4] or [AllIPv6].
func FamilyOf(addr netip.Addr) netip.Prefix {
	if addr.Is4() {
		return AllIPv4
	}
	return AllIPv6
}

// Spec is a tunnel with its routes and kill switch. One that comes from a record has no keys.
type Spec struct {
	// Link names the tunnel's interface.
	Link string `json:"link"`
	// Servers has at least one element, and is sorted by name. A revision keeps only some servers of a large secret.
	// Omitted counts the others.
	Servers []Server `json:"-"`
	Omitted int      `json:"omitted,omitempty"`
	Order   Order    `json:"order,omitempty"`
	Protection
	// Retained is the part of the protection that the secret has given up while the workload ran.
	Retained Protection `json:"-"`
	Inbound  Ports      `json:"inbound"`
	// Probe is where a TCP connection must succeed for the tunnel to count as answering. It may be zero.
	Probe    netip.AddrPort `json:"probe,omitzero"`
	Failover Failover       `json:"failover,omitempty"`
	// Status is the port at which the agent says how the tunnel is, or zero.
	Status uint16 `json:"status,omitempty"`
	// Zones is empty unless DNS is protected.
	Zones   []Zone  `json:"zones,omitempty"`
	Forward Forward `json:"forward,omitzero"`
	// ShutsDockerResolver is set where Docker's resolver would send queries from the node. Only the forwarder can then reach it.
	ShutsDockerResolver bool `json:"shutsDockerResolver,omitempty"`
	// AllowsSharedKey lets the tunnel use a key at a server where another attachment does.
	AllowsSharedKey bool `json:"allowsSharedKey,omitempty"`
	// Hub is nil except for a hub. A member's only server has no key and no peer, and stands for its hub.
	Hub    *Hub   `json:"hub,omitempty"`
	Member Member `json:"member,omitzero"`
}

// Order is the order in which servers are tried.
type Order string

// The orders.
const (
	OrderName    Order = ""
	OrderListed  Order = "listed"
	OrderRandom  Order = "random"
	OrderFastest Order = "fastest"
)

// ByPreference compares two servers, and puts the preferred one first.
func ByPreference(a, b Server) int { return a.Preference - b.Preference }

// ServerCount returns how many servers the workload may use.
func (s *Spec) ServerCount() int { return len(s.Servers) + s.Omitted }

// HasTicket reports whether any server is a ticket.
func (s *Spec) HasTicket() bool {
	return slices.ContainsFunc(s.Servers, func(server Server) bool { return server.Ticket.ID != "" })
}

// Failover is how long a server may leave traffic unanswered before the tunnel leaves it. Zero is the default.
type Failover time.Duration

// FailoverOff keeps a tunnel on its server.
const FailoverOff Failover = -1

// Limit returns that time, or zero for [FailoverOff].
func (f Failover) Limit() time.Duration {
	if f == 0 {
		return 4 * time.Second
	}
	return max(time.Duration(f), 0)
}

// Zone is a domain whose names a local resolver answers.
type Zone struct {
	// Domain is in lower case, and ends in a dot.
	Domain   string         `json:"domain"`
	Resolver netip.AddrPort `json:"resolver"`
}

// DockerZone stands for the names of one label, which Docker's resolver in the workload's namespace may know.
var DockerZone = Zone{Domain: "*.", Resolver: netip.MustParseAddrPort("127.0.0.11:53")}

// Forward asks the provider for a public port.
type Forward struct {
	Wanted bool `json:"wanted"`
	// Port is where it arrives in the workload. Zero is its public number.
	Port uint16 `json:"port,omitempty"`
}

// NeedsAgent reports whether something of the spec works only where the agent runs.
func (s *Spec) NeedsAgent() bool {
	return s.Probe.IsValid() || s.Status != 0 || s.Forward.Wanted || len(s.Servers) > 1 && s.Failover != FailoverOff
}

// Listens reports whether connections may come in from the tunnel's side.
func (s *Spec) Listens() bool { return s.Forward.Wanted || !s.Inbound.IsEmpty() }

// Protection is what must never leave in clear.
type Protection struct {
	// Protected holds the destinations that are reached through the tunnel or not at all.
	Protected []netip.Prefix `json:"protected,omitempty"`
	// ProtectsDNS adds port 53 of every address.
	ProtectsDNS bool `json:"protectsDNS,omitempty"`
	// Names holds the destinations that a gateway knows by name, sorted. The forwarder answers for them.
	Names []Name `json:"names,omitempty"`
}

// A Name is a host that is reached at addresses which stand for it. The gateway translates them to its real ones.
type Name struct {
	// Domain is in lower case, and ends in a dot.
	Domain    string       `json:"domain"`
	Addresses []netip.Addr `json:"addresses"`
}

// HasForwarder reports whether all of the workload's queries go to a forwarder. No workload runs in a hub.
func (s *Spec) HasForwarder() bool { return len(s.Zones) > 0 || len(s.Names) > 0 && s.Hub == nil }

// IsEmpty reports whether nothing is protected.
func (p Protection) IsEmpty() bool {
	return len(p.Protected) == 0 && !p.ProtectsDNS && len(p.Names) == 0
}

// Server is what one WireGuard file or ticket says, under the workload's settings.
type Server struct {
	// Name is the secret's field.
	Name       string       `json:"name"`
	PrivateKey secret.Value `json:"-"`
	PublicKey  string       `json:"publicKey"`
	ListenPort uint16       `json:"listenPort,omitempty"`
	// Preference is the place in the setting servers of the first pattern that matches. It is zero unless the order is listed.
	Preference int `json:"preference,omitempty"`
	// MTU is zero unless the job, the operator or the file gave one.
	MTU       int            `json:"mtu,omitempty"`
	Addresses []netip.Prefix `json:"addresses"`
	Peers     []Peer         `json:"peers"`
	// Protects is this server's share of the spec's protection. A record has it only for a ticket.
	Protects Protection `json:"-"`
	// Routed is the part of the protected destinations that this server carries.
	Routed []netip.Prefix `json:"routed,omitempty"`
	// DNS holds the resolvers that get every query. It is empty under dns: keep.
	DNS    []netip.Addr `json:"dns,omitempty"`
	Search []string     `json:"search,omitempty"`
	// Gateway is asked for the forwarded port, if one is wanted.
	Gateway netip.Addr `json:"gateway,omitzero"`
	// Ticket is zero for a file. Until a ticket has been enrolled, its server has only a peer's host and port.
	Ticket Ticket `json:"-"`
}

// Ticket is a server whose key the node makes, and whose other parts a keybridge gateway grants.
type Ticket struct {
	// ID is the one that the gateway lists.
	ID string `json:"id"`
	// Fingerprint and Token are missing where the ticket comes from a record.
	Fingerprint string       `json:"-"`
	Token       secret.Value `json:"-"`
	// Profile is what a node's ticket asks for. A profile's own ticket has none.
	Profile string `json:"-"`
	// KeyMade is in Unix seconds, and KeyLifetime in seconds.
	KeyMade     int64 `json:"keyMade,omitempty"`
	KeyLifetime int64 `json:"keyLifetime,omitempty"`
	// BlocksOtherTraffic is set where the profile gives a full tunnel, whatever its destinations are.
	BlocksOtherTraffic bool `json:"-"`
}

// A Lease is what a gateway is told of the workload that enrols.
type Lease struct {
	// ID is the same at each enrolment of one attachment.
	ID                           string
	Namespace, Name, ContainerID string
	// Account is the workload as its orchestrator has confirmed it: a service account, or a Nomad job.
	Account string
}

// CanEnrol reports whether the server is a ticket that has just been read from its secret.
func (s *Server) CanEnrol() bool { return s.Ticket.Token.Reveal() != "" }

// A KeyClaim is one key at one server. Only one workload can use it, because the server sends to wherever it has last heard the key.
type KeyClaim struct{ Key, Peer string }

// String is part of the state folder's format.
func (c KeyClaim) String() string { return c.Key + "@" + c.Peer }

// KeyClaim is zero for a ticket that is not enrolled.
func (s *Server) KeyClaim() KeyClaim {
	if s.PublicKey == "" || len(s.Peers) == 0 {
		return KeyClaim{Key: s.PublicKey}
	}
	return KeyClaim{s.PublicKey, s.Peers[0].PublicKey}
}

// HasKey is false for a server that comes from a record, and for a ticket that is not enrolled.
func (s *Server) HasKey() bool { return s.PrivateKey.Reveal() != "" }

// HasEndpoint is false where every peer has to call first.
func (s *Server) HasEndpoint() bool {
	return slices.ContainsFunc(s.Peers, func(p Peer) bool { return p.Host != "" })
}

// Peer is the other end of a tunnel.
type Peer struct {
	PublicKey    string       `json:"publicKey"`
	PresharedKey secret.Value `json:"-"`
	// PresharedID numbers the secret's preshared keys from 1, so that a record can tell which are equal.
	PresharedID int `json:"presharedID,omitempty"`
	// Host is a name or an address. It is empty for a peer that calls first.
	Host       string         `json:"host,omitempty"`
	Port       uint16         `json:"port,omitempty"`
	AllowedIPs []netip.Prefix `json:"allowedIPs,omitempty"`
	// Keepalive is in seconds.
	Keepalive uint16 `json:"keepalive,omitempty"`
}

// Ports says which new connections may come in from the tunnel.
type Ports struct {
	All    bool        `json:"all,omitempty"`
	Ranges []PortRange `json:"ranges,omitempty"`
}

// PortRange is an inclusive range of ports.
type PortRange struct {
	// Protocol is "tcp" or "udp".
	Protocol string `json:"protocol"`
	First    uint16 `json:"first"`
	Last     uint16 `json:"last"`
}

// Server returns the server with that name, or nil.
func (s *Spec) Server(name string) *Server {
	for i := range s.Servers {
		if s.Servers[i].Name == name {
			return &s.Servers[i]
		}
	}
	return nil
}
