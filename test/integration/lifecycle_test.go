package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestDelNeedsOnlyTheNames(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network()
	for _, config := range []JSON{
		{"type": "keybridge", "stateDir": l.Path("state")},
		l.Plugin(JSON{"delegate": JSON{"type": "absent"}, "tunnel": JSON{"name": "other"}, "masquerade": "broken", "store": 1}),
	} {
		w := network.Attach(vpn)
		cmd := l.Chain(config).Command("DEL", w)
		cmd.Env = append(cmd.Env, "CNI_ARGS=;;KEYBRIDGE_X", "CNI_NETNS=")
		_, err := l.Call(cmd)
		require.NoError(t, err)
		l.RequireClean(w)
	}
}

func TestDelWithoutAConfiguredStateDir(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	w := l.Network(JSON{"stateDir": nil}).Attach(vpn)
	_, err := l.Call(l.Chain(JSON{"type": "keybridge"}).Command("DEL", w))
	require.NoError(t, err)
	l.RequireClean(w)
	left, err := os.ReadDir("/run/keybridge/lab")
	require.NoError(t, err)
	assert.Empty(t, left)
}

// Nomad checks a namespace after a restart, replaces one that fails, and adds again without a DEL.
func TestNamespaceReplacedWithoutDel(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	w := l.Workload(vpn)
	lab.RequireCode(t, network.Check(w), 3)
	network.MustAdd(w)

	elsewhere := l.Workload(vpn)
	elsewhere.ContainerID = w.ContainerID
	_, err := network.Add(elsewhere)
	lab.RequireCode(t, err, 8, "DEL it first")

	w.Destroy()
	w.Host = lab.NewHost(t, w.Path)
	lab.RequireCode(t, network.Check(w), 8)
	network.MustAdd(w)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	assert.Len(t, l.Leases(), 2)
	assert.Len(t, l.Workers(), 1)
}

func TestAfterAReboot(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	for i, args := range [][]string{{vpn}, {vpn, "IP=10.88.9.1"}} {
		w := l.Workload(args...)
		l.WriteFile(fmt.Sprint("leases/lab/10.88.9.", i), w.ContainerID+"\r\neth0")
		l.Network().MustAdd(w)
		require.NoError(t, l.Network().Del(w))
		l.RequireClean(w)
	}
}

func TestTunnelOutlivesItsState(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	w := network.Attach(vpn)
	require.NoError(t, os.RemoveAll(l.Path("state")))
	network.MustAdd(w)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))

	require.NoError(t, os.RemoveAll(l.Path("state")))
	require.NoError(t, network.Del(w))
	l.Eventually("the worker has ended with its link", func() bool { return len(l.Workers()) == 0 })
	assert.Empty(t, w.Contents())
	assert.Empty(t, l.Leases())
	require.NoError(t, network.GC())
	l.RequireClean(w)
}

func TestHundredAddsAtOnce(t *testing.T) {
	l := lab.New(t)
	network := l.Network(JSON{"timeout": nil})
	var workloads []*lab.Workload
	var clients []*lab.Client
	for range 100 {
		w := l.Workload("KEYBRIDGE_SECRET={workload}")
		workloads, clients = append(workloads, w), append(clients, l.Secret(w.ContainerID))
	}
	require.NoError(t, lab.Each(workloads, func(w *lab.Workload) error { _, err := network.Add(w); return err }))
	for i, w := range workloads {
		assert.Equal(t, clients[i].Addr4, w.SeenAs(lab.Inside4))
	}
	require.NoError(t, lab.Each(workloads, network.Del))
	l.RequireClean(workloads...)
}

// A workload that has learnt another MAC for its gateway is cut off until that entry ages.
func TestFirstAddsAgreeOnTheBridgesMAC(t *testing.T) {
	l := newLab(t)
	network := l.Network()
	var workloads []*lab.Workload
	for range 20 {
		workloads = append(workloads, l.Workload())
	}
	macs := make(chan string, len(workloads))
	require.NoError(t, lab.Each(workloads, func(w *lab.Workload) error {
		result, err := network.Add(w)
		if err == nil {
			macs <- result.Interfaces[0].Mac
		}
		return err
	}))
	for range workloads {
		require.Equal(t, l.Node.Link("kb0").Attrs().HardwareAddr.String(), <-macs)
	}
}

func TestGCBesideAnAdd(t *testing.T) {
	l := newLab(t)
	client, network, w := l.Secret("vpn"), l.Network(), l.Workload(vpn)
	// The delegate has its lease, and then waits.
	l.Script("bridge", fmt.Sprintf(`%s/bridge || exit
[ "$CNI_COMMAND" != ADD ] || { touch %[2]s/paused; until [ -e %[2]s/go ]; do sleep 0.02; done; }`, lab.Tools, l.Dir))
	added := make(chan error)
	go func() { _, err := network.Add(w); added <- err }()
	l.Eventually("the ADD is under way", func() bool { _, err := os.Stat(l.Path("paused")); return err == nil })

	require.NoError(t, network.GC())
	l.WriteFile("go", "")
	require.NoError(t, <-added)
	assert.Len(t, l.Leases(), 2)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	require.NoError(t, network.Check(w))
}

