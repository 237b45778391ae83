package gateway

import (
	"cmp"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	registry           *prometheus.Registry
	enrolments         *prometheus.CounterVec
	opened, unanswered *prometheus.CounterVec
	dropped, restores  prometheus.Counter
	staleConfig        prometheus.Gauge
	needsRestart       prometheus.Gauge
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
		needsRestart: with.NewGauge(prometheus.GaugeOpts{
			Name: "keybridge_gateway_restart_needed", Help: "1 while the file has a change that takes a restart.",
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
	infoGauge = prometheus.NewDesc("keybridge_gateway_info", "1, with what all replicas of the endpoint must have alike.",
		[]string{"gateway", "fingerprint", "config_hash"}, nil)
	ticketLeasesGauge   = prometheus.NewDesc("keybridge_gateway_ticket_leases", "Leases of a ticket.", []string{"profile", "ticket"}, nil)
	identityLeasesGauge = prometheus.NewDesc("keybridge_gateway_identity_leases", "Leases in use, by who holds them.",
		[]string{"profile", "source", "identity"}, nil)
	blockedCounter = prometheus.NewDesc("keybridge_gateway_blocked_connections_total", "Connections that the profile forbids.",
		[]string{"profile"}, nil)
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
	h.collectLeases(out)
	fingerprint := h.g.db.identity.fingerprint()
	out <- prometheus.MustNewConstMetric(infoGauge, prometheus.GaugeValue, 1, h.g.Endpoint.String(), fingerprint, h.g.Hash)
	for name := range h.g.Profiles {
		out <- prometheus.MustNewConstMetric(blockedCounter, prometheus.CounterValue, float64(h.g.blocked.counts[name]), name)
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

func (h holdings) collectLeases(out chan<- prometheus.Metric) {
	type holder struct{ profile, identity string }
	byTicket, byHolder := map[string]int{}, map[holder]int{}
	for _, l := range h.g.leases {
		byTicket[l.Ticket]++
		if !h.g.unserved[l.Profile] {
			byHolder[holder{l.Profile, l.identity().String()}]++
		}
	}
	for id, t := range h.g.tickets {
		out <- prometheus.MustNewConstMetric(ticketLeasesGauge, prometheus.GaugeValue, float64(byTicket[id]),
			t.owner().String(), cmp.Or(t.name, id))
	}
	for who, count := range byHolder {
		source := h.g.Profiles[who.profile].SourceText()
		out <- prometheus.MustNewConstMetric(identityLeasesGauge, prometheus.GaugeValue, float64(count), who.profile, source, who.identity)
	}
}

func flag(gauge *prometheus.Desc, isSet bool, label string) prometheus.Metric {
	value := 0.0
	if isSet {
		value = 1
	}
	return prometheus.MustNewConstMetric(gauge, prometheus.GaugeValue, value, label)
}
