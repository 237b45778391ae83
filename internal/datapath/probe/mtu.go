package probe

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// WireGuard pads to a multiple of step, so no size in between takes less room.
	step = 16
	// floor is below every real path. A host that answers only smaller pings filters them.
	floor = 1008
	// A size counts as lost after this many pings. With a fifth of all packets lost on each way, that
	// is wrong once in 200,000 times for the first size, and once in 500 for the others.
	firstTries, tries = 12, 6
	pause             = 200 * time.Millisecond
)

// ErrNoEcho marks a tunnel in which no address answers pings.
var ErrNoEcho = errors.New("nothing in the tunnel answers a ping")

// PathMTU returns the size of the largest packet, up to mtu, that gets through the tunnel and back. It
// pings the first of targets that answers.
func (t Tunnel) PathMTU(ctx context.Context, mtu int, targets []netip.Addr) (int, error) {
	for _, target := range targets {
		protocol := unix.IPPROTO_ICMP
		if target.Is6() {
			protocol = unix.IPPROTO_ICMPV6
		}
		s, err := t.dial(ctx, unix.SOCK_RAW, protocol, netip.AddrPortFrom(target, 0))
		if errors.Is(err, unix.EPERM) {
			return 0, fmt.Errorf("a ping takes the capability NET_RAW: %w", err)
		}
		if err != nil {
			continue
		}
		p := &pinger{socket: s, six: target.Is6(), id: uint16(rand.Uint32()), reply: make([]byte, mtu+1)}
		size := p.search(mtu)
		s.close()
		if size > 0 || ctx.Err() != nil {
			return size, ctx.Err()
		}
	}
	return 0, ErrNoEcho
}

type pinger struct {
	*socket
	six   bool
	id    uint16
	reply []byte
	// largest is the size of the largest ping that has come back, however late.
	largest int
}

// search returns zero if it learns nothing.
func (p *pinger) search(mtu int) int {
	if !p.passes(min(floor, mtu), tries) {
		return 0
	}
	if p.passes(mtu, firstTries) {
		return mtu
	}
	for lost := (mtu + step - 1) / step; lost-p.largest/step > 1; {
		if middle := (lost + p.largest/step) / 2; !p.passes(middle*step, tries) {
			lost = middle
		}
	}
	// The tunnel may have been down for a while, or the host may limit its answers.
	found := p.largest
	p.largest = 0
	if !p.passes(found, firstTries) {
		return 0
	}
	if p.passes(mtu, firstTries) {
		return mtu
	}
	return found
}

func (p *pinger) passes(size, tries int) bool {
	header := 20
	request := byte(8)
	reply := byte(0)
	if p.six {
		header, request, reply = 40, 128, 129
	}
	message := make([]byte, size-header)
	message[0] = request
	binary.BigEndian.PutUint16(message[4:], p.id)
	// All else is zero, so the checksum has two terms. For IPv6 the kernel puts in its own.
	sum := uint32(request)<<8 + uint32(p.id)
	binary.BigEndian.PutUint16(message[2:], ^uint16(sum+sum>>16))
	for ; tries > 0 && p.largest < size; tries-- {
		_, _ = p.Write(message) // What is not sent is not answered.
		_ = p.SetReadDeadline(time.Now().Add(pause))
		for p.largest < size {
			n, err := p.Read(p.reply)
			if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, os.ErrClosed) {
				break
			}
			got := p.reply[:n]
			if !p.six {
				got = got[min(n, header):] // Only an IPv4 socket hands the header over.
			}
			if len(got) >= 8 && got[0] == reply && binary.BigEndian.Uint16(got[4:]) == p.id {
				p.largest = max(p.largest, min(len(got)+header, len(p.reply)-1))
			}
		}
	}
	return p.largest >= size
}
