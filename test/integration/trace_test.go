package integration

import (
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestTunnelDoctorSaysWhereADatagramEnds(t *testing.T) {
	dropAt := func(h *lab.Host, hook *nftables.ChainHook) {
		h.AddRule(hook, append(lab.To(lab.Endpoint4), &expr.Verdict{Kind: expr.VerdictDrop})...)
	}
	setDown := func(h *lab.Host, name string) {
		link := h.Link(name)
		h.Must(func() error { return netlink.LinkSetDown(link) })
	}
	const byRule = `by a rule of the chain "rule" in the table ip "lab\d+"`
	for name, tt := range map[string]struct {
		fault func(*lab.Lab, *lab.Workload)
		says  string
	}{
		"the workload's output": {
			func(_ *lab.Lab, w *lab.Workload) { dropAt(w.Host, nftables.ChainHookOutput) }, "dropped in the workload's own namespace, " + byRule,
		},
		"the bridge": {
			func(l *lab.Lab, w *lab.Workload) {
				l.Node.DropForwarded(lab.From(lab.Endpoint4)) // Without the bridge, the gateway's datagrams would go back out.
				setDown(l.Node, "kb0")
				setDown(w.Host, "eth0")
				w.Configure("eth0")
				w.Route("0.0.0.0/0", "10.88.0.1")
			},
			"does not leave the workload, since 10.88.0.1 does not answer on eth0",
		},
		"prerouting": {
			func(l *lab.Lab, _ *lab.Workload) { dropAt(l.Node, nftables.ChainHookPrerouting) }, "dropped at prerouting of the node, " + byRule,
		},
		"ip_forward": {
			func(l *lab.Lab, _ *lab.Workload) { l.Node.Sysctl("ipv4/ip_forward", "0") }, "does not forward: run sysctl -w net.ipv4.ip_forward=1",
		},
		"the node's route": {func(l *lab.Lab, _ *lab.Workload) { setDown(l.Node, "uplink") }, "has no route on the node"},
		"forward": {
			func(l *lab.Lab, _ *lab.Workload) { l.Node.DropForwarded() },
			"dropped in the forwarding of the node, " + byRule + ": accept UDP from 10.88.0.2 there",
		},
		"postrouting": {
			func(l *lab.Lab, _ *lab.Workload) { dropAt(l.Node, nftables.ChainHookPostrouting) }, "dropped at postrouting of the node, " + byRule,
		},
		"masquerade": {func(l *lab.Lab, _ *lab.Workload) { reloadFirewall(l) }, "own address 10.88.0.2, since no rule masquerades it"},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client, network := l.Secret("vpn"), l.Network()
			conflist := l.WriteFile("lab.conflist", string(network.Bytes))
			w := network.Attach(vpn)
			require.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
			l.Ctl(0, "doctor", conflist)

			tt.fault(l, w)
			found := l.Ctl(1, "doctor", conflist)
			assert.Regexp(t, "FAIL .* a datagram to 198.51.100.2:51820 .*"+tt.says, found)
			assert.NotContains(t, found, "the server runs")
			assert.Regexp(t, "blocked +a datagram", l.Ctl(1, "show", w.ContainerID))
			assert.Zero(t, l.InClear())
		})
	}
}

func TestTunnelWaitBlamesTheServerOnlyBeyondTheNode(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network, w := l.Network(), l.Workload(vpn, "KEYBRIDGE_WAIT=300ms")
	restore := l.Node.DropForwarded()
	_, err := network.Add(w)
	lab.RequireCode(t, err, 11, `is dropped in the forwarding of the node, by a rule of the chain "rule"`)
	assert.NotContains(t, err.Error(), "the server runs")

	restore()
	l.Internet.DropForwarded()
	_, err = network.Add(w)
	lab.RequireCode(t, err, 11, "leaves the node", "the server runs and knows the public key")
	l.RequireClean(w)
}

func TestTunnelIsNotDisturbedByATrace(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	w := l.Network().Attach(vpn)
	conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer conn.Close()
	initiations := l.Gateway.Initiations()
	l.Ctl(0, "show", w.ContainerID)
	lab.RequireEcho(t, conn, 1000)
	assert.Zero(t, initiations.Packets())
	assert.Zero(t, reportOf(l, w).Tunnel.Stopped)
}
