// Package agent has sync, and the daemon that runs it in the background, watches every tunnel and serves
// metrics. The plugin never depends on it.
//
//	records, namespaces, stores, gateways ── events ──► one controller for each attachment ── work ──► package reconcile
//
// A controller is one goroutine, and no other goroutine reads or writes its state. See controller.go.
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
	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

const (
	// The agent counts as unhealthy when a resync takes longer than resyncStuckAfter, or a controller has
	// taken no event for controllerStuckAfter.
	resyncStuckAfter, controllerStuckAfter = 30 * time.Minute, time.Minute
	// parallelEnrolments is well within what a gateway takes from one address.
	parallelEnrolments, parallelMTUProbes = 16, 32
)

// Agent keeps a node's tunnels in line with their secrets, and on servers that answer.
type Agent struct {
	*Syncer
	// Interval is the mean time between resyncs.
	Interval time.Duration
	// Observe, if set, is called for an attachment whose tunnel may have changed.
	Observe func(state.Key)
	// Collect removes abandoned namespaces before each resync. RestoreNode puts back the node's rules for the others.
	Collect, RestoreNode func(context.Context) []Outcome
	// RunPortHook is called while an attachment has a forwarded port, and again after a failure.
	RunPortHook func(context.Context, state.Key) error
	// Serves, if set, picks this agent's attachments. Without root, each user namespace has an agent of its own.
	Serves func(state.Key) bool

	started      time.Time
	announcement state.Announcement
	// openNamespace begins to watch a record's namespace, and posts what happens there to the inbox.
	openNamespace func(*state.Record, *inbox) (namespace, error)
	metrics       *metrics
	failures      *failures
	// pools bounds how many attachments work on a task at once. The watch task has none, so a failover never queues.
	pools map[task]*pool
	// enrolments does the same for the enrol task, which counts only once the gateway answers.
	enrolments *semaphore.Weighted
	// firstRepairs spreads out the repairs that follow the agent's start.
	firstRepairs *rate.Limiter
	nodeChanged  signal
	// resyncBegan is in Unix seconds, and zero between resyncs.
	resyncBegan atomic.Int64

	storeWatchers   shared[scope, *storeWatcher]
	gatewayWatchers shared[wgconf.Endpoint, *gatewayWatcher]
	// warned holds the warnings that are logged only once.
	warned sync.Map

	mu      sync.Mutex
	inboxes map[state.Key]*inbox
	// controllers counts those that run.
	controllers sync.WaitGroup
}

// Run works until ctx ends. It then finishes the changes that are under way, and leaves every
// tunnel as it is. listener may be nil.
func (a *Agent) Run(ctx context.Context, listener net.Listener) error {
	if err := a.begin(); err != nil {
		return err
	}
	defer a.announcement.Close()
	defer a.Close(ctx)
	notifier, err := netns.NewNotifier()
	if err != nil {
		return err
	}
	defer notifier.Close()
	a.openNamespace = func(r *state.Record, in *inbox) (namespace, error) {
		return openKernelNamespace(a.Dir, notifier, r, in)
	}
	if netns.OwnsNode() {
		unsubscribe, err := notifier.SubscribeNode(a.nodeChanged.raise)
		if err != nil {
			return err
		}
		defer unsubscribe()
	}
	folders, err := a.watchFolders()
	if err != nil {
		return err
	}
	defer folders.close()
	defer a.controllers.Wait()
	return a.serve(ctx, listener, folders.listen, folders.keepScanning, a.keepNode, a.keepResyncing)
}

// begin prepares all that the controllers share.
func (a *Agent) begin() (err error) {
	a.started = time.Now()
	a.failures = &failures{dir: a.Dir, log: a.Log, byJob: map[jobID]error{}}
	a.metrics = newMetrics(a.Dir, a.failures)
	a.failures.count = a.metrics.failures
	a.Fetched = a.metrics.fetched
	a.pools = map[task]*pool{taskSync: {free: a.Concurrency}, taskRepair: {free: a.Concurrency}, taskMTU: {free: parallelMTUProbes}}
	a.enrolments = semaphore.NewWeighted(parallelEnrolments)
	a.firstRepairs = rate.NewLimiter(rate.Every(pace), batchSize)
	a.nodeChanged = newSignal()
	a.inboxes = map[state.Key]*inbox{}
	a.announcement, err = a.Dir.AnnounceAgent()
	return err
}

// serve runs the loops until ctx ends, or the listener fails.
func (a *Agent) serve(ctx context.Context, listener net.Listener, loops ...func(context.Context)) error {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(a.metrics.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /healthz", a.serveHealth)
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}

	group, ctx := errgroup.WithContext(ctx)
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if listener != nil {
		group.Go(func() error { return server.Serve(listener) })
	}
	var running sync.WaitGroup
	for _, loop := range loops {
		running.Go(func() { loop(ctx) })
	}
	running.Wait()
	if err := group.Wait(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// post gives an event to an attachment's controller, and starts one if there is none. That runs until ctx ends.
func (a *Agent) post(ctx context.Context, key state.Key, add func(*events)) {
	if !a.serves(key) {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.inboxes[key] == nil {
		c := newController(a, key)
		a.inboxes[key] = c.inbox
		a.controllers.Go(func() { c.run(ctx) })
	}
	a.inboxes[key].post(add)
}

// forget removes a controller's inbox, unless an event waits there.
func (a *Agent) forget(key state.Key) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.inboxes[key].isEmpty() {
		return false
	}
	delete(a.inboxes, key)
	return true
}

// inboxOf returns nil for an attachment without a controller.
func (a *Agent) inboxOf(key state.Key) *inbox {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.inboxes[key]
}

func (a *Agent) allInboxes() []*inbox {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Collect(maps.Values(a.inboxes))
}

func (a *Agent) serves(key state.Key) bool { return a.Serves == nil || a.Serves(key) }

func (a *Agent) observe(key state.Key) {
	if key.IsHub() {
		a.tellMembers(key, func(e *events) { e.hubChanged = true })
	}
	if a.Observe != nil {
		a.Observe(key)
	}
}

func (a *Agent) logChanges(key state.Key, changed []string) {
	if len(changed) > 0 {
		a.Log.Info("changed", "attachment", a.Dir.Label(key), "parts", changed)
	}
}

// warnOnce logs the first warning on a subject.
func (a *Agent) warnOnce(subject, warning string) {
	if _, warned := a.warned.LoadOrStore(subject, true); !warned {
		a.Log.Warn(warning)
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
	began := a.resyncBegan.Load()
	if began != 0 && time.Since(time.Unix(began, 0)) > resyncStuckAfter {
		return "a sync is stuck"
	}
	for _, in := range a.allInboxes() {
		if in.isUnattendedFor(controllerStuckAfter) {
			return "the controller of a tunnel has stopped taking events"
		}
	}
	for id, err := range a.failures.all() {
		if id.task == taskScan || errors.Is(err, errUnwatched) {
			return "a tunnel is not watched; the agent's log says why, and it tries again"
		}
	}
	return ""
}
