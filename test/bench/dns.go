package main

import (
	"fmt"
	"sync"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// forwarding compares a query through the forwarder with one that the kill switch redirects.
func forwarding(p *lab.Program) {
	const provider, asked = "10.77.53.1", "10.96.0.10"
	r := newRival(p, withTunnel)
	r.Gateway.Configure("lo", provider+"/32")
	r.Gateway.NameServer(provider, 53)
	workloads := map[string]*lab.Workload{}
	for name, defaults := range map[string]JSON{"redirected": {}, "forwarded": {"zones": "cluster.local@" + asked}} {
		r.Secret(name, func(c *lab.Client) { c.Extra = "DNS = " + provider })
		workloads[name] = r.Chain(keybridge(r.Lab, JSON{"defaults": defaults})).Attach("KEYBRIDGE_SECRET=" + name)
		workloads[name].SeenAs(lab.Inside4)
	}
	// ask returns a way to make one query after another, from one socket.
	ask := func(w *lab.Workload) func() {
		var conn *dns.Conn
		client := new(dns.Client)
		w.Must(func() (err error) { conn, err = client.Dial(asked + ":53"); return err })
		p.Cleanup(func() { _ = conn.Close() })
		return func() {
			reply, _, err := client.ExchangeWithConn(new(dns.Msg).SetQuestion("example.net.", dns.TypeTXT), conn)
			require.NoError(p, err)
			require.Len(p, reply.Answer, 1)
		}
	}
	ask(workloads["forwarded"])()
	time.Sleep(5 * time.Second)
	fmt.Printf("%.1f MiB of private memory in an idle forwarder (goal: under 8)\n", lab.Memory(r.Forwarders()[0], "RssAnon"))

	var s samples
	for range *rounds * 10 {
		for name, w := range workloads {
			s.add(name, 1000*milliseconds(ask(w)))
		}
	}
	s.print("µs for a query from a new socket")
	fmt.Printf("%.2f ms more through the forwarder (goal: 0.5 or less)\n", (s.quantile("forwarded", 0.5)-s.quantile("redirected", 0.5))/1000)

	const clients, each = 32, 3000
	var all sync.WaitGroup
	took := milliseconds(func() {
		for range clients {
			one := ask(workloads["forwarded"])
			all.Go(func() {
				for range each {
					one()
				}
			})
		}
		all.Wait()
	})
	fmt.Printf("%.0f queries a second from %d clients (goal: 5000 or more)\n", clients*each/took*1000, clients)
}
