package agent

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/forwarder"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// shortestPause keeps many challenges at once from taking the whole machine.
const shortestPause = 50 * time.Millisecond

// errNoEvent says that there is nothing for the health machine now: the tunnel is dead, or another call has changed it.
var errNoEvent = errors.New("the tunnel's health cannot be followed now")

var started = time.Now()

// watch shows a tunnel to its health machine, and does what that asks for.
func (a *Agent) watch(ctx context.Context, key state.Key) (again time.Duration, err error) {
	m, err := a.monitorOf(key)
	if m == nil {
		return 0, err
	}
	statusErr := m.serveStatus(ctx)
	pause, err := m.followHealth(ctx)
	if errors.Is(err, errNoEvent) || errors.Is(err, netns.ErrGone) {
		err = nil
	}
	m.status.probePassed.Store(m.health.ProbePassed())
	m.askForWork()
	return m.nextWatch(pause), errors.Join(statusErr, err)
}

// nextWatch puts the longer pauses of all tunnels on one beat, so that an idle agent wakes once for all of them.
func (m *monitor) nextWatch(pause time.Duration) time.Duration {
	if pause < health.GlanceInterval {
		return max(pause, shortestPause)
	}
	if m.record.Tunnel().Spec.Status != 0 {
		pause = health.GlanceInterval
	}
	return pause - time.Since(started)%pause
}

// askForWork queues what a tunnel needs from other tasks. It does not hurry one that is being retried.
func (m *monitor) askForWork() {
	t := m.record.Tunnel()
	ask := func(task task) {
		if it := (item{m.key, task}); !m.queue.isFailing(it) {
			m.queue.Add(it)
		}
	}
	if len(t.Spec.Zones) > 0 && forwarder.In(m.Dir.Path(m.key)).Died() {
		ask(taskRepair)
	}
	switch {
	case m.record.Status.Cut:
	case m.wasDead || m.health.Failures() == 0 && reconcile.KeyIsDue(t, time.Now()):
		ask(taskSync)
	case m.health.IsCalm() && needsMTUProbe(t) && m.trip.Load().mtu.isDue():
		ask(taskMTU)
	}
}

// followHealth steps the machine until that wants to wait.
func (m *monitor) followHealth(ctx context.Context) (pause time.Duration, err error) {
	if m.record.Pending != nil || m.record.Status.Cut {
		return health.GlanceInterval, nil
	}
	event, err := m.glance()
	for err == nil {
		action := m.health.Step(time.Now(), event)
		switch action.Verb {
		case health.Wait:
			return action.Pause, nil
		case health.Answered:
			return action.Pause, m.answered(ctx)
		case health.Unanswered:
			return action.Pause, m.unanswered(ctx, action.Cause)
		case health.AskEngine:
			event, err = m.look()
		case health.TriggerHandshake:
			event, err = m.shakeHands(ctx, (*reconcile.Attachment).TriggerHandshake)
		case health.ForceHandshake:
			event, err = m.shakeHands(ctx, (*reconcile.Attachment).ForceHandshake)
		case health.Probe:
			event = reconcile.Probe(ctx, m.trip.Load().tunnel, m.record.Tunnel().Spec)
		}
	}
	return health.GlanceInterval, err
}

// glance reads the kill switch's notes, unless there is a reason to look closer.
func (m *monitor) glance() (health.Event, error) {
	t := m.record.Tunnel()
	if m.unseen || m.wasDead {
		return m.look()
	}
	// A worker that is frozen still has its link, so the kernel tells of nothing.
	if t.Choices.Engine == spec.EngineUserspace {
		w := worker.In(m.Dir.Path(m.key))
		w.Timeout = reconcile.InspectTimeout
		if err := w.Ping(); err != nil {
			return nil, m.foundDead()
		}
	}
	traffic, err := m.killSwitch.Traffic(t.Endpoints())
	if err != nil {
		return m.look()
	}
	notes := make(health.Glance, len(traffic))
	for i := range traffic {
		notes[i] = health.Notes(traffic[i])
	}
	return notes, nil
}

func (m *monitor) look() (health.Event, error) {
	condition, err := reconcile.ConditionOf(m.Dir, m.record)
	switch {
	case err != nil:
		return nil, unwatched(err)
	case m.Dir.Stamp(m.key) != m.stamp:
		return nil, errNoEvent // It may be of another tunnel. The change has queued this task again.
	case condition.Dead:
		return nil, m.foundDead()
	}
	m.unseen = false
	m.wasDead = false
	if condition.Look.NoNotes {
		// The kill switch has been flushed, or is an earlier release's.
		m.queue.AddAfter(item{m.key, taskRepair}, settleTime)
		return nil, errNoEvent
	}
	return condition.Look, nil
}

// foundDead has the tunnel revived at once, however its last sync has ended.
func (m *monitor) foundDead() error {
	if !m.wasDead {
		m.observe(m.key)
		m.queue.Add(item{m.key, taskSync})
	}
	m.wasDead = true
	m.health.Moved()
	return errNoEvent
}

// shakeHands takes the lock, since the device is given its own key again.
func (m *monitor) shakeHands(ctx context.Context, how func(*reconcile.Attachment) error) (health.Event, error) {
	err := m.change(ctx, m.key, m.trip.Load(), how)
	if errors.Is(err, wireguard.ErrOtherKeys) {
		return nil, m.foundDead()
	}
	return health.Initiated{}, err
}

func (m *monitor) answered(ctx context.Context) error {
	defer m.observe(m.key)
	status := m.record.Status
	if status.Silent.IsZero() && !status.ProbeFails {
		return nil
	}
	m.Log.Info("the tunnel answers again", "attachment", m.key.String(), "server", m.record.Tunnel().Choices.Server)
	return m.change(ctx, m.key, m.trip.Load(), func(a *reconcile.Attachment) error {
		return a.UpdateStatus(func(s *state.Status) {
			forgetSilence(s)
			s.ProbeFails = false
		})
	})
}

// unanswered heals the tunnel, unless that has left the path which the verdict is about.
func (m *monitor) unanswered(ctx context.Context, cause health.Cause) error {
	if m.health.Failures() == 1 {
		m.Log.Warn("the tunnel is unanswered: "+string(cause), "attachment", m.key.String(), "server", m.record.Tunnel().Choices.Server)
	}
	silent := m.trip.Load()
	outcome := m.visit(ctx, m.key, m.fetchHurried, func(v *visit, ctx context.Context) error {
		if !silent.isOn(v.Record) {
			return nil
		}
		// A new server that only shakes hands must not pass for an answer.
		v.Record.Status.ProbeFails = m.health.HasProbe
		return v.heal(ctx)
	})
	err := m.conclude(outcome)
	m.reviveFlows(outcome)
	return err
}

// change runs f on an attachment under its lock, if its tunnel is still on a trip.
func (a *Agent) change(ctx context.Context, key state.Key, on *trip, f func(*reconcile.Attachment) error) error {
	attachment := a.attachment(key)
	defer attachment.Close()
	if err := attachment.LockAndLoad(ctx, key); err != nil {
		return err
	}
	if !on.isOn(attachment.Record) {
		return errNoEvent
	}
	if err := attachment.Enter(attachment.Record.NetNS.Open()); err != nil {
		return err
	}
	err := f(attachment)
	a.logChanges(key, attachment.Changes.Words())
	return err
}
