package agent

import (
	"context"
	"maps"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/client-go/util/workqueue"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	firstRetry = time.Second
	// longestRetry bounds the pause between the tries of a task that asks no store.
	longestRetry = 30 * time.Second
	// patience is how long an item counts against the concurrency. One that takes longer is waiting for something.
	patience = 20 * time.Millisecond
	// pace spreads out what is due for all attachments at once, so that it never stands in the queue before a failover.
	pace = 10 * time.Millisecond
	// So many items need not wait for their pace.
	burst = 16
)

// A task is one kind of work on an attachment.
type task string

// The tasks, as the metrics name them.
const (
	// taskScan has no attachment: it finds them.
	taskScan task = "scan"
	// taskNode has none either: it finds those whose rules the node has lost.
	taskNode   task = "node"
	taskWatch  task = "watch"
	taskRepair task = "repair"
	taskSync   task = "sync"
	taskMTU    task = "mtu"
	taskPort   task = "port"
	taskEnrol  task = "enrol"
	taskTell   task = "tell"
)

// An item is a task for one attachment. The queue never runs one twice at once. An attachment's
// different tasks do overlap, so that a slow store does not hold up its failover; its lock orders their changes.
type item struct {
	key  state.Key
	task task
}

// A queue runs items, and repeats those that fail with a growing pause.
type queue struct {
	workqueue.TypedDelayingInterface[item]
	retries workqueue.TypedRateLimiter[item]
	paced   *rate.Limiter
	// do returns when the item is to run again, or zero.
	do func(context.Context, item) (again time.Duration, err error)
	// failed hears of each failure, and whether it differs from the item's last.
	failed func(it item, err error, isNew bool)

	mu sync.Mutex
	// failures has the last error of each item that is being retried.
	failures map[item]error
}

// newQueue retries a sync at least once in the interval.
func newQueue(interval time.Duration) *queue {
	return &queue{
		TypedDelayingInterface: workqueue.NewTypedDelayingQueue[item](),
		retries:                workqueue.NewTypedItemExponentialFailureRateLimiter[item](firstRetry, max(interval, firstRetry)),
		paced:                  rate.NewLimiter(rate.Every(pace), burst),
		failures:               map[item]error{},
	}
}

// addPaced is for an item that many attachments get at once.
func (q *queue) addPaced(it item) { q.AddAfter(it, q.paced.Reserve().Delay()) }

// run returns once ctx has ended, and then the items that were under way.
func (q *queue) run(ctx context.Context, concurrency int) {
	context.AfterFunc(ctx, q.ShutDown)
	var running sync.WaitGroup
	defer running.Wait()
	slots := make(chan struct{}, concurrency)
	for {
		it, _ := q.Get()
		if ctx.Err() != nil {
			return
		}
		slots <- struct{}{}
		running.Go(func() {
			free := sync.OnceFunc(func() { <-slots })
			defer free()
			timer := time.AfterFunc(patience, free)
			defer timer.Stop()
			q.process(ctx, it)
		})
	}
}

func (q *queue) process(ctx context.Context, it item) {
	defer q.Done(it)
	again, err := q.do(ctx, it)
	if ctx.Err() != nil {
		return
	}
	before := q.setFailure(it, err)
	if err == nil {
		q.retries.Forget(it)
	} else {
		q.failed(it, err, fault.Message(err) != fault.Message(before))
		again = q.retryPause(it, again)
	}
	if again > 0 {
		q.AddAfter(it, again)
	}
}

// retryPause is no longer than what the item has asked for.
func (q *queue) retryPause(it item, asked time.Duration) time.Duration {
	pause := q.retries.When(it)
	if it.task != taskSync {
		pause = min(pause, longestRetry)
	}
	if asked > 0 {
		return min(pause, asked)
	}
	return pause
}

// setFailure takes nil for a success, and returns the failure before.
func (q *queue) setFailure(it item, err error) (before error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	before = q.failures[it]
	if err == nil {
		delete(q.failures, it)
	} else {
		q.failures[it] = err
	}
	return before
}

func (q *queue) isFailing(it item) bool { return q.retries.NumRequeues(it) > 0 }

func (q *queue) failing() map[item]error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return maps.Clone(q.failures)
}
