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

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

// This file logs the connections of the profiles that ask for it, so that a partner's log line leads to a workload.

// eventBuffer is the room for conntrack's events that wait to be read.
const eventBuffer = 16 << 20

var protocolNames = map[uint8]string{
	unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp", unix.IPPROTO_ICMP: "icmp", unix.IPPROTO_ICMPV6: "icmp",
}

// watchConnections subscribes only once a profile asks for it, since the kernel then reports every connection on the machine.
func (g *Gateway) watchConnections(ctx context.Context) error {
	if g.connections != nil || !g.hasProfile(func(p config.Profile) bool { return p.LogsConnections }) {
		return nil
	}
	// The library's own listener shows neither an event's sender nor the events that the kernel has dropped.
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: 1 << (unix.NFNLGRP_CONNTRACK_NEW - 1)})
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
					g.logConnection(m)
				}
			}
		}
	}()
	return nil
}

func (g *Gateway) logConnection(m netlink.Message) {
	var event conntrack.Event
	if event.Unmarshal(m) != nil || event.Flow == nil {
		g.skipped.Add(1)
		return
	}
	out, back := event.Flow.TupleOrig, event.Flow.TupleReply
	l := g.auditedHolder(out.IP.SourceAddress)
	if l == nil {
		return
	}
	protocol := cmp.Or(protocolNames[out.Proto.Protocol], fmt.Sprint(out.Proto.Protocol))
	g.log.Info("connection", "protocol", protocol, "source", destinationOf(back), "destination", destinationOf(out),
		"address", netip.AddrPortFrom(out.IP.SourceAddress, out.Proto.SourcePort), l.holder())
}

func destinationOf(t conntrack.Tuple) netip.AddrPort {
	return netip.AddrPortFrom(t.IP.DestinationAddress, t.Proto.DestinationPort)
}

// auditedHolder returns nil for a source whose connections are not to be logged.
func (g *Gateway) auditedHolder(source netip.Addr) *lease {
	g.mu.Lock()
	defer g.mu.Unlock()
	slot, isPeers := g.SlotOf(source)
	l := g.bySlot[slot]
	switch {
	case !isPeers:
	case l == nil:
		g.skipped.Add(1) // Its lease has ended meanwhile.
	case g.Profiles[l.Profile].LogsConnections:
		return l
	}
	return nil
}

// unlogged counts the connections that may be missing from the log. That includes all on the machine that came too fast to be read.
func (g *Gateway) unlogged() uint32 {
	if g.connections == nil {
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
