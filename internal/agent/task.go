package agent

import (
	"context"
	"time"
)

// A backoff spaces out the tries of something that keeps failing.
type backoff struct {
	next  time.Time
	pause time.Duration
}

// due reports whether it is time for another try, and counts it.
func (b *backoff) due(longest time.Duration) bool {
	if time.Now().Before(b.next) {
		return false
	}
	b.pause = min(max(2*b.pause, time.Second), longest)
	b.next = time.Now().Add(b.pause)
	return true
}

// A task is work on one tunnel that runs beside its monitor.
type task struct {
	cancel context.CancelFunc
	done   chan struct{}
	retry  backoff
}

func (t *task) start(ctx context.Context, work func(context.Context)) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan struct{})
	t.cancel, t.done = cancel, done
	go func() {
		defer close(done)
		defer cancel()
		work(ctx)
	}()
}

// stop ends the work, and lets the next begin at once.
func (t *task) stop() {
	if t.cancel != nil {
		t.cancel()
		<-t.done
	}
	*t = task{}
}

func (t *task) isRunning() bool {
	select {
	case <-t.done:
		return false
	default:
		return t.done != nil
	}
}