func TestTunnelRefusesASecondInItsNamespace(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	l.Secret("other")
	w := network.Attach(vpn)
	unharmed := func() {
		t.Helper()
		require.NoError(t, network.Check(w))
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	}

	other, second := secondNetwork(l, JSON{"tunnel": JSON{"name": "wg1"}}), secondInterface(w)
	second.SetArgs("KEYBRIDGE_SECRET=other")
	_, err := other.Add(second)
	lab.RequireCode(t, err, 7, "another attachment")
	require.NoError(t, other.Del(second))
	unharmed()

	second.SetArgs()
	second.IfName = "eth0"
	_, err = other.Add(second)
	lab.RequireCode(t, err, 4, "interface named eth0")
	_, err = l.Call(other.Command("DEL", second))
	require.NoError(t, err)
	unharmed()

	second.IfName = "net1"
	other.MustAdd(second)
	unharmed()
	require.NoError(t, other.Del(second))
	unharmed()
}

func TestTwoTunnelsRaceForANamespace(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	for range 10 {
		first := l.Workload(vpn)
		second := secondInterface(first)
		networks := map[*lab.Workload]*lab.Network{first: l.Network(), second: secondNetwork(l)}
		both := []*lab.Workload{first, second}
		err := lab.Each(both, func(w *lab.Workload) error { _, err := networks[w].Add(w); return err })
		lab.RequireCode(t, err, 7)
		if networks[first].Check(first) != nil {
			require.NoError(t, networks[second].Check(second), "one must have won")
		}
		require.NoError(t, lab.Each(both, func(w *lab.Workload) error { return networks[w].Del(w) }))
		l.RequireClean(first)
	}
}

func TestReusedNamespacePathIsLeftAlone(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	client, network := l.Secret("other"), l.Network()
	for name, remove := range map[string]func(old, tenant *lab.Workload) error{
		"DEL": func(old, _ *lab.Workload) error { return network.Del(old) },
		"GC":  func(_, tenant *lab.Workload) error { return network.GC(tenant) },
	} {
		old := network.Attach(vpn)
		old.Destroy()
		// The new tenant is not keybridge's, so its eth0 bears no mark that would save it.
		tenant := &lab.Workload{Host: lab.NewHost(t, old.Path), RuntimeConf: old.RuntimeConf}
		tenant.ContainerID = "tenant"
		tenant.SetArgs("IgnoreUnknown=1", "KEYBRIDGE_SECRET=other")
		chained := l.Chain(l.Bridge(), l.Plugin(JSON{"delegate": nil}))
		chained.MustAdd(tenant)

		require.NoError(t, remove(old, tenant), name)
		require.NoError(t, chained.Check(tenant), name)
		assert.Equal(t, client.Addr4, tenant.SeenAs(lab.Inside4))
		assert.Len(t, l.Leases(), 2)
		assert.Len(t, l.Workers(), 1)
		require.NoError(t, chained.Del(tenant))
		client.Rekey()
		l.Store("other", client.File())
	}
}

func TestReadOnlyProcSys(t *testing.T) {
	l := newLab(t)
	client, w := l.Secret("vpn"), l.Workload("IgnoreUnknown=1", vpn)
	w.Sysctl("ipv4/conf/all/rp_filter", "1")
	result := l.Chain(l.Bridge()).MustAdd(w)
	cmd := l.Network(JSON{"delegate": nil}).Command("ADD", w, JSON{"prevResult": result})
	cmd.Path, cmd.Args = "/bin/sh", []string{"sh", "-c", `mount -o bind,ro /proc/sys /proc/sys && exec "$0"`, filepath.Join(lab.Bin, "keybridge")}
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	_, err := l.Call(cmd)
	require.NoError(t, err)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
}

func manyRoutes(n int) func(*lab.Client) {
	return func(c *lab.Client) {
		routes := []string{lab.Inside4, lab.Inside6}
		for i := range (n - 2) / 2 {
			// Every other network, so that none can be merged.
			routes = append(routes, fmt.Sprintf("100.%d.%d.0/24", 64+i/128, i%128*2), fmt.Sprintf("2001:db8:%x::/48", 256+2*i))
		}
		c.AllowedIPs = strings.Join(routes, ",")
	}
}

func TestTunnelWithTenThousandRoutes(t *testing.T) {
	l := newLab(t)
	const last = "100.103.12.9"
	client, network := l.Secret("vpn", manyRoutes(10000)), l.Network()
	l.Internet.Configure("lo", last+"/32")
	l.Internet.Serve(last, lab.Port)
	w := network.Attach(vpn)
	assert.Equal(t, client.Addr4, w.SeenAs(last))
	assert.Equal(t, client.Addr6, w.SeenAs(lab.Inside6))
	l.RequireUnreached(w.Host, lab.Call{Addr: last, Device: "eth0"})

	stop := w.Flood(last, "10.88.0.2")
	w.SetArgs(vpn, "KEYBRIDGE_INBOUND=all") // The table is replaced, in many batches.
	network.MustAdd(w)
	stop()
	assert.Zero(t, l.InClear())
	assert.Equal(t, lab.Node4, w.SeenAs(lab.Outside4))
	require.NoError(t, network.Check(w))
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func BenchmarkRoutes(b *testing.B) {
	for _, n := range []int{1000, 10000, 30000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			l := lab.New(b)
			l.Secret("vpn", manyRoutes(n))
			for b.Loop() {
				l.Network().Attach(vpn)
			}
			b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*n), "µs/route")
		})
	}
}

func TestWindowsFileGivesTheSameTunnel(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("clean", split, withDNS), l.Network(sharedKeys)
	l.Store("vpn", "\ufeff"+strings.ReplaceAll(client.File(), "\n", " \r\n"))
	clean, saved := network.Attach("KEYBRIDGE_SECRET=clean"), network.Attach(vpn)
	assert.Len(t, saved.Contents(), len(clean.Contents()))
	assert.Equal(t, client.Addr6, saved.SeenAs(lab.Inside6))
	assert.Equal(t, lab.Node4, saved.SeenAs(lab.Outside4))
}
