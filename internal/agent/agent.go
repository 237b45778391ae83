// Package agent runs sync in the background and serves metrics. The plugin never depends on it.
package agent

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	watchInterval = time.Second
	// stuckAfter is how long a pass may take before the agent counts as unhealthy.
	stuckAfter = 30 * time.Minute
)

// Agent keeps a node's tunnels in line with their secrets.
type Agent struct {
	Syncer
	// Interval is the mean time between passes.
	Interval time.Duration

	metrics *metrics
	// passBegan is in Unix seconds, and zero between passes.
	passBegan atomic.Int64
}

// Run works until ctx ends. It then finishes the changes that are under way, and leaves every
// tunnel as it is.
func (a *Agent) Run(ctx context.Context, listener net.Listener) error {
	a.metrics = newMetrics(a.Dir)
	a.Fetched = a.metrics.fetched
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(a.metrics.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /healthz", a.health)
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}

	group, ctx := errgroup.WithContext(ctx)
	context.AfterFunc(ctx, func() { _ = server.Close() })
	group.Go(func() error { return server.Serve(listener) })
	group.Go(func() error { a.repeat(ctx); return nil })
	group.Go(func() error { a.watchWorkers(ctx); return nil })
	if err := group.Wait(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// health is about the agent. A store that is down is no reason to restart it.
func (a *Agent) health(w http.ResponseWriter, _ *http.Request) {
	if _, err := a.Dir.All(); err != nil {
		http.Error(w, "the state folder cannot be read", http.StatusServiceUnavailable)
	} else if began := a.passBegan.Load(); began != 0 && time.Since(time.Unix(began, 0)) > stuckAfter {
		http.Error(w, "a sync is stuck", http.StatusServiceUnavailable)
	} else {
		_, _ = io.WriteString(w, "ok\n")
	}
}

// repeat spreads the first pass over a whole interval, because a fleet is restarted in step.
func (a *Agent) repeat(ctx context.Context) {
	for wait := rand.N(a.Interval); sleep(ctx, wait); wait = a.Interval/2 + rand.N(a.Interval) {
		a.passBegan.Store(time.Now().Unix())
		keys, err := a.Dir.All()
		if err != nil {
			a.Log.Error("cannot list the attachments", "error", err)
		}
		a.metrics.passed(a.sync(ctx, keys))
		a.passBegan.Store(0)
	}
}

// watchWorkers revives a dead worker at once, and ever more slowly one that stays dead.
func (a *Agent) watchWorkers(ctx context.Context) {
	type retry struct {
		at    time.Time
		pause time.Duration
	}
	retries := map[state.Key]retry{}
	for sleep(ctx, watchInterval) {
		keys, _ := a.Dir.All() // Each pass reports it.
		var due []state.Key
		stillDead := map[state.Key]retry{}
		for _, key := range keys {
			if !(worker.Worker{Dir: a.Dir.Path(key)}).Died() {
				continue
			}
			r := retries[key]
			if time.Now().After(r.at) {
				r.pause = min(max(2*r.pause, watchInterval), a.Interval)
				r.at, due = time.Now().Add(r.pause), append(due, key)
			}
			stillDead[key] = r
		}
		retries = stillDead
		a.sync(ctx, due)
	}
}

func (a *Agent) sync(ctx context.Context, keys []state.Key) (problems int) {
	for _, outcome := range a.Sync(ctx, keys) {
		if len(outcome.Changed) > 0 {
			a.Log.Info("changed", "attachment", outcome.String(), "parts", outcome.Changed)
		}
		if outcome.Problem != "" && ctx.Err() == nil {
			a.Log.Warn(outcome.Problem, "attachment", outcome.String())
			problems++
		}
	}
	return problems
}

func sleep(ctx context.Context, d time.Duration) (goOn bool) {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
