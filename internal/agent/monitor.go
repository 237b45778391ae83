package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"sync/atomic"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// settleTime lets the notifications of one change gather before a repair looks at it.
const settleTime = 200 * time.Millisecond

// errUnwatched marks a failure of the agent's own, after which a tunnel has no failover.
var errUnwatched = errors.New("the tunnel is not watched")

// A monitor is what the watch task keeps of one attachment's tunnel. It holds no lock, and nothing
// that a runtime could trip over: only sockets, which it closes when the namespace's path goes.
type monitor struct {
	*Agent
	key state.Key

	// stamp is that of the record as it was last read. The record lacks what only a change needs.
	stamp   state.Stamp
	record  *state.Record
	chained bool
	// unseen is set from a change of the record until the engine has been asked.
	unseen bool

	namespace   os.FileInfo
	killSwitch  *firewall.KillSwitch
	stopNotices func()
	// disturbed is set from a change in the namespace until the next pass.
	disturbed atomic.Bool

	health health.Machine
	// verdict is the machine's, as it was last announced.
	verdict health.Cause
	// wasUnanswered is set from a verdict until an answer, on whichever path.
	wasUnanswered bool
	outage        outage
	// rest is nil unless the tunnel is idle.
	rest *rest
	// wasDead is what the last look has found.
	wasDead bool
	status  statusPort
	// trip is shared with the tasks that send through the tunnel.
	trip atomic.Pointer[trip]
}

// A trip is a tunnel's time on one path. Each of its tasks has its own field.
type trip struct {
	path   spec.Path
	netns  netns.ID
	tunnel probe.Tunnel
	// ended is closed when the tunnel leaves the path.
	ended context.Context
	end   context.CancelFunc

	// probed has the outcome of a probe, until the watch task takes it.
	probed chan health.Probed
	mtu    mtuSearch
	lease  *lease
	// gateway is the endpoint of a ticket's, or zero. enrolWith is set while the tunnel is to enrol again.
	gateway   netip.AddrPort
	enrolWith atomic.Pointer[outageFetch]
	// isAnswered is set once the tunnel has answered since it was last asked to enrol.
	isAnswered atomic.Bool
}

// bound returns a context that also ends with the trip.
func (t *trip) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(t.ended, cancel)
	return ctx, func() { stop(); cancel() }
}

// isOn reports whether a record, which may be nil, has its tunnel on this trip.
func (t *trip) isOn(r *state.Record) bool {
	return isWatched(r) && r.NetNS.ID == t.netns && r.Tunnel().Path() == t.path
}

func isWatched(r *state.Record) bool { return r != nil && r.Phase == state.Ready && r.Tunnel() != nil }

// trip returns that of an attachment's tunnel, or nil.
func (a *Agent) trip(key state.Key) *trip {
	if m := a.monitors.get(key); m != nil {
		return m.trip.Load()
	}
	return nil
}

// monitorOf follows the record and the namespace. It returns nil while there is no tunnel to watch.
func (a *Agent) monitorOf(ctx context.Context, key state.Key) (*monitor, error) {
	m := a.monitors.get(key)
	if m != nil && !m.hasNamespace() {
		a.dropMonitor(key)
		if m.chained {
			a.queue.Add(item{key, taskSync})
		}
		m = nil
	}
	stamp := a.Dir.Stamp(key)
	// The saves of one change can fall into one tick of the file system's clock.
	if m != nil && m.stamp == stamp && m.record.Pending == nil {
		return m, nil
	}
	// The folder is watched first, so that no later change is missed.
	if err := a.folders.add(a.Dir.Path(key)); err != nil {
		return nil, unwatched(err)
	}
	r, err := a.Dir.Load(key)
	if r != nil && r.Phase == state.Ready && r.Pending != nil {
		a.queue.AddAfter(item{key, taskRepair}, settleTime)
	}
	if it := (item{key, taskSync}); r == nil && a.queue.isFailing(it) {
		a.queue.Add(it) // Its failure must not outlast the attachment.
	}
	if !isWatched(r) {
		a.dropMonitor(key)
		return nil, unwatched(err)
	}
	if m == nil || m.record.NetNS.ID != r.NetNS.ID {
		a.dropMonitor(key)
		m, err = a.openMonitor(r)
	}
	if m == nil {
		return nil, unwatched(err)
	}
	m.stamp = stamp
	a.subscribe(ctx, r)
	m.take(r)
	return m, nil
}

