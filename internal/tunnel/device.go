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

func (t *Tunnel) change(part string, config wgtypes.Config) difference {
	return difference{part, func() error { return t.engine().configure(config) }}
}

func (t *Tunnel) setKey() difference {
	return t.change(PartKey, wgtypes.Config{PrivateKey: new(key(t.Plan.PrivateKey.Reveal()))})
}

// compareDevice changes peers in place: replacing them all would drop their sessions.
func (t *Tunnel) compareDevice(netlink.Link) (differences []difference, _ error) {
	d, err := t.engine().device()
	if err != nil {
		return nil, err
	}
	if d.FirewallMark != firewall.Mark {
		differences = append(differences, t.change("socket", wgtypes.Config{FirewallMark: new(firewall.Mark)}))
	}
	if t.movesPort(d) {
		differences = append(differences, t.change("socket", wgtypes.Config{ListenPort: new(int(t.Plan.ListenPort))}))
	}
	if d.PublicKey.String() != t.Plan.PublicKey {
		differences = append(differences, t.setKey())
	}

	standing := map[wgtypes.Key]wgtypes.Peer{}
	for _, peer := range d.Peers {
		standing[peer.PublicKey] = peer
	}
	var peers []wgtypes.PeerConfig
	part := PartPeers
	for _, want := range t.Plan.Peers {
		have, known := standing[key(want.PublicKey)]
		if config, differs := comparePeer(have, want); differs {
			peers = append(peers, config)
			if known && config.PresharedKey != nil {
				part = PartPreshared
			}
		}
		delete(standing, key(want.PublicKey))
	}
	for publicKey := range standing {
		peers = append(peers, wgtypes.PeerConfig{PublicKey: publicKey, Remove: true})
	}
	if len(peers) > 0 {
		differences = append(differences, t.change(part, wgtypes.Config{Peers: peers}))
	}
	return differences, nil
}

// The parts that [Tunnel.Converge] reports after which peers need a new handshake.
const (
	PartKey       = "private key"
	PartPeers     = "peers"
	PartPreshared = "peers and preshared keys"
)

// Cut makes the device forget its key and its peers, and reports whether it had any. The link
// stays, so that the secret's return needs no new worker.
func (t *Tunnel) Cut() (changed bool, err error) {
	d, err := t.Device()
	if err != nil {
		return false, t.Remove() // What cannot be reached must not go on carrying.
	}
	config := wgtypes.Config{PrivateKey: new(wgtypes.Key)}
	for _, peer := range d.Peers {
		config.Peers = append(config.Peers, wgtypes.PeerConfig{PublicKey: peer.PublicKey, Remove: true})
	}
	if d.PrivateKey == *config.PrivateKey && len(d.Peers) == 0 {
		return false, nil
	}
	return true, t.engine().configure(config)
}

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
