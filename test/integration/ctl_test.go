package integration

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestTunnelIsListed(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	w := network.Attach(vpn)
	network.Attach()
	assert.Zero(t, list(l, 0)[0].Tunnel.LastHandshake)
	w.SeenAs(lab.Inside4)
	w.Attempt(lab.Call{Network: "udp", Addr: lab.Inside4, Source: "10.88.0.2"})
	table := l.Ctl(0, "list")
	assert.Regexp(t, `workload-1 +- +lab +10.88.0.2/16,fd88::2/64 +ok +`+lab.Engine+` +vpn +20\S+ +`+
		regexp.QuoteMeta(client.Key.PublicKey().String())+` +198.51.100.2:51820 +\w+ ago +[1-9]\d+ +[1-9]\d+ +1 +wireguard +-\n`, table)
	assert.Regexp(t, `workload-2 +- +lab +10.88.0.3/16,fd88::3/64 +ok +-`, table)

	l.Network(sharedKeys).Attach(vpn)
	reports := list(l, 1)
	assert.Equal(t, [][]reconcile.Flag{{"key-reused"}, {}, {"key-reused"}}, [][]reconcile.Flag{reports[0].Flags, reports[1].Flags, reports[2].Flags})
}

func TestDoctor(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network()
	network.Attach(vpn)
	l.WriteFile("net.d/lab.conflist", string(network.Bytes))
	l.WriteFile("net.d/other.conflist", `{"cniVersion":"1.0.0","name":"other","plugins":[{"type":"absent"}]}`)
	assert.Contains(t, l.Ctl(0, "doctor", l.Path("net.d")), "the userspace engine will run")

	require.NoError(t, os.Chmod(l.Path("secrets", "default", "vpn.conf"), 0o644))
	l.Node.FlushFirewall()
	l.Node.Must(func() error {
		var c nftables.Conn
		c.AddChain(&nftables.Chain{
			Table: c.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "filter"}), Name: "FORWARD", Type: nftables.ChainTypeFilter,
			Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter, Policy: new(nftables.ChainPolicyDrop),
		})
		return c.Flush()
	})
	output := l.Ctl(1, "doctor", l.Path("net.d"), "--cni-path", lab.Bin)
	for _, finding := range []string{`"host-local" is not in .*install it`, `Docker.*chain .*firewall`, `others can read .*chmod 600`, `masquerade rule is missing.*sync`} {
		assert.Regexp(t, "FAIL .*"+finding, output)
	}
	assert.Contains(t, l.Ctl(1, "doctor", l.Path("secrets"), "--json"), "no conflist here")
}

// startAgent returns the agent's process, and a way to get its pages.
func startAgent(l *lab.Lab, args ...string) (cmd *exec.Cmd, get func(path string) string) {
	cmd = l.CtlCommand(append([]string{"agent"}, args...)...)
	var log strings.Builder
	l.Cleanup(func() { // Runs after the agent has ended.
		if t := l.T.(*testing.T); t.Failed() {
			t.Logf("the agent's log:\n%s", &log)
		}
	})
	cmd.Stderr = io.MultiWriter(l, &log)
	l.Node.Start(cmd)
	get = func(path string) string {
		page := l.Node.Get("http://127.0.0.1:9762" + path)
		fmt.Fprint(l, page)
		return page
	}
	l.Eventually("the agent is healthy", func() bool { return get("/healthz") == "ok\n" })
	return cmd, get
}

func stopAgent(l *lab.Lab, agent *exec.Cmd) {
	require.NoError(l, agent.Process.Signal(syscall.SIGTERM))
	require.NoError(l, agent.Wait())
}

func TestAgentRotatesAndCounts(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Workload(vpn)
	w.IfName = `e"\` + "\xff"
	_, err := l.Network().Add(w)
	lab.RequireCode(t, err, 4, "UTF-8")
	w.IfName = `e"\é`
	l.Network().MustAdd(w)
	_, get := startAgent(l, "--interval", "100ms")
	client.Rekey()
	l.Store("vpn", client.File())
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	l.Eventually("the rotation is counted", func() bool {
		return regexp.MustCompile(`keybridge_tunnel_rotations_total\{.*secret="vpn".*\} 1\n`).MatchString(get("/metrics"))
	})
	require.NoError(t, os.Remove(l.Store("vpn", client.File())))
	before := get("/metrics")
	l.Eventually("the cut is reported", func() bool { return strings.Contains(get("/metrics"), `flag="cut"`) })

	// Every metric that the shipped alerts use exists.
	metrics := before + get("/metrics")
	assert.Regexp(t, `keybridge_store_fetches_total\{outcome="gone",store="file"\} [1-9]`, metrics)
	assert.Regexp(t, `keybridge_store_fetch_duration_seconds_count\{store="file"\} [1-9]`, metrics)
	names := regexp.MustCompile(`keybridge_\w+`).FindAllString(l.Shipped("deploy/prometheus/alerts.yaml"), -1)
	require.NotEmpty(t, names)
	for _, name := range names {
		if !strings.HasPrefix(name, "keybridge_gateway_") {
			assert.Contains(t, metrics, "\n"+name)
		}
	}
	_, err = l.Internet.Ask(lab.Call{Addr: lab.Node4, Port: 9762})
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
}

func TestAgentRevivesAWorkerThatOutlivesIt(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network().Attach(vpn)
	dead := l.Workers()[0]
	cmd, _ := startAgent(l, "--interval", "1000h")
	require.NoError(t, syscall.Kill(dead, syscall.SIGKILL))
	w.AwaitAnswer(lab.Call{Addr: lab.Inside4})
	revived := l.Workers()
	assert.NotContains(t, revived, dead)

	stopAgent(l, cmd)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	assert.Equal(t, revived, l.Workers())
}

func TestAgentInAPodOnlyReports(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	w := l.Network().Attach(vpn)
	_, get := startAgent(l, "--interval", "1000h", "--no-revive")
	l.KillTunnel(w.Host)
	l.Eventually("the agent has noticed", func() bool { return strings.Contains(l.Printed(), "needs a new worker") })
	assert.Regexp(t, `keybridge_tunnel_up\{.*\} 0\n`, get("/metrics"))
	assert.Empty(t, l.Workers())
}

func TestTunnelSatisfiesTheGuard(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network(allowAll)
	guard := func(w *lab.Workload) string {
		output, err := w.Run(exec.Command(filepath.Join(lab.Bin, "keybridgectl"), "guard"))
		return fmt.Sprint(err, " ", output)
	}
	w := network.Attach(vpn)
	assert.Contains(t, guard(w), "<nil> traffic is routed into the tunnel wg0")
	l.KillTunnel(w.Host)
	assert.Regexp(t, "^exit status 1 .*no keybridge tunnel", guard(w))
	assert.Regexp(t, "^exit status 1 .*no keybridge tunnel", guard(network.Attach()))
	l.Secret("narrow", func(c *lab.Client) { c.AllowedIPs = lab.Inside4 })
	narrow := network.Attach("KEYBRIDGE_SECRET=narrow")
	index := narrow.Link("wg0").Attrs().Index
	narrow.Must(func() error {
		routes, err := netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{LinkIndex: index, Table: datapath.Mark}, netlink.RT_FILTER_OIF|netlink.RT_FILTER_TABLE)
		for _, route := range routes {
			err = errors.Join(err, netlink.RouteDel(&route))
		}
		return err
	})
	assert.Regexp(t, "^exit status 1 .*nothing is routed", guard(narrow))
}
