package wireguard

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// ErrOtherKeys marks a device that has not got the tunnel's key and peers.
var ErrOtherKeys = errors.New("the tunnel's key or peers have been changed")

// key parses what wgconf has checked. The empty text is WireGuard's "no key".
func key(text string) wgtypes.Key {
	k, _ := wgtypes.ParseKey(text)
	return k
}

func (l *Link) needsOtherPort(d *wgtypes.Device) bool {
	port := l.Server().ListenPort
	return port != 0 && int(port) != d.ListenPort
}

// HasKeysOf reports whether a device has the public key and the peers of a server.
func HasKeysOf(d *wgtypes.Device, server *spec.Server) bool {
	present := peersOf(d)
	return d.PublicKey.String() == server.PublicKey && len(present) == len(server.Peers) &&
		!slices.ContainsFunc(server.Peers, func(p spec.Peer) bool { return present[key(p.PublicKey)] == nil })
}

func peersOf(d *wgtypes.Device) map[wgtypes.Key]*wgtypes.Peer {
	peers := map[wgtypes.Key]*wgtypes.Peer{}
	for i, peer := range d.Peers {
		peers[peer.PublicKey] = &d.Peers[i]
	}
	return peers
}

// Configure gives the device the tunnel's socket, key and peers, and returns the parts that it
// changed. Peers are changed in place, since replacing them would drop their sessions. For the kernel, more
// than 32 peers or 256 prefixes take several requests; after a kill among them, the next call sets the rest.
func (l *Link) Configure() (parts []datapath.Part, err error) {
	d, err := l.Device()
	if err != nil {
		return nil, err
	}
	var config wgtypes.Config
	if d.FirewallMark != datapath.Mark {
		config.FirewallMark = new(datapath.Mark)
	}
	if l.needsOtherPort(d) {
		config.ListenPort = new(int(l.Server().ListenPort))
	}
	if config.FirewallMark != nil || config.ListenPort != nil {
		parts = append(parts, datapath.PartSocket)
	}
	if d.PublicKey.String() != l.Server().PublicKey {
		config.PrivateKey = new(key(l.Server().PrivateKey.Reveal()))
		parts = append(parts, datapath.PartKey)
	}
	var part datapath.Part
	config.Peers, part = l.comparePeers(d)
	if len(config.Peers) > 0 {
		parts = append(parts, part)
	}
	if len(parts) == 0 {
		return nil, nil
	}
	if err := l.changing().configure(config); err != nil {
		return parts, fmt.Errorf("cannot set the tunnel's %s: %w", parts[len(parts)-1], err)
	}
	return parts, nil
}

func (l *Link) comparePeers(d *wgtypes.Device) (changes []wgtypes.PeerConfig, part datapath.Part) {
	present, part := peersOf(d), datapath.PartPeers
	for _, want := range l.Server().Peers {
		have := present[key(want.PublicKey)]
		if change, differs := l.comparePeer(have, want); differs {
			changes = append(changes, change)
			if have != nil && change.PresharedKey != nil {
				part = datapath.PartPreshared
			}
		}
		delete(present, key(want.PublicKey))
	}
	for publicKey := range present {
		changes = append(changes, wgtypes.PeerConfig{PublicKey: publicKey, Remove: true})
	}
	return changes, part
}

// comparePeer takes nil for a peer that the device does not have.
func (l *Link) comparePeer(have *wgtypes.Peer, want spec.Peer) (change wgtypes.PeerConfig, differs bool) {
	change.PublicKey = key(want.PublicKey)
	if have == nil {
		have, differs = new(wgtypes.Peer), true
	}
	if preshared := key(want.PresharedKey.Reveal()); have.PresharedKey != preshared {
		change.PresharedKey = &preshared
		differs = true
	}
	if endpoint := l.Choices.Endpoints[want.PublicKey]; want.Host != "" && EndpointOf(*have) != endpoint {
		change.Endpoint = net.UDPAddrFromAddrPort(endpoint)
		differs = true
	}
	if keepalive := time.Duration(want.Keepalive) * time.Second; have.PersistentKeepaliveInterval != keepalive {
		change.PersistentKeepaliveInterval = &keepalive
		differs = true
	}
	if !sameAllowedIPs(have, want) {
		change.ReplaceAllowedIPs = true
		differs = true
		for _, prefix := range want.AllowedIPs {
			change.AllowedIPs = append(change.AllowedIPs, *netipx.PrefixIPNet(prefix))
		}
	}
	return change, differs
}

func allowedIPsOf(peer *wgtypes.Peer) []netip.Prefix {
	allowed := make([]netip.Prefix, len(peer.AllowedIPs))
	for i := range peer.AllowedIPs {
		allowed[i], _ = netipx.FromStdIPNet(&peer.AllowedIPs[i])
	}
	slices.SortFunc(allowed, netip.Prefix.Compare)
	return allowed
}

func sameAllowedIPs(have *wgtypes.Peer, want spec.Peer) bool {
	return slices.Equal(allowedIPsOf(have), slices.SortedFunc(slices.Values(want.AllowedIPs), netip.Prefix.Compare))
}

// WithKeysOf returns a copy of a server from a record, completed from a device. The keys then leave the
// engine only for the length of a call. ok is false if the server needs a key that the device lacks.
func WithKeysOf(d *wgtypes.Device, server spec.Server) (_ spec.Server, ok bool) {
	if d.PublicKey.String() != server.PublicKey {
		return server, false
	}
	completed := server
	completed.PrivateKey = secret.NewValue(d.PrivateKey.String())
	completed.Peers = slices.Clone(server.Peers)
	present := peersOf(d)
	for i := range completed.Peers {
		peer := &completed.Peers[i]
		have := present[key(peer.PublicKey)]
		// A record of format 1 has only a peer's key and endpoint.
		described := peer.AllowedIPs != nil
		if have == nil && (!described || peer.PresharedID != 0) {
			return server, false
		}
		if have == nil {
			continue
		}
		peer.PresharedKey = secret.NewValue(have.PresharedKey.String())
		if !described {
			peer.AllowedIPs = allowedIPsOf(have)
			peer.Keepalive = uint16(have.PersistentKeepaliveInterval.Seconds())
		}
	}
	return completed, true
}

// SamePresharedKey takes no key and the key of zeros for the same, as WireGuard does.
func SamePresharedKey(a, b spec.Peer) bool {
	return key(a.PresharedKey.Reveal()) == key(b.PresharedKey.Reveal())
}

// ForgetKeys makes the device forget its key and its peers, and reports whether it had any. The
// link stays, so that the secret's return needs no new worker.
func (l *Link) ForgetKeys() (changed bool, err error) {
	d, err := l.LiveDevice()
	if err != nil {
		return false, l.Remove() // What cannot be reached must not go on carrying.
	}
	config := wgtypes.Config{PrivateKey: new(wgtypes.Key)}
	for _, peer := range d.Peers {
		config.Peers = append(config.Peers, wgtypes.PeerConfig{PublicKey: peer.PublicKey, Remove: true})
	}
	if d.PrivateKey == *config.PrivateKey && len(d.Peers) == 0 {
		return false, nil
	}
	return true, l.changing().configure(config)
}

// EndpointOf returns where the device sends to peer, or zero.
func EndpointOf(peer wgtypes.Peer) netip.AddrPort {
	endpoint := peer.Endpoint.AddrPort()
	return netip.AddrPortFrom(endpoint.Addr().Unmap(), endpoint.Port())
}
