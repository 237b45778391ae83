package agent

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	// settleTime lets the notifications of one change gather before a repair looks at it.
	settleTime = 200 * time.Millisecond
	// workTimeout is above the longest timeout that a network can have. Each wait within the work has a shorter one.
	workTimeout = 15 * time.Minute
)

// A controller owns the state of one attachment, in one goroutine. Events make its jobs due, and a job alternates
// between two kinds of function:
//
//	step ──► work ──► step ──► … until a step returns no work
//
// A step runs in the controller's goroutine, and never waits for a lock or the network.
// Work runs in a goroutine of its own, and never touches the controller.
type controller struct {
	agent   *Agent
	key     state.Key
	inbox   *inbox
	jobs    [taskScan]job
	replies chan reply

	// stamp is that of the record when it was last read. isGone is set if there was none.
	stamp  state.Stamp
	isGone bool
	// tunnel is nil while the attachment has none that could be watched.
	tunnel *tunnel
	// lastPath and lastAddresses outlast the tunnel of a hub whose namespace is made anew.
	lastPath      spec.Path
	lastAddresses []netip.Prefix
	disruption    disruption

	// isSuspect is set when the next sync must do all its work, even if the secret has not changed.
	isSuspect bool
	// resync, unless it is nil, waits for the outcome of the next sync. resyncs counts them from a random start.
	resync  chan<- Outcome
	resyncs int
}

type (
	step func() (work, error)
	work func(context.Context) step
)

// finish is the last step of a job whose work has nothing to report but its error.
func finish(err error) step { return func() (work, error) { return nil, err } }

// A job is the state of one task.
type job struct {
	// due is zero unless the job is to start. One that is running starts again once it has ended.
	due       time.Time
	isRunning bool
	// failures counts the runs in a row that have failed.
	failures int
}

// A reply is the end of some work. It names the path for which that was started, if its task belongs to one.
type reply struct {
	task task
	path *path
	next step
}

func newController(a *Agent, key state.Key) *controller {
	c := &controller{agent: a, key: key, inbox: &inbox{ready: newSignal()}, replies: make(chan reply, 1), resyncs: rand.N(resyncsPerAudit)}
	c.schedule(taskWatch, 0)
	return c
}

// run returns when ctx has ended or the attachment is gone, and no work is under way.
func (c *controller) run(ctx context.Context) {
	defer c.stop()
	timer := time.NewTimer(0)
	for {
		c.inbox.setLeft(time.Time{})
		var r reply
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		case <-c.inbox.ready:
		case r = <-c.replies:
		}
		c.inbox.setLeft(time.Now())
		onOwnStack(func() { c.takeTurn(ctx, r) })
		if c.isGone && c.retire() {
			return
		}
		timer.Reset(c.untilNextJob())
	}
}

// takeTurn handles a reply, unless that is zero, and all that is due.
func (c *controller) takeTurn(ctx context.Context, r reply) {
	if r.next != nil {
		c.handleReply(ctx, r)
	}
	if e := c.inbox.take(); e != nil {
		c.handleEvents(e)
	}
	c.startDueJobs(ctx)
}

// onOwnStack calls f and waits for it. A goroutine keeps a stack that has grown, and a thousand controllers are mostly idle.
func onOwnStack(f func()) {
	var call sync.WaitGroup
	call.Go(f)
	call.Wait()
}

// retire reports whether the controller has nothing left to do, and the agent has forgotten it.
func (c *controller) retire() bool {
	if c.isBusy() || c.resync != nil {
		return false
	}
	c.cancel(taskRepair)
	c.cancel(taskSync)
	return c.agent.forget(c.key)
}

func (c *controller) stop() {
	c.dropTunnel()
	for c.isBusy() {
		r := <-c.replies
		c.jobs[r.task].isRunning = false
	}
}

func (c *controller) isBusy() bool {
	return slices.ContainsFunc(c.jobs[:], func(j job) bool { return j.isRunning })
}

