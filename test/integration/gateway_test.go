package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// byHand enrols without a node's help, and attaches a workload that sends everything to the gateway, from
// the addresses that it was granted and from others.
func byHand(l *lab.Lab, g *lab.TicketGateway, profile string, lease int, others ...string) *lab.Workload {
	body, key := lab.Enrolment(lease, JSON{"addresses": []string{fmt.Sprint("10.78.0.", lease+1)}})
	status, text := g.Request(l.Node, lab.TokenOf(l, g.Ticket(profile)), body)
	require.Equal(l, http.StatusOK, status, text)
	var grant enrol.Grant
	require.NoError(l, json.Unmarshal([]byte(text), &grant))
	name := fmt.Sprint("by-hand-", lease)
	l.Store(name, fmt.Sprintf("[Interface]\nPrivateKey = %s\nAddress = %s %s\n[Peer]\nPublicKey = %s\nAllowedIPs = %s\nEndpoint = %s\n",
		key, strings.Trim(fmt.Sprint(grant.Addresses), "[]"), strings.Join(others, " "), grant.PublicKey, lab.FullTunnel, g.Config["endpoint"]))
	return l.Network().Attach("KEYBRIDGE_SECRET="+name, "KEYBRIDGE_INBOUND=all")
}

func TestTunnelGatewayConfinesItsPeers(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway()
	g.Config["profiles"].(JSON)["only4"] = JSON{"source": []string{g.Source4}}
	g.Start()
	const linkLocal = "169.254.7.7"
	l.Internet.Configure("lo", linkLocal+"/32")
	l.Internet.Serve(linkLocal, lab.Port)
	g.SeenAs(linkLocal)
	l.Internet.Route("10.78.0.0/16", g.Own4)
	billing, open := byHand(l, g, "billing", 1), byHand(l, g, "open", 2, "10.78.0.2/32")
	partner, only4 := byHand(l, g, "partner", 3), byHand(l, g, "only4", 4, "fd78::5")

	confined := func() {
		g.Redirect(g.Source4, lab.Inside4)
		for _, tt := range []struct {
			from *lab.Workload
			call lab.Call
			at   *lab.Host
		}{
			{billing, lab.Call{Addr: "10.78.0.3"}, open.Host}, {billing, lab.Call{Addr: "fd78::3"}, open.Host},
			{billing, lab.Call{Addr: g.Own4, Port: lab.GatewayPort}, g.Host}, {billing, lab.Call{Addr: g.Own6}, g.Host},
			{billing, lab.Call{Addr: "10.78.0.1", Network: "udp", Port: 53}, g.Host}, {billing, lab.Call{Addr: g.Source4}, l.Internet},
			{billing, lab.Call{Addr: linkLocal}, l.Internet},
			{partner, lab.Call{Addr: lab.Outside4}, l.Internet}, {partner, lab.Call{Addr: lab.Inside6}, l.Internet},
			{only4, lab.Call{Addr: lab.Inside6}, l.Internet},
			{open, lab.Call{Addr: lab.Inside4, Source: "10.78.0.2"}, l.Internet},
		} {
			control := func() { tt.from.AwaitAnswer(lab.Call{Addr: lab.Inside4}) }
			control()
			tt.from.RequireBlocked(tt.call, tt.at, control)
		}
		l.Internet.RequireBlocked(lab.Call{Addr: "10.78.0.2"}, billing.Host, func() { billing.SeenAs(lab.Inside4) })
		assert.Equal(t, []string{g.Source4, g.Own4, g.Own4}, []string{billing.SeenAs(lab.Inside4), open.SeenAs(lab.Inside4), partner.SeenAs(lab.Inside4)})
	}
	confined()
	requirePing(t, billing.Host, "10.78.0.1")

	g.FlushFirewall()
	l.Eventually("the table is back", func() bool { return strings.Contains(g.Log(), "parts=[table]") })
	confined()
	g.DeleteLink("kbgw0")
	l.Eventually("the link is back", func() bool { return strings.Contains(g.Log(), `parts="[link`) })
	assert.Equal(t, g.Source4, byHand(l, g, "billing", 5).SeenAs(lab.Inside4))
	assert.Len(t, g.List().Leases, 5)
	assert.Zero(t, l.InClear())
}

