package integration

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const asBilling = "KEYBRIDGE_SECRET=profile:billing"

// admitting starts a gateway whose profile billing has these patterns, and returns that and a network with the cluster's ticket.
func admitting(l *lab.Lab, patterns ...string) (_ *lab.TicketGateway, billing JSON, _ *lab.Network) {
	g := l.NewTicketGateway()
	billing = JSON{"source": []string{g.Source4, g.Source6}, "admit": patterns}
	g.Config["profiles"] = JSON{"billing": billing, "open": JSON{}}
	network := l.Network(l.NodeTicket(g.ClusterTicket("prod-2027")), lab.Listed(g))
	return g.Start(), billing, network
}

func workloadNamed(l *lab.Lab, name string, args ...string) *lab.Workload {
	w := l.Workload(args...)
	w.ContainerID = name
	return w
}

func TestTunnelIsAdmittedByItsIdentity(t *testing.T) {
	l := newLab(t)
	g, billing, network := admitting(l, "prod/default/api-*", "prod/default/exporter")
	api, exporter := workloadNamed(l, "api-1", asBilling), workloadNamed(l, "exporter", asBilling)
	network.MustAdd(api)
	network.MustAdd(exporter)
	assert.Equal(t, g.Source4, api.SeenAs(lab.Inside4))
	assert.Equal(t, g.Source6, exporter.SeenAs(lab.Inside6))
	assert.Contains(t, g.Log(), "identity=prod/default/api-1")
	assert.Contains(t, g.Ctl(0, "list"), "cluster:prod")

	// A pod's name is no part of its identity.
	_, err := network.Add(workloadNamed(l, "stranger", asBilling, "K8S_POD_NAME=api-2"))
	lab.RequireCode(t, err, 100, `add "prod/default/stranger" to the admit of the profile "billing"`)
	for _, profile := range []string{"open", "absent"} {
		_, otherErr := network.Add(workloadNamed(l, "stranger", "KEYBRIDGE_SECRET=profile:"+profile))
		require.EqualError(t, otherErr, strings.ReplaceAll(err.Error(), "billing", profile), "it learns nothing of which profiles exist")
	}
	_, err = l.Network().Add(l.Workload(asBilling))
	lab.RequireCode(t, err, 100, "this network has no nodeTicket")

	assert.Regexp(t, `billing +prod/default/api-\* .* allowed +0.0.0.0/0`, g.Ctl(0, "explain", "prod/default/api-1", lab.Inside4+":443"))
	assert.Contains(t, g.Ctl(1, "explain", "prod/default/stranger"), `add "prod/default/stranger" to the admit`)
	assert.Contains(t, g.Ctl(1, "explain", "prod/default/api-1", "169.254.169.254:80"), "always closed")

	billing["admit"] = []string{"prod/default/api-*"}
	g.WriteConfig()
	l.Eventually("the lease has ended", func() bool { return len(g.List().Leases) == 1 })
	assert.Contains(t, g.Log(), "its profile no longer admits it")
	l.RequireUnreached(exporter.Host, lab.Call{Addr: lab.Inside4})
	assert.Equal(t, g.Source4, api.SeenAs(lab.Inside4))
	assert.Zero(t, l.InClear())
}

func TestTicketsServeOnlyTheirPurpose(t *testing.T) {
	l := newLab(t)
	g, _, network := admitting(l, "prod/default/api-*")
	clusters, err := os.ReadFile(l.Path("servers", "node.conf"))
	require.NoError(t, err)
	l.Store("stolen", string(clusters))
	_, err = network.Add(workloadNamed(l, "api-1", "KEYBRIDGE_SECRET=stolen"))
	lab.RequireCode(t, err, 100, "cannot use a cluster's ticket")

	// The profile's patterns bind its own ticket too.
	own := g.Ticket("billing")
	l.Store("vpn", own)
	network.MustAdd(workloadNamed(l, "api-2", vpn))
	_, err = network.Add(workloadNamed(l, "copied", vpn))
	lab.RequireCode(t, err, 100, `add "*/default/copied"`)

	doctor := func() string { return l.Ctl(lab.AnyCode, "doctor", l.WriteFile("lab.conflist", string(network.Bytes))) }
	assert.Regexp(t, `ok .*accepts the node's ticket`, doctor())
	_, err = l.Network(l.NodeTicket(own)).Add(workloadNamed(l, "api-3", asBilling))
	lab.RequireCode(t, err, 100, "this is a profile's ticket")
	assert.Regexp(t, `FAIL .*this is a profile's ticket`, doctor())
	_, err = l.Network(l.NodeTicket(l.Gateway.NewClient().File())).Add(workloadNamed(l, "api-3", asBilling))
	require.ErrorContains(t, err, "nodeTicket is not a ticket")
}

func TestHubIsSharedOnlyWithinAnIdentity(t *testing.T) {
	l := newLab(t)
	g, _, network := admitting(l, "prod/default/api")
	api := workloadNamed(l, "api", asBilling, "KEYBRIDGE_SHARE=true")
	network.MustAdd(api)
	assert.Equal(t, g.Source4, api.SeenAs(lab.Inside4))
	_, err := network.Add(workloadNamed(l, "stranger", asBilling, "KEYBRIDGE_SHARE=true"))
	lab.RequireCode(t, err, 100, "not admitted")
}

func TestTunnelKeepsItsConnectionsUnderANewNodeTicket(t *testing.T) {
	l := newLab(t)
	g, _, network := admitting(l, "prod/*/*")
	startAgent(l, "--interval", "1000h")
	w := network.Attach(asBilling)
	stream := l.Streams(w.Host)[0]

	// None of these slips cuts the workload.
	require.NoError(t, os.Remove(l.Path("servers", "node.conf")))
	assert.Contains(t, l.Ctl(1, "sync"), "the node's ticket")
	l.NodeTicket(g.Ticket("open"))
	assert.Contains(t, l.Ctl(1, "sync"), "this is a profile's ticket")
	require.NoError(t, lab.Pass(stream.Near, stream.Far, lab.Timeout))

	next := g.ClusterTicket("prod-2028")
	l.Eventually("the gateway knows it", func() bool { return strings.Contains(g.Ctl(0, "list"), "prod-2028") })
	l.NodeTicket(next)
	l.Eventually("the lease has the new ticket", func() bool { return g.List().Leases[0].TicketName == "prod-2028" })
	delete(g.Config["clusters"].(JSON)["prod"].(JSON)["tickets"].(JSON), "prod-2027")
	g.WriteConfig()
	l.Eventually("the old one is gone", func() bool { return !strings.Contains(g.Ctl(0, "list"), "prod-2027") })
	require.NoError(t, lab.Pass(stream.Near, stream.Far, lab.Timeout))
	assert.Zero(t, l.InClear())
}
