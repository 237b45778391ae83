package main

import (
	"io"
	"net"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const withoutRules, withoutFrameFilter = "keybridge, kill switch flushed", "keybridge, frame filter deleted"

// packets times a fixed amount of work, so that it also runs on a machine whose clock counts instructions.
func packets(p *lab.Program) {
	const roundTrips, bulk = 500, 2 << 20
	rivals := []*rival{newRival(p, withWgQuick), newRival(p, withTunnel), newRival(p, withTunnel), newRival(p, withTunnel)}
	rivals[2].name = withoutRules
	rivals[3].name = withoutFrameFilter
	conns := map[*rival]net.Conn{}
	for _, r := range rivals {
		w := r.Workload(r.args...)
		r.add(w)
		switch r.name {
		case withoutRules:
			w.FlushFirewall()
		case withoutFrameFilter:
			w.DeleteFrameFilter()
		}
		conn, _, err := w.Dial(lab.Call{Addr: lab.Gateway4})
		require.NoError(p, err)
		conns[r] = conn
	}
	var s samples
	small := make([]byte, 32)
	for range *rounds / 5 {
		for _, r := range rivals {
			conn := conns[r]
			s.add("bulk, "+r.name, 1000*milliseconds(func() { lab.RequireEcho(p, conn, bulk) })/(bulk>>10))
			s.add("small, "+r.name, 1000*milliseconds(func() {
				for range roundTrips {
					_, _ = conn.Write(small) // The read fails too.
					_, err := io.ReadFull(conn, small)
					require.NoError(p, err)
				}
			})/roundTrips)
		}
	}
	s.print("µs for a small round trip, and for a KiB there and back")
	for _, kind := range []string{"small, ", "bulk, "} {
		s.ratio(kind+withWgQuick, kind+withTunnel, "0.95 or more")
		s.ratio(kind+withoutRules, kind+withTunnel, "none; this is the kill switch's share")
		s.ratio(kind+withoutFrameFilter, kind+withTunnel, "0.98 or more")
	}
}
