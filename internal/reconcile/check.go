package reconcile

import (
	"cmp"
	"errors"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Check says how the namespace differs from what was applied to it, by this release or an earlier
// one. It changes nothing.
func (a *Attachment) Check() error {
	r := a.Record
	if r.Tunnel() == nil {
		return nil
	}
	t := cmp.Or(a.running(), r.Pending)
	if len(t.Spec.Zones) > 0 && !a.forwarder().Runs(t.Spec.Zones) {
		a.Log.Warn("the forwarder is not running, so no name resolves: the agent or the next sync starts it")
	}
	link := a.link(t)
	d, err := link.Device()
	switch {
	case err != nil:
	case !wireguard.HasKeysOf(d, t.Server()):
		err = wireguard.ErrOtherKeys
	case r.Pending != nil:
		// The rest may be that of either tunnel. Nomad would replace a namespace that fails for it.
		a.Log.Warn("a change of the tunnel was cut short: the next sync finishes it")
	default:
		err = cmp.Or(datapath.Verify(link.CompareSettings()), datapath.Verify(link.CompareAddresses()), a.checkRouting(t))
	}
	return errors.Join(a.checkKillSwitch(), err)
}

func (a *Attachment) checkKillSwitch() error {
	r := a.Record
	if r.Installed == (state.Digests{}) {
		return a.killSwitch.VerifyProtection(r.Owner(), r.Tunnel().Spec.Protection)
	}
	return a.killSwitch.Verify(r.Installed.KillSwitch)
}

// checkRouting takes the rules of a record without digests to be this release's. The upgrade test
// holds it to that.
func (a *Attachment) checkRouting(t *spec.Tunnel) error {
	routes := a.routing(t)
	return routes.Verify(cmp.Or(a.Record.Installed.Routing, routes.Digest()))
}
