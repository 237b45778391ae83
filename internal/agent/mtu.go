package agent

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	parallelMTUProbes = 32
	// mtuRetry is the first pause after a probe that has learnt nothing. It doubles, since some tunnels never answer a ping.
	mtuRetry = 30 * time.Second
	// mtuRecheck is how often the path of a tunnel in use is probed again. That takes two pings while it is as wide as before.
	mtuRecheck = 30 * time.Second
	// ownPings is how long after a probe the tunnel's traffic may be that probe's.
	ownPings = time.Second
)

// An mtuSearch spaces out the probes of one path.
type mtuSearch struct {
	// due and ended, which is the last probe's, are in Unix milliseconds.
	due, ended atomic.Int64
	pauses     *backoff.ExponentialBackOff
}

// isDue reports whether a tunnel, whose last packet has passed at busy, is to be probed now.
func (s *mtuSearch) isDue(t *spec.Tunnel, busy time.Time) bool {
	neverProbed := t.Choices.ProbedMTU < t.Choices.MTU && t.Choices.PathMTU == 0
	inUse := time.Since(busy) < mtuRecheck && busy.After(time.UnixMilli(s.ended.Load()).Add(ownPings))
	return len(t.Endpoints()) > 0 && !s.isPostponed() && (neverProbed || inUse)
}

func (s *mtuSearch) isPostponed() bool { return time.Now().UnixMilli() < s.due.Load() }

// learnt follows a probe that has had an answer.
func (s *mtuSearch) learnt() {
	s.pauses = nil
	s.due.Store(time.Now().Add(mtuRecheck).UnixMilli())
}

func (s *mtuSearch) postpone() {
	if s.pauses == nil {
		s.pauses = &backoff.ExponentialBackOff{InitialInterval: mtuRetry, Multiplier: 2, MaxInterval: 24 * time.Hour}
	}
	s.due.Store(time.Now().Add(s.pauses.NextBackOff()).UnixMilli())
}

// probeMTU searches a tunnel's path for a black hole, and commits what it finds.
func (a *Agent) probeMTU(ctx context.Context, key state.Key) error {
	t := a.trip(key)
	r, err := a.Dir.Load(key)
	if t == nil || !t.isOn(r) || t.mtu.isPostponed() {
		return err
	}
	t.mtu.postpone()
	onTrip, cancel := t.bound(ctx)
	defer cancel()
	if err := a.mtuProbes.Acquire(onTrip, 1); err != nil {
		return nil
	}
	found := reconcile.ProbedMTU{Path: t.path, Probed: r.Tunnel().Choices.MTU}
	found.Passed, err = t.tunnel.PathMTU(onTrip, found.Probed, pingTargets(r.Tunnel()))
	a.mtuProbes.Release(1)
	t.mtu.ended.Store(time.Now().UnixMilli())
	if err == nil {
		t.mtu.learnt()
		err = a.change(ctx, key, t, func(a *reconcile.Attachment) error { return a.Adopt(ctx, reconcile.Observed{MTU: &found}) })
	}
	if onTrip.Err() != nil || errors.Is(err, probe.ErrNoEcho) || errors.Is(err, errNoEvent) {
		return nil
	}
	return err
}

// pingTargets lists what is likely to be the server itself, and is routed into the tunnel.
func pingTargets(t *spec.Tunnel) (targets []netip.Addr) {
	server := t.Server()
	candidates := slices.Clone(server.DNS[:min(len(server.DNS), 1)])
	for _, address := range server.Addresses {
		// A provider gives a single address, and usually has the first of that /24 or /64.
		bits := min(address.Bits(), 64)
		if address.Addr().Is4() {
			bits = min(bits, 24)
		}
		candidates = append(candidates, netip.PrefixFrom(address.Addr(), bits).Masked().Addr().Next())
	}
	routed := cidr.Set(server.Routed)
	for _, addr := range append(candidates[:min(len(candidates), 3)], t.Endpoints()[0].Addr(), t.Spec.Probe.Addr()) {
		own := slices.ContainsFunc(server.Addresses, func(p netip.Prefix) bool { return p.Addr() == addr })
		if routed.Contains(addr) && !own && !slices.Contains(targets, addr) {
			targets = append(targets, addr)
		}
	}
	return targets
}
