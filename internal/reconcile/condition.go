package reconcile

import (
	"cmp"
	"errors"
	"log/slog"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// InspectTimeout is how long a report waits for a worker that may be frozen. A scrape has ten seconds.
const InspectTimeout = 2 * time.Second

// Condition says whether a tunnel works.
type Condition struct {
	Revoked, Dead bool
	Unanswered    health.Cause
	// Snapshot is what that is judged by. It is zero for a tunnel that is revoked or dead.
	Snapshot health.Snapshot
}

// Works is also true of a tunnel that has not been tried.
func (c Condition) Works() bool { return !c.Revoked && !c.Dead && c.Unanswered == 0 }

// ConditionOf is [Node.ConditionOf] on the real datapath.
func ConditionOf(dir state.Dir, r *state.Record) (Condition, error) {
	return Node{Dir: dir}.ConditionOf(r)
}

// ConditionOf is [Attachment.Condition] for a record that has just been read, and may be nil. It takes no lock.
func (n Node) ConditionOf(r *state.Record) (Condition, error) {
	if r == nil || r.Tunnel() == nil {
		return Condition{}, errors.New("the attachment has no tunnel")
	}
	a := inspecting(n.Dir, r)
	a.OpenDatapath = n.OpenDatapath
	defer a.Close()
	if err := a.EnterNamespaceOf(r); err != nil {
		return Condition{}, err
	}
	c, _ := a.Condition()
	return c, nil
}

func inspecting(dir state.Dir, r *state.Record) *Attachment {
	return &Attachment{Node: Node{Dir: dir, Log: slog.New(slog.DiscardHandler), WorkerTimeout: InspectTimeout}, Record: r}
}

// Condition judges the tunnel of an attachment whose namespace has been entered. The device is nil if it cannot be asked.
func (a *Attachment) Condition() (Condition, *wgtypes.Device) {
	if hub, isMember := a.Record.Hub(); isMember {
		return a.memberCondition(hub), nil
	}
	t := a.likelyTunnel()
	snapshot, device, err := a.snapshot(t)
	revoked := a.Record.Status.Revoked
	switch {
	case err != nil:
		return Condition{Revoked: revoked, Dead: true}, nil
	case revoked:
		return Condition{Revoked: true}, device
	case !wireguard.HasKeysOf(device, t.Server()):
		return Condition{Dead: true}, device
	}
	snapshot.Unrouted = a.unrouted(t).IsValid()
	snapshot.Silent = a.Record.Status.Silent
	snapshot.Verdict = health.Cause(a.Dir.Verdict(a.Record.Key))
	return Condition{Unanswered: snapshot.Unanswered(time.Now()), Snapshot: snapshot}, device
}

// likelyTunnel returns the one of the record's tunnels that the device is likely to have.
func (a *Attachment) likelyTunnel() *spec.Tunnel {
	pending := tunnelOf(a.Record.Pending)
	if pending == nil {
		return a.Record.Tunnel()
	}
	device, err := a.link(pending).Device()
	if err == nil && wireguard.HasKeysOf(device, pending.Server()) {
		return pending
	}
	return cmp.Or(a.Record.Tunnel(), pending)
}

// snapshot reads the timestamps before it asks the engine, so the engine has seen each datagram that they record.
func (a *Attachment) snapshot(t *spec.Tunnel) (health.Snapshot, *wgtypes.Device, error) {
	endpoints := t.Endpoints()
	timestamps, timestampsErr := a.Datapath.Traffic(endpoints)
	device, err := a.link(t).LiveDevice()
	if err != nil {
		return health.Snapshot{}, nil, err
	}
	snapshot := health.Snapshot{NoTimestamps: timestampsErr != nil}
	for _, p := range device.Peers {
		wanted, _ := findPeer(t.Server(), p.PublicKey.String())
		peer := health.Peer{
			HasHost: wanted.Host != "", Handshake: p.LastHandshakeTime,
			Received: p.ReceiveBytes,
		}
		i := slices.Index(endpoints, wireguard.EndpointOf(p))
		if i >= 0 && timestampsErr == nil {
			peer.Timestamps = health.Timestamps(timestamps[i])
		}
		// The clock has gone back since. Left as it is, that handshake would count as the answer to each later one.
		if peer.Handshake.After(time.Now()) {
			peer.Handshake = peer.Timestamps.Replied
			peer.IsEstimated = true
		}
		snapshot.Peers = append(snapshot.Peers, peer)
	}
	// wireguard-go lists them in any order.
	slices.SortFunc(snapshot.Peers, func(a, b health.Peer) int { return cmp.Compare(a.Received, b.Received) })
	return snapshot, device, nil
}

// PublicPort returns a record's forwarded port while its lease lasts, and otherwise why there is none.
func PublicPort(dir state.Dir, r *state.Record, now time.Time) (port uint16, why string) {
	if r.Tunnel().Spec.Forward.Wanted {
		r = dir.Carrier(r)
	}
	port = r.Tunnel().Choices.Forwarded.Public
	switch {
	case port == 0:
		return 0, cmp.Or(r.Status.NoPort, "the gateway has not been asked yet")
	case now.Unix() > r.Status.LeaseEnds:
		return 0, "its lease has ended"
	}
	return port, ""
}
