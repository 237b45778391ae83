package agent

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/forwarder"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
)

// This file is the watch task: it shows a tunnel to its health machine, and does what that asks for.

const (
	// shortestPause keeps many liveness checks at once from taking the whole machine.
	shortestPause = 10 * time.Millisecond
	// idlePause is how often the namespace of an idle tunnel is checked to be there still.
	idlePause = 15 * time.Second
	// pollPause takes its place while the controller waits for something that no event reports.
	pollPause = time.Second
)

func (c *controller) watch(ctx context.Context) (work, error) {
	err := c.followRecord(ctx)
	t := c.tunnel
	switch {
	case t == nil:
		return nil, err
	case t.record.Pending != nil || t.record.Status.Revoked:
		return nil, c.endWatch(pollPause)
	case t.record.Tunnel().Spec.IsMember():
		return nil, c.endWatch(idlePause) // Its hub has the health machine.
	case c.awaitsEnrolment():
		return nil, c.endWatch(t.path.patienceLeft())
	case t.isIdle():
		return nil, c.endWatch(time.Until(t.idleUntil))
	}
	return c.stepHealth(c.firstEvent())
}

func (c *controller) firstEvent() (health.Event, error) {
	t := c.tunnel
	isWoken := t.isWoken
	t.stopIdling()
	if isWoken {
		return health.Woken{}, nil
	}
	if probed := t.path.probed; probed != nil {
		t.path.probed = nil
		return probed, nil
	}
	return c.poll()
}

// stepHealth steps the machine until that wants to wait, or asks for work. err is that of getting the event.
func (c *controller) stepHealth(event health.Event, err error) (work, error) {
	t := c.tunnel
	for err == nil {
		action := t.health.Step(time.Now(), event)
		if action.Verb != health.Idle {
			t.stopIdling()
		}
		switch action.Verb {
		case health.Wait, health.Unanswered:
			return nil, c.endWatch(action.Pause)
		case health.Probe:
			c.schedule(taskProbe, 0)
			return nil, c.endWatch(action.Pause)
		case health.AskGateway:
			t.path.gateway.ask.raise() // The first tunnel to miss data finds out for all.
			return nil, c.endWatch(action.Pause)
		case health.Answered:
			return c.answered(action.Pause)
		case health.TriggerHandshake:
			return c.shakeHands((*reconcile.Attachment).TriggerHandshake), nil
		case health.ForceHandshake:
			return c.shakeHands((*reconcile.Attachment).ForceHandshake), nil
		case health.Renew, health.Search:
			return c.renew(action)
		case health.FailOver:
			return c.failOver(action), nil
		case health.AskEngine:
			event, err = c.snapshot()
		case health.Idle:
			t.idleUntil = time.Now().Add(action.Pause)
			if t.endIdle != nil {
				return nil, c.endWatch(action.Pause)
			}
			if !c.beginIdling() {
				return nil, c.endWatch(min(action.Pause, pollPause))
			}
			event, err = c.poll() // A packet may have passed just before.
		}
	}
	t.stopIdling()
	return nil, errors.Join(err, c.endWatch(pollPause))
}

// poll reads the kill switch's timestamps, unless there is a reason to ask the engine.
func (c *controller) poll() (health.Event, error) {
	t := c.tunnel
	if t.needsSnapshot || t.isDead {
		return c.snapshot()
	}
	traffic, err := t.namespace.poll(t.record.Tunnel())
	if errors.Is(err, errFrozen) {
		return nil, c.foundDead()
	}
	if err != nil {
		return c.snapshot()
	}
	poll := make(health.Poll, len(traffic))
	for i := range traffic {
		poll[i] = health.Timestamps(traffic[i])
	}
	return poll, nil
}

func (c *controller) snapshot() (health.Event, error) {
	t := c.tunnel
	condition, err := c.agent.Node().ConditionOf(t.record)
	switch {
	case err != nil:
		return nil, unwatched(err)
	case c.agent.Dir.Stamp(c.key) != c.stamp:
		c.schedule(taskWatch, 0)
		return nil, errStale // The snapshot may be of another tunnel than the record's.
	case condition.Dead:
		return nil, c.foundDead()
	}
	t.needsSnapshot = false
	t.isDead = false
	if condition.Snapshot.NoTimestamps {
		c.schedule(taskRepair, settleTime) // The kill switch has been flushed.
		return nil, errStale
	}
	return condition.Snapshot, nil
}

