package gateway

import (
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/state"
)

type metrics struct {
	registry          *prometheus.Registry
	enrolments        *prometheus.CounterVec
	dropped, restores prometheus.Counter
	staleConfig       prometheus.Gauge
}

func newMetrics(g *Gateway) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(holdings{g}, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	with := promauto.With(registry)
	m := &metrics{
		registry:    registry,
		enrolments:  with.NewCounterVec(prometheus.CounterOpts{Name: "keybridge_gateway_enrolments_total", Help: "Requests, by what came of them."}, []string{"outcome"}),
		dropped:     with.NewCounter(prometheus.CounterOpts{Name: "keybridge_gateway_dropped_connections_total", Help: "Connections past a source's limits."}),
		restores:    with.NewCounter(prometheus.CounterOpts{Name: "keybridge_gateway_restores_total", Help: "Times that the link or the table had to be restored."}),
		staleConfig: with.NewGauge(prometheus.GaugeOpts{Name: "keybridge_gateway_reload_failed", Help: "1 while the last SIGHUP has found a file that it could not apply."}),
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
)

func (h holdings) Describe(descs chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{leasesGauge, ticketsGauge, freeGauge} {
		descs <- desc
	}
}

func (h holdings) Collect(out chan<- prometheus.Metric) {
	h.g.mu.Lock()
	defer h.g.mu.Unlock()
	tickets := map[string]int{}
	for _, t := range h.g.tickets {
		tickets[t.Profile]++
	}
	for name := range h.g.Profiles {
		out <- prometheus.MustNewConstMetric(leasesGauge, prometheus.GaugeValue, float64(h.g.peers[name]), name)
		out <- prometheus.MustNewConstMetric(ticketsGauge, prometheus.GaugeValue, float64(tickets[name]), name)
	}
	out <- prometheus.MustNewConstMetric(freeGauge, prometheus.GaugeValue, float64(h.g.free()))
}

func (g *Gateway) metricsServer() *http.Server {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(g.metrics.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		g.mu.Lock()
		problem := errors.Join(g.broken, state.Dir(g.StateDir).Writable())
		g.mu.Unlock()
		if problem != nil {
			http.Error(w, fault.Message(problem), http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n")
	})
	return &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
}
