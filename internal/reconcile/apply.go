package reconcile

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/forwarder"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file changes the namespace for Commit. Each part is compared first, so what is right is not touched.

// apply gives the namespace a tunnel, which may be nil. What the former revision protects stays protected.
func (a *Attachment) apply(t *spec.Tunnel) error {
	if t == nil {
		return nil
	}
	if err := a.protect(t); err != nil {
		return err
	}
	if err := a.filterFrames(t); err != nil {
		return err
	}
	return a.converge(withProtection(t, a.tx.held.Protection))
}

// protect installs the kill switch for the time of the change.
func (a *Attachment) protect(t *spec.Tunnel) error {
	a.tx.hold(t)
	return a.install(a.tx.held)
}

// filterFrames stops packet sockets on each link that the namespace has by now. No workload runs in a hub.
func (a *Attachment) filterFrames(t *spec.Tunnel) error {
	if t.Spec.Hub != nil {
		return nil
	}
	changed, err := a.Datapath.FilterFrames(t.Spec.Link)
	if changed {
		a.Changes.touch(datapath.PartFrameFilter)
	}
	return err
}

// narrow leaves the kill switch and the routes with only what t protects.
func (a *Attachment) narrow(t *spec.Tunnel) error {
	if err := a.install(firewall.PolicyOf(t)); err != nil {
		return err
	}
	// The device is set again too: until now, a late datagram from a former endpoint could turn it back there.
	a.tx.interrupted = false
	return a.converge(t)
}

func (a *Attachment) install(policy firewall.Policy) error {
	tx := a.tx
	if tx.digest != "" && reflect.DeepEqual(tx.installed, policy) {
		return nil
	}
	digest, changed, err := a.Datapath.Install(a.Record.Owner(), policy)
	tx.installed = policy
	tx.digest = digest
	if changed {
		a.seen = wireguard.Sighting{} // Under the former rules its endpoint may have roamed.
		a.Changes.touch(datapath.PartKillSwitch)
	}
	return err
}

// converge sets the peers last, because a first handshake that finds no route is not repeated for
// five seconds. Without keys it only keeps the protected destinations unreachable.
func (a *Attachment) converge(t *spec.Tunnel) error {
	if !t.HasKeys() {
		parts, err := a.Datapath.SetRoutes(t)
		a.Changes.touch(parts...)
		return err
	}
	link := a.link(t)
	isNew := !link.IsUp()
	if isNew {
		a.Changes.touch(datapath.PartLink)
		if err := link.Create(); err != nil {
			return err
		}
	}
	parts, err := datapath.Converge(link.CompareSettings, link.CompareAddresses)
	if err != nil {
		return err
	}
	routeParts, err := a.Datapath.SetRoutes(t)
	if err != nil {
		return err
	}
	deviceParts, err := a.configure(t)
	if !isNew {
		a.Changes.touch(slices.Concat(parts, routeParts, deviceParts)...)
	}
	return err
}

// configure gives the device its keys and peers. After a change it shakes hands, so that the server learns of that.
func (a *Attachment) configure(t *spec.Tunnel) ([]datapath.Part, error) {
	link := a.link(t)
	a.tx.configured = time.Now()
	parts, err := link.Configure()
	if err != nil || a.tx.tunnel() == nil {
		return parts, err
	}
	if len(parts) > 0 || a.tx.interrupted {
		return parts, link.TriggerHandshake()
	}
	return nil, nil
}

// replaceOutdatedDaemons replaces the forwarder of another release, and removes its worker so that apply makes a new one.
// It waits for a sync that has the secret and nothing else to change, so that it delays no failover and can lose no key.
func (a *Attachment) replaceOutdatedDaemons(next *state.Revision) error {
	t := next.Tunnel
	oldWorker, oldForwarder := a.worker().IsOutdated(), a.forwarder().IsOutdated()
	if !oldWorker && !oldForwarder || a.NoRevive || t == nil || !isSameRevision(a.tx.base, next) {
		return nil
	}
	if oldForwarder {
		if err := errors.Join(a.forwarder().Stop(), a.runForwarder(t)); err != nil {
			return err
		}
	}
	if oldWorker {
		return a.link(t).Remove()
	}
	return nil
}

// followForwarder gives the forwarder what a change asks of it. One that has merely died is no reason to refuse the change.
func (a *Attachment) followForwarder(to *spec.Tunnel) error {
	from := a.tx.tunnel()
	switch {
	case to == nil:
		return nil
	case from != nil && slices.Equal(from.Spec.Zones, to.Spec.Zones) && from.Spec.HasForwarder() == to.Spec.HasForwarder():
		return a.setForwarderTable(to)
	}
	return a.runForwarder(to)
}

// runForwarder starts, replaces or stops the forwarder, as the tunnel needs.
func (a *Attachment) runForwarder(t *spec.Tunnel) error {
	if err := a.setForwarderTable(t); err != nil {
		return err
	}
	f := a.forwarder()
	if f.Runs(t.Spec) {
		return nil
	}
	if a.NoRevive {
		return needsDaemon("forwarder")
	}
	a.Changes.touch(datapath.PartForwarder)
	return f.Replace(a.NS, t.Spec, a.Entry.Helpers)
}

func (a *Attachment) setForwarderTable(t *spec.Tunnel) error {
	if !t.Spec.HasForwarder() {
		return nil
	}
	// A standby gateway may give a name other addresses than the one in use.
	names := cidr.Either(spec.Protection{Names: t.Server().Protects.Names}, spec.Protection{Names: t.Spec.Names}).Names
	table := forwarder.Table{Names: names, KeepsResolver: !t.Spec.ProtectsDNS, Servers: t.Server().DNS}
	if err := a.forwarder().SetTable(table); err != nil {
		return fmt.Errorf("cannot give the forwarder its servers and names: %w", err)
	}
	return nil
}
