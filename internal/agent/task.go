package agent

import (
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A task is one kind of job. A controller never runs two jobs of one task at once.
type task int

const (
	taskWatch task = iota
	taskRepair
	taskSync
	// These belong to a path. They are cancelled when the tunnel leaves it, and their late replies are dropped.
	taskEnrol
	taskProbe
	taskMTU
	taskPort
	taskPortHook
	taskStatus
	taskConnections
	// These belong to the node, and not to a controller.
	taskScan
	taskNode
)

// String returns the task's name in the log and the metrics.
func (t task) String() string {
	return [...]string{"watch", "repair", "sync", "enrol", "probe", "mtu", "port", "tell", "status", "connections", "scan", "node"}[t]
}

func (t task) belongsToPath() bool { return t >= taskEnrol }

// longestRetry bounds the pause after a failure of any task but a sync, whose bound is the interval between resyncs.
const longestRetry = 30 * time.Second

// retryPause is a second after the first failure in a row, and doubles after each further one.
func retryPause(failures int, longest time.Duration) time.Duration {
	const mostDoublings = 20
	return min(time.Second<<min(failures-1, mostDoublings), max(longest, time.Second))
}

// A jobID names a task of one attachment. The node's tasks have no key.
type jobID struct {
	key  state.Key
	task task
}

// failures has the last error of each job that is being retried, for the log, the metrics and /healthz.
type failures struct {
	log   *slog.Logger
	dir   state.Dir
	count *prometheus.CounterVec

	mu    sync.Mutex
	byJob map[jobID]error
}

// record takes nil for a success. It logs an error only if that differs from the job's last one.
func (f *failures) record(id jobID, err error) {
	f.mu.Lock()
	before := f.byJob[id]
	if err == nil {
		delete(f.byJob, id)
	} else {
		f.byJob[id] = err
	}
	f.mu.Unlock()
	if err == nil {
		return
	}
	f.count.WithLabelValues(id.task.String()).Inc()
	if fault.Message(err) != fault.Message(before) {
		f.log.Warn(fault.Message(err), "attachment", f.dir.Label(id.key), "task", id.task.String())
	}
}

func (f *failures) all() map[jobID]error {
	f.mu.Lock()
	defer f.mu.Unlock()
	return maps.Clone(f.byJob)
}
