package plan

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// The whole of each address family.
var (
	AllIPv4 = netip.PrefixFrom(netip.IPv4Unspecified(), 0)
	AllIPv6 = netip.PrefixFrom(netip.IPv6Unspecified(), 0)
)

// Tunnel is a tunnel with its routes and kill switch. Its JSON form, which the state record
// keeps, is enough to restore everything but the keys.
type Tunnel struct {
	Name       string       `json:"name"`
	PrivateKey secret.Value `json:"-"`
	PublicKey  string       `json:"publicKey"`
	ListenPort uint16       `json:"listenPort,omitempty"`
	// MTU is zero until it has been fitted to the underlay, unless one was given.
	MTU       int            `json:"mtu"`
	Addresses []netip.Prefix `json:"addresses"`
	Peers     []Peer         `json:"peers"`
	// Protected holds the destinations that are reached through the tunnel or not at all.
	Protected []netip.Prefix `json:"protected"`
	// Routed is the part of Protected that the tunnel can carry.
	Routed []netip.Prefix `json:"routed"`
	// DNS holds the servers that get every query. It is empty under dns: keep.
	DNS     []netip.Addr   `json:"dns,omitempty"`
	Search  []string       `json:"search,omitempty"`
	Inbound settings.Ports `json:"inbound"`

	Warnings []string `json:"-"`
}

// Peer is the other end of a tunnel.
type Peer struct {
	PublicKey    string       `json:"publicKey"`
	PresharedKey secret.Value `json:"-"`
	// Endpoint is zero for a peer that calls first.
	Endpoint netip.AddrPort `json:"endpoint,omitzero"`
	// LastEndpoint is set once a running peer has lost its Endpoint, which a device cannot forget.
	LastEndpoint netip.AddrPort `json:"lastEndpoint,omitzero"`
	AllowedIPs   []netip.Prefix `json:"-"`
	Keepalive    uint16         `json:"-"`
	// candidates are the addresses of the endpoint's name, IPv4 first.
	candidates []netip.AddrPort
}

// CalledAt returns where the tunnel may call the peer first, or zero.
func (p Peer) CalledAt() netip.AddrPort { return cmp.Or(p.Endpoint, p.LastEndpoint) }

// NewTunnel plans the tunnel of a secret under a workload's settings.
func NewTunnel(ctx context.Context, name string, s secret.Secret, field string, values settings.Values) (*Tunnel, error) {
	text, err := wireGuardField(s, field)
	if err != nil {
		return nil, err
	}
	file, err := wgconf.Parse([]byte(text.Reveal()))
	if err != nil {
		return nil, fault.Each(fault.Unusable, "", err)
	}
	t, err := layOut(file, values)
	if err != nil {
		return nil, err
	}
	t.Name = name
	return t, t.resolve(ctx, file.Peers)
}

func wireGuardField(s secret.Secret, field string) (secret.Value, error) {
	if value, ok := s.Field(field); ok {
		return value, nil
	}
	files := slices.DeleteFunc(s.Names(), func(name string) bool { return !strings.HasSuffix(name, ".conf") })
	if len(files) != 1 {
		return secret.Value{}, missingField(s, field, "store.field")
	}
	value, _ := s.Field(files[0])
	return value, nil
}

func missingField(s secret.Secret, field, key string) error {
	names := s.Names()
	for i, name := range names {
		// A file pasted where a field's name belongs would put its key here.
		if len(name) > 40 {
			names[i] = "(a long name)"
		}
	}
	return fault.New(fault.Missing, "there is no field %q, only %q: add it, or correct %s", field, names, key)
}

func layOut(file *wgconf.Config, values settings.Values) (*Tunnel, error) {
	t := &Tunnel{
		PrivateKey: file.PrivateKey, PublicKey: file.PublicKey, ListenPort: file.ListenPort,
		MTU: cmp.Or(values.MTU, file.MTU), Addresses: file.Addresses, Inbound: values.Inbound,
		Peers: peersOf(file),
	}
	for _, warning := range file.Warnings {
		t.Warnings = append(t.Warnings, warning.Error())
	}

	var ofPeers, ofAddresses []netip.Prefix
	for _, peer := range t.Peers {
		ofPeers = append(ofPeers, peer.AllowedIPs...)
	}
	for _, address := range t.Addresses {
		ofAddresses = append(ofAddresses, FamilyOf(address.Addr()))
	}
	allowed := setOf(ofPeers, nil)
	// Without an address of a family, the tunnel has no source for its packets.
	sourceless := setOf([]netip.Prefix{AllIPv4, AllIPv6}, setOf(ofAddresses, nil))
	carried := setOf(ofPeers, sourceless)

	own := slices.Clone(t.Addresses)
	for _, server := range file.DNS {
		own = append(own, netip.PrefixFrom(server, server.BitLen()))
		if carried.Contains(server) && !server.IsLoopback() && values.DNS != settings.DNSKeep {
			t.DNS, t.Search = append(t.DNS, server), file.Search
		}
	}
	switch {
	case len(t.DNS) > 0 || values.DNS == settings.DNSKeep:
	case values.DNS == settings.DNSTunnel:
		return nil, fault.New(fault.Unusable, "dns is tunnel, but the file names no DNS server that the tunnel reaches: add one inside AllowedIPs, or set dns to keep")
	case len(file.DNS) > 0:
		t.Warnings = append(t.Warnings, "DNS: no server is reached through the tunnel, so the workload keeps its resolver: add the server to AllowedIPs")
	}

	bypass := setOf(values.Bypass, setOf(own, nil))
	wanted := ofPeers
	if allowed.ContainsPrefix(AllIPv4) || allowed.ContainsPrefix(AllIPv6) {
		// Whoever sends one family into a tunnel does not want the other to go around it.
		wanted = []netip.Prefix{AllIPv4, AllIPv6}
	}
	t.Protected, t.Routed = setOf(wanted, bypass).Prefixes(), setOf(carried.Prefixes(), bypass).Prefixes()
	if len(t.Routed) == 0 {
		t.Warnings = append(t.Warnings, fmt.Sprintf("nothing is routed into the tunnel: compare AllowedIPs with Address and with bypass %v", values.Bypass))
	}
	return t, nil
}

// peersOf gives each prefix to the last peer that lists it, as WireGuard does.
func peersOf(file *wgconf.Config) []Peer {
	peers := make([]Peer, len(file.Peers))
	taken := map[netip.Prefix]bool{}
	for i, from := range slices.Backward(file.Peers) {
		peers[i] = Peer{PublicKey: from.PublicKey, PresharedKey: from.PresharedKey, Keepalive: from.PersistentKeepalive}
		for _, prefix := range from.AllowedIPs {
			if !taken[prefix] {
				taken[prefix] = true
				peers[i].AllowedIPs = append(peers[i].AllowedIPs, prefix)
			}
		}
	}
	return peers
}

// FamilyOf returns [AllIPv4] or [AllIPv6].
func FamilyOf(addr netip.Addr) netip.Prefix {
	if addr.Is4() {
		return AllIPv4
	}
	return AllIPv6
}

// setOf returns the addresses of prefixes, less those of except, which may be nil.
func setOf(prefixes []netip.Prefix, except *netipx.IPSet) *netipx.IPSet {
	var builder netipx.IPSetBuilder
	for _, prefix := range prefixes {
		builder.AddPrefix(prefix.Masked())
	}
	builder.RemoveSet(except)
	set, _ := builder.IPSet() // It fails only for invalid prefixes, and these have been parsed.
	return set
}
