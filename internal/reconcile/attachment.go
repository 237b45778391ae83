// Package reconcile brings a namespace and the node in line with a spec, and keeps the record.
//
// ADD, a repeated ADD and sync all run [Attachment.Apply]:
//
//	validate → save as pending → apply → promote
//
// Nothing is touched before the record names it, and nothing stops being protected before the
// record has given it up. A call can therefore be killed anywhere, and the next one goes on from there.
package reconcile

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/forwarder"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Node is what every call knows about its surroundings.
type Node struct {
	Dir state.Dir
	Log *slog.Logger
	// LockTimeout bounds the wait for another call.
	LockTimeout time.Duration
	// NoRevive is for a process whose children end with it.
	NoRevive bool
	// WorkerTimeout bounds the wait for a worker's answer. Zero is the worker's default.
	WorkerTimeout time.Duration
}

// Attachment is one workload's interface while a call works on it.
type Attachment struct {
	Node
	Record *state.Record
	// Entry is nil until the attachment is locked, and when the state folder has nothing about it.
	Entry *state.Entry
	// NS is nil until the namespace is entered, and when it is gone.
	NS *netns.NS
	// Changed lists what the call has changed, in words for the operator.
	Changed []string

	killSwitch *firewall.KillSwitch
}

// Lock takes the attachment's lock, if the state folder knows it.
func (a *Attachment) Lock(ctx context.Context, key state.Key) (err error) {
	ctx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	a.Entry, err = a.Dir.Lock(ctx, key)
	return err
}

// Enter takes over a namespace that has just been opened, or passes on why it has not.
func (a *Attachment) Enter(ns *netns.NS, err error) error {
	if err != nil {
		return err
	}
	if a.killSwitch, err = firewall.Open(ns.Fd()); err != nil {
		ns.Close()
		return err
	}
	a.NS = ns
	return nil
}

// EnterPlain is [Attachment.Enter] for a workload that wants no tunnel, and so need not wait for nftables.
func (a *Attachment) EnterPlain(ns *netns.NS, err error) error {
	if err == nil {
		a.NS, a.killSwitch = ns, firewall.OnDemand(ns.Fd())
	}
	return err
}

// Close lets go of the namespace and the lock.
func (a *Attachment) Close() {
	if a.NS != nil {
		a.killSwitch.Close()
		a.NS.Close()
	}
	if a.Entry != nil {
		a.Entry.Unlock()
	}
}

// TunnelOwner returns the label of the attachment whose tunnel is in the namespace, or nothing.
// The namespace itself is asked, because two networks need not share a state folder.
func (a *Attachment) TunnelOwner() (string, error) {
	if owner, err := a.killSwitch.Owner(); owner != "" || err != nil {
		return owner, err
	}
	links, err := a.NS.Netlink.LinkList()
	if link := wireguard.Find(links); link != nil {
		return link.Attrs().Alias, nil
	}
	return "", err
}

func (a *Attachment) worker() worker.Worker {
	w := worker.In(a.Dir.Path(a.Record.Key))
	w.Timeout = a.WorkerTimeout
	return w
}

func (a *Attachment) forwarder() forwarder.Forwarder { return forwarder.In(a.Dir.Path(a.Record.Key)) }

func (a *Attachment) link(t *spec.Tunnel) *wireguard.Link {
	link := &wireguard.Link{NS: a.NS, Tunnel: t, Owner: a.Record.Owner(), Worker: a.worker()}
	if a.Entry != nil {
		link.Helpers = a.Entry.Helpers
	}
	return link
}

func (a *Attachment) routing(t *spec.Tunnel) routing.Routing {
	return routing.Routing{NS: a.NS, Tunnel: t}
}

func (a *Attachment) note(parts ...datapath.Part) {
	for _, part := range parts {
		if !slices.Contains(a.Changed, string(part)) {
			a.Changed = append(a.Changed, string(part))
		}
	}
}

// RemoveTunnel takes the daemons and the link away, and leaves the kill switch.
func (a *Attachment) RemoveTunnel() error {
	return errors.Join(a.forwarder().Stop(), a.link(cmp.Or(a.Record.Pending, a.Record.Applied)).Remove())
}

// StopDaemons is [Attachment.RemoveTunnel] for a namespace that is gone, or has another's tunnel.
func (a *Attachment) StopDaemons() error { return errors.Join(a.forwarder().Stop(), a.worker().Stop()) }

// RemoveCgroup takes the worker's cgroup away, once the tunnel has been removed.
func (a *Attachment) RemoveCgroup() error { return a.worker().Cgroup().Remove() }

// RemoveKillSwitch takes the routes, the rules and the kill switch away.
func (a *Attachment) RemoveKillSwitch() error {
	differences, err := a.routing(nil).Compare()
	if err == nil {
		_, err = datapath.Apply(differences)
	}
	if err != nil {
		return err
	}
	return a.killSwitch.Remove()
}

// Together runs two steps at once, and waits for both.
func Together(first, second func() error) error {
	done := make(chan error)
	go func() { done <- second() }()
	return errors.Join(first(), <-done)
}
