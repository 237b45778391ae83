package agent

import (
	"context"
	"sync"
)

type watcher interface {
	*storeWatcher | *gatewayWatcher
}

// shared holds one watcher for each store or gateway, for as long as some controller needs it. Its zero value is ready.
type shared[K comparable, W watcher] struct {
	mu      sync.Mutex
	entries map[K]*sharedEntry[W]
}

type sharedEntry[W watcher] struct {
	watcher W
	users   int
	stop    context.CancelFunc
}

// acquire returns the watcher for a key, which start makes if there is none. Its context ends with the last release.
func (s *shared[K, W]) acquire(ctx context.Context, key K, start func(context.Context) W) (w W, release func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.entries == nil {
		s.entries = map[K]*sharedEntry[W]{}
	}
	entry := s.entries[key]
	if entry == nil {
		ctx, stop := context.WithCancel(ctx)
		entry = &sharedEntry[W]{watcher: start(ctx), stop: stop}
		s.entries[key] = entry
	}
	entry.users++
	return entry.watcher, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		entry.users--
		if entry.users == 0 {
			entry.stop()
			delete(s.entries, key)
		}
	}
}
