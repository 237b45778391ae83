package wireguard

import (
	"net"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

// TriggerHandshake makes the device call each peer. After a change a gateway does not know where
// the tunnel is, so a workload that only listens would never hear from it again.
func (l *Link) TriggerHandshake() error {
	// Neither engine has a verb for it, but both send a packet when keepalives are turned on. They take a request's peers in order.
	var config wgtypes.Config
	for _, interval := range []func(spec.Peer) uint16{
		func(spec.Peer) uint16 { return 0 },
		func(spec.Peer) uint16 { return 1 },
		func(peer spec.Peer) uint16 { return peer.Keepalive },
	} {
		for _, peer := range l.Server().Peers {
			change := wgtypes.PeerConfig{
				PublicKey: key(peer.PublicKey), PersistentKeepaliveInterval: new(time.Duration(interval(peer)) * time.Second),
			}
			// With an endpoint the device also forgets which interface it has last used for it.
			if peer.Host != "" {
				change.Endpoint = net.UDPAddrFromAddrPort(l.Choices.Endpoints[peer.PublicKey])
			}
			config.Peers = append(config.Peers, change)
		}
	}
	return l.changing().configure(config)
}

// ForceHandshake is [Link.TriggerHandshake] for a device that believes it has a session. A live peer
// answers at once, and what is sent meanwhile waits for that. The tunnel must have its keys.
func (l *Link) ForceHandshake() error {
	if !l.HasKeys() {
		return ErrOtherKeys
	}
	if err := l.changing().endSessions(key(l.Server().PrivateKey.Reveal())); err != nil {
		return err
	}
	return l.TriggerHandshake()
}

// ChangePort makes the tunnel a new flow to every NAT on its way, unless its file fixes the port. It
// reports whether the port has changed.
func (l *Link) ChangePort() (bool, error) {
	before, err := l.Device()
	if err != nil || l.Server().ListenPort != 0 {
		return false, err
	}
	if err := l.changing().changePort(); err != nil {
		return false, err
	}
	after, err := l.Device()
	return err == nil && after.ListenPort != before.ListenPort, err
}
