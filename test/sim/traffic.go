package sim

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// These are WireGuard's sizes and times, and the pause after which the kill switch takes a handshake for the first of a run.
const (
	initiationSize, responseSize, dataSize = 148, 92, 128
	rekeyAfter, unansweredFor, runLasts    = 120 * time.Second, 15 * time.Second, 7 * time.Second
)

// Send has the workload send a packet to each peer, and returns the endpoints that have answered it. The device has no timers.
// It shakes hands when it is told to, and on a Send that finds no session, an old one, or data that has long been unanswered.
func (ns *Namespace) Send() (answered []netip.AddrPort) { return ns.exchange(true) }

func (ns *Namespace) exchange(withData bool) (answered []netip.AddrPort) {
	s := ns.State()
	if s.Device == nil {
		return nil
	}
	for _, peer := range s.Device.Peers {
		endpoint := wireguard.EndpointOf(peer)
		isStopped := s.Policy != nil && !slices.Contains(s.Policy.Endpoints, endpoint)
		if !endpoint.IsValid() || isStopped {
			continue
		}
		answers := ns.network.answers(endpoint, s.Device.PublicKey)
		ns.record(peer.PublicKey, answers, withData)
		if answers {
			answered = append(answered, endpoint)
		}
	}
	return answered
}

// record updates the counters and timestamps for one exchange with a peer.
func (ns *Namespace) record(publicKey wgtypes.Key, answers, withData bool) {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	if ns.state.Device == nil || peerOf(ns.state.Device, publicKey) == nil {
		return // It has been removed while the hook ran.
	}
	peer := peerOf(ns.state.Device, publicKey)
	endpoint := wireguard.EndpointOf(*peer)
	traffic := ns.traffic[endpoint]
	now := time.Now()
	hasSession := slices.Contains(ns.sessions, publicKey)
	isLosing := traffic.Sent.After(traffic.Heard) && now.Sub(traffic.Heard) >= unansweredFor
	if !hasSession || isLosing || now.Sub(peer.LastHandshakeTime) >= rekeyAfter {
		if now.Sub(traffic.Called) >= runLasts {
			traffic.Calling = now
		}
		traffic.Called = now
		peer.TransmitBytes += initiationSize
		if answers {
			// A handshake must be later than the call that has asked for it, and a fake clock stands still in between.
			traffic.Replied = now.Add(time.Nanosecond)
			peer.LastHandshakeTime = traffic.Replied
			peer.ReceiveBytes += responseSize
		}
		if answers && !hasSession {
			ns.sessions = append(ns.sessions, publicKey)
			hasSession = true
		}
	}
	if withData && hasSession {
		traffic.Sent = now
		peer.TransmitBytes += dataSize
		if answers {
			traffic.Heard = now
			peer.ReceiveBytes += dataSize
		}
	}
	ns.traffic[endpoint] = traffic
}

// AbandonAddresses does nothing, since no program has a socket here.
func (*Namespace) AbandonAddresses([]netip.Prefix) error { return nil }

// AbortStuckCalls finds none.
func (*Namespace) AbortStuckCalls(context.Context, []netip.Prefix) error { return nil }

// ProbeConnections finds none either.
func (*Namespace) ProbeConnections(context.Context, *spec.Tunnel, bool) (int, error) { return 0, nil }
