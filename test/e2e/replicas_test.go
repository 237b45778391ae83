//go:build e2e

package e2e

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"sigs.k8s.io/yaml"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestReplicasWithKeepalivedAndConntrackd(t *testing.T) {
	l := lab.New(t)
	r := l.NewReplicas()
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(r.A.Log(), r.B.Log())
		}
	})
	l.Store("vpn", r.Declare("billing"))
	for _, g := range []*lab.TicketGateway{r.A, r.B} {
		r.StartKeepalived(g.Start())
	}
	r.StartConntrackd()
	awaitOneActive := func() *lab.TicketGateway {
		l.Eventually("one replica is active", func() bool { return r.IsActive(r.A) != r.IsActive(r.B) })
		return map[bool]*lab.TicketGateway{true: r.A, false: r.B}[r.IsActive(r.A)]
	}
	first := awaitOneActive()
	second := r.Other(first)
	startAgent(t, l)
	network := l.Network(lab.Listed(first))
	talker, listener := network.Attach(vpn), network.Attach(vpn)
	streams := l.Streams(talker.Host, listener.Host)
	requireWorking := func(active *lab.TicketGateway) {
		t.Helper()
		l.Eventually("it is active", func() bool { return r.IsActive(active) })
		require.NoError(t, lab.Pass(streams[0].Near, streams[0].Far, lab.Timeout))
		require.NoError(t, lab.Pass(streams[1].Far, streams[1].Near, lab.Timeout), "the far side speaks first")
		assert.Equal(t, r.Source, network.Attach(vpn).SeenAs(lab.Inside4))
	}
	requireWorking(first)

	// The one that is cut off goes on believing that it is active.
	r.Cut(first)
	requireWorking(second)
	require.True(t, r.IsActive(first))
	r.Connect(first)
	active := awaitOneActive()
	requireWorking(active)

	active.Stop(syscall.SIGKILL)
	requireWorking(r.Other(active))
	require.NoError(t, os.RemoveAll(active.Config["stateDir"].(string)))
	active.Start()
	r.Other(active).Stop(syscall.SIGKILL)
	requireWorking(active)
	l.Eventually("the agent has seen all of them answer", func() bool { return !strings.Contains(l.Ctl(lab.AnyCode, "list"), "unanswered") })
	l.Ctl(0, "list")
	assert.Zero(t, l.InClear())
}

// TestKeepalivedConfigurations runs the shipped file and the chart's, each with a source of both families.
func TestKeepalivedConfigurations(t *testing.T) {
	const source6 = "2001:db8::10"
	for name, configure := range map[string]func(*lab.Lab) string{
		"shipped": func(l *lab.Lab) string {
			return strings.Replace(l.Shipped("deploy/gateway/keepalived.conf"), "# "+source6, source6, 1)
		},
		"chart": func(l *lab.Lab) string {
			rendered := cli{l, "helm", nil}.do(append([]string{"template", "--kube-version", "1.30.0", "--show-only", "templates/config.yaml"},
				withGateway(l, "--set", "config.profiles.billing.source={"+source6+",203.0.113.10}",
					"--set", "keepalived.check=/usr/bin/curl -fsS -o /dev/null")...)...)
			var configMap struct{ Data map[string]string }
			require.NoError(l, yaml.Unmarshal([]byte(rendered), &configMap))
			return configMap.Data["keepalived.conf"]
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := lab.New(t)
			r := l.NewReplicas(JSON{"subnets": []string{"10.78.0.0/16", "fd78::/64"}})
			r.Billing["source"] = []string{r.Source, source6}
			r.A.WriteConfig()
			t.Cleanup(func() {
				if t.Failed() {
					t.Log(r.A.Log())
				}
			})
			r.StartKeepalivedWith(r.A, configure(l))
			l.Eventually("keepalived has decided", func() bool { return strings.Contains(r.A.Log(), "VRRP_Script(gateway) failed") || r.IsActive(r.A) })
			require.False(t, r.IsActive(r.A), "it has the addresses, though no gateway runs")

			r.A.Start()
			l.Eventually("it has the addresses", func() bool { return r.IsActive(r.A) })
			l.Eventually("the gateway serves the profile", func() bool {
				return strings.Contains(r.A.Get("http://127.0.0.1:9764/metrics"), `keybridge_gateway_serving{profile="billing"} 1`)
			})
		})
	}
}

func TestGatewayFromNothing(t *testing.T) {
	l := lab.New(t)
	script := strings.ReplaceAll(manual(t, "gateway.md", "--declare billing-2027"), "/usr/share/keybridge-gateway", lab.Root+"/deploy/gateway")
	require.NoError(t, os.MkdirAll(l.Path("servers"), 0o700))
	said := run(t, l.Node, "env", "-C", l.Path("servers"), "HOME="+l.Path("servers"), "PATH="+lab.Bin+":/usr/bin", "sh", "-ec", script+"stat -c %a gateway.identity billing.conf")
	assert.Contains(t, said, "valid\n600\n600\n")
	assert.Contains(t, l.Ctl(0, "validate", l.Path("servers", "gateway.json"), l.Path("servers", "billing.conf")), "valid")
}
