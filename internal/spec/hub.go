package spec

import "net/netip"

// A hub is an attachment whose tunnel carries the traffic of other workloads, which are its members.
//
//	member ── wg0 (a veth) ──┐
//	member ── wg0 (a veth) ──┼── hub: its own namespace, NAT ── WireGuard ──► the server
//	member ── wg0 (a veth) ──┘

// The numbers within a hub. Each stands for one address of each family.
const (
	HubNumber   = 1
	FirstMember = 2
	LastMember  = 1<<16 - 2
)

// Hub is what a hub's spec has beside its tunnel.
type Hub struct {
	// Inbound says which member gets each port of the spec's Inbound.
	Inbound []Delivery `json:"inbound,omitempty"`
	// Forward is the number of the member that gets the forwarded port, or zero.
	Forward int `json:"forward,omitempty"`
	// PublicOnly keeps the hub's datagrams out of the node's own networks.
	PublicOnly bool `json:"publicOnly,omitempty"`
}

// A Delivery leads ports of the hub's tunnel to one member.
type Delivery struct {
	Member int   `json:"member"`
	Ports  Ports `json:"ports"`
}

// Member is a workload's place at a hub. It is zero for a tunnel of the workload's own.
type Member struct {
	Hub    string `json:"hub"`
	Number int    `json:"number"`
	// IsGuest is set for a member that has the hub's key from another secret than the hub's.
	IsGuest bool `json:"isGuest,omitempty"`
	// IsAdmitted is to a member what its keys are to a tunnel. It is set when the member has just read its
	// secret, or when the hub's end of its link is up.
	IsAdmitted bool `json:"-"`
}

// IsMember reports whether the tunnel's link leads to a hub.
func (s *Spec) IsMember() bool { return s.Member.Hub != "" }

// AddressesOf returns the IPv4 and the IPv6 address of a number. They are seen only in the hub and its members. The IPv4 range is
// a corner of the one for carrier-grade NAT, where the tunnel is least likely to have a destination.
func AddressesOf(number int) [2]netip.Addr {
	high, low := byte(number>>8), byte(number)
	return [2]netip.Addr{
		netip.AddrFrom4([4]byte{100, 127, high, low}),
		netip.AddrFrom16([16]byte{0: 0xfd, 1: 0x6b, 2: 0x62, 14: high, 15: low}),
	}
}

// Overlaps reports whether some port is in both.
func (p Ports) Overlaps(other Ports) bool {
	if p.All || other.All {
		return !p.IsEmpty() && !other.IsEmpty()
	}
	for _, a := range p.Ranges {
		for _, b := range other.Ranges {
			if a.Protocol == b.Protocol && a.First <= b.Last && b.First <= a.Last {
				return true
			}
		}
	}
	return false
}

// IsEmpty reports whether no port is open.
func (p Ports) IsEmpty() bool { return !p.All && len(p.Ranges) == 0 }
