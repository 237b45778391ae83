//go:build e2e

package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file has destinations by name, with CoreDNS as the gateway's resolver.

const (
	resolverAt = "203.0.113.53"
	// The partner has these addresses beside the lab's usual ones.
	second4, third4 = "203.0.113.11", "203.0.113.12"
	gatewayMetrics  = "http://127.0.0.1:9764/metrics"
)

// A zone is example.com, which the certificate of package httptest has names in.
type zone struct {
	t      *testing.T
	lab    *lab.Lab
	serial int
	server *exec.Cmd
}

func startZone(t *testing.T, l *lab.Lab, records ...string) *zone {
	l.Internet.Configure("lo", resolverAt+"/32", second4+"/32", third4+"/32")
	l.Internet.Serve(second4, lab.Port)
	l.Internet.Serve(third4, lab.Port)
	z := &zone{t: t, lab: l}
	z.write(records...)
	const corefile = "example.com {\n bind %s\n file %s {\n reload 100ms\n }\n}\n"
	z.server = startOn(t, l, l.Internet, "coredns", "-conf", l.WriteFile("servers/Corefile", fmt.Sprintf(corefile, resolverAt, l.Path("servers", "zone"))))
	return z
}

func (z *zone) write(records ...string) {
	z.serial++
	z.lab.WriteFile("servers/zone", fmt.Sprintf("$ORIGIN example.com.\n@ 1 SOA ns hostmaster %d 1 1 1 1\n%s\n", z.serial, strings.Join(records, "\n")))
}

// withResolver has the keys of a gateway that asks the zone's server.
var withResolver = JSON{"resolvers": []string{resolverAt}, "nameSubnets": []string{"100.80.0.0/16"}}

// addressOf returns the one that stands for a name of the zone. A workload's forwarder gives it, whichever resolver is asked.
func addressOf(w *lab.Host, name, like string) string {
	return w.AddressOf(lab.Call{Addr: resolverAt}, name+".example.com", like)
}

func awaitServer(l *lab.Lab, w *lab.Host, name, server string) {
	l.Helper()
	l.Eventually(name+" leads to "+server, func() bool {
		answer, _ := w.Ask(lab.Call{Addr: addressOf(w, name, server), Timeout: time.Second})
		return answer.Server == server
	})
}

func TestNamesFollowARealResolver(t *testing.T) {
	l := lab.New(t)
	fixed := []string{
		"daily 86400 A " + lab.Inside4, "daily 86400 AAAA " + lab.Inside6, "alias 86400 CNAME moving",
		"many 60 A " + lab.Inside4, "many 60 A " + second4, "many 60 A " + third4, "others 60 A " + second4,
	}
	z := startZone(t, l, append(fixed, "moving 0 A "+second4)...)
	g := l.NewTicketGateway(withResolver)
	g.Config["profiles"] = JSON{
		"billing": JSON{"source": []string{g.Source4, g.Source6}, "destinations": []string{
			"daily.example.com:7", "daily.example.com:443", "moving.example.com:7", "alias.example.com:7", "many.example.com:7-8",
		}},
		"others": JSON{"destinations": []string{"others.example.com"}, "otherTraffic": "block"},
	}
	l.Store("vpn", g.Start().Ticket("billing"))
	l.Store("others", g.Ticket("others"))
	network := l.Network(lab.Listed(g))
	w, other := network.Attach(vpn).Host, network.Attach("KEYBRIDGE_SECRET=others").Host
	for _, server := range []string{lab.Inside4, lab.Inside6} {
		awaitServer(l, w, "daily", server)
	}
	assert.Equal(t, g.Source6, w.SeenAs(addressOf(w, "daily", lab.Inside6)))
	for _, server := range []string{lab.Inside4, second4, third4} {
		awaitServer(l, w, "many", server)
	}
	checkCertificate(t, l, w)

	// An open connection stays where it is, and the next goes to the new address.
	awaitServer(l, w, "alias", second4)
	awaitServer(l, w, "moving", second4)
	open, _, err := w.Dial(lab.Call{Addr: addressOf(w, "moving", lab.Inside4)})
	require.NoError(t, err)
	defer open.Close()
	z.write(append(fixed, "moving 0 A "+third4)...)
	moved := time.Now()
	awaitServer(l, w, "moving", third4)
	t.Logf("an answer with a TTL of 0 counts after %s", time.Since(moved).Round(10*time.Millisecond))
	awaitServer(l, w, "alias", third4)
	lab.RequireEcho(t, open, 1000)

	// Under block, neither another profile's name nor the real address of its own is open.
	awaitServer(l, other, "others", second4)
	control := func() { other.SeenAs(addressOf(other, "others", lab.Inside4)) }
	other.RequireBlocked(lab.Call{Addr: addressOf(w, "daily", lab.Inside4)}, l.Internet, control)
	other.RequireBlocked(lab.Call{Addr: second4}, l.Internet, control)

	_, err = w.Ask(lab.Call{Addr: addressOf(w, "many", lab.Inside4), Port: 8})
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	l.Eventually("that is counted", func() bool {
		return strings.Contains(g.Get(gatewayMetrics), `unanswered_connections_total{destination="many.example.com:7-8",profile="billing"} 1`)
	})
	assert.Contains(t, g.Get(gatewayMetrics), `unanswered_connections_total{destination="daily.example.com:7",profile="billing"} 0`)
	assert.NotContains(t, g.Log(), "msg=restored")
	listing, err := g.Run(command(t, "nft", "list", "ruleset"))
	require.NoError(t, err, listing)

	// The last addresses outlast the resolver, and then the gateway's process too.
	require.NoError(t, z.server.Process.Kill())
	l.Eventually("the metric says so", func() bool { return strings.Contains(g.Get(gatewayMetrics), `name_stale{name="moving.example.com"} 1`) })
	assert.Regexp(t, `does not resolve.*name=moving.example.com .*does not answer`, g.Log())
	g.Stop(syscall.SIGTERM)
	g.Start()
	l.Ctl(lab.AnyCode, "sync")
	startAgent(t, l)
	awaitServer(l, w, "moving", third4)
}

