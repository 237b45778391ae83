package gateway

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// This file is what a gateway does by itself: it repairs its datapath, and ends the leases that are silent or have expired.

const (
	// Every tick the gateway checks its link and its rules, and at least every longestSweep each peer.
	tick, longestSweep = time.Second, 10 * time.Second
	// settleTime spaces out the repairs that follow changes to nftables.
	settleTime = 50 * time.Millisecond
)

func (g *Gateway) maintain(ctx context.Context, changes <-chan struct{}) {
	ticks := time.Tick(tick)
	addresses := addressChanges(ctx)
	var last fault.Last
	for {
		work := func() error { return g.repair(false) }
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-addresses:
		case <-ticks:
			work = func() error { return errors.Join(g.tick(), g.watchConnections(ctx)) }
		}
		err := g.locked(work)
		if last.IsNew(err) {
			g.log.Error(fault.Message(err))
		}
		time.Sleep(settleTime)
	}
}

func (g *Gateway) repair(thorough bool) error {
	g.followSources()
	parts, err := g.restore(thorough)
	if len(parts) > 0 {
		g.metrics.restores.Inc()
		g.log.Warn("restored", "parts", fmt.Sprint(parts))
	}
	return err
}

func (g *Gateway) tick() error {
	g.noteBlocked()
	g.noteLogging()
	expiryErr := g.endExpired()
	g.sinceSweep += tick
	if g.sinceSweep >= min(longestSweep, g.LeaseTime/4) {
		return errors.Join(expiryErr, g.sweep())
	}
	err := g.repair(false)
	if g.hasNewcomers && g.IdentityFile != "" {
		err = errors.Join(err, g.forgetFlows())
	}
	return errors.Join(expiryErr, err)
}

func (g *Gateway) endExpired() error {
	since := g.lastTick
	g.lastTick = time.Now()
	for _, t := range g.tickets {
		if t.hasExpired() && t.expires.After(since) {
			return g.endMisfits()
		}
	}
	return nil
}

func (g *Gateway) sweep() error {
	silence := g.sinceSweep
	g.sinceSweep = 0
	err := g.repair(true)
	// While the gateway cannot carry, its peers are not to blame for their silence.
	if err == nil {
		err = g.age(silence)
	}
	for id := range g.suspended {
		err = errors.Join(err, g.revoke(id))
	}
	return errors.Join(err, g.dropDeclared(), g.endMisfits(), g.saveNames())
}
