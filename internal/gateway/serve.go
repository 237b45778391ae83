// Package gateway is a WireGuard server that hands out tickets, and a lease to each workload that shows one.
//
//	node ── HTTPS ──► enrolment ──► registry ──► database
//	                                   │
//	workload ── WireGuard ──► link ◄── datapath ──► nftables ──► the profile's source
//
// A lease is stored before it reaches the datapath, and reaches that before it is acknowledged. The datapath is
// restored from the registry at any time. Replicas share the configuration and the identity, and never talk to each other.
package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/gateway/via"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Gateway is an open state folder, with the link and the table that belong to it.
type Gateway struct {
	log     *slog.Logger
	metrics *metrics

	mu sync.Mutex
	*registry
	device    *wireguard.Gateway
	tunnels   *via.Tunnels
	table     *firewall.Gateway
	publicKey enrol.Key
	// fence and routeMarks follow the machine. The marks go by the profile.
	fence      routing.Fence
	routeMarks map[string]int
	// serving is false for a command that has found no gateway running.
	serving bool
	// suspended holds the revoked tickets whose removal could not be stored yet.
	suspended map[string]bool
	// broken says why the datapath is not as the registry has it.
	broken error

	// path names the configuration's file. seen is its text as it was last read, whether or not that could be applied.
	path string
	seen []byte
	// lastRead is when the newest read that has succeeded began.
	lastRead time.Time
	// unserved holds the profiles whose source is elsewhere. The version's epoch changes with that.
	unserved map[string]bool
	version  enrol.Version
	// names has the destinations that are names.
	names map[string]*name
	// exits has the status of each tunnel that this replica holds, by its secret.
	exits map[string]via.Status
	// vacated holds the slots whose connections are to be forgotten. hasNewcomers is set from a new lease until that is next done.
	vacated      map[config.Slot]bool
	hasNewcomers bool
	// connections is nil until a profile needs them. skipped counts those that had no lease, or could not be decoded.
	connections *netlink.Conn
	skipped     atomic.Uint32
	// lastUnlogged is how many had been missed at the time lastLogging.
	lastUnlogged uint32
	lastLogging  time.Time
	blocked      blockLog

	// sinceSweep adds up the ticks since the last sweep. The tickets that expired before lastTick have been dealt with.
	sinceSweep time.Duration
	lastTick   time.Time

	// These need no lock. waiting has room for every connection.
	admission    atomic.Pointer[admission]
	waiting      chan *enrolment
	blockedReads atomic.Int32
	waitingNodes atomic.Int32
	lookUps      chan struct{}
}

// open leaves out the device, since the identity may still change.
func open(c *config.Config, log *slog.Logger, wait time.Duration) (g *Gateway, err error) {
	g = &Gateway{
		log: log, suspended: map[string]bool{}, vacated: map[config.Slot]bool{},
		version: enrol.Version{Epoch: newVersion(), Revision: newVersion()},
		blocked: blockLog{counts: map[string]int{}, limiters: map[string]*rate.Limiter{}},
		waiting: make(chan *enrolment, maxConnections), lookUps: make(chan struct{}, maxLookUps),
	}
	g.registry, err = openRegistry(c, wait)
	if err != nil {
		return nil, err
	}
	g.tunnels = &via.Tunnels{StateDir: c.StateDir, Link: c.Link, SecretsDir: c.SecretsDir, Engine: c.Engine, Log: log}
	g.findUnserved()
	g.publishAdmission()
	g.table, err = firewall.OpenGateway(g.Link)
	if err := errors.Join(err, g.loadNames()); err != nil {
		return nil, errors.Join(err, g.db.Close())
	}
	return g, nil
}

// A Server runs the gateway of a file, and follows the file's changes.
type Server struct {
	Path string
	// Reload has the file read at once.
	Reload <-chan os.Signal
	// DownAtExit removes the table and the kernel's link, which otherwise go on carrying.
	DownAtExit bool
	Log        *slog.Logger
}

// Run returns when ctx has ended.
func (s Server) Run(ctx context.Context) error {
	text, _ := config.Read(s.Path) // Load says what is wrong. Should the file change in between, it is applied twice.
	c, err := config.Load(s.Path)
	if err != nil {
		return err
	}
	engine, err := wireguard.ChooseEngine(c.Engine)
	if err != nil {
		return err
	}
	g, err := open(c, s.Log, 5*time.Second)
	if err != nil {
		return err
	}
	defer g.db.Close()
	if err := g.adoptIdentity(); err != nil {
		return err
	}
	g.describeDevice(engine)
	g.serving = true
	g.path = s.Path
	g.seen = text
	g.metrics = newMetrics(g)
	err = g.serve(ctx, engine, s.Reload)
	// The next start may find its resolver down.
	if err := g.locked(g.saveNames); err != nil {
		s.Log.Warn("the names' last addresses are not stored", "error", err)
	}
	if err != nil || !s.DownAtExit {
		return err
	}
	g.mu.Lock()                                           // It stays locked, so that no late enrolment restores anything.
	_ = os.Remove(filepath.Join(g.StateDir, loggingFile)) // No link will carry connections that are not logged.
	return g.removeDatapath()
}

func (g *Gateway) serve(ctx context.Context, engine spec.Engine, reload <-chan os.Signal) error {
	group, ctx := errgroup.WithContext(ctx)
	changes, err := firewall.Changes(ctx)
	if err != nil {
		return err
	}
	servers, err := g.listen()
	if err != nil {
		return err
	}
	// The tunnels come first, so that a restart goes on carrying their profiles.
	g.exits, _ = g.tunnels.Hold(ctx, g.wantedExits()) // keepExits reports what is wrong.
	defer g.tunnels.Close()
	if engine == spec.EngineKernel {
		g.noteDefault(sendRedirects)
	}
	err = g.locked(func() error { return errors.Join(g.watchConnections(ctx), g.apply()) })
	if err != nil {
		return err
	}
	g.logGapSinceLastRun()
	g.noteLogging()
	g.log.Info("serving", "endpoint", g.Endpoint.String(), "engine", engine, "link", g.Link, "tickets", len(g.tickets), "leases",
		len(g.leases))
	for listener, serve := range servers {
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		group.Go(func() error { return serve(listener) })
	}
	group.Go(func() error {
		g.maintain(ctx, changes)
		return nil
	})
	group.Go(func() error {
		g.keepExits(ctx)
		return nil
	})
	go g.followFile(ctx, reload)
	if err := group.Wait(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

func (g *Gateway) locked(f func() error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return f()
}

// listen opens the gateway's sockets, and returns each with what serves it.
func (g *Gateway) listen() (map[net.Listener]func(net.Listener) error, error) {
	port, err := net.Listen("tcp", fmt.Sprint(":", g.Port))
	if err != nil {
		return nil, fmt.Errorf("cannot listen on the port of endpoint: %w", err)
	}
	metrics, err := net.Listen("tcp", g.Metrics)
	if err != nil {
		return nil, fmt.Errorf("cannot listen on the address of metrics: %w", err)
	}
	control, err := g.listenForCommands()
	if err != nil {
		return nil, err
	}
	enrolment, port, err := g.enrolmentServer(port)
	return map[net.Listener]func(net.Listener) error{port: enrolment.Serve, metrics: g.metricsServer().Serve, control: g.serveCommands}, err
}
