package integration

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// reportOf returns what list says of one workload, whatever it says of the others.
func reportOf(l *lab.Lab, w *lab.Workload) reconcile.Report {
	l.Helper()
	var reports []reconcile.Report
	output, _ := l.Node.Run(l.CtlCommand("list", "--json"))
	fmt.Fprint(l, output)
	require.NoError(l, json.Unmarshal([]byte(output), &reports), output)
	i := slices.IndexFunc(reports, func(r reconcile.Report) bool { return r.ContainerID == w.ContainerID })
	require.GreaterOrEqual(l, i, 0)
	return reports[i]
}

func awaitFlags(l *lab.Lab, w *lab.Workload, want ...reconcile.Flag) {
	l.Helper()
	l.Eventually(fmt.Sprint(w.ContainerID, " has the flags ", want), func() bool {
		time.Sleep(200 * time.Millisecond)
		return slices.Equal(reportOf(l, w).Flags, want)
	})
}

// awaitLastHandshake returns the time of a handshake that will not be repeated. wireguard-go starts its
// timer after it has sent one, so on a busy machine it can miss the answer, and call again 5 s later.
func awaitLastHandshake(l *lab.Lab, w *lab.Workload) (at time.Time) {
	l.Helper()
	const repeatedWithin = 6 * time.Second
	l.Eventually("the handshakes have ended", func() bool {
		time.Sleep(time.Until(at.Add(repeatedWithin)))
		before := at
		at = reportOf(l, w).Tunnel.LastHandshake
		return !at.IsZero() && at.Equal(before)
	})
	return at
}

// attachTo gives a workload a secret of its own: a file for one account, and a folder for several.
func attachTo(l *lab.Lab, accounts []*lab.Client, args ...string) *lab.Workload {
	l.Helper()
	w := l.Workload(append(args, "KEYBRIDGE_SECRET={workload}")...)
	if len(accounts) == 1 {
		l.Store(w.ContainerID, accounts[0].File())
	} else {
		l.StoreServers(w.ContainerID, accounts...)
	}
	l.Network(allowAll).MustAdd(w)
	return w
}

func accountsAt(gateways ...*lab.Gateway) (accounts []*lab.Client) {
	for _, g := range gateways {
		accounts = append(accounts, g.NewClient())
	}
	return accounts
}

func withKeepalive(l *lab.Lab, g *lab.Gateway) *lab.Workload {
	w := l.Workload("KEYBRIDGE_SECRET={workload}")
	l.Store(w.ContainerID, g.NewClient().File()+"PersistentKeepalive = 2\n")
	l.Network().MustAdd(w)
	return w
}

// healthyWorkloads are quiet in each way that is no fault. Each has spare as a second server, if that is not nil.
func healthyWorkloads(l *lab.Lab, spare *lab.Gateway) map[string]*lab.Workload {
	const discard = 9
	// Each has a server of its own, so that its losses come at even intervals. Three in a row would be a fault.
	lossy, lossyOneWay := l.NewGateway(), l.NewGateway()
	all := map[string]*lab.Workload{}
	l.Internet.Discard(discard)
	for name, at := range map[string]*lab.Gateway{"idle": l.Gateway, "one-way": l.Gateway, "lossy": lossy, "lossy and one-way": lossyOneWay} {
		w := attachTo(l, accountsAt(slices.DeleteFunc([]*lab.Gateway{at, spare}, func(g *lab.Gateway) bool { return g == nil })...))
		w.SeenAs(lab.Inside4)
		if all[name] = w; strings.Contains(name, "one-way") {
			w.Trickle(lab.Inside4, discard)
		} else if name == "lossy" {
			w.Trickle(lab.Inside4, lab.Port)
		}
	}
	for _, server := range []*lab.Gateway{lossy, lossyOneWay} {
		l.Internet.DropForwarded(lab.To(server.Endpoint), lab.Transport(), lab.OneIn(5))
		l.Internet.DropForwarded(lab.From(server.Endpoint), lab.OneIn(5))
	}
	return all
}