// foundDead has the tunnel revived at once, even if its last sync has failed.
func (c *controller) foundDead() error {
	t := c.tunnel
	if !t.isDead {
		c.agent.observe(c.key)
		c.scheduleSync()
	}
	t.isDead = true
	t.health.Reset()
	t.path.outage.end()
	return errStale
}

// endWatch publishes what the watch has found, and schedules the next one. That comes after pause at the latest.
func (c *controller) endWatch(pause time.Duration) error {
	t := c.tunnel
	c.inbox.probePassed.Store(t.health.ProbePassed())
	if c.key.IsHub() {
		c.awaitLastMember()
	}
	err := c.announce()
	c.ensureJobs()
	// All idle tunnels are watched at the same moments, so that an idle agent wakes once for all of them.
	beat := idlePause
	if t.record.Tunnel().Spec.HasForwarder() || t.record.Status.NoStatus != "" {
		beat = pollPause
	}
	untilBeat := beat - time.Since(c.agent.started)%beat
	c.schedule(taskWatch, max(min(pause, untilBeat), shortestPause))
	return err
}

// announce shows the machine's verdict to list, the status port and the metrics.
func (c *controller) announce() error {
	t := c.tunnel
	verdict := t.health.Verdict()
	if verdict == t.verdict {
		return nil
	}
	if err := c.agent.announcement.SetVerdict(c.key, uint8(verdict)); err != nil {
		return unwatched(err)
	}
	t.verdict = verdict
	if verdict != 0 {
		t.wasUnanswered = true
		c.agent.nodeChanged.raise() // iptables-legacy sends no notification.
		server := t.record.Tunnel().Choices.Server
		c.agent.Log.Warn("the tunnel is unanswered: "+verdict.String(), "attachment", c.agent.Dir.Label(c.key), "server", server)
	}
	c.agent.observe(c.key)
	return nil
}

// ensureJobs starts the other jobs that the tunnel needs now.
func (c *controller) ensureJobs() {
	t := c.tunnel
	applied := t.record.Tunnel()
	if applied.Spec.HasForwarder() && forwarder.In(c.agent.Dir.Path(c.key)).Died() {
		c.ensure(taskRepair)
	}
	if t.status.port != applied.Spec.Status || t.record.Status.NoStatus != "" {
		c.ensure(taskStatus)
	}
	needsNewKey := t.health.Verdict() == 0 && reconcile.KeyIsDue(applied, time.Now())
	switch {
	case t.record.Status.Revoked:
	case t.isDead || needsNewKey:
		c.isSuspect = true
		c.ensure(taskSync)
	case t.health.IsCalm() && t.path.mtu.isDue(applied, t.health.Busy()):
		c.ensure(taskMTU)
	}
}

// beginIdling reports whether the kernel will report the next packet. An idle tunnel then costs nothing.
func (c *controller) beginIdling() bool {
	t := c.tunnel
	var err error
	t.endIdle, err = t.namespace.awaitPacket(t.record.Tunnel().Spec.Link)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EAFNOSUPPORT) {
		c.agent.warnOnce("idle", "idle tunnels are polled: "+fault.Message(err))
	}
	return err == nil
}

func (t *tunnel) isIdle() bool {
	return t.endIdle != nil && !t.isWoken && !t.needsSnapshot && time.Now().Before(t.idleUntil)
}

func (t *tunnel) stopIdling() {
	if t.endIdle != nil {
		t.endIdle()
	}
	t.endIdle = nil
	t.isWoken = false
}

// probe is a task of its own, so that a server's death is not missed while the probe waits.
func (c *controller) probe() work {
	a, p, wanted := c.agent, c.tunnel.path, c.tunnel.record.Tunnel().Spec
	on := p.pathID
	return func(ctx context.Context) step {
		passed := false
		err := a.inspect(ctx, on, func(attachment *reconcile.Attachment) error {
			passed = attachment.Datapath.ProbeTCP(ctx, wanted.Link, wanted.Probe)
			return nil
		})
		return func() (work, error) {
			p.probed = health.Probed(passed)
			c.schedule(taskWatch, 0)
			return nil, err
		}
	}
}
