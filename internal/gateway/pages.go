package gateway

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file serves /metrics, /healthz and /readyz.

func (g *Gateway) metricsServer() *http.Server {
	metrics := promhttp.HandlerFor(g.metrics.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4})
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, req *http.Request) {
		if g.hasComeToSource(req) {
			http.Error(w, "no metrics are served on this address: use another one of the machine's", http.StatusForbidden)
			return
		}
		metrics.ServeHTTP(w, req)
	})
	mux.Handle("GET /healthz", g.check(g.checkHealth))
	mux.Handle("GET /readyz", g.check(g.checkReadiness))
	return &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
}

// hasComeToSource reports whether a request was sent to a profile's source. Partners know that address, and must learn no names there.
func (g *Gateway) hasComeToSource(req *http.Request) bool {
	local := req.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr).AddrPort().Addr().Unmap()
	for _, p := range g.admission.Load().Profiles {
		if slices.Contains(p.Sources, local) {
			return true
		}
	}
	return false
}

func (g *Gateway) check(problem func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		err := g.locked(problem)
		switch {
		case err == nil:
			_, _ = io.WriteString(w, "ok\n")
		case g.hasComeToSource(req):
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			http.Error(w, fault.Message(err), http.StatusServiceUnavailable)
		}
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
