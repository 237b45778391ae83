package probe

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/device"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// handshakePauses separate the handshakes of one probe. A reply to any of them counts, however late.
var handshakePauses = []time.Duration{250 * time.Millisecond, 350 * time.Millisecond, time.Hour}

// ErrNoReply marks a server that has not answered a handshake probe.
var ErrNoReply = errors.New("the server does not answer")

// Handshake shakes hands with a server beside the tunnel, until ctx ends, and returns the round trip. Its datagrams leave
// as the tunnel's do, so the kill switch must admit them. The server then sends this key's traffic to the probe's
// port, until it hears from the key's tunnel again.
func Handshake(ctx context.Context, ns *netns.NS, to netip.AddrPort, keys Keys) (time.Duration, error) {
	s, err := dial(ctx, ns, unix.SOCK_DGRAM, 0, to, markAsTunnels)
	if err != nil {
		return 0, err
	}
	defer s.close()
	p := &prober{socket: s, keys: keys}
	roundTrip, err := p.shakeHands(ctx)
	if !errors.Is(err, errCookie) {
		return roundTrip, err
	}
	retried := time.Now()
	second, err := p.shakeHands(ctx)
	// The cookie has shown that the server is alive. Its silence counts against it only if there was time for an answer.
	if errors.Is(err, ErrNoReply) && time.Since(retried) < 2*roundTrip {
		return roundTrip, nil
	}
	return second, err
}

// errCookie comes with a round trip, and says that the server wants the handshake again.
var errCookie = errors.New("the server is under load")

type prober struct {
	*socket
	keys Keys
	sent []*initiation
	// cookies is nil until a server under load has sent one.
	cookies *device.CookieGenerator
}

// shakeHands returns the round trip of the first handshake that draws a reply.
func (p *prober) shakeHands(ctx context.Context) (time.Duration, error) {
	for _, pause := range handshakePauses {
		next, message, err := initiate(p.keys, p.cookies)
		if err != nil {
			return 0, err
		}
		p.sent = append(p.sent, next)
		_, _ = p.Write(message) // What is not sent is not answered.
		roundTrip, err := p.awaitReply(pause)
		if !errors.Is(err, ErrNoReply) || ctx.Err() != nil {
			return roundTrip, err
		}
	}
	return 0, ErrNoReply
}

func (p *prober) awaitReply(pause time.Duration) (time.Duration, error) {
	_ = p.SetReadDeadline(time.Now().Add(pause))
	buffer := make([]byte, 128)
	for {
		// Other errors tell of ICMP, which anybody can send.
		n, err := p.Read(buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, os.ErrClosed) {
			return 0, ErrNoReply
		}
		for _, sent := range p.sent {
			if sent.isAnsweredBy(buffer[:n]) {
				return time.Since(sent.at), nil
			}
			if p.cookies == nil && sent.takeCookie(buffer[:n]) {
				p.cookies = sent.cookies
				return time.Since(sent.at), errCookie
			}
		}
	}
}

func markAsTunnels(fd int) error {
	return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, datapath.Mark)
}

// SendBeside sends one datagram to an endpoint as the tunnel would, but from a port of its own.
func SendBeside(ns *netns.NS, to netip.AddrPort, payload []byte) error {
	s, err := dial(context.Background(), ns, unix.SOCK_DGRAM, 0, to, markAsTunnels)
	if err != nil {
		return err
	}
	defer s.close()
	_, err = s.Write(payload)
	return err
}
