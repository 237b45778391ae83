package agent

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// events is what has happened to an attachment since its controller last read its inbox. Repeats of an event count as one.
type events struct {
	recordChanged, namespaceChanged bool
	// hubChanged is for a member, whose hub has a new record or verdict.
	hubChanged bool
	// packetPassed ends the idle time of a tunnel.
	packetPassed bool
	// needsRepair and needsSync ask for those tasks.
	needsRepair, needsSync bool
	// secret is what the store's watcher has last seen of the attachment's secret, or nil.
	secret *store.Stamp
	// takeovers names the gateways at which another replica answers, and revisions those that have another configuration.
	takeovers, revisions []wgconf.Endpoint
	// isDisrupted is for a member, whose hub has had that disruption.
	isDisrupted bool
	disruption  disruption
	// resync, unless it is nil, waits for the outcome of a sync. It has room for that.
	resync chan<- Outcome
}

// An inbox is the only way into a controller. Posting to it never waits.
type inbox struct {
	ready signal
	// probePassed is the one thing that goes the other way: the controller publishes it for the status ports.
	probePassed atomic.Bool

	mu     sync.Mutex
	events *events
	// left is when the controller has stopped waiting for events, and zero while it waits.
	left time.Time
}

func (in *inbox) post(add func(*events)) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.events == nil {
		in.events = new(events)
	}
	add(in.events)
	in.ready.raise()
}

// take empties the inbox. It returns nil if that was empty.
func (in *inbox) take() *events {
	in.mu.Lock()
	defer in.mu.Unlock()
	taken := in.events
	in.events = nil
	return taken
}

func (in *inbox) isEmpty() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.events == nil
}

// setLeft takes the time at which the controller turns to other things, and zero when it returns.
func (in *inbox) setLeft(at time.Time) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.left = at
}

func (in *inbox) isUnattendedFor(limit time.Duration) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return !in.left.IsZero() && time.Since(in.left) > limit
}

// A signal wakes one goroutine. Raising it never waits.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// await returns when the signal is raised or the pause is over. It returns false once ctx has ended.
func (s signal) await(ctx context.Context, pause time.Duration) bool {
	select {
	case <-s:
	case <-time.After(pause):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// sleep returns false once ctx has ended.
func sleep(ctx context.Context, pause time.Duration) bool { return signal(nil).await(ctx, pause) }
