package lab

import (
	"context"
	"io"
	"net"
	"time"

	"github.com/stretchr/testify/require"
)

// A Stream is both ends of a TCP connection from a workload to the internet.
type Stream struct{ Near, Far net.Conn }

// Streams opens one from each of these hosts, to a port of [Inside4] that is free.
func (l *Lab) Streams(from ...*Host) (streams []Stream) {
	var listener net.Listener
	// Keepalives would speak first.
	l.Internet.Must(func() (err error) {
		listener, err = (&net.ListenConfig{KeepAlive: -1}).Listen(context.Background(), "tcp", Inside4+":0")
		return err
	})
	defer listener.Close()
	for _, h := range from {
		var s Stream
		h.Must(func() (err error) {
			s.Near, err = (&net.Dialer{Timeout: Timeout, KeepAlive: -1}).Dial("tcp", listener.Addr().String())
			return err
		})
		var err error
		s.Far, err = listener.Accept()
		require.NoError(l, err)
		l.Cleanup(func() { _, _ = s.Near.Close(), s.Far.Close() })
		streams = append(streams, s)
	}
	return streams
}

// Pass sends a byte from one end of a stream to the other, and back.
func Pass(first, second net.Conn, timeout time.Duration) error {
	deadline := time.Now().Add(timeout)
	for _, way := range [][2]net.Conn{{first, second}, {second, first}} {
		if _, err := way[0].Write([]byte{1}); err != nil {
			return err
		}
		_ = way[1].SetReadDeadline(deadline)
		if _, err := io.ReadFull(way[1], make([]byte, 1)); err != nil {
			return err
		}
	}
	return nil
}
