package agent

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	dto "github.com/prometheus/client_model/go"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/state"
)

type metrics struct {
	registry             *prometheus.Registry
	fetches, failures    *prometheus.CounterVec
	watchFailures        *prometheus.CounterVec
	durations            *prometheus.HistogramVec
	lastResync, problems prometheus.Gauge
}

func newMetrics(dir state.Dir, failing *failures) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(attachments{dir}, retries{failing}, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(registry)
	return &metrics{
		registry: registry,
		fetches: with.NewCounterVec(prometheus.CounterOpts{
			Name: "keybridge_store_fetches_total", Help: "The agent's fetches of a secret.",
		}, []string{"store", "outcome"}),
		failures: with.NewCounterVec(prometheus.CounterOpts{
			Name: "keybridge_agent_failures_total", Help: "Tasks of the agent that have failed.",
		}, []string{"task"}),
		watchFailures: with.NewCounterVec(prometheus.CounterOpts{
			Name: "keybridge_store_watch_failures_total", Help: "Watches of a store that have been refused, or have broken off.",
		}, []string{"store"}),
		durations: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "keybridge_store_fetch_duration_seconds", Help: "How long a fetch took, with its retries.",
		}, []string{"store"}),
		lastResync: with.NewGauge(prometheus.GaugeOpts{Name: "keybridge_sync_last_timestamp_seconds", Help: "When the last resync ended."}),
		problems: with.NewGauge(prometheus.GaugeOpts{
			Name: "keybridge_sync_problems", Help: "Attachments that the last resync could not bring in line.",
		}),
	}
}

func (m *metrics) fetched(storeType string, took time.Duration, err error) {
	outcome := "error"
	code := fault.CodeOf(err)
	switch {
	case err == nil:
		outcome = "ok"
	case errors.Is(err, store.ErrGone):
		outcome = "gone"
	case code == fault.Denied:
		outcome = "denied"
	case code == fault.TryAgain:
		outcome = "unreachable"
	}
	m.fetches.WithLabelValues(storeType, outcome).Inc()
	m.durations.WithLabelValues(storeType).Observe(took.Seconds())
}

func (m *metrics) resynced(outcomes []Outcome) {
	problems := 0
	for _, outcome := range outcomes {
		if outcome.Problem != "" {
			problems++
		}
	}
	m.lastResync.SetToCurrentTime()
	m.problems.Set(float64(problems))
}

// retries reads the failing jobs at each scrape.
type retries struct{ failing *failures }

var retrying = prometheus.NewDesc("keybridge_agent_retrying", "1 for each task that has failed, and is being retried.",
	[]string{"network", "container_id", "ifname", "task"}, nil)

func (retries) Describe(descs chan<- *prometheus.Desc) { descs <- retrying }

func (r retries) Collect(out chan<- prometheus.Metric) {
	for id := range r.failing.all() {
		out <- sample(retrying, prometheus.GaugeValue, 1, id.key.Network, id.key.ContainerID, id.key.IfName, id.task.String())
	}
}

func sample(desc *prometheus.Desc, kind prometheus.ValueType, value float64, labels ...string) prometheus.Metric {
	return prometheus.MustNewConstMetric(desc, kind, value, printable(labels)...)
}

// printable is needed since the client panics on a folder's name that is not UTF-8.
func printable(labels []string) []string {
	out := make([]string, len(labels))
	for i, label := range labels {
		out[i] = fault.Printable(label)
	}
	return out
}

// A series is a sample that shares its labels with the attachment's others. They are most of a scrape's memory.
type series struct {
	desc   *prometheus.Desc
	kind   prometheus.ValueType
	value  float64
	labels []*dto.LabelPair
}

func (s series) Desc() *prometheus.Desc { return s.desc }

func (s series) Write(out *dto.Metric) error {
	out.Label = s.labels
	if s.kind == prometheus.CounterValue {
		out.Counter = &dto.Counter{Value: new(s.value)}
	} else {
		out.Gauge = &dto.Gauge{Value: new(s.value)}
	}
	return nil
}

