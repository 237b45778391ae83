package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// transfer returns the Mbit/s of some TCP streams from one host to another's address.
func transfer(t lab.T, streams int, from, to *lab.Host, addr string) float64 {
	return transferTo(t, streams, from, to, addr, addr)
}

// transferTo is for a host behind NAT, which listens at another address than is called.
func transferTo(t lab.T, streams int, from, to *lab.Host, own, called string) float64 {
	const length = time.Second
	var listener net.Listener
	to.Must(func() (err error) { listener, err = net.Listen("tcp4", own+":0"); return err })
	defer listener.Close()
	var received atomic.Int64
	var all sync.WaitGroup
	start := make(chan struct{})
	for range streams {
		var conn net.Conn
		from.Must(func() (err error) {
			conn, err = net.Dial("tcp", fmt.Sprint(called, ":", portOf(listener.Addr())))
			return err
		})
		sink, err := listener.Accept()
		require.NoError(t, err)
		go func() {
			<-start
			for block, err := make([]byte, 1<<17), error(nil); err == nil; _, err = conn.Write(block) {
				continue
			}
		}()
		all.Go(func() {
			<-start
			require.NoError(t, sink.SetReadDeadline(time.Now().Add(length)))
			n, _ := io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{sink}, make([]byte, 1<<17))
			received.Add(n)
			require.NoError(t, errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close(), sink.Close()))
		})
	}
	close(start)
	all.Wait()
	return float64(received.Load()) * 8 / 1e6 / length.Seconds()
}

func throughput(p *lab.Program) {
	ours, theirs := newRival(p, withTunnel), newRival(p, withWgQuick)
	workloads := map[*rival]*lab.Workload{ours: ours.Workload(vpn, "KEYBRIDGE_INBOUND=all"), theirs: theirs.Workload()}
	var tunnelAddr string
	for r, w := range workloads {
		r.add(w)
		tunnelAddr = w.SeenAs(lab.Gateway4)
	}
	memory := func(field, when string, wait time.Duration) {
		for _, pid := range ours.Workers() {
			time.Sleep(wait)
			fmt.Printf("%.1f MiB %s\n", lab.Memory(pid, field), when)
		}
	}
	memory("RssAnon", "of private memory in an idle worker (goal: under 8)", 12*time.Second)

	var s samples
	// Single runs differ by a fifth, and the goal leaves a twentieth.
	for range *rounds * 2 / 5 {
		for _, streams := range []int{1, 8} {
			for _, r := range []*rival{theirs, ours} {
				s.add(fmt.Sprint(streams, " up, ", r.name), transfer(p, streams, workloads[r].Host, r.Gateway.Host, lab.Gateway4))
				s.add(fmt.Sprint(streams, " down, ", r.name), transfer(p, streams, r.Gateway.Host, workloads[r].Host, tunnelAddr))
			}
		}
	}
	memory("VmHWM", "at its peak under TCP (goal: under 128)", 0)
	memory("RssAnon", "of private memory 15 s later", 15*time.Second)
	s.print("Mbit/s")
	for _, way := range []string{"1 up, ", "1 down, ", "8 up, ", "8 down, "} {
		s.ratio(way+withTunnel, way+withWgQuick, "0.95 or more")
	}
	theirs.del(workloads[theirs])

	ours.del(workloads[ours])
	ours.add(workloads[ours])
	workloads[ours].Throttle("eth0", 10e6)
	stop := workloads[ours].Blast(lab.Gateway4)
	memory("VmHWM", "at the peak of a worker under a UDP flood into 10 Mbit/s (goal: under 128)", 15*time.Second)
	fmt.Println(stop(), "datagrams were offered")
}
