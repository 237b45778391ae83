package main

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const newConnection, lastWorkload = "a new connection", "the last workload"

// betweenTakeovers keeps the bench below the rate at which the agent follows replicas that answer by turns.
const betweenTakeovers = 4 * time.Second

func replicas(p *lab.Program) {
	takeover(p, false)
	takeover(p, true)
	manyNodes(lab.New(p))
}

// takeover cuts the active replica off under 200 workloads, and then heals the split brain that this leaves.
// It does so again and again, but counts the connections that survive only the first time.
func takeover(p *lab.Program, withConntrackd bool) {
	const count, late = 200, 10
	scope := new(lab.Program)
	defer scope.Close()
	node := newRival(scope, noSecret)
	r := node.NewReplicas()
	node.Store("vpn", r.Declare("billing"))
	for _, g := range []*lab.TicketGateway{r.A, r.B} {
		r.StartKeepalived(g.Start())
	}
	if withConntrackd {
		r.StartConntrackd()
	}
	node.Eventually("one is active", func() bool { return r.IsActive(r.A) != r.IsActive(r.B) })
	first := activeOf(r)
	startAgent(node.Lab)
	network := node.Chain(keybridge(node.Lab, lab.Listed(first)))
	attach := func(n int) (hosts []*lab.Host) {
		for range n {
			w := node.Workload(vpn)
			w.Sysctl("ipv6/conf/default/router_solicitations", "0")
			network.MustAdd(w)
			hosts = append(hosts, w.Host)
		}
		return hosts
	}
	hosts := attach(count - late)
	talking, listening := node.Streams(hosts...), node.Streams(hosts...)
	time.Sleep(15 * time.Second) // They come to rest.
	newest := attach(late)
	hosts = append(hosts, newest...)
	talking = append(talking, node.Streams(newest...)...)
	listening = append(listening, node.Streams(newest...)...)
	time.Sleep(time.Second)

	var s samples
	cut := func(active *lab.TicketGateway) {
		r.Cut(active)
		node.Eventually("the other has taken over", func() bool { return r.IsActive(r.Other(active)) })
		took := untilAnswered(p, hosts, r.Source)
		s.add("the median workload", took.quantile(newConnection, 0.5))
		s.add(lastWorkload, took.quantile(newConnection, 1))
	}
	heal := func(cutOff *lab.TicketGateway) {
		r.Connect(cutOff)
		node.Eventually("the split brain has healed", func() bool { return r.IsActive(r.A) != r.IsActive(r.B) })
		s.add("the last, from the end of the split brain", untilAnswered(p, hosts, r.Source).quantile(newConnection, 1))
	}

	cut(first)
	fmt.Printf("with conntrackd: %t\n", withConntrackd)
	dead := lost(talking, true)
	fmt.Printf("%d of %d connections survive whose workload speaks first\n", count-len(dead), count)
	fmt.Printf("%d had the same source port as another, and %d of those are lost\n",
		len(contenders(talking, talking)), len(contenders(dead, talking)))
	fmt.Printf("%d of %d connections survive whose far side speaks first\n", count-len(lost(listening, false)), count)
	heal(first)

	for range *takeovers - 1 {
		time.Sleep(betweenTakeovers)
		active := activeOf(r)
		forgetLeases(p, r.Other(active))
		cut(active)
		heal(active)
	}
	s.print("ms from the addresses' move")
	fmt.Println("the last workload of each takeover (goal: under 2000):", s.values[lastWorkload])
}

func activeOf(r *lab.Replicas) *lab.TicketGateway {
	if r.IsActive(r.A) {
		return r.A
	}
	return r.B
}

// forgetLeases restarts a standby without its database, so that it has as much to do as in its first takeover.
func forgetLeases(p *lab.Program, g *lab.TicketGateway) {
	g.Stop(os.Interrupt)
	require.NoError(p, os.RemoveAll(g.Config["stateDir"].(string)))
	g.Start()
}

