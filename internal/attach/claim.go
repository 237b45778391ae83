package attach

import (
	"context"
	"errors"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/firewall"
	"github.com/keybridge-cni/keybridge/internal/sandbox"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// claim locks the attachment and settles what this ADD meets: a clean namespace, an earlier
// ADD of its own, or something of another's that it must leave alone.
func (a *adder) claim(ctx context.Context) (err error) {
	lockCtx, cancel := a.lockContext(ctx)
	defer cancel()
	if a.entry, err = a.dir.Create(lockCtx, a.record.Key); err != nil {
		return err
	}
	if a.earlier, err = a.dir.Load(a.record.Key); err != nil {
		return err
	}
	if a.earlier != nil && a.earlier.NetNSID != a.ns.ID {
		if err := a.releaseOtherNamespace(ctx); err != nil {
			return err
		}
		a.entry.Unlock()
		return a.claim(ctx)
	}
	if err = a.checkNamespace(); err != nil && a.earlier == nil && !a.repeated {
		return errors.Join(err, a.entry.Remove(lockCtx, func(bool) error { return nil }))
	}
	return err
}

// releaseOtherNamespace clears away an attachment whose namespace was replaced without a DEL.
func (a *adder) releaseOtherNamespace(ctx context.Context) error {
	if ns, err := sandbox.Reopen(a.earlier.NetNS, a.earlier.NetNSID); err == nil {
		ns.Close()
		return fault.New(fault.BadNetNS, "this container id is attached in the namespace %q already: DEL it first, or use another id", a.earlier.NetNS)
	}
	old := &attachment{node: a.node, record: a.earlier, entry: a.entry}
	if err := old.release(ctx); err != nil {
		return err
	}
	if left, err := a.dir.Load(a.record.Key); left != nil || err != nil {
		return fault.New(fault.TryAgain, "what an earlier ADD of this container left cannot be removed: see the log, then DEL it")
	}
	return nil
}

func (a *adder) checkNamespace() error {
	link, err := a.ns.Link(a.record.IfName)
	// A first ADD that wants no tunnel has nothing to do with one that may be there.
	if err != nil || link == nil && a.earlier == nil && a.record.Tunnel == nil {
		return err
	}
	owner, err := a.tunnelOwner()
	if err != nil {
		return err
	}
	ownTunnel := owner == a.record.Owner() || owner == "" && a.earlierTunnel() != nil
	a.repeated = owner == a.record.Owner() || a.earlier != nil && a.earlier.Phase == state.Ready

	switch t := a.record.Tunnel; {
	case t == nil && ownTunnel && a.repeated:
		return fault.New(fault.Denied, "this attachment has a tunnel, and a repeated ADD without a secret would put its traffic in clear: DEL it first")
	case t == nil:
	case owner != "" && !ownTunnel:
		return firewall.ErrTaken
	case t.Name == a.record.IfName:
		return fault.New(fault.BadConfig, "tunnel.name and CNI_IFNAME are both %s: change one", t.Name)
	case !ownTunnel:
		if link, err := a.ns.Link(t.Name); link != nil || err != nil {
			return errors.Join(fault.New(fault.BadConfig, "the namespace has a link named %s already: set another tunnel.name", t.Name), err)
		}
	}

	// The delegate would fail, and the DEL that undoes it would take the other's interface away.
	if a.record.Delegate != nil && link != nil && a.earlier == nil && link.Attrs().Alias != a.record.Owner() {
		return fault.New(fault.BadArgs, "the namespace has an interface named %s already: use another CNI_IFNAME", a.record.IfName)
	}
	return nil
}

// clearEarlier keeps an earlier ADD's interface if it is the one that this ADD would make, and
// otherwise removes it, behind the kill switch that stands.
func (a *adder) clearEarlier(ctx context.Context) error {
	link, err := a.ns.Link(a.record.IfName)
	if err != nil {
		return err
	}
	old := attachment{node: a.node, entry: a.entry, ns: a.ns, record: a.earlier}
	switch {
	case a.earlier == nil && link == nil:
		return nil
	case a.earlier == nil: // The state has been lost, but the interface bears this attachment's mark.
		old.record = a.record
	case a.earlier.Phase == state.Ready && link != nil && (a.earlier.Delegate == nil && a.record.Delegate == nil || a.earlier.Delegate.SameInterface(a.record.Delegate)):
		a.record.Phase, a.record.Result, a.record.Masquerade = state.Ready, a.earlier.Result, a.earlier.Masquerade
		if t := a.earlierTunnel(); t == nil || t.Name == a.record.Tunnel.Name {
			return nil
		}
		return old.cutTunnels()
	}
	// The tunnel starts anew too, since its socket remembers the interface that it has used.
	if a.record.Tunnel != nil {
		if err := old.cutTunnels(); err != nil {
			return err
		}
	}
	return old.removeInterface(ctx)
}
