package tunnel

import (
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/firewall"
	"github.com/keybridge-cni/keybridge/internal/plan"
)

// key parses what wgconf has checked. The empty text is WireGuard's "no key".
func key(text string) wgtypes.Key {
	k, _ := wgtypes.ParseKey(text)
	return k
}

func (t *Tunnel) movesPort(d *wgtypes.Device) bool {
	return t.Plan.ListenPort != 0 && int(t.Plan.ListenPort) != d.ListenPort
}

// compareDevice changes peers in place: replacing them all would drop their sessions.
func (t *Tunnel) compareDevice(netlink.Link) (differences []difference, _ error) {
	d, err := t.engine().device()
	if err != nil {
		return nil, err
	}
	change := func(part string, config wgtypes.Config) {
		differences = append(differences, difference{part, func() error { return t.engine().configure(config) }})
	}
	if d.FirewallMark != firewall.Mark {
		change("socket", wgtypes.Config{FirewallMark: new(firewall.Mark)})
	}
	if t.movesPort(d) {
		change("socket", wgtypes.Config{ListenPort: new(int(t.Plan.ListenPort))})
	}
	if d.PublicKey.String() != t.Plan.PublicKey {
		change(PartKey, wgtypes.Config{PrivateKey: new(key(t.Plan.PrivateKey.Reveal()))})
	}

	standing := map[wgtypes.Key]wgtypes.Peer{}
	for _, peer := range d.Peers {
		standing[peer.PublicKey] = peer
	}
	var peers []wgtypes.PeerConfig
	for _, want := range t.Plan.Peers {
		if config, differs := comparePeer(standing[key(want.PublicKey)], want); differs {
			peers = append(peers, config)
		}
		delete(standing, key(want.PublicKey))
	}
	for publicKey := range standing {
		peers = append(peers, wgtypes.PeerConfig{PublicKey: publicKey, Remove: true})
	}
	if len(peers) > 0 {
		change(PartPeers, wgtypes.Config{Peers: peers})
	}
	return differences, nil
}

// The parts that [Tunnel.Converge] reports after which peers need a new handshake.
const (
	PartKey   = "private key"
	PartPeers = "peers"
)

func comparePeer(have wgtypes.Peer, want plan.Peer) (config wgtypes.PeerConfig, differs bool) {
	config.PublicKey = key(want.PublicKey)
	differs = have.PublicKey != config.PublicKey
	if preshared := key(want.PresharedKey.Reveal()); have.PresharedKey != preshared {
		config.PresharedKey, differs = &preshared, true
	}
	if want.Endpoint.IsValid() && EndpointOf(have) != want.Endpoint {
		config.Endpoint, differs = net.UDPAddrFromAddrPort(want.Endpoint), true
	}
	if keepalive := time.Duration(want.Keepalive) * time.Second; have.PersistentKeepaliveInterval != keepalive {
		config.PersistentKeepaliveInterval, differs = &keepalive, true
	}
	allowed := make([]netip.Prefix, len(have.AllowedIPs))
	for i := range have.AllowedIPs {
		allowed[i], _ = netipx.FromStdIPNet(&have.AllowedIPs[i])
	}
	slices.SortFunc(allowed, netip.Prefix.Compare)
	if !slices.Equal(allowed, slices.SortedFunc(slices.Values(want.AllowedIPs), netip.Prefix.Compare)) {
		config.ReplaceAllowedIPs, differs = true, true
		for _, prefix := range want.AllowedIPs {
			config.AllowedIPs = append(config.AllowedIPs, *netipx.PrefixIPNet(prefix))
		}
	}
	return config, differs
}

// EndpointOf returns where the device sends to peer, or zero.
func EndpointOf(peer wgtypes.Peer) netip.AddrPort {
	endpoint := peer.Endpoint.AddrPort()
	return netip.AddrPortFrom(endpoint.Addr().Unmap(), endpoint.Port())
}

// Greet starts a handshake with each peer. After a change a gateway does not know where the
// new key lives, so a workload that only listens would never hear from it again.
func (t *Tunnel) Greet() error {
	// Neither engine has a verb for it, but both send a packet when keepalives are turned on.
	for _, interval := range []func(plan.Peer) uint16{
		func(plan.Peer) uint16 { return 0 },
		func(plan.Peer) uint16 { return 1 },
		func(peer plan.Peer) uint16 { return peer.Keepalive },
	} {
		var config wgtypes.Config
		for _, peer := range t.Plan.Peers {
			config.Peers = append(config.Peers, wgtypes.PeerConfig{
				PublicKey: key(peer.PublicKey), PersistentKeepaliveInterval: new(time.Duration(interval(peer)) * time.Second),
			})
		}
		if err := t.engine().configure(config); err != nil {
			return err
		}
	}
	return nil
}
