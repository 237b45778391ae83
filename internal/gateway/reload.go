package gateway

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

// This file reloads the configuration. A read from a hung mount cannot be interrupted, so each read has a
// goroutine of its own, and holds no lock.

const (
	readTimeout = 2 * time.Second
	// Each blocked read holds a thread, so maxBlockedReads is far below the limits on threads. Beyond it, only SIGHUP starts a read.
	maxBlockedReads = 1000
)

// A fileRead is the outcome of one read of the configuration.
type fileRead struct {
	began time.Time
	text  []byte
	err   error
}

// followFile reads the file at every tick, since Kubernetes updates a ConfigMap by swapping a link. It goes on while earlier reads
// are blocked, since the file may have been replaced by one that revokes a ticket. Each blocked read adds a tick to the pause.
func (g *Gateway) followFile(ctx context.Context, reload <-chan os.Signal) {
	ticks := time.Tick(tick)
	for waited := int32(1); ; waited++ {
		select {
		case <-ctx.Done():
			return
		case <-reload:
			g.mu.Lock()
			g.seen = nil
			g.mu.Unlock()
		case <-ticks:
			if blocked := g.blockedReads.Load(); waited <= blocked || blocked >= maxBlockedReads {
				continue
			}
		}
		g.readFile()
		waited = 0
	}
}

// readFile applies the file if it has changed. A read that takes too long is reported, and is applied whenever it ends.
func (g *Gateway) readFile() {
	began := time.Now()
	done := make(chan fileRead)
	go func() {
		text, err := config.Read(g.path)
		done <- fileRead{began, text, err}
	}()
	select {
	case read := <-done:
		g.applyRead(read)
	case <-time.After(readTimeout):
		g.applyRead(fileRead{began: began, err: fmt.Errorf("reading %s blocks: check its mount, or replace the file", g.path)})
		g.blockedReads.Add(1)
		go func() {
			g.applyRead(<-done)
			g.blockedReads.Add(-1)
		}()
	}
}

func (g *Gateway) applyRead(read fileRead) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if read.began.Before(g.lastRead) {
		return // Its text may be older than the one in force, and would bring a revoked ticket back.
	}
	text, err := read.text, read.err
	if err == nil {
		g.lastRead = read.began
	} else {
		text = []byte(err.Error())
	}
	if g.seen != nil && bytes.Equal(text, g.seen) {
		return
	}
	g.seen = append([]byte{}, text...)
	if err == nil {
		err = g.reload(text)
	}
	if err != nil {
		g.metrics.staleConfig.Set(1)
		g.log.Error("the configuration is not reloaded: " + fault.Message(err))
		return
	}
	g.metrics.staleConfig.Set(0)
	g.log.Info("reloaded", "profiles", len(g.Profiles), "tickets", len(g.tickets))
}

// reload applies all of a file but what takes a restart, so that nothing which the file takes away has to wait for that.
func (g *Gateway) reload(text []byte) error {
	c, err := config.DocumentOf(g.path, text).Parse()
	if err != nil {
		return err
	}
	hasOtherIdentity := c.Fingerprint != "" && c.Fingerprint != g.db.identity.fingerprint()
	g.metrics.needsRestart.Set(0)
	if c.Fixed != g.Fixed || hasOtherIdentity {
		g.metrics.needsRestart.Set(1)
		g.log.Warn("restart the gateway: the endpoint's port, subnets, the identity, stateDir, secretsDir, link, metrics and engine " +
			"change only then. The rest of the file applies now")
	}
	c.Fixed = g.Fixed
	g.Config = c
	g.version.Revision = newVersion()
	return g.apply()
}

// apply puts a new configuration into effect. A lease whose removal cannot be stored loses its tunnel, and a later sweep removes it.
func (g *Gateway) apply() error {
	g.indexTickets()
	g.publishAdmission()
	g.findUnserved()
	g.followNames()
	err := errors.Join(g.dropDeclared(), g.endMisfits())
	if err != nil && !errors.Is(err, errUnwritable) {
		return err
	}
	_, err = g.restore(true)
	g.warnOfHost()
	return err
}
