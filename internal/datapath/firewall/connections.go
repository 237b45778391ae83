package firewall

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"unsafe"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A Connection is one that conntrack has just seen for the first time.
type Connection struct {
	Protocol uint8
	// SeenAs is From after NAT. For ICMP, the ports are zero.
	From, To, SeenAs netip.AddrPort
}

// Connections is conntrack's news of this namespace.
type Connections struct{ conn *netlink.Conn }

// WatchConnections calls begun for each, until ctx ends.
func WatchConnections(ctx context.Context, begun func(Connection)) (*Connections, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: 1 << (unix.NFNLGRP_CONNTRACK_NEW - 1)})
	if err != nil {
		return nil, fmt.Errorf("cannot watch connections: load the module nf_conntrack_netlink: %w", err)
	}
	_ = conn.SetReadBuffer(socketBuffer) // What does not fit is counted.
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	go func() {
		for ctx.Err() == nil {
			messages, _ := conn.Receive()
			for _, m := range messages {
				// One with a sender has been copied from another replica, which has logged it.
				if m.Header.PID == 0 && len(m.Data) > nl.SizeofNfgenmsg {
					begun(parseConnection(m.Data[nl.SizeofNfgenmsg:]))
				}
			}
		}
	}()
	return &Connections{conn}, nil
}

// Missed counts those of the whole namespace that came too fast to be read.
func (c *Connections) Missed() uint32 {
	var counts [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(counts))
	raw, err := c.conn.SyscallConn()
	if err != nil {
		return 0
	}
	_ = raw.Control(func(fd uintptr) {
		_, _, _ = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_MEMINFO,
			uintptr(unsafe.Pointer(&counts)), uintptr(unsafe.Pointer(&size)), 0)
	})
	return counts[unix.SK_MEMINFO_DROPS]
}

func parseConnection(data []byte) (c Connection) {
	all := attributes(data)
	c.Protocol, c.From, c.To = parseTuple(all[nl.CTA_TUPLE_ORIG])
	_, _, c.SeenAs = parseTuple(all[nl.CTA_TUPLE_REPLY])
	return c
}

func parseTuple(data []byte) (protocol uint8, from, to netip.AddrPort) {
	tuple := attributes(data)
	addresses := attributes(tuple[nl.CTA_TUPLE_IP])
	ports := attributes(tuple[nl.CTA_TUPLE_PROTO])
	end := func(v4, v6, port uint16) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(append(addresses[v4], addresses[v6]...))
		return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(append(ports[port], 0, 0)))
	}
	protocol = append(ports[nl.CTA_PROTO_NUM], 0)[0]
	return protocol, end(nl.CTA_IP_V4_SRC, nl.CTA_IP_V6_SRC, nl.CTA_PROTO_SRC_PORT), end(nl.CTA_IP_V4_DST, nl.CTA_IP_V6_DST,
		nl.CTA_PROTO_DST_PORT)
}

// attributes returns copies, by their types.
func attributes(data []byte) map[uint16][]byte {
	all := map[uint16][]byte{}
	decoder, err := netlink.NewAttributeDecoder(data)
	for err == nil && decoder.Next() {
		all[decoder.Type()] = decoder.Bytes()
	}
	return all
}
