package gateway

import (
	"context"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
)

// This file logs the connections of the profiles that ask for it, so that a partner's log line leads to a workload.

var protocolNames = map[uint8]string{
	unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_ICMP: "icmp", unix.IPPROTO_ICMPV6: "icmp",
}

// watchConnections begins with the first such profile, since the kernel then tells of every connection on the machine.
func (g *Gateway) watchConnections(ctx context.Context) (err error) {
	for _, p := range g.Profiles {
		if p.LogsConnections && g.connections == nil {
			g.connections, err = firewall.WatchConnections(ctx, g.logConnection)
		}
	}
	return err
}

func (g *Gateway) logConnection(c firewall.Connection) {
	l := g.auditedHolder(c)
	if l == nil {
		return
	}
	protocol, isKnown := protocolNames[c.Protocol]
	if !isKnown {
		protocol = fmt.Sprint(c.Protocol)
	}
	g.log.Info("connection", "protocol", protocol, "source", c.SeenAs, "destination", c.To, "address", c.From, l.holder())
}

// auditedHolder returns nil for a connection that is not to be logged.
func (g *Gateway) auditedHolder(c firewall.Connection) *lease {
	g.mu.Lock()
	defer g.mu.Unlock()
	slot, isPeers := g.SlotOf(c.From.Addr())
	l := g.bySlot[slot]
	switch {
	case !isPeers:
	case l == nil:
		g.nameless++ // Its lease has ended meanwhile.
	case g.Profiles[l.Profile].LogsConnections:
		return l
	}
	return nil
}

// unlogged counts the connections that may be missing from the log.
func (g *Gateway) unlogged() int {
	if g.connections == nil {
		return 0
	}
	return g.nameless + int(g.connections.Missed())
}
