// Package agent runs sync in the background, watches every tunnel, and serves metrics.
// The plugin never depends on it.
package agent

import (
	"context"
	"errors"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	watchInterval = time.Second
	// stuckAfter is how long a pass may take before the agent counts as unhealthy.
	stuckAfter = 30 * time.Minute
)

// Agent keeps a node's tunnels in line with their secrets, and on servers that answer.
type Agent struct {
	Syncer
	// Interval is the mean time between passes.
	Interval time.Duration
	// Observe, if set, is told of an attachment whose tunnel may have changed.
	Observe func(state.Key)
	// Collect removes abandoned namespaces before each pass.
	Collect func(context.Context) []Outcome

	metrics *metrics
	// repairs bounds the syncs of single tunnels, and mtuProbes those probes, that run at once.
	repairs, mtuProbes *semaphore.Weighted
	// passBegan is in Unix seconds, and zero between passes.
	passBegan atomic.Int64
}

// Run works until ctx ends. It then finishes the changes that are under way, and leaves every
// tunnel as it is.
func (a *Agent) Run(ctx context.Context, listener net.Listener) error {
	announcement, err := a.Dir.AnnounceAgent()
	if err != nil {
		return err
	}
	defer announcement.Close()
	a.metrics, a.repairs, a.mtuProbes = newMetrics(a.Dir), semaphore.NewWeighted(int64(a.Concurrency)), semaphore.NewWeighted(parallelMTUProbes)
	a.Fetched = a.metrics.fetched
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(a.metrics.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /healthz", a.health)
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}

	group, ctx := errgroup.WithContext(ctx)
	context.AfterFunc(ctx, func() { _ = server.Close() })
	group.Go(func() error { return server.Serve(listener) })
	group.Go(func() error { a.repeat(ctx); return nil })
	group.Go(func() error { a.supervise(ctx); return nil })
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
	for wait := rand.N(a.Interval); reconcile.Sleep(ctx, wait); wait = a.Interval/2 + rand.N(a.Interval) {
		a.passBegan.Store(time.Now().Unix())
		a.report(ctx, a.Collect(ctx))
		keys, err := a.Dir.All()
		if err != nil {
			a.Log.Error("cannot list the attachments", "error", err)
		}
		a.metrics.passed(a.sync(ctx, MoveNever, keys...))
		a.passBegan.Store(0)
	}
}

// supervise keeps a monitor running for each attachment.
func (a *Agent) supervise(ctx context.Context) {
	var all sync.WaitGroup
	defer all.Wait()
	running := map[state.Key]context.CancelFunc{}
	// A change can fall into the same tick of the file system's clock as the last, so each stamp is listed twice.
	var listed [2]int64
	for goOn := true; goOn; goOn = reconcile.Sleep(ctx, untilTick(watchInterval)) {
		stamp := a.Dir.ListStamp()
		if listed == [2]int64{stamp, stamp} {
			continue
		}
		keys, err := a.Dir.All()
		if err != nil {
			continue // Each pass reports it.
		}
		listed = [2]int64{listed[1], stamp}
		gone := maps.Clone(running)
		for _, key := range keys {
			if delete(gone, key); running[key] == nil {
				ctx, stop := context.WithCancel(ctx)
				running[key] = stop
				all.Go(func() { (&monitor{Agent: a, key: key, log: a.Log.With("attachment", key.String())}).run(ctx) })
			}
		}
		for key, stop := range gone {
			stop()
			delete(running, key)
		}
	}
}

// untilTick puts every monitor on one beat, so that an idle agent wakes once for all of them.
func untilTick(interval time.Duration) time.Duration {
	return interval - time.Since(started)%interval
}

var started = time.Now()

func (a *Agent) sync(ctx context.Context, moves MovePolicy, keys ...state.Key) (problems int) {
	s := a.Syncer
	s.Moves = moves
	return a.report(ctx, s.Sync(ctx, keys))
}

func (a *Agent) report(ctx context.Context, outcomes []Outcome) (problems int) {
	for _, outcome := range outcomes {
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
