package agent

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file starts a secret's sync when its store tells of a change. The passes remain for a store that cannot.

const (
	// steadyAfter is how long a watch must have lasted for its end to count as a first failure.
	steadyAfter = time.Minute
	// A refusal counts once it has come so many times in a row, since an API server that is starting refuses everybody.
	lastingRefusals = 3
)

// newRewatchPauses draws each pause from zero to twice its mean, so that the nodes which a store has dropped together return apart.
func newRewatchPauses() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval: 2 * time.Second, RandomizationFactor: 1, Multiplier: 2, MaxInterval: 30 * time.Second,
	}
}

// A scope is what one watch covers.
type scope struct{ lookup, name string }

// subscriptions has a watch for each scope that a tunnel's secret is in.
type subscriptions struct {
	mu      sync.Mutex
	byScope map[scope]*subscription
	scopeOf map[state.Key]scope
	// warned holds the configurations whose missing right has been logged.
	warned sync.Map
}

type subscription struct {
	stop context.CancelFunc
	// wake says that a member is due, and is never waited for.
	wake chan struct{}

	// The rest is guarded by the mutex of all subscriptions. state is nil until the store has answered.
	members map[state.Key]*member
	state   store.State
}

// A member is an attachment's place in a subscription.
type member struct {
	ref store.Ref
	// applied is the record's version, or empty for a tunnel that is cut. appliedIsNew is set until that has been compared.
	applied      string
	appliedIsNew bool
	due          bool
	// seen is the stamp that was last found, or nil. Only compare uses it.
	seen *store.Stamp
}

// A comparison is a member's turn.
type comparison struct {
	*member
	// expected is nil unless the record has changed.
	expected *string
}

// isOutdated takes the store's stamp. A sync can apply a version that is gone again before the watch has seen
// it, so a stamp that is as it was proves nothing once the record has changed.
func (c comparison) isOutdated(stamp store.Stamp) bool {
	return c.seen != nil && *c.seen != stamp || c.expected != nil && *c.expected != stamp.Version
}

// subscribe has an attachment synced whenever its secret changes, until [Agent.unsubscribe] or the end of ctx.
func (a *Agent) subscribe(ctx context.Context, r *state.Record) {
	key, secret := r.Key, r.Applied.Secret
	applied := secret.Version
	if r.Status.Revoked {
		applied = ""
	}
	c, err := a.client(secret)
	if err != nil {
		return // Each sync says why.
	}
	watcher, ok := c.Store.(store.Watcher)
	if !ok {
		a.unsubscribe(key)
		return
	}
	all := &a.subscriptions
	all.mu.Lock()
	defer all.mu.Unlock()
	in := scope{string(c.Raw), watcher.Scope(secret.Ref)}
	if s := all.byScope[in]; s != nil && s.members[key] != nil && s.members[key].ref == secret.Ref {
		s.expect(s.members[key], applied)
		return
	}
	all.leave(key)
	if all.byScope == nil {
		all.byScope = map[scope]*subscription{}
		all.scopeOf = map[state.Key]scope{}
	}
	s := all.byScope[in]
	if s == nil {
		s = &subscription{wake: make(chan struct{}, 1), members: map[state.Key]*member{}}
		ctx, s.stop = context.WithCancel(ctx)
		all.byScope[in] = s
		go a.keepWatching(ctx, s, c, watcher)
		go a.compare(ctx, s)
	}
	s.members[key] = &member{ref: secret.Ref, applied: applied, appliedIsNew: true, due: true}
	all.scopeOf[key] = in
	s.signal()
}

func (a *Agent) unsubscribe(key state.Key) {
	a.subscriptions.mu.Lock()
	defer a.subscriptions.mu.Unlock()
	a.subscriptions.leave(key)
}

func (all *subscriptions) leave(key state.Key) {
	in, ok := all.scopeOf[key]
	if !ok {
		return
	}
	delete(all.scopeOf, key)
	s := all.byScope[in]
	delete(s.members, key)
	if len(s.members) == 0 {
		s.stop()
		delete(all.byScope, in)
	}
}

func (s *subscription) expect(m *member, applied string) {
	if m.applied == applied {
		return
	}
	m.applied = applied
	m.appliedIsNew = true
	m.due = true
	s.signal()
}

func (s *subscription) signal() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// anyRef returns that of a member, while there is one.
func (all *subscriptions) anyRef(s *subscription) (ref store.Ref) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, m := range s.members {
		return m.ref
	}
	return ref
}

// keepWatching begins the watch again whenever it ends.
func (a *Agent) keepWatching(ctx context.Context, s *subscription, c *client, watcher store.Watcher) {
	all := &a.subscriptions
	seen := func(now store.State) {
		all.mu.Lock()
		defer all.mu.Unlock()
		s.state = now
		for _, m := range s.members {
			m.due = true
		}
		s.signal()
	}
	pauses := newRewatchPauses()
	for refusals := 0; ; {
		began := time.Now()
		err := watcher.Watch(ctx, all.anyRef(s), seen)
		if ctx.Err() != nil {
			return
		}
		if time.Since(began) > steadyAfter {
			pauses.Reset()
			refusals = 0
		}
		pause := pauses.NextBackOff()
		a.metrics.watchFailures.WithLabelValues(c.StoreType).Inc()
		refusals++
		// A store that is away is reported by the passes.
		if fault.CodeOf(err) == fault.TryAgain {
			refusals = 0
		}
		if refusals >= lastingRefusals {
			a.warnOnce(c, err)
			pause += a.Interval
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (a *Agent) warnOnce(c *client, err error) {
	if _, warned := a.subscriptions.warned.LoadOrStore(string(c.Raw), true); !warned {
		a.Log.Warn("a changed secret counts only at the next pass, since the "+c.StoreType+" store cannot be watched: "+fault.Message(err),
			"interval", a.Interval)
	}
}

// compare queues a sync for each member whose stamp has changed. A stamp may take I/O, so this holds no lock for it.
func (a *Agent) compare(ctx context.Context, s *subscription) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.wake:
		}
		now, due := a.subscriptions.takeDue(s)
		for key, c := range due {
			stamp := now(c.ref)
			if c.isOutdated(stamp) {
				a.queue.Add(item{key, taskSync})
			}
			c.seen = &stamp
		}
	}
}

func (all *subscriptions) takeDue(s *subscription) (store.State, map[state.Key]comparison) {
	all.mu.Lock()
	defer all.mu.Unlock()
	due := map[state.Key]comparison{}
	for key, m := range s.members {
		if !m.due || s.state == nil {
			continue
		}
		c := comparison{member: m}
		if m.appliedIsNew {
			c.expected = new(m.applied)
		}
		m.due = false
		m.appliedIsNew = false
		due[key] = c
	}
	return s.state, due
}
