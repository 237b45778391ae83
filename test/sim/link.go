package sim

import (
	"errors"
	"net"
	"reflect"
	"slices"
	"time"

	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

var errNoLink = errors.New("the tunnel's link is missing")

// link is a [reconcile.Link].
type link struct {
	ns *Namespace
	*spec.Tunnel
}

// onDevice is a step that needs the link.
func (l link) onDevice(step Step, f func(*wgtypes.Device)) error {
	return l.ns.do(step, func(s *State) error {
		if s.Device == nil {
			return errNoLink
		}
		f(s.Device)
		return nil
	})
}

func (l link) Validate() error { return l.ns.do(Validate, func(*State) error { return nil }) }
func (l link) IsUp() bool      { return l.ns.State().Device != nil }
func (l link) LostIPv6() bool  { return false }

func (l link) Create() error { return l.replace(CreateLink, &wgtypes.Device{ListenPort: 40000}) }
func (l link) Remove() error { return l.replace(RemoveLink, nil) }

func (l link) replace(step Step, d *wgtypes.Device) error {
	return l.ns.do(step, func(s *State) error {
		s.Device = d
		s.MTU = 0
		s.Addresses = nil
		l.ns.sessions = nil
		return nil
	})
}

func (l link) CompareSettings() (datapath.Differences, error) {
	isRight := l.ns.State().MTU == l.Choices.MTU
	return l.ns.difference(isRight, datapath.PartLinkSettings, SetLink, func(s *State) { s.MTU = l.Choices.MTU }), nil
}

func (l link) CompareAddresses() (datapath.Differences, error) {
	wanted := l.Server().Addresses
	isRight := slices.Equal(l.ns.State().Addresses, wanted)
	return l.ns.difference(isRight, datapath.PartAddresses, SetAddresses, func(s *State) { s.Addresses = wanted }), nil
}

func (l link) Device() (*wgtypes.Device, error) { return l.LiveDevice() }

func (l link) LiveDevice() (device *wgtypes.Device, err error) {
	err = l.onDevice(ReadDevice, func(d *wgtypes.Device) {
		device = new(*d)
		device.Peers = slices.Clone(d.Peers)
	})
	return device, err
}

func key(text string) wgtypes.Key {
	k, _ := wgtypes.ParseKey(text)
	return k
}

// peers returns the tunnel's, with the handshakes and counters of those that the device has already.
func (l link) peers(d *wgtypes.Device) (peers []wgtypes.Peer) {
	for _, want := range l.Server().Peers {
		peer := wgtypes.Peer{PublicKey: key(want.PublicKey)}
		if have := peerOf(d, peer.PublicKey); have != nil {
			peer = *have
		}
		peer.PresharedKey = key(want.PresharedKey.Reveal())
		peer.PersistentKeepaliveInterval = time.Duration(want.Keepalive) * time.Second
		if want.Host != "" {
			peer.Endpoint = net.UDPAddrFromAddrPort(l.Choices.Endpoints[want.PublicKey])
		}
		peer.AllowedIPs = nil
		for _, prefix := range want.AllowedIPs {
			peer.AllowedIPs = append(peer.AllowedIPs, *netipx.PrefixIPNet(prefix))
		}
		peers = append(peers, peer)
	}
	return peers
}

func peerOf(d *wgtypes.Device, publicKey wgtypes.Key) *wgtypes.Peer {
	for i := range d.Peers {
		if d.Peers[i].PublicKey == publicKey {
			return &d.Peers[i]
		}
	}
	return nil
}

func (l link) Configure() (parts []datapath.Part, err error) {
	before := l.ns.State().Device
	if before == nil {
		return nil, errNoLink
	}
	privateKey := key(l.Server().PrivateKey.Reveal())
	if before.PrivateKey != privateKey {
		parts = append(parts, datapath.PartKey)
	}
	if !reflect.DeepEqual(before.Peers, l.peers(before)) {
		parts = append(parts, datapath.PartPeers)
	}
	if len(parts) == 0 {
		return nil, nil
	}
	return parts, l.onDevice(Configure, func(d *wgtypes.Device) {
		isNewKey := d.PrivateKey != privateKey
		d.PrivateKey = privateKey
		d.PublicKey = privateKey.PublicKey()
		d.Peers = l.peers(d)
		l.ns.sessions = slices.DeleteFunc(l.ns.sessions, func(peer wgtypes.Key) bool { return isNewKey || peerOf(d, peer) == nil })
	})
}

func (l link) ForgetKeys() (changed bool, err error) {
	if !l.IsUp() {
		return false, nil
	}
	err = l.onDevice(ForgetKeys, func(d *wgtypes.Device) {
		changed = len(d.Peers) > 0
		*d = wgtypes.Device{ListenPort: d.ListenPort}
		l.ns.sessions = nil
	})
	return changed, err
}

func (l link) TriggerHandshake() error {
	if err := l.onDevice(TriggerHandshake, func(*wgtypes.Device) {}); err != nil {
		return err
	}
	l.ns.exchange(false)
	return nil
}

func (l link) ForceHandshake() error {
	if !l.HasKeys() {
		return wireguard.ErrOtherKeys
	}
	if err := l.onDevice(ForceHandshake, func(*wgtypes.Device) { l.ns.sessions = nil }); err != nil {
		return err
	}
	l.ns.exchange(false)
	return nil
}

func (l link) ChangePort() (bool, error) {
	if l.Server().ListenPort != 0 {
		return false, nil
	}
	err := l.onDevice(ChangePort, func(d *wgtypes.Device) { d.ListenPort++ })
	return err == nil, err
}
