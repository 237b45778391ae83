package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const archive = "secrets/default/vpn/"

func serverOf(l *lab.Lab, w *lab.Workload) string { return reportOf(l, w).Tunnel.Server }

func TestTunnelFromAnArchiveAsItIsUnpacked(t *testing.T) {
	l := newLab(t)
	other := l.NewGateway()
	client := l.Gateway.NewClient()
	for i := range 426 {
		l.WriteFile(fmt.Sprintf("%sWireGuard/se/se-%03d.conf", archive, i), client.File())
	}
	l.WriteFile(archive+"WireGuard/ch/Zürich 1.CONF", client.At(other).File())
	l.WriteFile(archive+"WireGuard/de/cut.conf.txt", "[Interface]\n")
	l.WriteFile(archive+"__MACOSX/WireGuard/._a.conf", "\x00")
	l.WriteFile(archive+"guide.pdf", strings.Repeat("x", 1200<<10))
	require.NoError(t, os.Chmod(l.WriteFile(archive+"README", ""), 0o664))

	verdict := l.Ctl(0, "validate", l.Path(archive))
	assert.Contains(t, verdict, "servers: 427; left out by the setting servers: 0; unusable: 1")
	assert.Contains(t, verdict, `"WireGuard/de/cut.conf.txt": passed over`)
	assert.Contains(t, l.Ctl(0, "validate", l.Path(archive), "--args", "KEYBRIDGE_SERVERS=*/ch"), "servers: 1; left out by the setting servers: 426")

	network := l.Network()
	w := network.Attach(vpn)
	assert.Equal(t, other.Endpoint, w.SeenAs(lab.Inside4))
	assert.Equal(t, 427, reportOf(l, w).Tunnel.Servers)
	record, err := os.Stat(l.Path("state", "lab", w.ContainerID+":eth0", "record.json"))
	require.NoError(t, err)
	assert.Less(t, record.Size(), int64(12<<10))
	assert.Contains(t, l.Ctl(0, "sync"), "nothing")

	w.SetArgs(vpn, "KEYBRIDGE_SERVERS=wireguard/se/se-3*")
	network.MustAdd(w)
	assert.Equal(t, "WireGuard/se/se-300.conf", serverOf(l, w))
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))

	w.SetArgs(vpn, "KEYBRIDGE_SERVERS=fr-*")
	_, err = network.Add(w)
	lab.RequireCode(t, err, 102, "matches none", "WireGuard/ch/Zürich 1.CONF")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	assert.Zero(t, l.InClear())
}

func TestTunnelProtectsWhatAServerThatIsLeftOutDoes(t *testing.T) {
	l := newLab(t)
	split := l.Gateway.NewClient()
	split.AllowedIPs = lab.SplitTunnel
	l.WriteFile(archive+"split.conf", split.File())
	full := l.WriteFile(archive+"full.conf", l.Gateway.NewClient().File())
	w := l.Network().Attach(vpn, "KEYBRIDGE_SERVERS=split")
	assert.Equal(t, split.Addr4, w.SeenAs(lab.Inside4))
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Outside4})

	require.NoError(t, os.Truncate(full, 30))
	assert.Contains(t, l.Ctl(0, "sync"), "blocked")
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Outside4})
	require.NoError(t, os.Remove(full))
	assert.Contains(t, l.Ctl(0, "sync", "--allow-narrower"), "no longer protects")
	assert.Equal(t, lab.Node4, w.SeenAs(lab.Outside4))
}

