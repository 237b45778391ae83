package agent

import (
	"context"
	"errors"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sync/semaphore"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A secret is deleted only if it stays away: editors save by renaming, and some tools delete
// before they create. The pauses between the tries double, and add up to 1.3 s.
const firstDeletedPause, deletedTries = 20 * time.Millisecond, 7

// A client is one store's configuration, with its connections and its login.
type client struct {
	resolve.Lookup
	// requests bounds those under way. It serves them in the order of their arrival.
	requests *semaphore.Weighted
	// fetched, unless it is nil, hears of every request.
	fetched func(storeType string, took time.Duration, err error)

	outages *outages
	// used is guarded by the mutex of the [Syncer].
	used time.Time
}

// client returns the one for a record's configuration, which lasts until [Syncer.Close].
func (s *Syncer) client(secret *state.Secret) (*client, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.clients[string(secret.Lookup)]
	if c == nil {
		lookup, err := resolve.ParseLookup(secret.Lookup)
		if err != nil {
			return nil, err
		}
		c = &client{Lookup: lookup, requests: semaphore.NewWeighted(int64(s.Concurrency)), outages: &s.outages, fetched: s.Fetched}
		if s.clients == nil {
			s.clients = map[string]*client{}
		}
		s.clients[string(secret.Lookup)] = c
	}
	c.used = time.Now()
	return c, nil
}

// Close gives up the logins.
func (s *Syncer) Close(ctx context.Context) { s.closeUnusedSince(ctx, time.Now()) }

func (s *Syncer) closeUnusedSince(ctx context.Context, since time.Time) {
	var unused []*client
	s.mu.Lock()
	for config, c := range s.clients {
		if c.used.Before(since) {
			unused = append(unused, c)
			delete(s.clients, config)
		}
	}
	s.mu.Unlock()
	for _, c := range unused {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.Timeout)
		c.Store.Close(ctx)
		cancel()
	}
}

// A reading is what a store has returned for a secret.
type reading struct {
	secret *state.Secret
	item   store.Item
	// isLost is set beside an error that must cut the tunnel.
	isLost bool
}

// fetch asks again while a secret seems to have been deleted, unless its tunnel has been revoked already.
func (c *client) fetch(ctx context.Context, secret *state.Secret, isRevoked bool) (_ reading, err error) {
	var item store.Item
	tries := uint(deletedTries)
	if isRevoked {
		tries = 1
	}
	pauses := &backoff.ExponentialBackOff{InitialInterval: firstDeletedPause, Multiplier: 2, MaxInterval: time.Second}
	_, stillGone := backoff.Retry(ctx, func() (struct{}, error) {
		item, err = c.ask(ctx, c.Store.Fetch, secret.Ref)
		if store.IsDeleted(err, secret.Folder) {
			return struct{}{}, err
		}
		return struct{}{}, nil
	}, backoff.WithBackOff(pauses), backoff.WithMaxTries(tries))
	return reading{secret.Of(item), item, errors.Is(stillGone, store.ErrGone)}, err
}

// isUnchanged is false too where the store does not say.
func (c *client) isUnchanged(ctx context.Context, applied *state.Secret) bool {
	request := c.Store.Fetch
	if s, ok := c.Store.(store.Describer); ok {
		request = s.Describe
	}
	item, err := c.ask(ctx, request, applied.Ref)
	return err == nil && item.Version == applied.Version && item.Mark == applied.Mark
}

// A request is one of a store's methods.
type request func(context.Context, store.Ref) (store.Item, error)

func (c *client) ask(ctx context.Context, request request, ref store.Ref) (store.Item, error) {
	if err := c.requests.Acquire(ctx, 1); err != nil {
		return store.Item{}, fault.New(fault.TryAgain, "not fetched, since the %s store is busy with other requests", c.StoreType)
	}
	defer c.requests.Release(1)
	start := time.Now()
	// Without the breaker, a hung store would cost a whole timeout for each of its attachments.
	item, err := remote.WithBreaker(ctx, c.outages, string(c.Raw), func(ctx context.Context) (store.Item, error) {
		ctx, cancel := context.WithTimeout(ctx, c.Timeout)
		defer cancel()
		return request(ctx, ref)
	})
	if c.fetched != nil {
		c.fetched(c.StoreType, time.Since(start), err)
	}
	return item, err
}
