package agent

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file is the watcher of a store. It sends each controller the stamp of its secret whenever the store has changed.
// The resyncs remain for a store that cannot be watched.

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

// A scope is the set of secrets that one watch covers.
type scope struct{ lookup, name string }

// A subscription is a controller's side of a watcher. Its zero value is one to none.
type subscription struct {
	watcher *storeWatcher
	leave   func()
	// applied is the record's version of the secret, or empty if that is revoked. isNew lasts until a stamp has been compared with it.
	applied string
	isNew   bool
	// seen is the last stamp, or nil.
	seen *store.Stamp
}

// subscribe has the attachment synced whenever the record's secret changes.
func (c *controller) subscribe(ctx context.Context, r *state.Record) {
	s, secret := &c.tunnel.secret, r.Applied.Secret
	client, err := c.agent.client(secret)
	if err != nil {
		return // Each sync says why.
	}
	watched, canWatch := client.Store.(store.Watcher)
	if !canWatch {
		s.end()
		return
	}
	w, release := c.agent.storeWatchers.acquire(ctx, scope{string(client.Raw), watched.Scope(secret.Ref)},
		func(ctx context.Context) *storeWatcher {
			return c.agent.startStoreWatcher(ctx, client, watched, secret.Ref)
		})
	applied := secret.Version
	if r.Status.Revoked {
		applied = ""
	}
	if w == s.watcher {
		release() // The subscription has the watcher already.
	} else {
		s.end()
		*s = subscription{watcher: w, isNew: true, leave: func() {
			release()
			w.remove(c.inbox)
		}}
	}
	s.isNew = s.isNew || s.applied != applied
	s.applied = applied
	w.add(c.inbox, secret.Ref, s.isNew)
}

func (s *subscription) end() {
	if s.leave != nil {
		s.leave()
	}
	*s = subscription{}
}

// hasChanged takes a stamp from the watcher. A sync can apply a version that is gone again before the watcher has seen it,
// so after a change of the record the stamp is compared with that too.
func (s *subscription) hasChanged(stamp store.Stamp) bool {
	differsFromLast := s.seen != nil && *s.seen != stamp
	differsFromRecord := s.isNew && s.applied != stamp.Version
	s.seen = &stamp
	s.isNew = false
	return differsFromLast || differsFromRecord
}

type storeWatcher struct {
	hasDue signal

	mu sync.Mutex
	// members has each subscriber's secret, and due those that are to get their stamp.
	members, due map[*inbox]store.Ref
	// state is nil until the store has answered.
	state store.State
}

func (a *Agent) startStoreWatcher(ctx context.Context, c *client, watched store.Watcher, first store.Ref) *storeWatcher {
	w := &storeWatcher{hasDue: newSignal(), members: map[*inbox]store.Ref{}, due: map[*inbox]store.Ref{}}
	go a.keepWatching(ctx, c, func() error { return watched.Watch(ctx, w.anyRef(first), w.setState) })
	go w.sendStamps(ctx)
	return w
}

// add sends a member its stamp if it asks for that, or if its secret is another than before.
func (w *storeWatcher) add(in *inbox, ref store.Ref, wantsStamp bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if wantsStamp || w.members[in] != ref {
		w.due[in] = ref
		w.hasDue.raise()
	}
	w.members[in] = ref
}

func (w *storeWatcher) remove(in *inbox) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.members, in)
	delete(w.due, in)
}

// anyRef returns the secret of some member, or else fallback.
func (w *storeWatcher) anyRef(fallback store.Ref) store.Ref {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, ref := range w.members {
		return ref
	}
	return fallback
}

func (w *storeWatcher) setState(now store.State) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.state = now
	w.due = maps.Clone(w.members)
	w.hasDue.raise()
}

func (w *storeWatcher) takeDue() (now store.State, due map[*inbox]store.Ref) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.state != nil {
		due = w.due
		w.due = map[*inbox]store.Ref{}
	}
	return w.state, due
}

// sendStamps holds no lock while it makes a stamp, since that may take I/O.
func (w *storeWatcher) sendStamps(ctx context.Context) {
	for w.hasDue.await(ctx, time.Hour) {
		stampOf, due := w.takeDue()
		for in, ref := range due {
			stamp := stampOf(ref)
			in.post(func(e *events) { e.secret = &stamp })
		}
	}
}

// keepWatching begins the watch again whenever it ends.
func (a *Agent) keepWatching(ctx context.Context, c *client, watch func() error) {
	pauses := newRewatchPauses()
	for refusals := 0; ctx.Err() == nil; {
		began := time.Now()
		err := watch()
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
		// A store that is away is reported by the resyncs.
		if fault.CodeOf(err) == fault.TryAgain {
			refusals = 0
		}
		if refusals >= lastingRefusals {
			a.warnOnce(string(c.Raw),
				"a changed secret counts only at the next resync, since the "+c.StoreType+" store cannot be watched: "+fault.Message(err))
			pause += a.Interval
		}
		sleep(ctx, pause)
	}
}