// untilAnswered has all hosts open one connection after another, until each has had an answer.
func untilAnswered(p *lab.Program, hosts []*lab.Host, source string) *samples {
	began := time.Now()
	took := make([]float64, len(hosts))
	var all sync.WaitGroup
	for i, h := range hosts {
		all.Go(func() {
			took[i] = -1
			// Each stays in its namespace. To enter that for every try would take a third of the machine.
			_ = h.Do(func() error {
				for time.Since(began) < lab.Timeout && !isSeenAs(source) {
					time.Sleep(10 * time.Millisecond)
				}
				if time.Since(began) < lab.Timeout {
					took[i] = float64(time.Since(began).Milliseconds())
				}
				return nil
			})
		})
	}
	all.Wait()
	require.NotContains(p, took, -1.0, "a workload is left without its tunnel")
	s := new(samples)
	for _, ms := range took {
		s.add(newConnection, ms)
	}
	return s
}

func isSeenAs(source string) bool {
	const patience = 250 * time.Millisecond
	conn, err := net.DialTimeout("tcp", fmt.Sprint(lab.Inside4, ":", lab.Port), patience)
	if err != nil {
		return false
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	line, _ := bufio.NewReader(conn).ReadString('\n')
	return strings.HasPrefix(line, source+" ")
}

// lost returns the streams through which no byte passes any more.
func lost(streams []lab.Stream, nearFirst bool) (dead []lab.Stream) {
	failures := make([]error, len(streams))
	var all sync.WaitGroup
	for i, s := range streams {
		first, second := s.Far, s.Near
		if nearFirst {
			first, second = s.Near, s.Far
		}
		all.Go(func() { failures[i] = lab.Pass(first, second, 10*time.Second) })
	}
	all.Wait()
	for i, err := range failures {
		if err != nil {
			dead = append(dead, streams[i])
		}
	}
	return dead
}

// contenders returns those of some streams that want the same port of the gateway as another of all, towards the same destination.
func contenders(some, all []lab.Stream) (found []lab.Stream) {
	type claim struct {
		port        int
		destination string
	}
	wanted := func(s lab.Stream) claim { return claim{portOf(s.Near.LocalAddr()), s.Near.RemoteAddr().String()} }
	given := func(s lab.Stream) claim { return claim{portOf(s.Far.RemoteAddr()), s.Near.RemoteAddr().String()} }
	contested := map[claim]bool{}
	for _, s := range all {
		if given(s) != wanted(s) {
			contested[wanted(s)] = true
		}
	}
	for _, s := range some {
		if contested[wanted(s)] {
			found = append(found, s)
		}
	}
	return found
}

func portOf(addr net.Addr) int { return int(netip.MustParseAddrPort(addr.String()).Port()) }

// manyNodes has 50 nodes enrol 10,000 workloads at once, each on a connection of its own.
func manyNodes(l *lab.Lab) {
	const nodes, each, atOnce = 50, 200, 4
	g := gatewayOnDisk(l)
	token := lab.TokenOf(l, g.Ticket("open"))
	bodies := make([]string, nodes*each)
	for i := range bodies {
		bodies[i], _ = lab.Enrolment(i)
	}
	hosts := l.Nodes(nodes)
	before := cpuTime(g.Process.Process.Pid)
	took := milliseconds(func() {
		var all sync.WaitGroup
		for i, share := range slices.Collect(slices.Chunk(bodies, each/atOnce)) {
			all.Go(func() {
				for _, body := range share {
					for status := 0; status != http.StatusOK; status, _ = g.Request(hosts[i%nodes], token, body) {
						continue // A source may connect only so often.
					}
				}
			})
		}
		all.Wait()
	})
	own := cpuTime(g.Process.Process.Pid) - before
	fmt.Printf("%.0f enrolments a second from %d nodes (goal: 1000), and %.2f ms of the gateway's CPU time for each\n",
		float64(len(bodies))/took*1000, nodes, own.Seconds()*1000/float64(len(bodies)))
}
