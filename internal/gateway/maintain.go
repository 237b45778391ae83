package gateway

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// This file is what a gateway does by itself: it follows its machine, and ends what has had its time.

const (
	// Every tick the gateway checks its link and its rules, and at least every longestSweep each peer.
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

func (g *Gateway) maintain(ctx context.Context, changes <-chan struct{}) {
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
		}
		err := g.locked(work)
		if last.IsNew(err) {
			g.log.Error(fault.Message(err))
		}
		time.Sleep(settleTime)
	}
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
