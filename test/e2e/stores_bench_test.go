//go:build e2e

package e2e

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// countingProxy stands before the Nomad client agent, which keeps no log of requests.
func countingProxy(l *lab.Lab) (address string, requests func() int) {
	var count atomic.Int64
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "127.0.0.1:4646"})
	proxy.Transport = &http.Transport{DialContext: func(_ context.Context, network, addr string) (conn net.Conn, err error) {
		err = l.Node.Do(func() (err error) { conn, err = net.Dial(network, addr); return err })
		return conn, err
	}}
	var server *httptest.Server
	l.Node.Must(func() error {
		server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { count.Add(1); proxy.ServeHTTP(w, r) }))
		return nil
	})
	l.Cleanup(server.Close)
	return server.URL, func() int { return int(count.Load()) }
}

// BenchmarkStores takes turns among the stores, and reports medians, p99 and requests.
func BenchmarkStores(b *testing.B) {
	l := lab.New(b)
	v, n := startVault(b, l), startNomad(b, l, l.Shipped("conflist/nomad.conflist"), "node", "variables")
	client := l.Secret("vpn")
	v.put("secret/keybridge/default/vpn", client)
	n.put("keybridge/job/vpn-0", client)
	n.put("keybridge/vpn", client)
	n.submit("job", func(*api.Job, map[string]string) {})
	alloc := n.allocs("job", "running", 1)[0]
	address, nomadRequests := countingProxy(l)
	bridge := JSON{"logLevel": "error", "delegate": l.Bridge(JSON{"bridge": "kb1", "ipam": JSON{"type": "host-local", "dataDir": l.Path("leases"), "subnet": "10.89.0.0/24"}})}
	stores := map[string]struct {
		*lab.Network
		requests func() int
	}{
		"file":  {l.Network(bridge), func() int { return 0 }},
		"vault": {l.Network(bridge, v.store()), func() int { return v.requests("") }},
		"nomad": {l.Network(bridge, JSON{
			"store": JSON{"type": "nomad"}, "orchestrator": JSON{"type": "nomad", "address": address, "tokenFile": l.Path("nomad.token")},
		}), nomadRequests},
	}
	stores["file"].Attach()
	workload := func() *lab.Workload { w := l.Workload(vpn); w.ContainerID = alloc.ID; return w }

	took := map[string][]float64{}
	for b.Loop() {
		for name, store := range stores {
			w := workload()
			time.Sleep(60 * time.Millisecond)
			start := time.Now()
			store.MustAdd(w)
			took[name] = append(took[name], time.Since(start).Seconds()*1000)
			require.NoError(b, store.Del(w))
			w.Destroy()
		}
	}
	for name, store := range stores {
		slices.Sort(took[name])
		b.ReportMetric(took[name][b.N/2], name+"-median-ms")
		b.ReportMetric(took[name][b.N*99/100], name+"-p99-ms")
		const attachments = 10
		before := store.requests()
		var workloads []*lab.Workload
		for i := range attachments {
			workloads = append(workloads, workload())
			workloads[i].IfName += string(rune('a' + i))
			store.MustAdd(workloads[i])
		}
		added := store.requests()
		l.Ctl(0, "sync")
		b.ReportMetric(float64(added-before)/attachments, name+"-requests/ADD")
		b.ReportMetric(float64(store.requests()-added), name+"-requests/sync-of-10")
		require.NoError(b, lab.Each(workloads, store.Del))
	}
}
