// Package agent has sync, and the controller that runs it in the background, watches every tunnel and serves
// metrics. The plugin never depends on it.
//
//	a record, a link, nftables, a timer --> one queue of tasks, by attachment --> package reconcile
package agent

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// stuckAfter is how long a pass may take before the agent counts as unhealthy.
const stuckAfter = 30 * time.Minute

// Agent keeps a node's tunnels in line with their secrets, and on servers that answer.
type Agent struct {
	*Syncer
	// Interval is the mean time between passes.
	Interval time.Duration
	// Observe, if set, is told of an attachment whose tunnel may have changed.
	Observe func(state.Key)
	// Collect removes abandoned namespaces before each pass, and RestoreNode puts back the node's rules for those that last.
	Collect, RestoreNode func(context.Context) []Outcome
	// RunPortHook is called while an attachment has a forwarded port, and again after a failure.
	RunPortHook func(context.Context, state.Key) error
	// Serves, if set, picks this agent's attachments. Without root, each user namespace has an agent of its own.
	Serves func(state.Key) bool

	announcement  state.Announcement
	subscriptions subscriptions
	reserved      reconcile.Reservations
	// cannotRest is set once the kernel has refused to tell of packets.
	cannotRest atomic.Bool

	queue    *queue
	folders  *folders
	notifier *netns.Notifier
	metrics  *metrics
	// mtuProbes bounds those that run at once.
	mtuProbes *semaphore.Weighted
	// passBegan is in Unix seconds, and zero between passes.
	passBegan atomic.Int64
	// passes counts them. Only the pass uses it.
	passes int

	// monitors has a *monitor for the key of each attachment with a tunnel, and awaited a channel
	// for the outcome of each sync that a pass has asked for.
	monitors keyed[*monitor]
	awaited  keyed[chan<- Outcome]
	// gateways has a *gateway for each endpoint at which a tunnel has enrolled again.
	gateways sync.Map
}

// keyed is a map that tasks can share.
type keyed[V any] struct {
	mu     sync.Mutex
	values map[state.Key]V
}

func (k *keyed[V]) get(key state.Key) V {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.values[key]
}

func (k *keyed[V]) all() []V {
	k.mu.Lock()
	defer k.mu.Unlock()
	return slices.Collect(maps.Values(k.values))
}

func (k *keyed[V]) put(key state.Key, value V) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.values == nil {
		k.values = map[state.Key]V{}
	}
	k.values[key] = value
}

func (k *keyed[V]) take(key state.Key) V {
	k.mu.Lock()
	defer k.mu.Unlock()
	value := k.values[key]
	delete(k.values, key)
	return value
}

// Run works until ctx ends. It then finishes the changes that are under way, and leaves every
// tunnel as it is. listener may be nil.
func (a *Agent) Run(ctx context.Context, listener net.Listener) (err error) {
	a.announcement, err = a.Dir.AnnounceAgent()
	if err != nil {
		return err
	}
	defer a.announcement.Close()
	defer a.Close(ctx)
	a.notifier, err = netns.NewNotifier()
	if err != nil {
		return err
	}
	defer a.notifier.Close()
	a.queue = newQueue(a.Interval)
	a.queue.do = a.do
	a.queue.failed = a.failed
	a.folders, err = watchFolders(a.Dir, a.queue)
	if err != nil {
		return err
	}
	defer a.folders.close()
	if netns.OwnsNode() {
		stopNotices, err := a.notifier.SubscribeNode(func() { a.queue.AddAfter(item{task: taskNode}, nodeSettleTime) })
		if err != nil {
			return err
		}
		defer stopNotices()
	}
	a.queue.Add(item{task: taskNode})
	a.metrics = newMetrics(a.Dir, a.queue)
	a.Fetched = a.metrics.fetched
	a.mtuProbes = semaphore.NewWeighted(parallelMTUProbes)
	return a.serve(ctx, listener)
}

func (a *Agent) serve(ctx context.Context, listener net.Listener) error {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(a.metrics.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /healthz", a.serveHealth)
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}

	group, ctx := errgroup.WithContext(ctx)
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if listener != nil {
		group.Go(func() error { return server.Serve(listener) })
	}
	var work sync.WaitGroup
	work.Go(func() { a.repeatPasses(ctx) })
	work.Go(func() { a.queue.run(ctx, a.Concurrency) })
	work.Wait()
	if err := group.Wait(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// do runs one item of the queue.
func (a *Agent) do(ctx context.Context, it item) (again time.Duration, err error) {
	if it.key != (state.Key{}) && !a.serves(it.key) {
		return 0, nil
	}
	switch it.task {
	case taskScan:
		return a.folders.scan()
	case taskNode:
		return 0, a.restoreNode(ctx)
	case taskWatch:
		return a.watch(ctx, it.key)
	case taskRepair:
		return 0, a.repair(ctx, it.key)
	case taskSync:
		return 0, a.sync(ctx, it.key)
	case taskMTU:
		return 0, a.probeMTU(ctx, it.key)
	case taskEnrol:
		return a.enrol(ctx, it.key)
	case taskTell:
		return 0, a.RunPortHook(ctx, it.key)
	default:
		return a.keepPort(ctx, it.key)
	}
}

func (a *Agent) serves(key state.Key) bool { return a.Serves == nil || a.Serves(key) }

func (a *Agent) failed(it item, err error, isNew bool) {
	a.metrics.failures.WithLabelValues(string(it.task)).Inc()
	if isNew {
		a.Log.Warn(fault.Message(err), "attachment", it.key.String(), "task", it.task)
	}
}

func (a *Agent) observe(key state.Key) {
	if a.Observe != nil {
		a.Observe(key)
	}
}

func (a *Agent) logChanges(key state.Key, changed []string) {
	if len(changed) > 0 {
		a.Log.Info("changed", "attachment", key.String(), "parts", changed)
	}
}

func (a *Agent) serveHealth(w http.ResponseWriter, _ *http.Request) {
	if problem := a.problem(); problem != "" {
		http.Error(w, problem, http.StatusServiceUnavailable)
		return
	}
	_, _ = io.WriteString(w, "ok\n")
}

// problem is about the agent. A store that is down is no reason to restart it.
func (a *Agent) problem() string {
	if _, err := a.Dir.Networks(); err != nil {
		return "the state folder cannot be read"
	}
	began := a.passBegan.Load()
	if began != 0 && time.Since(time.Unix(began, 0)) > stuckAfter {
		return "a sync is stuck"
	}
	for it, err := range a.queue.failing() {
		if it.task == taskScan || errors.Is(err, errUnwatched) {
			return "a tunnel is not watched; the agent's log says why, and it tries again"
		}
	}
	return ""
}