func TestTunnelIsUnansweredOnlyWhenItIs(t *testing.T) {
	l := newLab(t)
	dying, forgotten := l.NewGateway(), l.Gateway.NewClient()
	fine := healthyWorkloads(l, nil)
	fine["idle on a dead server"], fine["only keepalives to a dead server"] = attachTo(l, accountsAt(dying)), withKeepalive(l, dying)
	unanswered := map[string]*lab.Workload{
		"traffic": attachTo(l, accountsAt(dying)), "traffic and keepalives": withKeepalive(l, dying),
		"one datagram": attachTo(l, accountsAt(dying)), "a forgotten key": attachTo(l, []*lab.Client{forgotten}),
	}
	for _, w := range slices.Concat(slices.Collect(maps.Values(fine)), slices.Collect(maps.Values(unanswered))) {
		w.AwaitAnswer(lab.Call{Network: "udp", Addr: lab.Inside4})
	}
	// The server has the last word, so that these wait for no answer when it dies.
	for _, name := range []string{"idle on a dead server", "only keepalives to a dead server"} {
		awaitLastHandshake(l, fine[name])
		before := reportOf(l, fine[name]).Tunnel
		dying.Attempt(lab.Call{Network: "udp", Addr: before.Addresses[0].Addr().String()})
		l.Eventually("that has arrived", func() bool { return reportOf(l, fine[name]).Tunnel.ReceivedBytes > before.ReceivedBytes })
	}
	dying.Stop()
	forgotten.Rekey()
	unanswered["a server that was never there"] = attachTo(l, accountsAt(dying))
	for name, w := range unanswered {
		if name == "one datagram" {
			w.Attempt(lab.Call{Network: "udp", Addr: lab.Inside4})
		} else {
			w.Trickle(lab.Inside4, lab.Port)
		}
	}

	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(min(3*time.Second, time.Until(deadline))) {
		output, _ := l.Node.Run(l.CtlCommand("list"))
		for name, w := range fine {
			require.Regexp(t, w.ContainerID+` .* ok `, output, name)
		}
	}
	output := l.Ctl(1, "list")
	for name, w := range unanswered {
		assert.Regexp(t, w.ContainerID+` .* unanswered `, output, name)
	}
	assert.Contains(t, l.Ctl(1, "doctor", l.WriteFile("lab.conflist", string(l.Network().Bytes))), "its server does not answer")
	dying.Start()
	awaitFlags(l, unanswered["traffic"])
	assert.Zero(t, l.InClear())
}

func TestTunnelWaitsForItsServer(t *testing.T) {
	l := newLab(t)
	dead, blackholed := l.NewGateway(), l.NewGateway()
	dead.Stop()
	blackholed.Sysctl("ipv4/ip_forward", "0")
	const probe = "KEYBRIDGE_PROBE=" + lab.Inside4 + ":7"

	w := attachTo(l, accountsAt(dead, blackholed, l.Gateway), "KEYBRIDGE_WAIT=30s", probe)
	report := reportOf(l, w)
	assert.Equal(t, "002.conf", report.Tunnel.Server)
	assert.NotZero(t, report.Tunnel.LastHandshake)
	assert.Equal(t, []reconcile.Flag{"no-agent"}, report.Flags)
	assert.Contains(t, l.Printed(), "no agent runs")
	require.NoError(t, l.Network().Del(w))

	l.Store("dead", dead.NewClient().File())
	l.Store("blackholed", blackholed.NewClient().File())
	for _, tt := range []struct {
		code uint
		says string
		args []string
	}{
		{11, "server does not answer", []string{"KEYBRIDGE_SECRET=dead", "KEYBRIDGE_WAIT=1s"}},
		{11, "probe fails", []string{"KEYBRIDGE_SECRET=blackholed", "KEYBRIDGE_WAIT=3s", probe}},
		{7, "longer than this network's timeout", []string{"KEYBRIDGE_SECRET=dead", "KEYBRIDGE_WAIT=1h"}},
		{102, "probe is not routed", []string{"KEYBRIDGE_SECRET=dead", probe, "KEYBRIDGE_BYPASS=203.0.113.0/24"}},
	} {
		w.SetArgs(tt.args...)
		_, err := l.Network(allowAll).Add(w)
		lab.RequireCode(t, err, tt.code, tt.says)
		l.RequireClean(w)
	}
	assert.Zero(t, l.InClear())
}

func TestTunnelSatisfiesTheGuardOnceItHasAnswered(t *testing.T) {
	for name, allowedIPs := range map[string]string{"full": lab.FullTunnel, "split": lab.SplitTunnel} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client := l.Secret("vpn", func(c *lab.Client) { c.AllowedIPs = allowedIPs })
			client.Rekey()
			w := l.Network().Attach(vpn)
			guard := func(wait string) (string, error) {
				return w.Run(exec.Command(filepath.Join(lab.Bin, "keybridgectl"), "guard", "--wait", wait))
			}
			output, err := guard("1s")
			require.Error(t, err)
			assert.Contains(t, output, "has not answered")
			l.Store("vpn", client.File())
			l.Ctl(0, "sync")
			output, err = guard("30s")
			require.NoError(t, err, output)
			assert.Zero(t, l.InClear())
		})
	}
}