func TestTunnelGoesToTheFastestServer(t *testing.T) {
	l := newLab(t)
	startAgent(l, "--interval", "1000h")
	gateways := []*lab.Gateway{l.NewGateway(), l.NewGateway(), l.NewGateway()}
	accounts := accountsAt(gateways...)
	for i, roundTrip := range []time.Duration{900 * time.Millisecond, 0, 450 * time.Millisecond} {
		accounts[i].Endpoint = l.Relay(uint16(6000+i), gateways[i], roundTrip).Endpoint
	}
	// In the order of names, the slowest follows the fastest.
	accounts[0], accounts[2] = accounts[2], accounts[0]
	w := attachTo(l, accounts, "KEYBRIDGE_ORDER=fastest", "KEYBRIDGE_FAILOVER=1s")
	assert.Equal(t, gateways[1].Endpoint, w.SeenAs(lab.Inside4))

	w.Trickle(lab.Inside4, lab.Port)
	gateways[1].Stop()
	w.AwaitSeenAs(lab.Inside4, gateways[2].Endpoint)
	assert.Equal(t, 1, reportOf(l, w).Tunnel.Failovers)
}

func TestTunnelsShareOneKeyOnServersOfTheirOwn(t *testing.T) {
	l := newLab(t)
	startAgent(l, "--interval", "1000h")
	gateways := map[string]*lab.Gateway{}
	account := l.Gateway.NewClient()
	for i := range 11 {
		g := l.NewGateway()
		gateways[g.Endpoint] = g
		// Each server is there twice, as for two ports.
		for _, port := range []string{"a", "b"} {
			l.WriteFile(fmt.Sprint(archive, i, port, ".conf"), account.At(g).File())
		}
	}
	network := l.Network()
	workloads := make([]*lab.Workload, 10)
	for i := range workloads {
		workloads[i] = l.Workload(vpn, "KEYBRIDGE_ORDER=random", "KEYBRIDGE_FAILOVER=2s")
	}
	require.NoError(t, lab.Each(workloads, func(w *lab.Workload) error { _, err := network.Add(w); return err }))
	var first *lab.Gateway
	for _, w := range workloads {
		seenAs := w.SeenAs(lab.Inside4)
		require.Contains(t, gateways, seenAs, "two are on one server")
		if first == nil {
			first = gateways[seenAs]
		}
		delete(gateways, seenAs)
	}
	assert.NotContains(t, l.Ctl(0, "list"), "key-reused")

	workloads[0].Trickle(lab.Inside4, lab.Port)
	first.Stop()
	for free := range gateways {
		workloads[0].AwaitSeenAs(lab.Inside4, free)
	}
	assert.NotContains(t, l.Printed(), "same WireGuard key")
	assert.Zero(t, l.InClear())
}

func TestAgentReadsNoFileThatIsAsItWas(t *testing.T) {
	l := newLab(t)
	l.StoreServers("vpn", accountsAt(l.Gateway, l.Gateway, l.Gateway)...)
	_, get := startAgent(l, "--interval", "100ms")
	w := l.Network().Attach(vpn)
	awaitPasses := func(n int) {
		for range n {
			before := metricLine(get("/metrics"), "keybridge_sync_last_timestamp_seconds")
			l.Eventually("a pass has ended", func() bool { return metricLine(get("/metrics"), "keybridge_sync_last_timestamp_seconds") != before })
		}
	}
	opened := lab.WatchOpens(l, l.Path(archive))
	// The link's own start disturbs it for a while.
	l.Eventually("the passes read nothing", func() bool {
		opened()
		awaitPasses(14)
		return opened() == 0
	})

	// Neither the kernel nor the file's time tells of this change.
	path := l.Path(archive, "000.conf")
	before, err := os.Stat(path)
	require.NoError(t, err)
	client := l.Gateway.NewClient()
	link := l.Path("secrets", "elsewhere")
	require.NoError(t, os.Link(path, link))
	require.NoError(t, os.WriteFile(link, []byte(client.File()), 0o600))
	require.NoError(t, os.Chtimes(link, time.Time{}, before.ModTime()))
	w.AwaitSeenAs(lab.Inside4, client.Addr4)
	assert.Positive(t, opened())
}

func metricLine(page, name string) string {
	_, rest, _ := strings.Cut(page, "\n"+name+" ")
	line, _, _ := strings.Cut(rest, "\n")
	return line
}