// unwatched marks an error as the agent's own, unless a restart of the agent could not cure it.
func unwatched(err error) error {
	for _, lasting := range []error{nil, state.ErrUnusable, netns.ErrHidden, netns.ErrGone, fs.ErrPermission} {
		if errors.Is(err, lasting) {
			return err
		}
	}
	return fmt.Errorf("%w: %w", errUnwatched, err)
}

func (m *monitor) hasNamespace() bool {
	now, err := os.Stat(m.record.NetNS.Path)
	return err == nil && os.SameFile(now, m.namespace)
}

// openMonitor returns nil for a namespace that is gone.
func (a *Agent) openMonitor(r *state.Record) (*monitor, error) {
	ns, err := r.NetNS.Open()
	if errors.Is(err, netns.ErrGone) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	m := &monitor{Agent: a, key: r.Key}
	m.namespace, err = os.Stat(r.NetNS.Path)
	if err != nil {
		return nil, err
	}
	m.killSwitch, err = firewall.Open(ns)
	if err != nil {
		return nil, err
	}
	m.stopNotices, err = a.notifier.Subscribe(ns, m.disturb)
	if err != nil {
		m.killSwitch.Close()
		return nil, err
	}
	a.monitors.put(r.Key, m)
	// The rules may be an earlier release's, or have been changed while no agent ran.
	if r.Added.Before(started) {
		m.disturbed.Store(true)
		a.queue.addPaced(item{r.Key, taskRepair})
	}
	return m, nil
}

func (m *monitor) disturb() {
	m.disturbed.Store(true)
	m.queue.AddAfter(item{m.key, taskRepair}, settleTime)
}

func (a *Agent) dropMonitor(key state.Key) {
	m := a.monitors.take(key)
	if m == nil {
		return
	}
	a.unsubscribe(key)
	m.stopNotices()
	m.killSwitch.Close()
	m.status.stop()
	m.endRest()
	m.outage.end()
	_ = a.announcement.SetVerdict(key, 0) // An unlock fails only for want of memory.
	m.trip.Load().end()
}

// take makes a record the monitor's.
func (m *monitor) take(r *state.Record) {
	t := r.Tunnel()
	former := m.trip.Load()
	if former == nil || !former.isOn(r) {
		next := &trip{path: t.Path(), netns: r.NetNS.ID, tunnel: probe.Tunnel{NetNS: r.NetNS, Link: t.Spec.Link}}
		next.ended, next.end = context.WithCancel(context.Background())
		next.probed = make(chan health.Probed, 1)
		if t.Server().Ticket.ID != "" {
			next.gateway = t.Endpoints()[0]
		}
		m.trip.Store(next)
		m.health.Moved()
		m.outage.end()
		if former != nil {
			former.end()
		}
	}
	m.health.Settings = health.Settings{
		Failover: t.Spec.Failover.Limit(), HasProbe: t.Spec.Probe.IsValid(), Listens: t.Spec.Listens(), Servers: t.Spec.ServerCount(),
		Enrols: t.Server().Ticket.ID != "",
	}
	m.chained = r.Delegate == nil
	m.unseen = true
	if t.Spec.Forward.Wanted {
		m.queue.Add(item{m.key, taskPort})
	}

	t.Spec.Servers = []spec.Server{*t.Server()}
	r.Applied.Inputs = state.Inputs{}
	r.Delegate = nil
	r.Result = nil
	m.record = r
	m.observe(m.key)
}
