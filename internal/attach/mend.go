package attach

import (
	"context"
	"errors"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/config"
	"github.com/keybridge-cni/keybridge/internal/firewall"
	"github.com/keybridge-cni/keybridge/internal/plan"
	"github.com/keybridge-cni/keybridge/internal/store"
	"github.com/keybridge-cni/keybridge/internal/tunnel"
)

// A mender is the sync of one attachment.
type mender struct {
	attachment
	*Outcome
	noRevive bool
}

func (m *mender) note(changed bool, what ...string) {
	if changed {
		m.Changed = append(m.Changed, what...)
	}
}

func (m *mender) finishDel(ctx context.Context) error {
	if err := m.release(ctx); err != nil {
		return err
	}
	if left, err := m.dir.Load(m.Key); left != nil || err != nil {
		return errors.Join(errors.New("its DEL is unfinished: see the log, and mend the delegate"), err)
	}
	m.note(true, "finished its DEL")
	return nil
}

func (m *mender) mend(ctx context.Context, f fetched) error {
	restored, masqueradeErr := m.masquerade(ctx)
	m.note(restored && masqueradeErr == nil, "masquerade")
	old := m.record.Tunnel
	if old == nil {
		return masqueradeErr
	}
	if f.err == nil {
		m.record.Tunnel = f.tunnel
		if f.err = m.admit(old); f.err == nil {
			return errors.Join(m.follow(old, f.version), masqueradeErr)
		}
		m.record.Tunnel = old
	}
	return errors.Join(f.err, m.hold(errors.Is(f.err, store.ErrGone)), masqueradeErr)
}

// admit checks, before anything is touched, that the new plan can replace the running one.
func (m *mender) admit(old *plan.Tunnel) error {
	t := m.tunnel()
	m.record.Tunnel.ChooseEndpoints(old, t.Reaches)
	if err := m.fitTunnel(); err != nil {
		return err
	}
	if m.noRevive && t.Engine == config.EngineUserspace && !t.Stands() {
		return errors.New("the tunnel needs a new worker, which would end with this process: restart the workload, or run keybridgectl sync on the node")
	}
	return nil
}

// follow applies a new plan. The kill switch goes first, so no step of the change can leak.
func (m *mender) follow(old *plan.Tunnel, version string) error {
	r, t := m.record, m.tunnel()
	raised, err := m.killSwitch.Raise(r.Owner(), r.Tunnel)
	if m.note(raised, "kill switch"); err != nil {
		return err
	}
	started, err := t.Start()
	if m.note(started, "link"); err != nil {
		return err
	}
	changed, err := t.Converge()
	if m.note(!started, changed...); err != nil {
		return err
	}
	has := func(part string) bool { return slices.Contains(changed, part) }
	if has(tunnel.PartKey) || has(tunnel.PartPeers) || has(tunnel.PartPreshared) {
		if err := t.Greet(); err != nil {
			return err
		}
	}
	if len(m.Changed) == 0 && version == r.Secret.Version && !r.Cut {
		return nil
	}
	if r.Tunnel.PublicKey != old.PublicKey || has(tunnel.PartPreshared) {
		r.Rotations++
	}
	r.Secret.Version, r.Cut = version, false
	return errors.Join(m.entry.Save(r), m.claimKey())
}

// hold keeps up the guard of a tunnel whose secret cannot be used, and cuts it if that is gone.
func (m *mender) hold(gone bool) error {
	r, t := m.record, m.tunnel()
	raised, raiseErr := m.killSwitch.Raise(r.Owner(), r.Tunnel)
	m.note(raised, "kill switch")
	if errors.Is(raiseErr, firewall.ErrTaken) {
		return raiseErr
	}
	changed, guardErr := t.Guard()
	m.note(true, changed...)
	if !gone {
		return errors.Join(raiseErr, guardErr)
	}
	cut, cutErr := t.Cut()
	m.note(cut, "cut the tunnel")
	if cutErr == nil && !r.Cut {
		r.Cut = true
		cutErr = m.entry.Save(r)
	}
	return errors.Join(raiseErr, guardErr, cutErr)
}