func (c *controller) handleEvents(e *events) {
	if e.recordChanged {
		c.schedule(taskWatch, 0)
	}
	if e.namespaceChanged {
		c.isSuspect = true
		c.schedule(taskRepair, settleTime)
	}
	if e.needsRepair {
		c.schedule(taskRepair, 0)
	}
	if e.needsSync {
		c.scheduleSync()
	}
	if e.resync != nil {
		c.scheduleResync(e.resync)
	}
	if c.tunnel == nil {
		return
	}
	if e.hubChanged {
		c.followHub()
	}
	if e.isDisrupted {
		c.disrupt(e.disruption)
	}
	if e.packetPassed {
		c.tunnel.isWoken = true
		c.schedule(taskWatch, 0)
	}
	if e.secret != nil && c.tunnel.secret.hasChanged(*e.secret) {
		c.scheduleSync()
	}
	if slices.Contains(e.takeovers, c.tunnel.path.gatewayAt) {
		c.followTakeover()
	}
	if slices.Contains(e.revisions, c.tunnel.path.gatewayAt) {
		c.scheduleSync()
	}
}

// schedule has a job start after a pause, unless it is due earlier.
func (c *controller) schedule(t task, pause time.Duration) {
	j := &c.jobs[t]
	due := time.Now().Add(pause)
	if j.due.IsZero() || due.Before(j.due) {
		j.due = due
	}
}

// ensure has a job start now, unless it is running or waits to be retried.
func (c *controller) ensure(t task) {
	if j := c.jobs[t]; !j.isRunning && j.failures == 0 {
		c.schedule(t, 0)
	}
}

func (c *controller) untilNextJob() time.Duration {
	pause := time.Hour
	for _, j := range c.jobs {
		if !j.due.IsZero() && !j.isRunning {
			pause = min(pause, time.Until(j.due))
		}
	}
	return pause
}

func (c *controller) startDueJobs(ctx context.Context) {
	for t := range taskScan {
		j := &c.jobs[t]
		if j.isRunning || j.due.IsZero() || j.due.After(time.Now()) {
			continue
		}
		j.due = time.Time{}
		c.advance(ctx, t, func() (work, error) { return c.firstStep(ctx, t) })
	}
}

func (c *controller) firstStep(ctx context.Context, t task) (work, error) {
	switch t {
	case taskWatch:
		return c.watch(ctx)
	case taskRepair:
		return c.repair(), nil
	case taskSync:
		return c.sync(), nil
	case taskEnrol:
		return c.enrol(), nil
	case taskProbe:
		return c.probe(), nil
	case taskMTU:
		return c.probeMTU(), nil
	case taskPort:
		return c.keepPort(), nil
	case taskPortHook:
		return c.runPortHook(), nil
	case taskConnections:
		return c.checkConnections(), nil
	default:
		return c.serveStatus(), nil
	}
}

// advance takes a job's next step, and starts the work that this returns.
func (c *controller) advance(ctx context.Context, t task, next step) {
	do, err := next()
	c.jobs[t].isRunning = do != nil
	if do == nil {
		c.conclude(t, err)
		return
	}
	r := reply{task: t}
	if t.belongsToPath() {
		r.path = c.tunnel.path
		ctx = r.path.ctx
	}
	c.agent.pools[t].start(func() {
		r.next = perform(ctx, do)
		c.replies <- r
	})
}

func perform(ctx context.Context, do work) step {
	if err := ctx.Err(); err != nil {
		return finish(err)
	}
	ctx, cancel := context.WithTimeout(ctx, workTimeout)
	defer cancel()
	return do(ctx)
}

func (c *controller) handleReply(ctx context.Context, r reply) {
	c.jobs[r.task].isRunning = false
	isStale := r.path != nil && r.path.ctx.Err() != nil
	if !isStale && ctx.Err() == nil {
		c.advance(ctx, r.task, r.next)
	}
}

// conclude ends a job, and has it retried if it has failed.
func (c *controller) conclude(t task, err error) {
	if errors.Is(err, errStale) || errors.Is(err, netns.ErrGone) {
		err = nil // The next watch finds out what has become of the attachment.
	}
	j := &c.jobs[t]
	if err == nil && j.failures == 0 {
		return
	}
	c.agent.failures.record(jobID{c.key, t}, err)
	if err == nil {
		j.failures = 0
		return
	}
	j.failures++
	longest := longestRetry
	if t == taskSync {
		longest = c.agent.Interval
	}
	c.schedule(t, retryPause(j.failures, longest))
}

// cancel forgets that a job is due, and that it has failed.
func (c *controller) cancel(t task) {
	c.jobs[t].due = time.Time{}
	c.conclude(t, nil)
}
