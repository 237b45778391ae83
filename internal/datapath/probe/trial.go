package probe

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// trialPauses separate a trial's handshakes. A reply to any of them counts, however late.
var trialPauses = []time.Duration{250 * time.Millisecond, 350 * time.Millisecond, time.Hour}

// ErrNoReply marks a server that has not answered a trial.
var ErrNoReply = errors.New("the server does not answer")

// Trial shakes hands with a server beside the tunnel, until ctx ends, and returns the round trip. Its datagrams leave
// as the tunnel's do, so the kill switch must admit them. The server then sends this key's traffic to the trial's
// port, until it hears from the key's tunnel again.
func Trial(ctx context.Context, ns *netns.NS, to netip.AddrPort, keys Keys) (time.Duration, error) {
	i, err := newInitiator(keys)
	if err != nil {
		return 0, err
	}
	s, err := dial(ctx, ns, unix.SOCK_DGRAM, 0, to, markAsTunnels)
	if err != nil {
		return 0, err
	}
	defer s.close()
	began := map[*handshake]time.Time{}
	for _, pause := range trialPauses {
		h, message, err := i.begin()
		if err != nil {
			return 0, err
		}
		began[h] = time.Now()
		_, _ = s.Write(message) // What is not sent is not answered.
		if answered := s.awaitReply(i, began, pause); answered != nil {
			return time.Since(began[answered]), nil
		}
		if ctx.Err() != nil {
			break
		}
	}
	return 0, ErrNoReply
}

// awaitReply returns the handshake that has been answered, or nil.
func (s *socket) awaitReply(i *initiator, begun map[*handshake]time.Time, pause time.Duration) *handshake {
	_ = s.SetReadDeadline(time.Now().Add(pause))
	buffer := make([]byte, 128)
	for {
		// Other errors tell of ICMP, which anybody can send.
		n, err := s.Read(buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, os.ErrClosed) {
			return nil
		}
		i.takeCookie(buffer[:n])
		for h := range begun {
			if i.accepts(*h, buffer[:n]) {
				return h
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
