package reconcile

import (
	"context"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// masquerade makes the record's rules on the node where they are missing.
func (a *Attachment) masquerade(ctx context.Context) error {
	if !a.LacksMasquerade() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	r := a.Record
	err := a.Dir.WithNetwork(ctx, r.Network, func() error { return firewall.MasqueradeOf(r.Network).Add(r.Masquerade) })
	if err == nil {
		a.Changes.touch(datapath.PartMasquerade)
	}
	return err
}

// LacksMasquerade reports whether one of the record's rules is missing on the node.
func (a *Attachment) LacksMasquerade() bool {
	r := a.Record
	return len(r.Masquerade) > 0 && len(firewall.MasqueradeOf(r.Network).Missing(r.Masquerade)) > 0
}

// RemoveMasquerade takes a network's rules off the node.
func RemoveMasquerade(network string) error {
	if !netns.OwnsNode() {
		return nil // None can have been made.
	}
	return firewall.MasqueradeOf(network).Remove()
}

// ReleaseMasquerade takes away the rules that are the attachment's alone.
func (a *Attachment) ReleaseMasquerade() error {
	return firewall.MasqueradeOf(a.Record.Network).Release(a.Record.Masquerade)
}

// RemoveRecord removes the record, and with the network's last one its masquerade rules.
func (a *Attachment) RemoveRecord(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	return a.Entry.Remove(ctx, func(last bool) error {
		if last {
			return RemoveMasquerade(a.Record.Network)
		}
		return a.ReleaseMasquerade()
	})
}