// checkCertificate has a client verify that of the partner, by its name.
func checkCertificate(t *testing.T, l *lab.Lab, w *lab.Host) {
	server := httptest.NewUnstartedServer(http.NotFoundHandler())
	require.NoError(t, server.Listener.Close())
	l.Internet.Must(func() (err error) { server.Listener, err = net.Listen("tcp", lab.Inside4+":443"); return err })
	server.StartTLS()
	defer server.Close()
	roots := x509.NewCertPool()
	roots.AddCert(server.Certificate())
	var conn net.Conn
	address := addressOf(w, "daily", lab.Inside4)
	w.Must(func() (err error) { conn, err = net.DialTimeout("tcp", address+":443", lab.Timeout); return err })
	client := tls.Client(conn, &tls.Config{ServerName: "daily.example.com", RootCAs: roots})
	defer client.Close()
	require.NoError(t, client.Handshake())
}

func TestNameLeadsToNothingOfTheGateways(t *testing.T) {
	l := lab.New(t)
	const linkLocal = "169.254.7.7"
	g := l.NewTicketGateway(withResolver)
	g.Config["profiles"] = JSON{"billing": JSON{"destinations": []string{"control.example.com", "bad.example.com", "!" + third4 + "/32"}}}
	z := startZone(t, l, "control 60 A "+lab.Inside4)
	l.Store("vpn", g.Start().Ticket("billing"))
	network := l.Network(lab.Listed(g))
	w, neighbour := network.Attach(vpn), network.Attach(vpn, "KEYBRIDGE_INBOUND=all")
	l.Internet.Configure("lo", linkLocal+"/32")
	awaitServer(l, w.Host, "control", lab.Inside4)
	control := func() { w.SeenAs(addressOf(w.Host, "control", lab.Inside4)) }
	places := map[string]*lab.Host{g.Own4: g.Host, g.Source4: g.Host, "10.78.0.1": g.Host, "127.0.0.1": g.Host, linkLocal: l.Internet}
	for _, lease := range g.List().Leases {
		if lease.Workload.ID == neighbour.ContainerID {
			places[lease.Addresses[0].String()] = neighbour.Host
		}
	}
	require.Len(t, places, 6)
	for address, host := range places {
		z.write("control 60 A "+lab.Inside4, "bad 0 A "+address)
		l.Eventually("the gateway has seen "+address, func() bool { return strings.Contains(g.Log(), "it resolves to "+address+",") })
		w.RequireBlocked(lab.Call{Addr: addressOf(w.Host, "bad", lab.Inside4)}, host, control)
	}

	z.write("control 60 A "+lab.Inside4, "bad 0 A "+third4, "bad 0 A "+second4)
	awaitServer(l, w.Host, "bad", second4)
	for range 30 {
		assert.Equal(t, second4, w.AwaitAnswer(lab.Call{Addr: addressOf(w.Host, "bad", lab.Inside4)}).Server, "a range that is taken out")
	}
}

