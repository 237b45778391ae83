package main

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// gatewayOnDisk keeps its database beside the checkout, since fsync costs nothing in the lab's folder.
func gatewayOnDisk(l *lab.Lab, overrides ...JSON) *lab.TicketGateway {
	dir, err := os.MkdirTemp(filepath.Join(lab.Root, ".build"), "gateway")
	require.NoError(l, err)
	l.Cleanup(func() { _ = os.RemoveAll(dir) })
	return l.NewTicketGateway(append(overrides, JSON{"stateDir": dir, "leaseTime": "1h"})...).Start()
}

func tickets(p *lab.Program) {
	r := newRival(p, withTunnel)
	g := gatewayOnDisk(r.Lab)
	r.Store("ticket", g.Ticket("billing"))
	r.network = r.Chain(keybridge(r.Lab, lab.Listed(g)))
	var s samples
	for range *rounds {
		for _, secret := range []string{"vpn", "ticket"} {
			w := r.Workload("KEYBRIDGE_SECRET=" + secret)
			quiesce()
			s.add("ADD, "+secret, milliseconds(func() { r.add(w) }))
			r.del(w)
			w.Destroy()
		}
	}
	s.print("ms")
	s.ratio("ADD, ticket", "ADD, vpn", "1.5 or less")
	keyPause(r)
	manyLeases(r.Lab)
}

// keyPause measures the longest wait for an echo while the agent replaces a key ten times.
func keyPause(r *rival) {
	g := gatewayOnDisk(r.Lab, JSON{"profiles": JSON{"brief": JSON{"keyLifetime": "5s"}}})
	r.Store("brief", g.Ticket("brief"))
	conn, _, err := r.Chain(keybridge(r.Lab, lab.Listed(g))).Attach("KEYBRIDGE_SECRET=brief").Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(r, err)
	defer conn.Close()
	startAgent(r.Lab)
	longest := 0.0
	for ; strings.Count(g.Log(), "outcome=new-key") < 10; time.Sleep(time.Millisecond) {
		longest = max(longest, milliseconds(func() { lab.RequireEcho(r, conn, 100) }))
	}
	fmt.Printf("%.0f ms at most for a TCP echo, across ten new keys (goal: under 1000)\n", longest)
}

func manyLeases(l *lab.Lab) {
	var s samples
	next := 0
	enrol := func(g *lab.TicketGateway, from *lab.Host, token string) {
		next++
		body, _ := lab.Enrolment(next)
		for status := 0; status != http.StatusOK; status, _ = g.Request(from, token, body) {
			continue // A source may connect only so often.
		}
	}
	gateways, tokens := map[int]*lab.TicketGateway{}, map[int]string{}
	for _, n := range []int{100, 10_000} {
		gateways[n] = gatewayOnDisk(l)
		tokens[n] = lab.TokenOf(l, gateways[n].Ticket("open"))
		took := milliseconds(func() {
			for i := range n {
				enrol(gateways[n], []*lab.Host{l.Internet, l.Gateway.Host}[i%2], tokens[n])
			}
		})
		fmt.Printf("%.0f enrolments a second, one after another, up to %d\n", float64(n)/took*1000, n)
	}
	for range *rounds {
		for n, g := range gateways {
			quiesce()
			s.add(fmt.Sprint("enrolment at ", n), milliseconds(func() { enrol(g, l.Node, tokens[n]) }))
		}
	}
	g := gateways[10_000]
	fmt.Printf("%.0f MiB of private memory with 10,000 leases\n", lab.Memory(g.Process.Process.Pid, "RssAnon"))
	for range 5 {
		g.Stop(syscall.SIGTERM)
		s.add("start at 10000 (goal: 5000 or less)", milliseconds(func() { g.Start() }))
	}
	id := g.List().Tickets[0].ID
	s.add("revoke at 10000 (goal: 5000 or less)", milliseconds(func() { g.Ctl(0, "revoke", id) }))
	s.print("ms")
	s.ratio("enrolment at 10000", "enrolment at 100", "1.5 or less")
}
