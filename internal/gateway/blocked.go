package gateway

import (
	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

// This file counts and logs the connections that a profile forbids.

// Each profile may log so many blocked connections a second, in bursts of blockedBurst.
const blockedRate, blockedBurst = 1, 20

// A blockLog is what the gateway remembers of blocked connections.
type blockLog struct {
	// known has those that the table has listed the last time.
	known map[firewall.Connection]bool
	// counts and limiters go by the profile.
	counts   map[string]int
	limiters map[string]*rate.Limiter
}

func (g *Gateway) noteBlocked() {
	known := g.blocked.known
	g.blocked.known = map[firewall.Connection]bool{}
	for _, c := range g.table.Blocked() {
		isNew := !known[c] && !g.blocked.known[c]
		g.blocked.known[c] = true
		slot, _ := g.SlotOf(c.From.Addr())
		if l := g.bySlot[slot]; l != nil && isNew {
			g.blocked.counts[l.Profile]++
			g.logBlocked(c, l, g.Profiles[l.Profile])
		}
	}
}

func (g *Gateway) logBlocked(c firewall.Connection, l *lease, p config.Profile) {
	if g.blocked.limiters[p.Name] == nil {
		g.blocked.limiters[p.Name] = rate.NewLimiter(blockedRate, blockedBurst)
	}
	if !p.LogsConnections || !g.blocked.limiters[p.Name].Allow() {
		return
	}
	log := g.log.With("protocol", protocolName(c.Protocol), "destination", c.To)
	if host := p.HostAt[c.To.Addr()]; host != "" {
		log = log.With("name", host)
	}
	log.Warn("blocked", "address", c.From, l.holder())
}
