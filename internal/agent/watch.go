package agent

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/forwarder"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// shortestPause keeps many challenges at once from taking the whole machine.
const shortestPause = 10 * time.Millisecond

// errNoEvent says that there is nothing for the health machine now: the tunnel is dead, or another call has changed it.
var errNoEvent = errors.New("the tunnel's health cannot be followed now")

var started = time.Now()

// watch shows a tunnel to its health machine, and does what that asks for.
func (a *Agent) watch(ctx context.Context, key state.Key) (again time.Duration, err error) {
	m, err := a.monitorOf(ctx, key)
	if m == nil {
		return 0, err
	}
	statusErr := m.serveStatus(ctx)
	pause, err := m.followHealth(ctx)
	if errors.Is(err, errNoEvent) || errors.Is(err, netns.ErrGone) {
		err = nil
	}
	m.status.probePassed.Store(m.health.ProbePassed())
	announceErr := m.announce()
	m.askForWork()
	return m.nextWatch(pause), errors.Join(statusErr, err, announceErr)
}

// announce shows the machine's verdict to list, the status port and the metrics.
func (m *monitor) announce() error {
	verdict := m.health.Verdict()
	if verdict == m.verdict {
		return nil
	}
	if err := m.announcement.SetVerdict(m.key, uint8(verdict)); err != nil {
		return unwatched(err)
	}
	m.verdict = verdict
	if verdict != 0 {
		m.wasUnanswered = true
		m.queue.Add(item{task: taskNode}) // iptables-legacy tells of no change.
		m.Log.Warn("the tunnel is unanswered: "+verdict.String(), "attachment", m.key.String(), "server", m.record.Tunnel().Choices.Server)
	}
	m.observe(m.key)
	return nil
}

// nextWatch puts the resting tunnels on one beat, so that an idle agent wakes once for all of them.
func (m *monitor) nextWatch(pause time.Duration) time.Duration {
	beat := restingPause
	if len(m.record.Tunnel().Spec.Zones) > 0 || m.record.Status.NoStatus != "" {
		beat = pollPause
	}
	return max(min(pause, beat-time.Since(started)%beat), shortestPause)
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
	case m.record.Status.Revoked:
	case m.wasDead || m.health.Verdict() == 0 && reconcile.KeyIsDue(t, time.Now()):
		ask(taskSync)
	case m.health.IsCalm() && m.trip.Load().mtu.isDue(t, m.health.Busy()):
		ask(taskMTU)
	}
}

// followHealth steps the machine until that wants to wait.
func (m *monitor) followHealth(ctx context.Context) (pause time.Duration, err error) {
	if m.record.Pending != nil || m.record.Status.Revoked {
		return pollPause, nil
	}
	if m.awaitsItsTurn() {
		return holdPoll, nil
	}
	if m.rest.goesOn() && !m.unseen {
		return time.Until(m.rest.until), nil
	}
	event, err := m.firstEvent()
	for err == nil {
		action := m.health.Step(time.Now(), event)
		if action.Verb != health.Rest {
			m.endRest()
		}
		switch action.Verb {
		case health.Wait, health.Unanswered:
			return action.Pause, nil
		case health.Rest:
			if m.rest != nil {
				m.rest.until = time.Now().Add(action.Pause)
				return action.Pause, nil
			}
			if !m.beginRest() {
				return min(action.Pause, pollPause), nil
			}
			event, err = m.glance() // A packet may have passed just before.
		case health.Answered:
			m.observe(m.key)
			return action.Pause, m.answered(ctx)
		case health.Move:
			return action.Pause, m.move(ctx, action)
		case health.AskEngine:
			event, err = m.look()
		case health.TriggerHandshake:
			m.countHandshake(ctx)
			event, err = m.shakeHands(ctx, (*reconcile.Attachment).TriggerHandshake)
		case health.ForceHandshake:
			m.countHandshake(ctx)
			event, err = m.shakeHands(ctx, (*reconcile.Attachment).ForceHandshake)
		case health.Renew, health.Search:
			event, err = m.renew(ctx, action.Verb == health.Search, action.Cause)
		case health.Probe:
			go m.probe(ctx, m.trip.Load(), m.record.Tunnel().Spec.Probe)
			return action.Pause, nil
		}
	}
	m.endRest()
	return pollPause, err
}

func (m *monitor) firstEvent() (health.Event, error) {
	if m.endRest() {
		return health.Woken{}, nil
	}
	select {
	case probed := <-m.trip.Load().probed:
		return probed, nil
	default:
		return m.glance()
	}
}

// probe runs beside the watch task, so that a server's death is not missed while it waits.
func (m *monitor) probe(ctx context.Context, on *trip, to netip.AddrPort) {
	ctx, cancel := on.bound(ctx)
	defer cancel()
	passed := on.tunnel.Reaches(ctx, to)
	select {
	case on.probed <- health.Probed(passed):
		m.queue.Add(item{m.key, taskWatch})
	case <-ctx.Done():
	}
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
	notes := make(health.Poll, len(traffic))
	for i := range traffic {
		notes[i] = health.Timestamps(traffic[i])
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
	if condition.Snapshot.NoTimestamps {
		// The kill switch has been flushed, or is an earlier release's.
		m.queue.AddAfter(item{m.key, taskRepair}, settleTime)
		return nil, errNoEvent
	}
	return condition.Snapshot, nil
}

// foundDead has the tunnel revived at once, however its last sync has ended.
func (m *monitor) foundDead() error {
	if !m.wasDead {
		m.observe(m.key)
		m.queue.Add(item{m.key, taskSync})
	}
	m.wasDead = true
	m.health.Moved()
	m.outage.end()
	return errNoEvent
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
