package agent

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// What one workload can take of the agent through its status port.
const (
	statusConnections = 8
	statusPerSecond   = 50
	statusTimeout     = 2 * time.Second
	// statusCache is how long one look at the tunnel serves for an answer.
	statusCache = time.Second
)

// A statusPort is the HTTP server in one workload's namespace. It knows of no other attachment.
type statusPort struct {
	port   uint16
	server *http.Server
	// probed is set once the tunnel's probe has succeeded.
	probed atomic.Bool
}

func (s *statusPort) stop() {
	if s.server != nil {
		_ = s.server.Close()
	}
	s.port, s.server = 0, nil
}

// serveStatus opens the port that the record asks for, and tries again at each look if the workload holds it.
func (m *monitor) serveStatus(ctx context.Context) {
	s, r := &m.status, m.record
	problem := ""
	if port := r.Applied.Spec.Status; port != s.port {
		if s.stop(); port != 0 {
			listener, err := listenIn(r.NetNS, port)
			if err != nil {
				problem = fault.Message(err)
			} else {
				s.port, s.server = port, m.statusServer(r.Applied.Spec.Probe.IsValid())
				limited := pacedListener{netutil.LimitListener(listener, statusConnections), rate.NewLimiter(statusPerSecond, statusPerSecond)}
				go func(server *http.Server) { _ = server.Serve(limited) }(s.server)
			}
		}
	}
	m.note(ctx, func(f *state.Findings) { f.NoStatus = problem })
}

func listenIn(ref netns.Ref, port uint16) (listener net.Listener, err error) {
	ns, err := ref.Open()
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	err = ns.Do(func() (err error) { listener, err = net.Listen("tcp", fmt.Sprint(":", port)); return err })
	return listener, err
}

// A pacedListener leaves what comes too fast in the workload's own queue.
type pacedListener struct {
	net.Listener
	limiter *rate.Limiter
}

func (l pacedListener) Accept() (net.Conn, error) {
	time.Sleep(l.limiter.Reserve().Delay())
	return l.Listener.Accept()
}

// cached runs look once at a time, and at most once in statusCache.
func cached[T any](look func() T) func() T {
	var (
		mu     sync.Mutex
		looked time.Time
		value  T
	)
	return func() T {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(looked) > statusCache {
			value, looked = look(), time.Now()
		}
		return value
	}
}

func (m *monitor) statusServer(hasProbe bool) *http.Server {
	problem := cached(func() string { return problemOf(reconcile.ConditionOf(m.Dir, m.key)) })
	port := cached(func() (port uint16) {
		if r, _ := m.Dir.Load(m.key); r != nil && r.Applied != nil {
			port, _ = reconcile.ForwardedPort(r)
		}
		return port
	})
	mux := http.NewServeMux()
	// This is the shape that the tools which follow gluetun's port read.
	mux.HandleFunc("GET /v1/portforward", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if port := port(); port == 0 {
			fmt.Fprintln(w, `{"port":0,"ports":[]}`)
		} else {
			fmt.Fprintf(w, `{"port":%d,"ports":[%[1]d]}`+"\n", port)
		}
	})
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		text := problem()
		if text == "" && hasProbe && !m.status.probed.Load() {
			text = "unanswered: its probe has not succeeded yet"
		}
		if text != "" {
			http.Error(w, "the tunnel is "+text, http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n")
	})
	server := &http.Server{
		Handler: http.MaxBytesHandler(mux, 0), ReadTimeout: statusTimeout, WriteTimeout: 2 * statusTimeout, MaxHeaderBytes: 4 << 10,
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
	}
	server.SetKeepAlivesEnabled(false)
	return server
}

// problemOf says what is wrong with a tunnel, and nothing about the node.
func problemOf(c reconcile.Condition, err error) string {
	switch {
	case err != nil || c.Dead:
		return "dead"
	case c.Cut:
		return "cut: its secret has been deleted"
	case c.Unanswered != "":
		return "unanswered: " + c.Unanswered
	}
	return ""
}
