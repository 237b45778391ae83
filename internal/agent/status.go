package agent

import (
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"sync"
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
	// Of these connections, at most statusWaiting have not sent their request yet.
	statusConnections, statusWaiting = 64, 32
	statusPerSecond                  = 500
	statusTimeout                    = 2 * time.Second
	// statusCache is how long one snapshot of the tunnel serves for an answer.
	statusCache = 250 * time.Millisecond
)

// A statusPort is the HTTP server in one workload's namespace. It knows of no other attachment.
type statusPort struct {
	port   uint16
	server *http.Server
}

func (s *statusPort) stop() {
	if s.server != nil {
		_ = s.server.Close()
	}
	s.port = 0
	s.server = nil
}

// serveStatus opens the port that the record asks for, and records why if it cannot. The watch then has it try again.
func (c *controller) serveStatus() work {
	problem := fault.Message(c.openStatus())
	if problem == c.tunnel.record.Status.NoStatus {
		return nil
	}
	return c.updateStatus(func(s *state.Status) { s.NoStatus = problem })
}

func (c *controller) openStatus() error {
	s, r := &c.tunnel.status, c.tunnel.record
	port := r.Tunnel().Spec.Status
	if port == s.port {
		return nil
	}
	s.stop()
	if port == 0 {
		return nil
	}
	listener, err := listenIn(r.NetNS, port)
	if err != nil {
		return err
	}
	server := c.agent.statusServer(c.key)
	s.port = port
	s.server = server
	limited := pacedListener{netutil.LimitListener(listener, statusConnections), rate.NewLimiter(statusPerSecond, statusPerSecond)}
	go func() { _ = server.Serve(limited) }()
	return nil
}

func listenIn(ref netns.Ref, port uint16) (listener net.Listener, err error) {
	ns, err := ref.Open()
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	err = ns.Do(func() (err error) {
		listener, err = net.Listen("tcp", fmt.Sprint(":", port))
		return err
	})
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

// A waitingRoom hangs up on the slowest clients, so that they cannot keep others out.
type waitingRoom struct {
	mu    sync.Mutex
	conns []net.Conn
}

func (w *waitingRoom) follow(conn net.Conn, now http.ConnState) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.conns = slices.DeleteFunc(w.conns, func(c net.Conn) bool { return c == conn })
	if now == http.StateNew {
		w.conns = append(w.conns, conn)
	}
	if len(w.conns) > statusWaiting {
		_ = w.conns[0].Close()
		w.conns = slices.Delete(w.conns, 0, 1)
	}
}

// cached runs read once at a time, and at most once in statusCache.
func cached[T any](read func() T) func() T {
	var (
		mu     sync.Mutex
		readAt time.Time
		value  T
	)
	return func() T {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(readAt) > statusCache {
			value = read()
			readAt = time.Now()
		}
		return value
	}
}

func (a *Agent) statusServer(key state.Key) *http.Server {
	dir := a.Dir
	problem := cached(func() string {
		r, _ := dir.Load(key) // One that cannot be read counts as dead.
		text := problemOf(reconcile.ConditionOf(dir, r))
		if text == "" && !a.hasPassedProbe(dir.Carrier(r).Key) {
			return "unanswered: its probe has not succeeded yet"
		}
		return text
	})
	publicPort := cached(func() (port uint16) {
		r, _ := dir.Load(key)
		if isWatched(r) {
			port, _ = reconcile.PublicPort(dir, r, time.Now())
		}
		return port
	})
	mux := http.NewServeMux()
	// These are the shapes that the tools which follow gluetun's port read; older ones ask for the second.
	mux.HandleFunc("GET /v1/portforward", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		port := publicPort()
		if port == 0 {
			fmt.Fprintln(w, `{"port":0,"ports":[]}`)
		} else {
			fmt.Fprintf(w, `{"port":%d,"ports":[%[1]d]}`+"\n", port)
		}
	})
	mux.HandleFunc("GET /v1/openvpn/portforwarded", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"port":%d}`+"\n", publicPort())
	})
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if text := problem(); text != "" {
			http.Error(w, "the tunnel is "+text, http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n")
	})
	server := &http.Server{
		Handler: http.MaxBytesHandler(mux, 0), ReadTimeout: statusTimeout, WriteTimeout: 2 * statusTimeout, MaxHeaderBytes: 4 << 10,
		ConnState: new(waitingRoom).follow, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
	}
	server.SetKeepAlivesEnabled(false)
	return server
}

func (a *Agent) hasPassedProbe(key state.Key) bool {
	in := a.inboxOf(key)
	return in != nil && in.probePassed.Load()
}

// problemOf says what is wrong with a tunnel, and nothing about the node.
func problemOf(c reconcile.Condition, err error) string {
	switch {
	case err != nil || c.Dead:
		return "dead"
	case c.Revoked:
		return "cut: its secret has been deleted, or the workload may no longer read it"
	case c.Unanswered != 0:
		return "unanswered: " + c.Unanswered.String()
	case !c.Snapshot.HasAnswered():
		return "unanswered: its server has not answered yet"
	}
	return ""
}