// attachments reads the kernel and the workers at each scrape, so a series ends with its attachment.
type attachments struct{ dir state.Dir }

// describe avoids the labels namespace and container, which a Kubernetes scrape sets itself.
func describe(name, help string, extra ...string) *prometheus.Desc {
	labels := []string{"network", "container_id", "ifname", "workload_namespace", "workload", "secret"}
	return prometheus.NewDesc("keybridge_"+name, help, append(labels, extra...), nil)
}

var (
	flagged       = describe("attachment_flag", "1 for each flag that keybridgectl list shows.", "flag")
	up            = describe("tunnel_up", "1 while the tunnel has its link, its engine and its secret.", "engine")
	answering     = describe("tunnel_answering", "1 unless the tunnel is unanswered, dead or revoked.")
	failovers     = describe("tunnel_moves_total", "Failovers to the next server or address.")
	forwardedPort = describe("tunnel_forwarded_port", "The provider's public port, or 0 while there is none; absent unless one is wanted.")
	handshakeAge  = describe("tunnel_handshake_age_seconds", "Time since the latest handshake; absent before the first.")
	received      = describe("tunnel_received_bytes_total", "Bytes from the peers.")
	sent          = describe("tunnel_sent_bytes_total", "Bytes to the peers.")
	stopped       = describe("tunnel_stopped_packets_total", "Packets that the kill switch kept from leaving in clear.")
	rotations     = describe("tunnel_rotations_total", "Changes of a private or preshared key.")
)

func (attachments) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{
		flagged, up, answering, failovers, forwardedPort, handshakeAge, received, sent, stopped, rotations,
	} {
		descs <- desc
	}
}

func (a attachments) Collect(out chan<- prometheus.Metric) {
	reports, err := reconcile.Inspect(a.dir, resolve.Missing)
	if err != nil {
		out <- prometheus.NewInvalidMetric(up, err)
	}
	for _, r := range reports {
		collect(r, out)
	}
}

func collect(r *reconcile.Report, out chan<- prometheus.Metric) {
	t := cmp.Or(r.Tunnel, new(reconcile.TunnelReport))
	labels := []string{r.Network, r.ContainerID, r.IfName, r.Namespace, r.Workload, t.Secret}
	shared := prometheus.MakeLabelPairs(failovers, printable(labels))
	put := func(desc *prometheus.Desc, kind prometheus.ValueType, value float64, extra ...string) {
		if extra != nil {
			out <- sample(desc, kind, value, slices.Concat(labels, extra)...)
		} else {
			out <- series{desc, kind, value, shared}
		}
	}
	unless := func(flags ...reconcile.Flag) float64 {
		if slices.ContainsFunc(flags, r.Has) {
			return 0
		}
		return 1
	}
	for _, flag := range r.Flags {
		put(flagged, prometheus.GaugeValue, 1, string(flag))
	}
	if r.Tunnel == nil || r.Phase != state.Ready || r.Has(reconcile.FlagGone) || r.Has(reconcile.FlagHidden) {
		return
	}
	put(up, prometheus.GaugeValue, unless(reconcile.FlagDead, reconcile.FlagRevoked), string(t.Engine))
	put(answering, prometheus.GaugeValue, unless(reconcile.FlagDead, reconcile.FlagRevoked, reconcile.FlagUnanswered))
	put(failovers, prometheus.CounterValue, float64(t.Failovers))
	put(received, prometheus.CounterValue, float64(t.ReceivedBytes))
	put(sent, prometheus.CounterValue, float64(t.SentBytes))
	put(stopped, prometheus.CounterValue, float64(t.Stopped))
	put(rotations, prometheus.CounterValue, float64(t.Rotations))
	if t.ForwardedPort != nil {
		put(forwardedPort, prometheus.GaugeValue, float64(*t.ForwardedPort))
	}
	if !t.LastHandshake.IsZero() {
		put(handshakeAge, prometheus.GaugeValue, time.Since(t.LastHandshake).Seconds())
	}
}
