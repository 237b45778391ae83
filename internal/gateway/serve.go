package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	// Every tick the gateway looks at its link and its rules, and at least every longestSweep at each peer.
	tick, longestSweep = time.Second, 10 * time.Second
	// settle spaces out the looks that other programs' changes to nftables bring about.
	settle = 20 * time.Millisecond
)

// Gateway is an open state folder, with the link and the table that belong to it.
type Gateway struct {
	log     *slog.Logger
	metrics *metrics

	mu sync.Mutex
	*registry
	hub       *wireguard.Hub
	table     *firewall.Gateway
	publicKey enrol.Key
	// serving is false for a command that has found no gateway running.
	serving bool
	// suspended holds the tickets whose revocation the disk has not taken yet.
	suspended map[string]bool
	// broken says why the datapath is not as the registry has it.
	broken error
}

func open(c *Config, engine spec.Engine, log *slog.Logger, wait time.Duration) (g *Gateway, err error) {
	g = &Gateway{log: log, suspended: map[string]bool{}}
	if g.registry, err = openRegistry(c, wait); err != nil {
		return nil, err
	}
	if err := g.openDatapath(engine); err != nil {
		return nil, errors.Join(err, g.db.Close())
	}
	return g, nil
}

// Serve runs the gateway of a file until ctx ends, and reads the file again for each value of reload.
// It leaves the table, and the kernel's link, which go on carrying.
func Serve(ctx context.Context, path string, reload <-chan os.Signal, log *slog.Logger) error {
	c, err := LoadConfig(path)
	if err != nil {
		return err
	}
	engine, err := wireguard.ChooseEngine(c.Engine)
	if err != nil {
		return err
	}
	g, err := open(c, engine, log, 5*time.Second)
	if err != nil {
		return err
	}
	defer g.db.Close()
	g.serving, g.metrics = true, newMetrics(g)

	group, ctx := errgroup.WithContext(ctx)
	changes, err := firewall.Changes(ctx)
	if err != nil {
		return err
	}
	servers, err := g.listen()
	if err == nil {
		err = g.apply()
	}
	if err != nil {
		return err
	}
	log.Info("serving", "endpoint", c.Endpoint.String(), "engine", engine, "link", c.Link, "tickets", len(g.tickets), "leases", len(g.leases))
	for listener, serve := range servers {
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		group.Go(func() error { return serve(listener) })
	}
	group.Go(func() error { g.maintain(ctx, path, reload, changes); return nil })
	if err := group.Wait(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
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
	var enrolment *http.Server
	enrolment, port, err = g.enrolmentServer(port)
	return map[net.Listener]func(net.Listener) error{port: enrolment.Serve, metrics: g.metricsServer().Serve, control: g.serveCommands}, err
}

// apply follows a configuration that is new.
func (g *Gateway) apply() error {
	if err := g.end("its profile or its subnet is gone", g.pick(g.misfit)); err != nil && !errors.Is(err, errUnwritable) {
		return err
	}
	_, err := g.restore(true)
	g.warnOfHost()
	return err
}

func (g *Gateway) reload(path string) error {
	c, err := LoadConfig(path)
	if err != nil {
		return err
	} else if c.Fixed != g.Fixed {
		return errors.New("the endpoint's port, subnets, stateDir, link, metrics and engine change only at a restart")
	}
	g.Config = c
	return g.apply()
}

func (g *Gateway) maintain(ctx context.Context, path string, reload <-chan os.Signal, changes <-chan struct{}) {
	var sinceSweep time.Duration
	for ticks, reported := time.Tick(tick), ""; ; time.Sleep(settle) {
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-ticks:
			sinceSweep += tick
		case <-reload:
			g.mu.Lock()
			if err := g.reload(path); err != nil {
				g.metrics.staleConfig.Set(1)
				g.log.Error("the configuration is not reloaded: " + fault.Message(err))
			} else {
				g.metrics.staleConfig.Set(0)
				g.log.Info("reloaded", "profiles", len(g.Profiles))
			}
			g.mu.Unlock()
		}
		message := fault.Message(g.look(&sinceSweep))
		if message != reported && message != "" {
			g.log.Error(message)
		}
		reported = message
	}
}

// look restores the datapath. When a sweep is due, it also ends what has had its time.
func (g *Gateway) look(sinceSweep *time.Duration) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	sweep := *sinceSweep >= min(longestSweep, g.LeaseTime/4)
	parts, err := g.restore(sweep)
	if len(parts) > 0 {
		g.metrics.restores.Inc()
		g.log.Warn("restored", "parts", fmt.Sprint(parts))
	}
	if !sweep {
		return err
	}
	defer func() { *sinceSweep = 0 }()
	// While the gateway cannot carry, its peers are not to blame for their silence.
	if err == nil {
		err = g.age(*sinceSweep)
	}
	for id := range g.suspended {
		err = errors.Join(err, g.revoke(id))
	}
	return err
}
