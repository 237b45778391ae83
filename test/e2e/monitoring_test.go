//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"sigs.k8s.io/yaml"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// prometheus is Debian's, on the node.
type prometheus struct{ lab *lab.Lab }

// startPrometheus runs the shipped configuration and rules, with each minute that an alert waits made a second.
func startPrometheus(t *testing.T, l *lab.Lab, r *lab.Replicas) prometheus {
	rules := regexp.MustCompile(`for: (\d+)m`).ReplaceAllString(l.Shipped("deploy/prometheus/alerts.yaml"), "for: ${1}s")
	l.WriteFile("servers/alerts.yaml", strings.ReplaceAll(rules, "[5m]", "[15s]"))
	config := strings.NewReplacer("15s", "500ms", `"node-1.example.net:9762", "node-2.example.net:9762"`, `"127.0.0.1:9762"`,
		"gateway-1.example.net", r.A.Own4, "gateway-2.example.net", r.B.Own4).Replace(l.Shipped("deploy/prometheus/prometheus.yaml"))
	startServer(t, l, lab.Debian+"/usr/bin/prometheus", "--config.file", l.WriteFile("servers/prometheus.yaml", config),
		"--storage.tsdb.path", l.Path("servers", "tsdb"), "--web.listen-address", "127.0.0.1:9090")
	return prometheus{l}
}

// query returns the labels of each series that an expression gives now.
func (p prometheus) query(expression string) (series []map[string]string) {
	var reply struct {
		Data struct {
			Result []struct{ Metric map[string]string }
		}
	}
	_ = json.Unmarshal([]byte(p.lab.Node.Get("http://127.0.0.1:9090/api/v1/query?query="+url.QueryEscape(expression))), &reply) // It may be starting.
	for _, result := range reply.Data.Result {
		series = append(series, result.Metric)
	}
	return series
}

func (p prometheus) await(expression string) {
	p.lab.Helper()
	p.lab.Eventually("Prometheus has "+expression, func() bool { return len(p.query(expression)) > 0 })
}

// awaitAlerts waits until just these are firing.
func (p prometheus) awaitAlerts(names ...string) {
	p.lab.Helper()
	p.lab.Eventually(fmt.Sprint("the alerts are ", names), func() bool {
		var firing []string
		for _, alert := range p.query(`group by (alertname) (ALERTS{alertstate="firing"})`) {
			firing = append(firing, alert["alertname"])
		}
		return slices.Equal(slices.Sorted(slices.Values(firing)), names)
	})
}

func TestAlertsAndDashboard(t *testing.T) {
	l := lab.New(t)
	r := l.NewReplicas(JSON{"metrics": ":9764"})
	r.Billing["destinations"] = []string{lab.Inside4 + "/32:1-100"}
	r.A.WriteConfig()
	l.Store("vpn", r.Declare("billing-2027"))
	r.MoveTo(r.A)
	r.B.Start()
	w := l.Network(lab.Listed(r.A.Start())).Attach(vpn)
	agent := startServer(t, l, lab.Bin+"/keybridgectl", "agent", "--interval", "3s", "--state-dir", l.Path("state"))
	p := startPrometheus(t, l, r)
	w.SeenAs(lab.Inside4)
	p.await("gateway:keybridge_gateway_replicas:count == 2")
	p.await("keybridge:agents:count")
	p.await("keybridge_gateway_connections_total")
	p.awaitAlerts()

	t.Log("the partner drops the address")
	r.A.Sysctl("netfilter/nf_conntrack_tcp_timeout_syn_sent", "1")
	admit := l.Internet.AddRule(nftables.ChainHookInput, append(lab.From(r.Source), &expr.Verdict{Kind: expr.VerdictDrop})...)
	const partnerAlert = `ALERTS{alertname="KeybridgePartnerDoesNotAnswer", profile="billing", destination="203.0.113.10/32:1-100"}`
	l.Eventually("the alert names the profile and the destination", func() bool {
		w.Attempt(lab.Call{Addr: lab.Inside4})
		// The kernel would take up to a minute to notice the entries that have expired.
		r.A.Must(func() error {
			_, err := netlink.ConntrackTableList(netlink.ConntrackTable, syscall.AF_INET)
			return err
		})
		return len(p.query(partnerAlert)) > 0
	})
	admit()

	t.Log("the dashboard, with a tunnel that is down")
	l.Secret("dead").Close()
	dead := l.Network().Attach("KEYBRIDGE_SECRET=dead", "KEYBRIDGE_FAILOVER=1s")
	dead.Trickle(lab.Inside4, lab.Port)
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal([]byte(l.Shipped("deploy/grafana/keybridge.json")), &dashboard))
	queries := 0
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			p.await(strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
			queries++
		}
	}
	assert.Equal(t, strings.Count(l.Shipped("deploy/grafana/keybridge.json"), `"expr"`), queries)
	require.NoError(t, l.Network().Del(dead))
	p.awaitAlerts()

	t.Log("a wrong file, and a change that reaches one replica")
	r.A.Config["leaseTime"] = "soon"
	r.A.WriteConfig()
	p.awaitAlerts("KeybridgeGatewayReloadFailed")
	r.A.Config["leaseTime"] = "20m"
	r.A.WriteConfig()
	p.awaitAlerts("KeybridgeGatewayReplicasDiffer")

	t.Log("one machine goes, then the other, then the agent")
	require.NoError(t, l.Network(lab.Listed(r.A)).Del(w))
	r.Cut(r.B)
	p.awaitAlerts("KeybridgeGatewayHasOneReplica")
	r.Cut(r.A)
	p.awaitAlerts("KeybridgeGatewayDown")
	require.NoError(t, agent.Process.Kill())
	p.awaitAlerts("KeybridgeAgentDown", "KeybridgeAgentsAbsent", "KeybridgeGatewayDown")
}

func TestChartsInstallAlertsAndDashboard(t *testing.T) {
	l := lab.New(t)
	for alert, release := range map[string][]string{"KeybridgeTunnelDown": {"keybridge", lab.Root + chart}, "KeybridgeGatewayDown": withGateway(l)} {
		rendered := cli{l, "helm", nil}.do(slices.Concat([]string{"template", "--kube-version", "1.30.0"}, release,
			[]string{"--set", "prometheusRule.enabled=true,dashboard.enabled=true", "--show-only", "templates/monitoring.yaml"})...)
		var rule struct{ Spec json.RawMessage }
		var configMap struct{ Data map[string]string }
		for document := range strings.SplitSeq(rendered, "\n---\n") {
			require.NoError(t, yaml.Unmarshal([]byte(document), &rule))
			require.NoError(t, yaml.Unmarshal([]byte(document), &configMap))
		}
		assert.Len(t, regexp.MustCompile(`"Keybridge(Tunnel|Gateway)Down"`).FindAll(rule.Spec, -1), 1)
		assert.Contains(t, string(rule.Spec), alert)
		run(t, l.Node, lab.Debian+"/usr/bin/promtool", "check", "rules", l.WriteFile("rules.json", string(rule.Spec)))
		assert.Equal(t, l.Shipped("deploy/grafana/keybridge.json"), configMap.Data["keybridge.json"])
	}
}
