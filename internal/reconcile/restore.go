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
func (a *Attachment) Restore(ctx context.Context) error {
	t := &transition{Attachment: a, from: a.running()}
	if t.to = cmp.Or(t.from, a.Record.Pending); t.to != nil {
		t.to = a.withDeviceKeys(t.to)
	}
	// The rules are needed whether or not that can be noted, and they protect all that the record does.
	saveErr := t.savePending()
	if err := t.apply(ctx); err != nil || saveErr != nil {
		return errors.Join(err, saveErr)
	}
	return t.promote()
}

// withDeviceKeys returns t with the keys that its device has, or as it is if the device has others.
func (a *Attachment) withDeviceKeys(t *spec.Tunnel) *spec.Tunnel {
	s := *t.Spec
	s.Servers = slices.Clone(s.Servers)
	out := &spec.Tunnel{Spec: &s, Choices: t.Choices}
	out.Server().PrivateKey = secret.Value{}
	if d, err := a.link(t).Device(); err == nil && wireguard.HasKeysOf(d, t.Server()) {
		*out.Server() = wireguard.WithKeysOf(d, *t.Server())
	}
	return out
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
