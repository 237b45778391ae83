package main

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// A death is one way for a tunnel to lose its server.
type death struct {
	name, goal string
	args       []string
	// dead counts the servers before the live one that have never been there.
	dead int
	// idle is set for a workload that sends nothing until its server has been dead for a while.
	idle bool
}

// failover ends each tunnel's first server at a moment of its own.
func failover(*lab.Program) {
	for _, limit := range []struct{ setting, goal string }{{"4s", "5"}, {"1s", "2"}} {
		for _, d := range []death{{name: "under traffic"}, {name: "with ten dead servers", dead: 10}, {name: "after a pause", idle: true}} {
			d.name = "failover=" + limit.setting + ", " + d.name
			d.args = []string{"KEYBRIDGE_SECRET={workload}", "KEYBRIDGE_FAILOVER=" + limit.setting}
			d.goal = limit.goal
			own := new(lab.Program)
			measure := d.prepare(own)
			measure()
			own.Close()
		}
	}
}

func (d death) prepare(p *lab.Program) (measure func()) {
	const tunnels = 20
	r := newRival(p, withTunnel)
	spare, gone := r.NewGateway(), r.NewGateway()
	startAgent(r.Lab)
	firsts := map[*lab.Workload]*lab.Gateway{}
	for range tunnels {
		first, w := r.NewGateway(), r.Workload(d.args...)
		accounts := []*lab.Client{first.NewClient()}
		for range d.dead {
			accounts = append(accounts, gone.NewClient())
		}
		r.StoreServers(w.ContainerID, append(accounts, spare.NewClient())...)
		r.add(w)
		require.Equal(p, first.Endpoint, w.SeenAs(lab.Inside4))
		if !d.idle {
			w.Trickle(lab.Inside4, lab.Port)
		}
		firsts[w] = first
	}
	gone.Stop()
	return func() {
		var s samples
		var mu sync.Mutex
		var all sync.WaitGroup
		for w, first := range firsts {
			all.Go(func() {
				time.Sleep(15*time.Second + rand.N(15*time.Second))
				first.Stop()
				if d.idle {
					time.Sleep(5 * time.Second)
				}
				took := milliseconds(func() { awaitCaller(w, spare.Endpoint) })
				mu.Lock()
				defer mu.Unlock()
				s.add(d.name, took/1000)
			})
		}
		all.Wait()
		fmt.Printf("%.1f s median, %.1f s worst of %d until a call gets through (goal: %s at most): %s\n",
			s.quantile(d.name, 0.5), s.quantile(d.name, 1), tunnels, d.goal, d.name)
	}
}

func awaitCaller(w *lab.Workload, want string) {
	for answer := (lab.Answer{}); answer.Caller != want; time.Sleep(10 * time.Millisecond) {
		answer, _ = w.Ask(lab.Call{Addr: lab.Inside4, Timeout: 100 * time.Millisecond})
	}
}

// staying counts the moves of tunnels that have no reason for one. Each has a second server that answers at once.
func staying(p *lab.Program) {
	const each, length, discard = 5, 10 * time.Minute, 9
	r := newRival(p, withTunnel)
	far, spare := r.NewGateway(), r.NewGateway()
	relay := r.Relay(lab.GatewayPort, far, 300*time.Millisecond)
	r.Internet.Discard(discard)
	startAgent(r.Lab)
	kinds := []struct {
		name, probe string
		lossy       bool
		port        uint16
	}{
		{"300 ms and 20% loss each way", "", true, lab.Port},
		{"the same, with a probe", lab.Inside4 + ":7", true, lab.Port},
		{"the same, under a one-way flow", "", true, discard},
		{"a one-way flow", "", false, discard},
	}
	workloads := map[string][]*lab.Workload{}
	for _, kind := range kinds {
		for range each {
			args := []string{"KEYBRIDGE_SECRET={workload}"}
			if kind.probe != "" {
				args = append(args, "KEYBRIDGE_PROBE="+kind.probe)
			}
			w, first := r.Workload(args...), far.NewClient()
			if kind.lossy {
				first.Endpoint = relay.Endpoint
			}
			r.StoreServers(w.ContainerID, first, spare.NewClient())
			r.add(w)
			require.Equal(p, far.Endpoint, w.SeenAs(lab.Inside4))
			w.Trickle(lab.Inside4, kind.port)
			workloads[kind.name] = append(workloads[kind.name], w)
		}
	}
	relay.Loss.Store(20)
	began := time.Now()
	uplinkOutage(p)
	time.Sleep(length - time.Since(began))
	for _, kind := range kinds {
		fmt.Printf("%.0f moves of %d tunnels in %s (goal: 0): %s\n", movesOf(r.Lab, workloads[kind.name]...), each, length, kind.name)
	}
}

func uplinkOutage(p *lab.Program) {
	const tunnels, length = 5, 90 * time.Second
	r := newRival(p, withTunnel)
	first, spare := r.NewGateway(), r.NewGateway()
	startAgent(r.Lab)
	var workloads []*lab.Workload
	var conns []net.Conn
	for range tunnels {
		w := r.Workload("KEYBRIDGE_SECRET={workload}")
		r.StoreServers(w.ContainerID, first.NewClient(), spare.NewClient())
		r.add(w)
		conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
		require.NoError(p, err)
		w.Trickle(lab.Inside4, lab.Port)
		workloads = append(workloads, w)
		conns = append(conns, conn)
	}
	restore := r.Node.DropForwarded()
	time.Sleep(length)
	restore()
	took := milliseconds(func() {
		for _, w := range workloads {
			w.AwaitAnswer(lab.Call{Addr: lab.Inside4, Timeout: 100 * time.Millisecond})
		}
	})
	for _, conn := range conns {
		lab.RequireEcho(p, conn, 1000)
	}
	fmt.Printf("%.0f moves of %d tunnels in %s without an uplink (goal: 0); all answer %.1f s after it, and their connections go on\n",
		movesOf(r.Lab, workloads...), tunnels, length, took/1000)
}

func movesOf(l *lab.Lab, workloads ...*lab.Workload) (moves float64) {
	for line := range strings.Lines(l.Node.Get(metricsPage)) {
		for _, w := range workloads {
			if strings.HasPrefix(line, `keybridge_tunnel_moves_total{container_id="`+w.ContainerID+`"`) {
				var n float64
				_, _ = fmt.Sscan(line[strings.LastIndex(line, " "):], &n)
				moves += n
			}
		}
	}
	return moves
}