func TestTunnelGatewayReloads(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	network := l.Network(lab.Listed(g))
	workloads := map[string]*lab.Workload{}
	for _, profile := range []string{"open", "billing", "partner"} {
		l.Store(profile, g.Ticket(profile))
		workloads[profile] = network.Attach("KEYBRIDGE_SECRET=" + profile)
	}
	conn, _, err := workloads["open"].Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer conn.Close()
	reload := func(says string) {
		g.WriteConfig()
		require.NoError(t, g.Process.Process.Signal(syscall.SIGHUP))
		l.Eventually("it has logged "+says, func() bool { return strings.Contains(g.Log(), says) })
	}

	g.Config["profiles"] = JSON{"open": JSON{"sorce": []string{g.Source4}}}
	reload("did you mean source?")
	assert.Contains(t, g.Get("http://127.0.0.1:9764/metrics"), "keybridge_gateway_reload_failed 1")
	assert.Equal(t, g.Source4, workloads["billing"].SeenAs(lab.Inside4))

	g.Config["profiles"] = JSON{"open": JSON{}, "partner": JSON{"destinations": []string{"203.0.113.128/25"}, "source": []string{g.Source4}}}
	reload("msg=reloaded")
	control := func() { lab.RequireEcho(t, conn, 1000) }
	workloads["billing"].RequireBlocked(lab.Call{Addr: lab.Inside4}, l.Internet, control)
	workloads["partner"].RequireBlocked(lab.Call{Addr: lab.Inside4}, l.Internet, control)
	assert.Zero(t, l.InClear())
	output := l.Ctl(1, "sync")
	assert.Contains(t, output, "keeps 203.0.113.0/25 blocked")
	assert.Contains(t, output, "no longer in the gateway's configuration")
	assert.Equal(t, g.Source4, workloads["partner"].SeenAs(lab.Outside4))
}

func TestTunnelGatewayRestarts(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway(JSON{"leaseTime": "8s"}).Start()
	l.Store("vpn", g.Ticket("billing"))
	network := l.Network(lab.Listed(g))
	busy, idle, gone := network.Attach(vpn), network.Attach(vpn), network.Attach(vpn)
	require.NoError(t, network.Del(gone))
	l.Eventually("the silent lease has ended", func() bool { return strings.Contains(g.Log(), "its peer is silent") })
	before := g.List().Leases
	require.Len(t, before, 2, "an idle tunnel keeps its lease")
	assert.Equal(t, g.Source4, idle.SeenAs(lab.Inside4))
	require.NoError(t, network.Del(idle))

	stream, _, err := busy.Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer stream.Close()
	datagrams, _, err := busy.Dial(lab.Call{Network: "udp", Addr: lab.Inside4})
	require.NoError(t, err)
	lab.Tag(t, datagrams.(*net.UDPConn))
	arrivals, done := l.Internet.Arrivals(), make(chan uint64)
	var stop atomic.Bool
	go func() {
		var sent uint64
		for ; !stop.Load(); time.Sleep(5 * time.Millisecond) {
			if _, err := datagrams.Write([]byte("?")); err == nil {
				sent++
			}
		}
		done <- sent
	}()
	g.Stop(syscall.SIGKILL)
	time.Sleep(10 * time.Second) // This is longer than leaseTime, and does not count.
	assert.Len(t, g.Start().List().Leases, 2)
	if lab.Engine == "kernel" {
		g.Stop(syscall.SIGTERM)
		g.Start()
	} else {
		startAgent(l, "--interval", "1000h")
	}
	stop.Store(true)
	sent := <-done
	lab.RequireEcho(t, stream, 1000)
	if lab.Engine == "kernel" {
		assert.Equal(t, sent, arrivals.Packets(), "a restart has dropped packets")
	}
	assert.Contains(t, []netip.Addr{before[0].Addresses[0], before[1].Addresses[0]}, g.List().Leases[0].Addresses[0])
}

func TestTunnelGatewayIsKilledDuringEnrolments(t *testing.T) {
	l := newLab(t)
	g, random := l.NewTicketGateway(), rand.New(rand.NewPCG(uint64(envInt(t, "KEYBRIDGE_MODEL_SEED", 1)), 0))
	token := lab.TokenOf(t, g.Ticket("open"))
	var next atomic.Int32
	var acknowledged sync.Map
	for range 12 {
		g.Start()
		var nodes sync.WaitGroup
		answered := make(chan bool, 1)
		for range 4 {
			nodes.Go(func() {
				for status, text := http.StatusOK, ""; status == http.StatusOK; {
					body, key := lab.Enrolment(int(next.Add(1)))
					var grant enrol.Grant
					if status, text = g.Request(l.Node, token, body); status == http.StatusOK && assert.NoError(t, json.Unmarshal([]byte(text), &grant)) {
						_, twice := acknowledged.LoadOrStore(grant.Addresses[0].Addr(), enrol.Key(key.PublicKey()))
						assert.False(t, twice, "%s is given twice", grant.Addresses[0])
					}
					select {
					case answered <- true:
					default:
					}
				}
			})
		}
		<-answered
		time.Sleep(time.Duration(random.IntN(100_000)) * time.Microsecond)
		g.Stop(syscall.SIGKILL)
		nodes.Wait()
	}
	kept := map[netip.Addr]enrol.Key{}
	for _, lease := range g.Start().List().Leases {
		assert.NotContains(t, kept, lease.Addresses[0])
		kept[lease.Addresses[0]] = lease.PublicKey
	}
	count := 0
	for addr, key := range acknowledged.Range {
		assert.Equal(t, key, kept[addr.(netip.Addr)], "the lease of %s is lost", addr)
		count++
	}
	assert.GreaterOrEqual(t, count, 12)
	assert.Equal(t, g.Own4, byHand(l, g, "open", 0).SeenAs(lab.Inside4))
}