func TestTunnelFindsABlackHole(t *testing.T) {
	l := newLab(t)
	wide := l.NewGateway()
	// 1,328 bytes and WireGuard's 60 fit, and the next multiple of 16 does not.
	l.BlackHole(1400)
	startAgent(l, "--interval", "1000h")
	free, given := attachTo(l, accountsAt(l.Gateway, wide)), attachTo(l, accountsAt(l.Gateway), "KEYBRIDGE_MTU=1400")
	fine := attachTo(l, accountsAt(wide))
	l.Eventually("the MTU is lowered", func() bool { return free.Link("wg0").Attrs().MTU == 1328 })
	upload(l, free)
	awaitFlags(l, given, "mtu-too-large")
	assert.Contains(t, reportOf(l, given).Reasons["mtu-too-large"], "1328")

	assert.NotContains(t, l.Ctl(0, "sync"), "link settings")
	require.NoError(t, l.Network().Check(free))
	for w, mtu := range map[*lab.Workload]int{free: 1328, given: 1400, fine: 1420} {
		assert.Equal(t, mtu, w.Link("wg0").Attrs().MTU)
	}
	// What was found is about one path.
	l.Ctl(0, "sync", "--next", free.ContainerID)
	assert.Equal(t, 1420, free.Link("wg0").Attrs().MTU)
	l.Ctl(0, "sync", "--next", free.ContainerID)
	l.Eventually("the MTU is lowered after a move", func() bool { return free.Link("wg0").Attrs().MTU == 1328 })
	assert.Zero(t, l.InClear())
}

// heldConnections counts those for which the server on a port has a descriptor.
func heldConnections(t *testing.T, h *lab.Host, port uint16) int {
	t.Helper()
	var sockets []*netlink.Socket
	h.Must(func() (err error) { sockets, err = netlink.SocketDiagTCP(unix.AF_INET6); return err })
	sockets = slices.DeleteFunc(sockets, func(s *netlink.Socket) bool { return s.ID.SourcePort != port || s.INode == 0 })
	require.NotEmpty(t, sockets, "not even the listener is there")
	return len(sockets) - 1
}

func TestTunnelHasAStatusPort(t *testing.T) {
	l := newLab(t)
	const page, status = "http://127.0.0.1:8099/healthz", "KEYBRIDGE_STATUS=8099"
	account, forgotten := l.Gateway.NewClient(), l.Gateway.NewClient()
	w, other := attachTo(l, []*lab.Client{account}, status, "KEYBRIDGE_INBOUND=all"), attachTo(l, []*lab.Client{forgotten}, status)
	forgotten.Rekey()
	var squatter net.Listener
	other.Must(func() (err error) { squatter, err = net.Listen("tcp", ":8099"); return err })
	awaitFlags(l, w, "no-agent")
	startAgent(l, "--interval", "1000h")
	says := func(h *lab.Host, url, text string) {
		t.Helper()
		l.Eventually("the status is "+text, func() bool { time.Sleep(100 * time.Millisecond); return strings.Contains(h.Get(url), text) })
	}
	says(w.Host, page, "ok")
	says(l.Node, "http://"+underlay4+":8099/healthz", "ok")
	l.Eventually("the taken port is flagged", func() bool { r := reportOf(l, other); return r.Has("no-status") })
	require.NoError(t, squatter.Close())
	says(other.Host, page, "unanswered")
	says(w.Host, "http://127.0.0.1:8099/metrics", "404")
	w.SeenAs(lab.Inside4)
	l.Gateway.RequireBlocked(lab.Call{Addr: account.Addr4, Port: 8099}, w.Host, func() { requirePing(t, l.Gateway.Host, account.Addr4) })

	// One workload holds every connection that it can get, and sends nothing.
	for range 300 {
		other.Must(func() error {
			conn, err := net.Dial("tcp", "127.0.0.1:8099")
			t.Cleanup(func() { _ = conn.Close() })
			return err
		})
	}
	says(w.Host, page, "ok")
	assert.Less(t, heldConnections(t, other.Host, 8099), 40)

	require.NoError(t, os.Remove(l.Path("secrets", "default", w.ContainerID+".conf")))
	l.Ctl(1, "sync", w.ContainerID)
	says(w.Host, page, "cut")
	require.NoError(t, l.Network().Del(w))
	l.Eventually("the port is closed", func() bool { return w.Get(page) == "" })
}

// A note that is there twice is renewed only once, and the other copy would say that a live server is silent.
func TestTunnelKeepsOneOfEachNoteUnderTraffic(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network().Attach(vpn)
	w.SeenAs(lab.Inside4)
	defer w.Blast(lab.Gateway4)()
	notes := &nftables.Set{Table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge"}, Name: "traffic4"}
	for i := range map[string]int{"kernel": 4, "userspace": 30}[lab.Engine] { // The kernel's is emulated.
		client.Extra = "DNS = " + []string{lab.Gateway4, lab.Inside4}[i%2]
		l.Store("vpn", client.File())
		require.Contains(t, l.Ctl(0, "sync"), "kill switch")
		// A listing may itself repeat an element while the set grows, so it gets more than one try.
		l.Eventually("each note is there once", func() bool {
			var elements []nftables.SetElement
			w.Must(func() (err error) { elements, err = new(nftables.Conn).GetSetElements(notes); return err })
			keys := map[string]bool{}
			for _, e := range elements {
				keys[string(e.Key)] = true
			}
			return len(keys) > 0 && len(keys) == len(elements)
		})
	}
}
