package sockets

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"time"

	mdsocket "github.com/mdlayher/socket"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

const (
	// The far side gets so many probes, with a pause after each.
	probes, probePause = 3, 450 * time.Millisecond
	// captureTimeout is how long the sockets get to send their ACKs.
	captureTimeout = 150 * time.Millisecond
	// Between two readings of the link, so many sockets get their challenge. Their ACKs fit into a socket's buffer.
	challengesAtOnce = 64
)

// A Tunnel is a link with its addresses.
type Tunnel struct {
	NS        *netns.NS
	Link      string
	Addresses []netip.Prefix
}

// Probe has each open connection through the tunnel send a keepalive. That gives it a place in the NAT of a new server or
// replica, or draws a reset from the far side. With abortsSilent, it aborts those that get no answer, and counts them.
func (t Tunnel) Probe(ctx context.Context, abortsSilent bool) (aborted int, err error) {
	d, err := openDiag(t.NS)
	if err != nil {
		return 0, err
	}
	defer d.conn.Close()
	addrs := addrsOf(t.Addresses)
	found, err := d.list(open, addrs)
	if len(found) == 0 {
		return 0, err
	}
	w, err := t.openWire()
	defer w.close()
	if err != nil {
		return 0, fmt.Errorf("cannot probe the workload's connections, which takes the capability NET_RAW: %w", err)
	}
	acks := w.collectACKs(ctx, found)
	// The challenges have counted as segments too.
	silent, err := d.list(open, addrs)
	maps.DeleteFunc(silent, func(f flow, _ socket) bool { return acks[f] == nil })
	for sent := 0; sent < probes && len(silent) > 0 && err == nil; sent++ {
		for f, s := range silent {
			w.send(keepalive(acks[f], found[f].unacknowledged), s.local, s.remote)
		}
		if !sleep(ctx, probePause) {
			return 0, nil
		}
		found, err = d.list(open, addrs)
		maps.DeleteFunc(silent, func(f flow, s socket) bool { return found[f].received != s.received })
	}
	if err != nil || !abortsSilent {
		return 0, err
	}
	return len(silent), d.abortAll(silent)
}

// A wire sends packets of its own making into a namespace, and sees those on the tunnel's link.
type wire struct{ capture, raw4, raw6 *mdsocket.Conn }

func (t Tunnel) openWire() (w wire, err error) {
	link, err := t.NS.Netlink.LinkByName(t.Link)
	if err != nil {
		return w, err
	}
	err = t.NS.Do(func() error {
		var captureErr, rawErr error
		w.capture, captureErr = mdsocket.Socket(unix.AF_PACKET, unix.SOCK_DGRAM, 0, "packet", nil)
		w.raw4, rawErr = mdsocket.Socket(unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_RAW, "raw", nil)
		w.raw6, _ = mdsocket.Socket(unix.AF_INET6, unix.SOCK_RAW, unix.IPPROTO_RAW, "raw", nil) // Without IPv6, no connection needs it.
		return errors.Join(captureErr, rawErr)
	})
	if err != nil {
		return w, err
	}
	everyProtocol := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	return w, w.capture.Bind(&unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: link.Attrs().Index})
}

func (w wire) close() {
	for _, conn := range []*mdsocket.Conn{w.capture, w.raw4, w.raw6} {
		if conn != nil {
			_ = conn.Close()
		}
	}
}

// send drops its error. A packet that cannot be sent is like one that is lost.
func (w wire) send(s segment, from, to netip.AddrPort) {
	if to.Addr().Is4() {
		_ = w.raw4.Sendto(context.Background(), s.packet(from, to), unix.MSG_DONTWAIT, &unix.SockaddrInet4{Addr: to.Addr().As4()})
	} else {
		_ = w.raw6.Sendto(context.Background(), s.packet(from, to), unix.MSG_DONTWAIT, &unix.SockaddrInet6{Addr: to.Addr().As16()})
	}
}

// collectACKs has each socket send an ACK, and returns those that it has seen leave. Only they show the sequence numbers.
func (w wire) collectACKs(ctx context.Context, sockets map[flow]socket) map[flow]segment {
	acks := map[flow]segment{}
	awaited := map[flow]bool{}
	for f := range sockets {
		w.send(challenge(), f.remote, f.local)
		awaited[f] = true
		if len(awaited) == challengesAtOnce {
			w.readACKs(ctx, awaited, acks)
		}
	}
	w.readACKs(ctx, awaited, acks)
	return acks
}

// readACKs adds those of the awaited flows to acks, and empties awaited.
func (w wire) readACKs(ctx context.Context, awaited map[flow]bool, acks map[flow]segment) {
	const longestACK = ipv6HeaderSize + 60
	defer clear(awaited)
	ctx, cancel := context.WithTimeout(ctx, captureTimeout)
	defer cancel()
	packet := make([]byte, longestACK+1)
	for len(awaited) > 0 {
		size, _, err := w.capture.Recvfrom(ctx, packet, 0)
		if err != nil {
			return
		}
		if f, ack := parseACK(packet[:size]); awaited[f] {
			acks[f] = ack
			delete(awaited, f)
		}
	}
}