func TestGatewayWithAFullDisk(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway()
	dir := g.Config["stateDir"].(string)
	require.NoError(t, errors.Join(os.Mkdir(dir, 0o700), unix.Mount("tmpfs", dir, "tmpfs", 0, "size=256k")))
	defer unix.Unmount(dir, unix.MNT_DETACH) //nolint:errcheck // The lab's mounts end with it.
	ticket, network := g.Start().Ticket("open"), l.Network(lab.Listed(g))
	path := l.Store("vpn", ticket)
	w := network.Attach(vpn)
	require.ErrorIs(t, os.WriteFile(dir+"/filler", make([]byte, 1<<20), 0o600), unix.ENOSPC)

	// The database has some pages to spare.
	granted := 1
	for status := http.StatusOK; status == http.StatusOK; granted++ {
		body, _ := lab.Enrolment(granted)
		status, _ = g.Request(l.Node, lab.TokenOf(t, ticket), body)
	}
	_, err := network.Add(l.Workload(vpn))
	lab.RequireCode(t, err, 11, "its disk is full")
	assert.Contains(t, g.Get("http://127.0.0.1:9764/healthz"), "no space left")
	assert.Len(t, g.List().Leases, granted-1)
	assert.Equal(t, g.Own4, w.SeenAs(lab.Inside4))

	_, _ = g.Run(g.Command("revoke", path))
	w.RequireBlocked(lab.Call{Addr: lab.Inside4}, l.Internet, func() { g.SeenAs(lab.Inside4) })
	require.NoError(t, os.Remove(dir+"/filler"))
	l.Store("vpn", g.Ticket("open"))
	assert.Equal(t, g.Own4, network.Attach(vpn).SeenAs(lab.Inside4))
}

func TestGatewayFacesTheInternet(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	own, other := lab.TokenOf(t, g.Ticket("billing")), lab.TokenOf(t, g.Ticket("open"))
	victim, key := lab.Enrolment(1)
	status, granted := g.Request(l.Node, own, victim)
	require.Equal(t, http.StatusOK, status)
	var grant enrol.Grant
	require.NoError(t, json.Unmarshal([]byte(granted), &grant))

	for _, token := range []string{"", "x", key.String(), own[:43], own + "=", g.List().Tickets[0].ID} {
		for _, body := range []string{victim, "", "{"} {
			status, text := g.Request(l.Node, token, body)
			assert.Equal(t, "403 the ticket is unknown, or has been revoked\n", fmt.Sprint(status, " ", text))
		}
	}
	withKey := func(publicKey fmt.Stringer) string {
		return lab.Encode(JSON{"lease": strings.Repeat("ab", 32), "publicKey": publicKey.String()})
	}
	for body, want := range map[string]int{
		withKey(key.PublicKey()): http.StatusConflict, withKey(grant.PublicKey): http.StatusConflict, victim: http.StatusConflict,
		withKey(enrol.Key{}): http.StatusBadRequest, "{}": http.StatusBadRequest, victim + strings.Repeat(" ", enrol.MaxRequest): http.StatusBadRequest,
	} {
		status, _ := g.Request(l.Node, other, body)
		assert.Equal(t, want, status, body)
	}
	status, _ = g.Request(l.Node, strings.Repeat("a", 16<<10), victim)
	assert.NotEqual(t, http.StatusForbidden, status, "a header past the limit is not read")
	require.Len(t, g.List().Leases, 1)

	// The same id under another profile is another lease.
	body, _ := lab.Enrolment(1, JSON{"addresses": []netip.Addr{grant.Addresses[0].Addr()}})
	status, text := g.Request(l.Node, other, body)
	assert.Equal(t, http.StatusOK, status)
	assert.NotContains(t, text, grant.Addresses[0].String(), "an address that is in use is not granted")
	assert.Contains(t, fmt.Sprint(g.List().Leases), key.PublicKey().String())

	// One source's idle connections shut out only itself, and are closed in the end.
	var idle []net.Conn
	for range 100 {
		l.Internet.Must(func() error {
			conn, err := net.Dial("tcp", g.Config["endpoint"].(string))
			idle = append(idle, conn)
			return err
		})
	}
	_, text = g.Request(l.Node, own, victim)
	assert.Equal(t, granted, text)
	assert.Regexp(t, `keybridge_gateway_dropped_connections_total [1-9]`, g.Get("http://127.0.0.1:9764/metrics"))
	for _, conn := range idle {
		require.NoError(t, conn.SetDeadline(time.Now().Add(lab.Timeout)))
		_, err := io.ReadAll(conn)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, conn.Close())
	}
}
