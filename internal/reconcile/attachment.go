// Package reconcile brings a namespace and the node in line with a spec, and keeps the record.
//
// Every change of a tunnel is a transaction of two steps:
//
//	Choose(applied, wanted, observed)   the next revision, without I/O or a clock
//	Commit(next)                        save as pending, apply, confirm, promote; or else roll back
//
// ADD, sync, a failover, a probed MTU and a forwarded port differ only in what they hand to [Choose].
//
// Nothing is touched before the record names it, and nothing stops being protected before the
// record has given it up. A call can therefore be killed anywhere, and the next one goes on from there.
package reconcile

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"time"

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
	// OpenDatapath opens a recorded namespace. Nil opens the real one.
	OpenDatapath func(netns.Ref) (Datapath, error)
}

// Attachment is one workload's interface while a call works on it.
type Attachment struct {
	Node
	Record *state.Record
	// Entry is nil until the attachment is locked, and when the state folder has nothing about it.
	Entry *state.Entry
	// Datapath is nil until the namespace is entered, and when it is gone.
	Datapath Datapath
	// NS is the real namespace behind Datapath, for what only the CNI verbs, list and a trace ask of it.
	NS      *netns.NS
	Changes Changes

	killSwitch *firewall.KillSwitch
	// workerHandle is made once, so that a frozen worker is waited for once.
	workerHandle *worker.Worker
	seen         wireguard.Sighting
	// tx is nil until the call first needs to know what runs.
	tx *transaction
}

// Lock takes the attachment's lock, if the state folder knows it.
func (a *Attachment) Lock(ctx context.Context, key state.Key) (err error) {
	ctx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	a.Entry, err = a.Dir.Lock(ctx, key)
	return err
}

// LockAndLoad also reads the record, which is nil where there is none.
func (a *Attachment) LockAndLoad(ctx context.Context, key state.Key) (err error) {
	err = a.Lock(ctx, key)
	if err != nil || a.Entry == nil {
		return err
	}
	a.Record, err = a.Entry.Load()
	return err
}

// EnterNamespaceOf enters a record's namespace. Where that cannot be found, the error is [netns.ErrGone] or [netns.ErrHidden].
func (a *Attachment) EnterNamespaceOf(r *state.Record) (err error) {
	if a.OpenDatapath == nil {
		return a.Enter(r.NetNS.Open())
	}
	a.Datapath, err = a.OpenDatapath(r.NetNS)
	return err
}

// Enter takes over a namespace that has just been opened, or passes on why it has not.
func (a *Attachment) Enter(ns *netns.NS, err error) error {
	if err != nil {
		return err
	}
	a.killSwitch, err = firewall.Open(ns)
	if err != nil {
		ns.Close()
		return err
	}
	a.NS = ns
	a.Datapath = linux{a.killSwitch, a}
	return nil
}

// EnterPlain is [Attachment.Enter] for a workload that wants no tunnel, and so need not wait for nftables.
func (a *Attachment) EnterPlain(ns *netns.NS, err error) error {
	if err != nil {
		return err
	}
	a.NS = ns
	a.killSwitch = firewall.OnDemand(ns)
	a.Datapath = linux{a.killSwitch, a}
	return nil
}

// Close lets go of the lock and the namespace.
func (a *Attachment) Close() {
	if a.Entry != nil {
		a.Entry.Unlock()
	}
	if a.Datapath != nil {
		a.Datapath.Close()
	}
}

// UpdateStatus saves an observation.
func (a *Attachment) UpdateStatus(update func(*state.Status)) error {
	before := a.Record.Status
	update(&a.Record.Status)
	if reflect.DeepEqual(before, a.Record.Status) {
		return nil
	}
	return a.Entry.Save(a.Record)
}

// TunnelOwner returns the label of the attachment whose tunnel is in the namespace, or nothing.
// The namespace itself is asked, because two networks need not share a state folder.
func (a *Attachment) TunnelOwner() (string, error) {
	owner, err := a.killSwitch.Owner()
	if owner != "" || err != nil {
		return owner, err
	}
	links, err := a.NS.Netlink.LinkList()
	if link := wireguard.Find(links); link != nil {
		return link.Attrs().Alias, nil
	}
	return "", err
}

func (a *Attachment) worker() worker.Worker {
	if a.workerHandle == nil {
		a.workerHandle = new(worker.In(a.Dir.Path(a.Record.Key)))
		a.workerHandle.Timeout = a.WorkerTimeout
	}
	return *a.workerHandle
}

func (a *Attachment) forwarder() forwarder.Forwarder { return forwarder.In(a.Dir.Path(a.Record.Key)) }

func (a *Attachment) link(t *spec.Tunnel) Link { return a.Datapath.Link(t) }

func (a *Attachment) routing(t *spec.Tunnel) routing.Routing {
	return routing.Routing{NS: a.NS, Tunnel: t}
}

// RemoveTunnel takes the daemons and the link away, and leaves the kill switch.
func (a *Attachment) RemoveTunnel() error {
	return errors.Join(a.forwarder().Stop(), a.link(a.Record.AnyTunnel()).Remove())
}

// StopDaemons is [Attachment.RemoveTunnel] for a namespace that is gone, or has another's tunnel.
func (a *Attachment) StopDaemons() error { return errors.Join(a.forwarder().Stop(), a.worker().Stop()) }

// RemoveCgroup takes the worker's cgroup away, once the tunnel has been removed.
func (a *Attachment) RemoveCgroup() error { return a.worker().Cgroup().Remove() }

// RemoveKillSwitch takes the routes, the rules and the kill switch away.
func (a *Attachment) RemoveKillSwitch() error {
	if _, err := a.Datapath.SetRoutes(nil); err != nil {
		return err
	}
	return a.Datapath.Remove()
}
