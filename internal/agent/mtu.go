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
	parallelMTUProbes = 32
	// mtuRetry is the first pause after a probe that has learnt nothing. It doubles, since some tunnels never answer a ping.
	mtuRetry = 30 * time.Second
)

// probeMTU starts a search for a black hole where the path has not had one at this MTU.
func (m *monitor) probeMTU(ctx context.Context) {
	p, r := &m.mtu, m.record
	choices := r.Applied.Choices
	if p.retry.pause == 0 {
		p.retry.pause = mtuRetry / 2
	}
	if choices.ProbedMTU >= choices.MTU || choices.PathMTU != 0 || len(r.Applied.Called()) == 0 || p.isRunning() || !p.retry.due(24*time.Hour) {
		return
	}
	p.start(ctx, func(ctx context.Context) {
		if m.mtuProbes.Acquire(ctx, 1) != nil {
			return
		}
		defer m.mtuProbes.Release(1)
		size, err := probe.Tunnel{NetNS: r.NetNS, Link: r.Applied.Spec.Link}.PathMTU(ctx, choices.MTU, pingTargets(r.Applied))
		if err == nil {
			err = m.locked(ctx, r, func(a *reconcile.Attachment) error {
				return a.NotePathMTU(context.WithoutCancel(ctx), choices.MTU, size)
			})
		}
		if !errors.Is(err, probe.ErrNoEcho) {
			m.report(ctx, err)
		}
	})
}

// pingTargets lists what is likely to be the server itself, and is routed into the tunnel.
func pingTargets(t *spec.Tunnel) (targets []netip.Addr) {
	server := t.Server()
	candidates := slices.Clone(server.DNS[:min(len(server.DNS), 1)])
	for _, address := range server.Addresses {
		// A provider gives a single address, and usually has the first of that /24 or /64.
		bits := min(address.Bits(), map[bool]int{true: 24, false: 64}[address.Addr().Is4()])
		candidates = append(candidates, netip.PrefixFrom(address.Addr(), bits).Masked().Addr().Next())
	}
	routed := cidr.Set(server.Routed)
	for _, addr := range append(candidates[:min(len(candidates), 3)], t.Called()[0].Addr(), t.Spec.Probe.Addr()) {
		own := slices.ContainsFunc(server.Addresses, func(p netip.Prefix) bool { return p.Addr() == addr })
		if routed.Contains(addr) && !own && !slices.Contains(targets, addr) {
			targets = append(targets, addr)
		}
	}
	return targets
}
