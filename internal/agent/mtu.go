package agent

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	// mtuRetry is the first pause after a probe that has learnt nothing. It doubles, since some tunnels never answer a ping.
	mtuRetry, longestMTURetry = 30 * time.Second, 24 * time.Hour
	// mtuRecheck is how often the path of a tunnel in use is probed again. That takes two pings while it is as wide as before.
	mtuRecheck = 30 * time.Second
	// ownPings is how long after a probe the tunnel's traffic may be that probe's.
	ownPings = time.Second
)

// An mtuSchedule spaces out the probes of one path.
type mtuSchedule struct {
	// The last probe has ended at ended, and the next may start after pause.
	ended time.Time
	pause time.Duration
	// wasInVain is set if the last probe has learnt nothing.
	wasInVain bool
}

// isDue reports whether a tunnel, whose last packet has passed at busy, is to be probed now.
func (s *mtuSchedule) isDue(t *spec.Tunnel, busy time.Time) bool {
	neverProbed := t.Choices.ProbedMTU < t.Choices.MTU && t.Choices.PathMTU == 0
	inUse := time.Since(busy) < mtuRecheck && busy.After(s.ended.Add(ownPings))
	return len(t.Endpoints()) > 0 && time.Since(s.ended) >= s.pause && (neverProbed || inUse)
}

func (s *mtuSchedule) endProbe(isInVain bool) {
	switch {
	case !isInVain:
		s.pause = mtuRecheck
	case s.wasInVain:
		s.pause = min(2*s.pause, longestMTURetry)
	default:
		s.pause = mtuRetry
	}
	s.ended = time.Now()
	s.wasInVain = isInVain
}

// probeMTU searches a tunnel's path for a black hole, and commits what it finds.
func (c *controller) probeMTU() work {
	a, p, r := c.agent, c.tunnel.path, c.tunnel.record
	if time.Since(p.mtu.ended) < p.mtu.pause {
		return nil // A failed probe is repeated by its own schedule.
	}
	on, applied := p.pathID, r.Tunnel()
	return func(ctx context.Context) step {
		found := reconcile.ProbedMTU{Path: on.route, Probed: applied.Choices.MTU}
		var err error
		found.Passed, err = probe.Tunnel{NetNS: r.NetNS, Link: applied.Spec.Link}.PathMTU(ctx, found.Probed, pingTargets(applied))
		isInVain := err != nil
		if err == nil {
			err = a.change(ctx, on, func(a *reconcile.Attachment) error { return a.Adopt(ctx, reconcile.Observed{MTU: &found}) })
		}
		return func() (work, error) {
			p.mtu.endProbe(isInVain)
			if errors.Is(err, probe.ErrNoEcho) {
				return nil, nil
			}
			return nil, err
		}
	}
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
