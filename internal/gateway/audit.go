package gateway

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"unsafe"

	"github.com/mdlayher/netlink"
	"github.com/ti-mo/conntrack"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file logs the connections of the profiles that ask for it, so that a partner's log line leads to a workload.
// It also counts those to each destination that a profile lists.

// eventBuffer is the room for conntrack's events that wait to be read.
const eventBuffer = 16 << 20

var protocolNames = map[uint8]string{
	unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_ICMP: "icmp", unix.IPPROTO_ICMPV6: "icmp",
}

func protocolName(number uint8) string { return cmp.Or(protocolNames[number], fmt.Sprint(number)) }

// countsConnections is true of a profile that may have a partner, who can drop its address.
func countsConnections(p config.Profile) bool { return p.ListsDestinations || len(p.Sources) > 0 }

// watchConnections subscribes only once a profile needs it, since the kernel then reports every connection on the machine.
func (g *Gateway) watchConnections(ctx context.Context) error {
	isNeeded := g.logsConnections() || g.hasProfile(countsConnections)
	if g.connections != nil || !isNeeded {
		return nil
	}
	// The library's own listener shows neither an event's sender nor the events that the kernel has dropped.
	const groups = 1<<(unix.NFNLGRP_CONNTRACK_NEW-1) | 1<<(unix.NFNLGRP_CONNTRACK_DESTROY-1)
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: groups})
	if err != nil {
		return fmt.Errorf("cannot watch connections: load the module nf_conntrack_netlink: %w", err)
	}
	g.connections = conn
	_ = conn.SetReadBuffer(eventBuffer) // What does not fit is counted.
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	go func() {
		for ctx.Err() == nil {
			messages, _ := conn.Receive()
			for _, m := range messages {
				// An event with a sender has been copied from another replica, which has logged it.
				if m.Header.PID == 0 {
					g.noteConnection(m)
				}
			}
		}
	}()
	return nil
}

func (g *Gateway) noteConnection(m netlink.Message) {
	var event conntrack.Event
	if event.Unmarshal(m) != nil || event.Flow == nil {
		g.skipped.Add(1)
		return
	}
	out, back := event.Flow.TupleOrig, event.Flow.TupleReply
	isNew := event.Type == conntrack.EventNew
	slot, isPeers := g.admission.Load().SlotOf(out.IP.SourceAddress)
	if !isPeers || !isNew && event.Flow.Status.SeenReply() {
		return
	}
	l, p := g.holderOf(slot)
	if l == nil {
		if isNew {
			g.skipped.Add(1) // Its lease has ended meanwhile.
		}
		return
	}
	protocol := protocolName(out.Proto.Protocol)
	target := targetOf(p, destinationOf(out), protocol)
	g.countConnection(p, target, isNew)
	if !isNew || !p.LogsConnections {
		return
	}
	log := g.log.With("protocol", protocol, "source", destinationOf(back), "destination", sourceOf(back))
	if target.Host != "" {
		log = log.With("name", target.Host)
	}
	log.Info("connection", "address", sourceOf(out), l.holder())
}

func sourceOf(t conntrack.Tuple) netip.AddrPort {
	return netip.AddrPortFrom(t.IP.SourceAddress, t.Proto.SourcePort)
}

func destinationOf(t conntrack.Tuple) netip.AddrPort {
	return netip.AddrPortFrom(t.IP.DestinationAddress, t.Proto.DestinationPort)
}

func (g *Gateway) holderOf(slot config.Slot) (*lease, config.Profile) {
	g.mu.Lock()
	defer g.mu.Unlock()
	l := g.bySlot[slot]
	if l == nil {
		return nil, config.Profile{}
	}
	return l, g.Profiles[l.Profile]
}

// targetOf returns where a connection goes, in the words of the profile's destinations.
func targetOf(p config.Profile, to netip.AddrPort, protocol string) config.Destination {
	ports := spec.PortRange{Protocol: protocol, First: to.Port(), Last: to.Port()}
	if host := p.HostAt[to.Addr()]; host != "" {
		return config.Destination{Host: host, Ports: ports}
	}
	return config.Destination{Prefix: cidr.Single(to.Addr()), Ports: ports}
}

// countConnection takes one that is new, or one that has ended without an answer. Only TCP says whether an answer was due.
func (g *Gateway) countConnection(p config.Profile, target config.Destination, isNew bool) {
	entry, isListed := p.EntryFor(target)
	if !isListed || !countsConnections(p) || target.Ports.Protocol != "tcp" {
		return
	}
	// Both series begin together, so that an alert sees the first failure as an increase.
	opened, unanswered := g.metrics.opened.WithLabelValues(p.Name, entry.Text), g.metrics.unanswered.WithLabelValues(p.Name, entry.Text)
	if isNew {
		opened.Inc()
	} else {
		unanswered.Inc()
	}
}

// unlogged counts the connections that may be missing from the log. That includes all on the machine that came too fast to be read.
func (g *Gateway) unlogged() uint32 {
	if g.connections == nil || !g.logsConnections() {
		return 0
	}
	var counts [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(counts))
	if raw, err := g.connections.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_MEMINFO,
				uintptr(unsafe.Pointer(&counts)), uintptr(unsafe.Pointer(&size)), 0)
		})
	}
	return g.skipped.Load() + counts[unix.SK_MEMINFO_DROPS]
}
