package reconcile

import (
	"context"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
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
			a.note(datapath.PartMasquerade)
		}
		return err
	})
}

// LacksMasquerade reports whether one of the record's rules is missing on the node.
func (a *Attachment) LacksMasquerade() (lacks bool) {
	return len(a.Record.Masquerade) > 0 && withMasquerade(a.Record.Network, func(m *firewall.Masquerade) error {
		lacks = len(m.Missing(a.Record.Masquerade)) > 0
		return nil
	}) == nil && lacks
}

// RemoveMasquerade takes a network's rules off the node.
func RemoveMasquerade(network string) error {
	return withMasquerade(network, (*firewall.Masquerade).Remove)
}

// RemoveRecord removes the record, and with the network's last one its masquerade rules.
func (a *Attachment) RemoveRecord(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	r := a.Record
	return a.Entry.Remove(ctx, func(last bool) error {
		if last {
			return RemoveMasquerade(r.Network)
		} else if len(r.Masquerade) == 0 {
			return nil
		}
		return withMasquerade(r.Network, func(m *firewall.Masquerade) error { return m.Release(r.Masquerade) })
	})
}