func TestNamesOutlastATakeover(t *testing.T) {
	l := lab.New(t)
	startZone(t, l, "many 60 A "+lab.Inside4, "many 60 A "+second4, "many 60 A "+third4)
	const zoneResolver = "203.0.113.153"
	l.Internet.Configure("lo", zoneResolver+"/32")
	l.Internet.NameServer(zoneResolver, 53)
	r := l.NewReplicas(withResolver, JSON{"dns": []string{resolverAt}})
	r.Billing["destinations"] = []string{"many.example.com:7"}
	r.Billing["otherTraffic"] = "block"
	r.A.WriteConfig()
	l.Store("vpn", r.Declare("billing-2027"))
	r.A.Start()
	r.B.Start()
	r.MoveTo(r.A)
	startAgent(t, l)
	w := l.Network(lab.Listed(r.A), JSON{"defaults": JSON{"zones": []string{"corp.example@" + zoneResolver}}}).Attach(vpn).Host
	assert.Equal(t, zoneResolver, w.AnsweredBy(lab.Call{Addr: resolverAt}, "wiki.corp.example."))
	awaitServer(l, w, "many", second4)
	var open []net.Conn
	for range 6 {
		conn, _, err := w.Dial(lab.Call{Addr: addressOf(w, "many", lab.Inside4)})
		require.NoError(t, err)
		defer conn.Close()
		open = append(open, conn)
	}
	r.MoveTo(r.B)
	for _, conn := range open {
		lab.RequireEcho(t, conn, 100)
	}
	assert.Equal(t, r.Source, w.SeenAs(addressOf(w, "many", lab.Inside4)))
	assert.Len(t, r.B.List().Leases, 1)
}

func TestNomadJobIsAdmittedByItsName(t *testing.T) {
	l := lab.New(t)
	startZone(t, l, "api 60 A "+lab.Inside4)
	g := l.NewTicketGateway(withResolver)
	g.Config["profiles"] = JSON{"billing": JSON{
		"source": []string{g.Source4}, "admit": []string{"prod/default/billing"}, "destinations": []string{"api.example.com:7"},
	}}
	key := strings.Trim(lab.Encode(l.NodeTicket(g.ClusterTicket("prod-2027"))), "{}")
	g.Start()
	n := startNomad(t, l, strings.Replace(l.Shipped("conflist/nomad.conflist"), `"allow":`, key+`, "allow":`, 1), "node", "variables")
	for _, job := range []string{"billing", "stranger"} {
		n.submit(job, func(_ *api.Job, args map[string]string) {
			args["KEYBRIDGE_SECRET"] = "profile:billing"
			args["K8S_POD_NAME"] = "billing"
		})
	}
	assert.Contains(t, events(n.allocs("stranger", "failed", 1)[0]), "prod/default/stranger")
	w := n.host(n.allocs("billing", "running", 1)[0])
	w.AwaitSeenAs(addressOf(w, "api", lab.Inside4), g.Source4)
	assert.Zero(t, l.InClear())
}

// Docker's resolver asks from the node, and so would give the container the partner's real address.
func TestDockerContainerReachesAName(t *testing.T) {
	e := startDocker(t)
	l := e.lab
	startZone(t, l, "api 60 A "+lab.Inside4)
	g := l.NewTicketGateway(withResolver)
	g.Config["profiles"] = JSON{"billing": JSON{
		"source": []string{g.Source4}, "admit": []string{"prod/*/*"}, "destinations": []string{"api.example.com:7"},
	}}
	policy := l.NodeTicket(g.ClusterTicket("prod-2027"))
	policy["environment"] = true
	e.setPolicy(policy)
	g.Start()
	e.run("network create shop")
	e.run("run -d --name plain --network shop busybox nc -ll -p 80 -e echo neighbour")
	e.run("run -d --name billing --network shop RUNTIME --env KEYBRIDGE_SECRET=profile:billing --env KEYBRIDGE_DNS=keep busybox sleep 600")
	assert.Equal(t, g.Source4+" "+lab.Inside4, e.run("exec billing sh -c", "nc -w 5 api.example.com 7 </dev/null"))
	assert.Equal(t, "neighbour", e.run("exec billing sh -c", "nc -w 5 plain 80 </dev/null"))
	assert.Contains(t, e.run("exec billing nslookup -type=txt other.example.net"), `"127.0.0.1"`)
	assert.NotContains(t, e.node.Log(), "api.example.com.\t")
	e.run("rm -f billing plain")
	e.requireClean()
}
