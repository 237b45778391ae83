package main

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// startAgent returns its process id.
func startAgent(l *lab.Lab) int {
	cmd := l.CtlCommand("agent")
	l.Node.Start(cmd)
	l.Eventually("the agent runs", func() bool { return l.Node.Get("http://127.0.0.1:9762/healthz") != "" })
	return cmd.Process.Pid
}

// failover ends each tunnel's first server at a moment of its own, under ten datagrams a second.
func failover(p *lab.Program) {
	const tunnels = 20
	r := newRival(p, withTunnel)
	spare := r.NewGateway()
	startAgent(r.Lab)
	var s samples
	var mu sync.Mutex
	var all sync.WaitGroup
	for range tunnels {
		first, w := r.NewGateway(), r.Workload("KEYBRIDGE_SECRET={workload}")
		r.StoreServers(w.ContainerID, first.NewClient(), spare.NewClient())
		r.add(w)
		w.Trickle(lab.Inside4, lab.Port)
		require.Equal(p, first.Endpoint, w.SeenAs(lab.Inside4))
		all.Go(func() {
			time.Sleep(10*time.Second + rand.N(20*time.Second))
			first.Stop()
			took := milliseconds(func() {
				for answer := (lab.Answer{}); answer.Caller != spare.Endpoint; time.Sleep(10 * time.Millisecond) {
					answer, _ = w.Ask(lab.Call{Addr: lab.Inside4, Timeout: 100 * time.Millisecond})
				}
			})
			mu.Lock()
			defer mu.Unlock()
			s.add("failover", took/1000)
		})
	}
	all.Wait()
	fmt.Printf("%.1f s median, %.1f s worst of %d, from a server's death until a call gets through the next (goal: 20 at most)\n",
		s.quantile("failover", 0.5), s.quantile("failover", 1), tunnels)
}

// idleAgent measures a quarter of an hour, which holds three passes of sync on average, after every tunnel's first probe.
func idleAgent(p *lab.Program) {
	const length = 15 * time.Minute
	r := newRival(p, withTunnel)
	r.crowd(*crowd)
	pid := startAgent(r.Lab)
	for probed := 0; probed < *crowd; time.Sleep(5 * time.Second) {
		records, _ := filepath.Glob(r.Path("state", "lab", "*", "record.json"))
		probed = len(slices.DeleteFunc(records, func(path string) bool {
			text, _ := os.ReadFile(path)
			return !bytes.Contains(text, []byte("probedMTU"))
		}))
	}
	time.Sleep(20 * time.Second)
	earlier := fetches(r.Lab)
	before := cpuTime(pid)
	time.Sleep(length)
	share, peak := (cpuTime(pid)-before).Seconds()/length.Seconds(), lab.Memory(pid, "VmHWM")
	fmt.Printf("%.1f%% of a core (goal: under 5) and %.0f MiB at its peak (goal: under 100) for the agent with %d idle tunnels, over %.1f passes\n",
		100*share, peak, *crowd, (fetches(r.Lab)-earlier)/float64(*crowd))
}

// fetches returns how many secrets the agent has fetched.
func fetches(l *lab.Lab) (n float64) {
	_, count, _ := strings.Cut(l.Node.Get("http://127.0.0.1:9762/metrics"), `keybridge_store_fetches_total{outcome="ok",store="file"}`)
	_, _ = fmt.Sscan(count, &n)
	return n
}

// cpuTime is a process's own, in user and kernel mode.
func cpuTime(pid int) time.Duration {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	fields := strings.Fields(string(text))
	var user, kernel time.Duration
	_, _ = fmt.Sscan(fields[13]+" "+fields[14], &user, &kernel)
	return (user + kernel) * 10 * time.Millisecond
}
