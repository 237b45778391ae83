package reconcile

import (
	"context"
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

func withMasquerade(network string, f func(*firewall.Masquerade) error) error {
	m, err := firewall.OpenMasquerade(network)
	if err != nil {
		return err
	}
	defer m.Close()
	return f(m)
}

// masquerade makes the record's rules on the node where they are missing.
func (a *Attachment) masquerade(ctx context.Context) error {
	r := a.Record
	if len(r.Masquerade) == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	return withMasquerade(r.Network, func(m *firewall.Masquerade) error {
		if len(m.Missing(r.Masquerade)) == 0 {
			return nil
		}
		err := a.Dir.WithNetwork(ctx, r.Network, func() error { return m.Add(r.Masquerade) })
		if err == nil {
			a.Changes.touch(datapath.PartMasquerade)
		}
		return err
	})
}

// LacksMasquerade reports whether one of the record's rules is missing on the node.
func (a *Attachment) LacksMasquerade() (lacks bool) {
	if len(a.Record.Masquerade) == 0 {
		return false
	}
	_ = withMasquerade(a.Record.Network, func(m *firewall.Masquerade) error { // What cannot be asked is not known to be missing.
		lacks = len(m.Missing(a.Record.Masquerade)) > 0
		return nil
	})
	return lacks
}

// RemoveMasquerade takes a network's rules off the node.
func RemoveMasquerade(network string) error {
	if !netns.OwnsNode() {
		return nil // None can have been made.
	}
	return withMasquerade(network, (*firewall.Masquerade).Remove)
}

// ReleaseMasquerade takes away the rules that are the attachment's alone.
func (a *Attachment) ReleaseMasquerade() error {
	r := a.Record
	if !slices.ContainsFunc(r.Masquerade, netip.Prefix.IsSingleIP) {
		return nil
	}
	return withMasquerade(r.Network, func(m *firewall.Masquerade) error { return m.Release(r.Masquerade) })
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
