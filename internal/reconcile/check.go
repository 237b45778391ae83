package reconcile

import (
	"cmp"
	"errors"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Check says how the namespace differs from what was applied to it, by this release or an earlier
// one. It changes nothing.
func (a *Attachment) Check() error {
	if a.Record.Tunnel() == nil {
		return nil
	}
	t := a.likelyTunnel()
	if a.lacksForwarder(t) {
		a.Log.Warn("the forwarder is not running, so no name resolves: the agent or the next sync starts it")
	}
	return errors.Join(a.CheckKillSwitch(), a.checkTunnel(t))
}

func (a *Attachment) lacksForwarder(t *spec.Tunnel) bool {
	return t.Spec.HasForwarder() && !a.forwarder().Runs(t.Spec)
}

// CheckKillSwitch is that part of [Attachment.Check]. During a change the kill switch need only be whole.
func (a *Attachment) CheckKillSwitch() error {
	r := a.Record
	digest, err := a.killSwitch.Verify(r.Owner())
	recorded := r.Revision().Installed.KillSwitch
	if err != nil || r.Pending != nil || recorded == "" || digest == recorded {
		return err
	}
	// A sync may have installed this release's rules, and not have saved their digest.
	if digest != firewall.Digest(r.Owner(), firewall.PolicyOf(r.Tunnel())) {
		return firewall.ErrChanged
	}
	return nil
}

func (a *Attachment) checkTunnel(t *spec.Tunnel) error {
	link := a.link(t)
	device, err := link.Device()
	if err != nil {
		return err
	}
	if !t.Spec.IsMember() && !wireguard.HasKeysOf(device, t.Server()) {
		return wireguard.ErrOtherKeys
	}
	if a.Record.Pending != nil {
		// The rest may be that of either tunnel. Nomad would replace a namespace that fails for it.
		a.Log.Warn("a change of the tunnel was cut short: the next sync finishes it")
		return nil
	}
	return cmp.Or(datapath.Verify(link.CompareSettings()), datapath.Verify(link.CompareAddresses()), a.checkRouting(t))
}

// checkRouting takes the rules of a record without digests to be this release's. The upgrade test
// holds it to that.
func (a *Attachment) checkRouting(t *spec.Tunnel) error {
	routes := a.routing(t)
	return routes.Verify(cmp.Or(a.Record.Revision().Installed.Routing, routes.Digest()))
}
