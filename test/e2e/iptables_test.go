//go:build e2e

package e2e

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestPortmapConflist(t *testing.T) {
	for _, rpFilter := range []string{"1", "2"} {
		l := lab.New(t)
		// As Docker leaves a node.
		run(t, l.Node, "iptables", "-P", "FORWARD", "DROP")
		run(t, l.Node, "ip6tables", "-P", "FORWARD", "DROP")
		run(t, l.Node, "iptables", "-A", "FORWARD", "-m", "conntrack", "--ctstate", "DNAT", "-j", "ACCEPT")
		run(t, l.Node, "ip6tables", "-A", "FORWARD", "-m", "conntrack", "--ctstate", "DNAT", "-j", "ACCEPT")

		client, network, w := l.Secret("vpn"), l.Conflist(l.Shipped("conflist/portmap.conflist")), l.Workload(vpn)
		w.Sysctl("ipv4/conf/all/rp_filter", rpFilter)
		w.CapabilityArgs = JSON{"portMappings": []JSON{
			{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}, {"hostPort": 8080, "containerPort": 80, "protocol": "udp"},
		}}
		for _, ip := range network.MustAdd(w).IPs {
			w.Serve(ip.Address.IP.String(), 80)
		}
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
		for remote, node := range map[string]string{lab.Outside4: lab.Node4, lab.Outside6: lab.Node6} {
			for _, protocol := range []string{"tcp", "udp"} {
				answer, err := l.Internet.Ask(lab.Call{Network: protocol, Source: remote, Addr: node, Port: 8080})
				require.NoError(t, err, "%s from %s", protocol, remote)
				assert.Equal(t, remote, answer.Caller)
			}
		}
		_, err := l.Node.Ask(lab.Call{Addr: lab.Node4, Port: 8080})
		require.NoError(t, err, "from the node")
		require.NoError(t, network.Del(w))
		l.RequireClean(w)
	}
}

func TestDoctorSeesADropPolicy(t *testing.T) {
	for _, iptables := range []string{"iptables-nft", "iptables-legacy", "ip6tables-legacy"} {
		t.Run(iptables, func(t *testing.T) {
			l := lab.New(t)
			l.Secret("vpn")
			plain := l.WriteFile("plain.conflist", string(l.Network().Bytes))
			run(t, l.Node, iptables, "-P", "FORWARD", "ACCEPT")
			l.Ctl(0, "doctor", plain)
			run(t, l.Node, iptables, "-P", "FORWARD", "DROP")
			assert.Regexp(t, "FAIL .*Docker.*chain .*firewall", l.Ctl(1, "doctor", plain))
			l.Ctl(0, "doctor", l.WriteFile("chained.conflist", string(l.Chain(l.Plugin(), JSON{"type": "firewall"}).Bytes)))
		})
	}
}

func TestDelegateRulesGoWithoutANamespace(t *testing.T) {
	for _, backend := range []string{"iptables", "nftables"} {
		t.Run(backend, func(t *testing.T) {
			l := lab.New(t)
			client := l.Secret("vpn")
			network := l.Network(JSON{"masquerade": nil, "delegate": l.Bridge(JSON{"ipMasq": true, "ipMasqBackend": backend, "macspoofchk": true})})
			w := network.Attach(vpn)
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
			rules := func() string {
				return strings.ToLower(run(t, l.Node, "nft", "list", "ruleset") + run(t, l.Node, "iptables-save") + run(t, l.Node, "ip6tables-save"))
			}
			traces := []string{w.ContainerID, "10.88.0.2", "fd88::2"}
			for _, trace := range traces {
				require.Contains(t, rules(), trace)
			}

			w.Destroy()
			w.NetNS = ""
			require.NoError(t, network.Del(w))
			for _, trace := range traces {
				assert.NotContains(t, rules(), trace)
			}
			assert.Empty(t, l.Leases())
			assert.Empty(t, l.Workers())
		})
	}
}

func TestRunPassesAForwardChainThatEndsInAReject(t *testing.T) {
	for name, tt := range map[string]struct {
		rules    string
		admitted bool
	}{
		"Oracle Cloud":     {"iptables -A FORWARD -j REJECT --reject-with icmp-host-prohibited", true},
		"with a comment":   {"iptables -A FORWARD -m comment --comment 'all the rest' -j DROP", true},
		"in another chain": {"iptables -N RH; iptables -A RH -i lo -j ACCEPT; iptables -A RH -j REJECT; iptables -A FORWARD -j LOG; iptables -A FORWARD -j RH", true},
		// An operator's rule for one destination is not overruled.
		"one destination": {"iptables -A FORWARD -d 192.0.2.99 -j REJECT", false},
	} {
		t.Run(name, func(t *testing.T) {
			l, client, _, shell := freshNode(t)
			run(t, l.Node, "sh", "-ec", "iptables -P FORWARD ACCEPT; "+tt.rules)
			before := run(t, l.Node, "iptables", "-S")
			output, err := l.Node.Run(shell("keybridgectl up vpn --secret provider.conf --wait 5s; keybridgectl exec vpn -- busybox " + callOut))
			require.NoError(t, err, output)
			assert.Contains(t, output, client.Addr4)
			assert.Equal(t, tt.admitted, run(t, l.Node, "iptables", "-S") != before)
			l.Ctl(0, "down", "vpn")
			assert.Equal(t, before, run(t, l.Node, "iptables", "-S"))

			l.Secret("vpn")
			findings := l.Ctl(lab.AnyCode, "doctor", l.WriteFile("plain.conflist", string(l.Network().Bytes)))
			assert.Equal(t, tt.admitted, strings.Contains(findings, "ends in a REJECT"), findings)
		})
	}
}

// TestUnitAdmitsPodmansNftablesDriver runs the unit's own lines. podman 6 has no other driver that works without firewalld.
func TestUnitAdmitsPodmansNftablesDriver(t *testing.T) {
	e := startPodman(t, lab.Root+"/.build/e2e-podman5")
	l := e.lab
	run(t, l.Node, "iptables", "-P", "FORWARD", "DROP")
	output, err := e.try(e.words("run --rm TUNNEL --annotation keybridge/wait=1s busybox true")...)
	require.Error(t, err, "the control: %s", output)

	unit := l.Shipped("deploy/systemd/examples/admit-podman.service")
	for range 2 {
		for _, step := range regexp.MustCompile(`(?m)^ExecStart=(-?)(.*)`).FindAllStringSubmatch(unit, -1) {
			output, err := l.Node.Run(command(t, "sh", "-c", step[2]))
			require.True(t, err == nil || step[1] == "-", output)
		}
	}
	assert.Equal(t, 2, strings.Count(run(t, l.Node, "iptables", "-S", "FORWARD"), "podman+"))
	e.run("run -d --name web -p 8080:80 TUNNEL --annotation keybridge/wait=10s busybox httpd -f")
	l.Eventually("its port answers", func() bool { return strings.Contains(l.Internet.Get("http://"+lab.Node4+":8080/absent"), "404") })
}
