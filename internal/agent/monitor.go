package agent

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/forwarder"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	// lookInterval is how often a monitor reads the kill switch's notes, and checkInterval how often it asks the engine.
	lookInterval, checkInterval = 2 * time.Second, time.Minute
	// A tunnel that has sent no data for restAfter has nothing to lose, and is looked at every restInterval.
	restAfter, restInterval = 20 * time.Second, 8 * time.Second
)

// A monitor watches one attachment's tunnel. It holds no lock and no key, and nothing that a runtime
// could trip over: only sockets, which it closes when the namespace's path goes.
type monitor struct {
	*Agent
	key state.Key
	log *slog.Logger

	// stamp is that of the record as it was last read. record is nil while there is no tunnel to
	// watch, and lacks the servers that are not in use.
	stamp      [2]int64
	record     *state.Record
	chained    bool
	namespace  os.FileInfo
	killSwitch *firewall.KillSwitch

	// busy is when there was last a reason to look often.
	busy            time.Time
	nextCheck       time.Time
	repair, renewal backoff
	health          health
	mtu, forward    task
	status          statusPort
}

func (m *monitor) run(ctx context.Context) {
	defer m.release()
	m.nextCheck = time.Now().Add(rand.N(checkInterval))
	for pause := time.Duration(0); reconcile.Sleep(ctx, pause) && ctx.Err() == nil; {
		if m.load(ctx); m.record == nil {
			pause = untilTick(lookInterval)
			continue
		}
		m.serveStatus(ctx)
		m.forwardPort(ctx)
		if pause = m.look(ctx); pause != lookInterval {
			m.busy = time.Now()
		} else if m.rests() {
			pause = untilTick(restInterval)
		} else {
			pause = untilTick(lookInterval)
		}
	}
}

// rests is false for a tunnel that is in use or in repair, or that has the agent work for it.
func (m *monitor) rests() bool {
	s := m.record.Applied.Spec
	return time.Since(m.busy) > restAfter && m.repair == backoff{} && m.renewal == backoff{} && !s.Probe.IsValid() && s.Status == 0 && !m.forward.isRunning()
}

// load follows the record and the namespace.
func (m *monitor) load(ctx context.Context) {
	if m.record != nil {
		if now, err := os.Stat(m.record.NetNS.Path); err != nil || !os.SameFile(now, m.namespace) {
			if m.release(); m.chained {
				m.syncAlone(ctx, MoveNever)
			}
			m.stamp = [2]int64{}
		}
	}
	stamp := m.Dir.Stamp(m.key)
	if stamp == m.stamp {
		return
	}
	r, err := m.Dir.Load(m.key)
	if m.stamp = stamp; err != nil || r == nil || r.Phase != state.Ready || r.Applied == nil {
		m.release() // Each pass reports a record that is damaged.
		return
	}
	if m.record == nil || m.record.NetNS.ID != r.NetNS.ID {
		if m.release(); m.open(r) != nil {
			return // And a namespace that is hidden.
		}
	}
	if m.record != nil && !samePath(m.record.Applied, r.Applied) {
		m.mtu.stop()
		m.forward.stop()
	}
	m.chained = r.Delegate == nil
	r.Applied.Spec.Servers, r.Delegate, r.Result, r.Settings = []spec.Server{*r.Applied.Server()}, nil, nil, nil
	m.record, m.busy = r, time.Now()
	m.observe()
}

func (m *monitor) observe() {
	if m.Observe != nil {
		m.Observe(m.key)
	}
}

// samePath reports whether what has been found out through one tunnel holds for the other.
func samePath(a, b *spec.Tunnel) bool {
	return a.Choices.Server == b.Choices.Server && slices.Equal(a.Called(), b.Called()) && a.Spec.Link == b.Spec.Link &&
		a.Server().Gateway == b.Server().Gateway && slices.Equal(a.Server().Addresses, b.Server().Addresses)
}

func (m *monitor) open(r *state.Record) error {
	ns, err := r.NetNS.Open()
	if err != nil {
		return err
	}
	defer ns.Close()
	if m.namespace, err = os.Stat(r.NetNS.Path); err == nil {
		m.killSwitch, err = firewall.Open(ns.Fd())
	}
	return err
}

