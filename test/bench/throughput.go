package main

import (
	"fmt"
	"io"
	"net"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// transfer returns the Mbit/s of one TCP stream from one host to another's address.
func transfer(t lab.T, from, to *lab.Host, addr string) float64 {
	const length = time.Second
	var listener net.Listener
	var conn net.Conn
	to.Must(func() (err error) { listener, err = net.Listen("tcp", addr+":0"); return err })
	defer listener.Close()
	from.Must(func() (err error) { conn, err = net.Dial("tcp", listener.Addr().String()); return err })
	defer conn.Close()
	sink, err := listener.Accept()
	require.NoError(t, err)
	defer sink.Close()
	go func() {
		for block, err := make([]byte, 1<<17), error(nil); err == nil; _, err = conn.Write(block) {
			continue
		}
	}()
	require.NoError(t, sink.SetReadDeadline(time.Now().Add(length)))
	n, _ := io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{sink}, make([]byte, 1<<17))
	require.NoError(t, conn.(*net.TCPConn).SetLinger(0))
	return float64(n) * 8 / 1e6 / length.Seconds()
}

func throughput(p *lab.Program) {
	ours, theirs := newRival(p, withTunnel), newRival(p, withWgQuick)
	workloads := map[*rival]*lab.Workload{ours: ours.Workload(vpn, "KEYBRIDGE_INBOUND=all"), theirs: theirs.Workload()}
	var tunnelAddr string
	for r, w := range workloads {
		r.add(w)
		tunnelAddr = w.SeenAs(lab.Gateway4)
	}
	memory := func(when string, wait time.Duration) {
		for _, pid := range ours.Workers() {
			time.Sleep(wait)
			fmt.Printf("%.1f MiB PSS for the only worker, %s\n", pss(pid), when)
		}
	}
	memory("idle", 12*time.Second)

	var s samples
	// Single streams differ by a fifth, and the goal leaves a twentieth.
	for range 60 {
		for _, r := range []*rival{theirs, ours} {
			s.add("up, "+r.name, transfer(p, workloads[r].Host, r.Gateway.Host, lab.Gateway4))
			s.add("down, "+r.name, transfer(p, r.Gateway.Host, workloads[r].Host, tunnelAddr))
		}
	}
	memory("at the end of a transfer", 0)
	memory("15 s later", 15*time.Second)
	s.print("Mbit/s")
	s.ratio("up, "+withTunnel, "up, "+withWgQuick, "0.95 or more")
	s.ratio("down, "+withTunnel, "down, "+withWgQuick, "0.95 or more")
	fmt.Println(len(ours.Workers()), "processes run for the tunnel")
	theirs.del(workloads[theirs])
}
