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

// This file is what a gateway does by itself: it follows its file and its machine, and ends what has had its time.

const (
	// Every tick the gateway checks its file, its link and its rules, and at least every longestSweep each peer.
	tick, longestSweep = time.Second, 10 * time.Second
	// settleTime spaces out the repairs that follow changes to nftables.
	settleTime = 50 * time.Millisecond
)

// A keeper is the loop's own state.
type keeper struct {
	*Gateway
	sinceSweep time.Duration
	// ticked is the time of the last tick, up to which expiries have been seen to.
	ticked time.Time
}

func (g *Gateway) maintain(ctx context.Context, reload <-chan os.Signal, changes <-chan struct{}) {
	k := &keeper{Gateway: g}
	ticks := time.Tick(tick)
	addresses := addressChanges(ctx)
	var last fault.Last
	for {
		work := func() error { return k.repair(false) }
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-addresses:
		case <-ticks:
			work = func() error { return errors.Join(k.tick(), k.watchConnections(ctx)) }
		case <-reload:
			work = func() error {
				k.seen = nil
				k.followFile()
				return nil
			}
		}
		err := g.locked(work)
		if last.IsNew(err) {
			g.log.Error(fault.Message(err))
		}
		time.Sleep(settleTime)
	}
}

// followFile reads it at every tick, since a mounted ConfigMap changes by a link that is swapped.
func (g *Gateway) followFile() {
	text, err := config.Read(g.path)
	if err != nil {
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

func (g *Gateway) reload(text []byte) error {
	c, err := config.Parse(text)
	if err != nil {
		return err
	}
	if c.Fixed != g.Fixed {
		return errors.New("the endpoint's port, subnets, identityFile, stateDir, link, metrics and engine change only at a restart")
	}
	g.Config = c
	return g.apply()
}

// apply follows a configuration that is new. What the disk does not take is no longer carried, and is removed by a later sweep.
func (g *Gateway) apply() error {
	g.indexTickets()
	g.publishAdmission()
	g.findUnserved()
	err := errors.Join(g.dropDeclared(), g.endMisfits())
	if err != nil && !errors.Is(err, errUnwritable) {
		return err
	}
	_, err = g.restore(true)
	g.warnOfHost()
	return err
}

func (k *keeper) repair(thorough bool) error {
	k.followSources()
	parts, err := k.restore(thorough)
	if len(parts) > 0 {
		k.metrics.restores.Inc()
		k.log.Warn("restored", "parts", fmt.Sprint(parts))
	}
	return err
}

func (k *keeper) tick() error {
	k.followFile()
	expiryErr := k.endExpired()
	k.sinceSweep += tick
	if k.sinceSweep >= min(longestSweep, k.LeaseTime/4) {
		return errors.Join(expiryErr, k.sweep())
	}
	err := k.repair(false)
	if k.hasNewcomers && k.IdentityFile != "" {
		err = errors.Join(err, k.forgetFlows())
	}
	return errors.Join(expiryErr, err)
}

func (k *keeper) endExpired() error {
	since := k.ticked
	k.ticked = time.Now()
	for _, t := range k.tickets {
		if t.hasExpired() && t.expires.After(since) {
			return k.endMisfits()
		}
	}
	return nil
}

func (k *keeper) sweep() error {
	silence := k.sinceSweep
	k.sinceSweep = 0
	err := k.repair(true)
	// While the gateway cannot carry, its peers are not to blame for their silence.
	if err == nil {
		err = k.age(silence)
	}
	for id := range k.suspended {
		err = errors.Join(err, k.revoke(id))
	}
	return errors.Join(err, k.dropDeclared(), k.endMisfits())
}
