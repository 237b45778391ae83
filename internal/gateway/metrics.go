package gateway

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/state"
)

type metrics struct {
	registry           *prometheus.Registry
	enrolments         *prometheus.CounterVec
	opened, unanswered *prometheus.CounterVec
	dropped, restores  prometheus.Counter
	staleConfig        prometheus.Gauge
}

func newMetrics(g *Gateway) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(holdings{g}, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(registry)
	m := &metrics{
		registry: registry,
		enrolments: with.NewCounterVec(prometheus.CounterOpts{Name: "keybridge_gateway_enrolments_total",
			Help: "Requests, by what came of them."}, []string{"outcome"}),
		opened: with.NewCounterVec(prometheus.CounterOpts{
			Name: "keybridge_gateway_connections_total", Help: "TCP connections that workloads have begun.",
		}, []string{"profile", "destination"}),
		unanswered: with.NewCounterVec(prometheus.CounterOpts{
			Name: "keybridge_gateway_unanswered_connections_total", Help: "Those that the destination has never accepted.",
		}, []string{"profile", "destination"}),
		dropped: with.NewCounter(prometheus.CounterOpts{
			Name: "keybridge_gateway_dropped_connections_total", Help: "Connections past a source's limits.",
		}),
		restores: with.NewCounter(prometheus.CounterOpts{
			Name: "keybridge_gateway_restores_total", Help: "Times that the link or the table had to be restored.",
		}),
		staleConfig: with.NewGauge(prometheus.GaugeOpts{
			Name: "keybridge_gateway_reload_failed", Help: "1 while the file is one that cannot be applied.",
		}),
	}
	// An alert sees no increase in a series that begins at 1.
	for _, r := range []*refusal{refusedFull, refusedExhausted, refusedDisk, refusedDatapath} {
		m.enrolments.WithLabelValues(r.outcome)
	}
	return m
}

// holdings reads the registry at each scrape.
type holdings struct{ g *Gateway }

var (
	leasesGauge  = prometheus.NewDesc("keybridge_gateway_leases", "Leases.", []string{"profile"}, nil)
	ticketsGauge = prometheus.NewDesc("keybridge_gateway_tickets", "Tickets that have not been revoked.", []string{"profile"}, nil)
	freeGauge    = prometheus.NewDesc("keybridge_gateway_free_addresses", "Leases that the subnets still have room for.", nil, nil)
	servingGauge = prometheus.NewDesc("keybridge_gateway_serving", "0 while the profile's source is elsewhere.", []string{"profile"}, nil)
	expiryGauge  = prometheus.NewDesc("keybridge_gateway_ticket_expiry_timestamp_seconds", "When a declared ticket expires, if it does.",
		[]string{"profile", "ticket"}, nil)
	staleNameGauge  = prometheus.NewDesc("keybridge_gateway_name_stale", "1 while a name does not resolve.", []string{"name"}, nil)
	viaGauge        = prometheus.NewDesc("keybridge_gateway_via_up", "1 while a tunnel of this replica's works.", []string{"via"}, nil)
	waitingGauge    = prometheus.NewDesc("keybridge_gateway_waiting_nodes", "Nodes that wait to hear of a change.", nil, nil)
	unloggedCounter = prometheus.NewDesc("keybridge_gateway_unlogged_connections_total",
		"Connections that logConnections may have missed.", nil, nil)
)

// Describe sends nothing, which leaves the collector unchecked.
func (holdings) Describe(chan<- *prometheus.Desc) {}

func (h holdings) Collect(out chan<- prometheus.Metric) {
	h.g.mu.Lock()
	defer h.g.mu.Unlock()
	tickets := map[string]int{}
	for _, t := range h.g.tickets {
		tickets[t.Profile]++
		if !t.expires.IsZero() {
			out <- prometheus.MustNewConstMetric(expiryGauge, prometheus.GaugeValue, float64(t.expires.Unix()), t.owner().String(), t.name)
		}
	}
	for name := range h.g.Profiles {
		out <- prometheus.MustNewConstMetric(leasesGauge, prometheus.GaugeValue, float64(h.g.peers[name]), name)
		out <- prometheus.MustNewConstMetric(ticketsGauge, prometheus.GaugeValue, float64(tickets[name]), name)
		out <- flag(servingGauge, !h.g.unserved[name], name)
	}
	for host, n := range h.g.names {
		out <- flag(staleNameGauge, n.problem != "", host)
	}
	for secret, s := range h.g.exits {
		out <- flag(viaGauge, s.Problem == nil, secret)
	}
	out <- prometheus.MustNewConstMetric(unloggedCounter, prometheus.CounterValue, float64(h.g.unlogged()))
	out <- prometheus.MustNewConstMetric(waitingGauge, prometheus.GaugeValue, float64(h.g.waitingNodes.Load()))
	out <- prometheus.MustNewConstMetric(freeGauge, prometheus.GaugeValue, float64(h.g.free()))
}

func flag(gauge *prometheus.Desc, isSet bool, label string) prometheus.Metric {
	value := 0.0
	if isSet {
		value = 1
	}
	return prometheus.MustNewConstMetric(gauge, prometheus.GaugeValue, value, label)
}

func (g *Gateway) metricsServer() *http.Server {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(g.metrics.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.Handle("GET /healthz", g.check(g.checkHealth))
	mux.Handle("GET /readyz", g.check(g.checkReadiness))
	return &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
}

func (g *Gateway) check(problem func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := g.locked(problem); err != nil {
			http.Error(w, fault.Message(err), http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n")
	}
}

// checkHealth is for whatever moves the addresses, and so succeeds on a standby too.
func (g *Gateway) checkHealth() error { return errors.Join(g.broken, state.Dir(g.StateDir).Writable()) }

func (g *Gateway) checkReadiness() error {
	if len(g.unserved) > 0 {
		return fmt.Errorf("standing by: this machine lacks the source of %s", strings.Join(slices.Sorted(maps.Keys(g.unserved)), ", "))
	}
	return g.checkHealth()
}