func (m *monitor) release() {
	if m.killSwitch != nil {
		m.killSwitch.Close()
	}
	m.mtu.stop()
	m.forward.stop()
	m.status.stop()
	m.record, m.killSwitch, m.health = nil, nil, health{}
}

// look does what the tunnel needs now, and returns how long the next look can wait.
func (m *monitor) look(ctx context.Context) time.Duration {
	r := m.record
	traffic, noNotes := m.killSwitch.Traffic(r.Applied.Called())
	if slices.ContainsFunc(traffic, func(t firewall.Traffic) bool { return t.Sent.After(m.busy) }) {
		m.busy = time.Now()
	}
	var condition reconcile.Condition
	if time.Now().After(m.nextCheck) {
		m.nextCheck = time.Now().Add(checkInterval)
		if condition, _ = reconcile.ConditionOfRecord(m.Dir, r); condition.Dead {
			m.nextCheck = time.Time{}
		}
	}
	switch {
	case condition.Dead || r.Pending != nil || m.daemonHasDied():
		if m.repair.due(m.Interval) {
			m.observe()
			m.syncAlone(ctx, MoveNever)
			m.observe()
		}
	case noNotes != nil:
		// The kill switch has been flushed, or is an earlier release's. Neither needs the store.
		if m.repair.due(m.Interval) {
			m.change(ctx, func(a *reconcile.Attachment) error { return a.Restore(ctx) })
		}
	case r.Cut:
	default:
		if m.repair = (backoff{}); !reconcile.KeyIsDue(r.Applied) {
			m.renewal = backoff{}
		} else if m.health.failures == 0 && m.renewal.due(m.Interval) {
			m.syncAlone(ctx, MoveNever)
			return lookInterval / 20
		}
		return m.watchHealth(ctx, traffic, condition)
	}
	return lookInterval
}

func (m *monitor) daemonHasDied() bool {
	dir, t := m.Dir.Path(m.key), m.record.Applied
	return t.Choices.Engine == spec.EngineUserspace && worker.In(dir).Died() || len(t.Spec.Zones) > 0 && forwarder.In(dir).Died()
}

func (m *monitor) syncAlone(ctx context.Context, moves MovePolicy) {
	if m.repairs.Acquire(ctx, 1) == nil {
		defer m.repairs.Release(1)
		m.sync(remote.WithOutages(ctx, m.Dir.Outages()), moves, m.key)
	}
}

// errOvertaken ends work on a tunnel that another call has changed or removed.
var errOvertaken = errors.New("another call has changed the attachment")

// locked runs f on the attachment, if that still has the tunnel of seen, on the same server.
func (m *monitor) locked(ctx context.Context, seen *state.Record, f func(*reconcile.Attachment) error) (err error) {
	a := &reconcile.Attachment{Node: reconcile.Node{Dir: m.Dir, Log: m.log, LockTimeout: lockTimeout, NoRevive: m.NoRevive}}
	defer a.Close()
	if a.Lock(ctx, m.key) != nil || a.Entry == nil {
		return errOvertaken
	}
	if a.Record, err = m.Dir.Load(m.key); err != nil {
		return err
	}
	r := a.Record
	if r == nil || r.Phase != state.Ready || r.Applied == nil || r.NetNS.ID != seen.NetNS.ID || !samePath(r.Applied, seen.Applied) {
		return errOvertaken
	}
	if err = a.Enter(r.NetNS.Open()); err == nil {
		err = f(a)
	}
	if len(a.Changed) > 0 {
		m.log.Info("changed", "parts", a.Changed)
	}
	return err
}

// change is [monitor.locked] for the monitor's own goroutine, which has nobody to return an error to.
func (m *monitor) change(ctx context.Context, f func(*reconcile.Attachment) error) {
	m.report(ctx, m.locked(ctx, m.record, f))
}

func (m *monitor) report(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil && !errors.Is(err, errOvertaken) && !errors.Is(err, netns.ErrGone) {
		m.log.Warn(fault.Message(err))
	}
}

// note puts a finding into the record, where list sees it.
func (m *monitor) note(ctx context.Context, set func(*state.Findings)) {
	wanted := m.record.Findings
	if set(&wanted); wanted != m.record.Findings {
		m.change(ctx, func(a *reconcile.Attachment) error { set(&a.Record.Findings); return a.Entry.Save(a.Record) })
	}
}
