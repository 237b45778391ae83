package reconcile

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// running returns the tunnel that a change starts from. After a change that was cut short, that is
// whichever of the two the device has, and it protects what either does.
func (a *Attachment) running() *spec.Tunnel {
	applied, pending := a.Record.Applied, a.Record.Pending
	if applied == nil || pending == nil {
		return applied
	}
	t := *applied
	if d, err := a.link(pending).Device(); err == nil && wireguard.Runs(d, pending.Server()) {
		t = *pending
	}
	s := *t.Spec
	s.Protected, s.ProtectsDNS = cidr.Union(applied.Spec.Protected, pending.Spec.Protected), applied.Spec.ProtectsDNS || pending.Spec.ProtectsDNS
	t.Spec = &s
	return &t
}

// Restore repairs an attachment from its record alone, for when the secret cannot be had or used.
// A tunnel that has its keys keeps running, and one that has not stays behind its kill switch.
func (a *Attachment) Restore(ctx context.Context) error { return a.Adjust(ctx, func(*spec.Tunnel) {}) }

// Adjust is [Attachment.Restore] with other choices.
func (a *Attachment) Adjust(ctx context.Context, change func(*spec.Tunnel)) error {
	t := &transition{Attachment: a, from: a.running()}
	if t.to = cmp.Or(t.from, a.Record.Pending); t.to != nil {
		t.to = a.withDeviceKeys(t.to)
		change(t.to)
	}
	// The rules are needed whether or not that can be noted, and they protect all that the record does.
	saveErr := t.begin()
	if err := t.apply(ctx); err != nil || saveErr != nil {
		return errors.Join(err, saveErr)
	}
	return t.promote()
}

// withDeviceKeys returns t with the keys that its device has, or without any if the device has others.
// The other servers get theirs too, where they are the same.
func (a *Attachment) withDeviceKeys(t *spec.Tunnel) *spec.Tunnel {
	s := *t.Spec
	s.Servers = slices.Clone(s.Servers)
	out := &spec.Tunnel{Spec: &s, Choices: t.Choices}
	for i := range s.Servers {
		s.Servers[i].PrivateKey = secret.Value{}
	}
	if d, err := a.link(t).Device(); err == nil && wireguard.HasKeysOf(d, t.Server()) {
		*out.Server() = wireguard.WithKeysOf(d, *t.Server())
		for i := range s.Servers {
			shareKeys(&s.Servers[i], *out.Server())
		}
	}
	return out
}

// shareKeys gives a server the keys of the running one, if it needs no others.
func shareKeys(server *spec.Server, running spec.Server) {
	if server.Name == running.Name || server.PublicKey != running.PublicKey || server.Ticket.ID != "" {
		return
	}
	peers := slices.Clone(server.Peers)
	for i, peer := range peers {
		if peer.PresharedID == 0 {
			continue
		}
		same := slices.IndexFunc(running.Peers, func(p spec.Peer) bool { return p.PresharedID == peer.PresharedID })
		if same < 0 {
			return
		}
		peers[i].PresharedKey = running.Peers[same].PresharedKey
	}
	server.PrivateKey, server.Peers = running.PrivateKey, peers
}

// Cut stops a tunnel whose secret has been deleted. The kill switch stays.
func (a *Attachment) Cut() error {
	changed, err := a.link(a.Record.Tunnel()).ForgetKeys()
	if changed {
		a.Changed = append(a.Changed, "cut the tunnel")
	}
	if err != nil || a.Record.Cut {
		return err
	}
	a.Record.Cut = true
	return a.Entry.Save(a.Record)
}
