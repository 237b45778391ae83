package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const metricsPage = "http://127.0.0.1:9762/metrics"

// startAgent returns its process id.
func startAgent(l *lab.Lab) int {
	cmd := l.CtlCommand("agent")
	l.Node.Start(cmd)
	l.Eventually("the agent runs", func() bool { return l.Node.Get("http://127.0.0.1:9762/healthz") != "" })
	return cmd.Process.Pid
}

// idleAgent measures after every tunnel's first probe.
func idleAgent(p *lab.Program) {
	length := *idleFor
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
	fmt.Printf("%.1f%% of a core (goal: under 1) and %.0f MiB at its peak (goal: under 50) for the agent with %d idle tunnels, over %.1f passes\n",
		100*share, peak, *crowd, (fetches(r.Lab)-earlier)/float64(*crowd))
	var s samples
	for range 3 {
		s.add("a sync that changes nothing", milliseconds(func() { r.Ctl(0, "sync") }))
	}
	s.print("ms (goal: under 1000)")
}

// fetches returns how many secrets the agent has fetched.
func fetches(l *lab.Lab) (n float64) {
	_, count, _ := strings.Cut(l.Node.Get(metricsPage), `keybridge_store_fetches_total{outcome="ok",store="file"}`)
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

// secretChanges times a file store's new key until the tunnel uses it, and its deletion until the tunnel is cut.
func secretChanges(p *lab.Program) {
	r := newRival(p, withTunnel)
	startAgent(r.Lab)
	client := r.Secret("changing")
	w := r.Workload("KEYBRIDGE_SECRET=changing")
	r.add(w)
	isAnswered := func() bool {
		_, err := w.Ask(lab.Call{Addr: lab.Inside4, Timeout: 50 * time.Millisecond})
		return err == nil
	}
	var s samples
	for range 10 {
		client.Rekey()
		path := r.Store("changing", client.File())
		s.add("a new key", milliseconds(func() { r.Eventually("it answers", isAnswered) }))
		require.NoError(p, os.Remove(path))
		s.add("a deletion", milliseconds(func() { r.Eventually("it is cut", func() bool { return !isAnswered() }) }))
	}
	s.print("ms until it counts (goal: 3000 at most)")
}
