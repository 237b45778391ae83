package reconcile

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// A transaction is what a call knows between one promoted revision and the next.
type transaction struct {
	// base is the revision to go back to, with the device's keys if it has them. It is nil before the first.
	base *state.Revision
	// held is what the kill switch must go on protecting and admitting until the next promotion.
	held firewall.Policy
	// interrupted is set when an earlier call was killed in its change, and staged once this one has saved one as pending.
	interrupted, staged bool
	// configured is when the device was last given keys or peers.
	configured time.Time
	// undoEnrolment is set while a gateway may have another key than base's.
	undoEnrolment func(context.Context) error

	// installed is the policy that this call has last given the kill switch. digest is that of its rules, and empty before.
	installed firewall.Policy
	digest    string
}

func (tx *transaction) tunnel() *spec.Tunnel { return tunnelOf(tx.base) }

// hold adds a tunnel, which may be nil, to what the kill switch covers.
func (tx *transaction) hold(t *spec.Tunnel) {
	if t != nil {
		tx.held = firewall.PolicyOf(t).Replacing(tx.held)
	}
}

// begin returns the transaction under way, or starts one.
func (a *Attachment) begin() *transaction {
	if a.tx != nil {
		return a.tx
	}
	r := a.Record
	base, _ := a.running()
	a.tx = &transaction{base: base, interrupted: r.Pending != nil}
	a.tx.hold(tunnelOf(base))
	if isRotation(tunnelOf(r.Applied), tunnelOf(base)) {
		r.Status.Rotations++ // The killed call has not counted it.
	}
	return a.tx
}

// HoldKillSwitch is for an attachment that may have a kill switch, and has no record of it. Nobody knows
// what that protects, so it protects everything until a revision is promoted.
func (a *Attachment) HoldKillSwitch() {
	if owner, err := a.Datapath.Owner(); owner != "" || err != nil {
		a.begin().held.Protection = spec.Protection{Protected: []netip.Prefix{spec.AllIPv4, spec.AllIPv6}, ProtectsDNS: true}
	}
}

// running returns the applied revision with the keys of its device. The device is nil if it cannot be asked.
//
// After a killed change the revision protects what either does. If only the pending tunnel can go on with
// the device's keys, it takes the applied one's place. The inputs stay, so the next sync fetches the applied secret.
func (a *Attachment) running() (*state.Revision, *wgtypes.Device) {
	r := a.Record
	if tunnelOf(r.Applied) == nil {
		return r.Applied, nil
	}
	revision := *r.Applied
	tunnel, device := a.withDeviceKeys(r.Applied.Tunnel)
	if pending := tunnelOf(r.Pending); pending != nil {
		if !tunnel.HasKeys() {
			further, itsDevice := a.withDeviceKeys(pending)
			if further.HasKeys() {
				tunnel, device = further, itsDevice
			}
		}
		tunnel.Spec.Protection = cidr.Either(r.Applied.Tunnel.Spec.Protection, pending.Spec.Protection)
	}
	revision.Tunnel = tunnel
	return &revision, device
}

// withDeviceKeys returns a copy of t with the keys that its device has, or without any if the device has others.
// The other servers get theirs too, where they are the same.
func (a *Attachment) withDeviceKeys(t *spec.Tunnel) (*spec.Tunnel, *wgtypes.Device) {
	out := withProtection(t, t.Spec.Protection)
	out.Spec.Servers = slices.Clone(t.Spec.Servers)
	servers := out.Spec.Servers
	for i := range servers {
		servers[i].PrivateKey = secret.Value{}
	}
	device, err := a.link(t).Device()
	out.Spec.Member.IsAdmitted = err == nil && t.Spec.IsMember()
	if err != nil || t.Spec.IsMember() {
		return out, nil
	}
	inUse, ok := wireguard.WithKeysOf(device, *t.Server())
	if !ok {
		return out, device
	}
	*out.Server() = inUse
	for i := range servers {
		shareKeys(&servers[i], inUse)
	}
	return out, device
}

// withProtection returns a copy of t, with a spec of its own.
func withProtection(t *spec.Tunnel, p spec.Protection) *spec.Tunnel {
	s := *t.Spec
	s.Protection = p
	return &spec.Tunnel{Spec: &s, Choices: t.Choices}
}

// shareKeys gives a server the keys of the one in use, if it needs no others.
func shareKeys(server *spec.Server, inUse spec.Server) {
	if server.Name == inUse.Name || server.PublicKey != inUse.PublicKey || server.Ticket.ID != "" {
		return
	}
	peers := slices.Clone(server.Peers)
	for i, peer := range peers {
		if peer.PresharedID == 0 {
			continue
		}
		same := slices.IndexFunc(inUse.Peers, func(p spec.Peer) bool { return p.PresharedID == peer.PresharedID })
		if same < 0 {
			return
		}
		peers[i].PresharedKey = inUse.Peers[same].PresharedKey
	}
	server.PrivateKey = inUse.PrivateKey
	server.Peers = peers
}

// isRotation tells a new private or preshared key for one server from a failover to another. Either tunnel may be nil.
func isRotation(from, to *spec.Tunnel) bool {
	if from == nil || to == nil || !isSameServer(from, to) {
		return false
	}
	if from.Server().PublicKey != to.Server().PublicKey {
		return true
	}
	return from.HasKeys() && to.HasKeys() && slices.ContainsFunc(to.Server().Peers, func(peer spec.Peer) bool {
		was, kept := findPeer(from.Server(), peer.PublicKey)
		return kept && !wireguard.SamePresharedKey(was, peer)
	})
}

// isSameServer is also true when the secret's one field has got another name.
func isSameServer(from, to *spec.Tunnel) bool {
	return from.Choices.Server == to.Choices.Server || len(from.Spec.Servers) == 1 && len(to.Spec.Servers) == 1
}
