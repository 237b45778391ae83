package integration

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// up makes a lasting namespace until the test ends.
func up(l *lab.Lab, args ...string) (name string, h *lab.Host) {
	name = "lasting-" + filepath.Base(l.Dir)
	l.Ctl(0, append([]string{"up", name}, args...)...)
	l.Cleanup(func() { l.Ctl(0, "down", name) })
	return name, lab.HostAt(l, "/run/netns/"+name)
}

func TestTunnelGetsTheNodesRulesBack(t *testing.T) {
	l := newLab(t)
	client := l.Gateway.NewClient()
	name, h := up(l, "--secret", l.Store("vpn", client.File()), "-p", "0.0.0.0:8080:80", "-p", "0.0.0.0:8080:80/udp", "-p", "127.0.0.1:8081:80")
	address := list(l, 0)[0].Addresses[0].Addr()
	h.Serve(address.String(), 80)
	answers := func(from *lab.Host, network, addr string, port uint16) bool {
		_, err := from.Ask(lab.Call{Network: network, Addr: addr, Port: port, Timeout: time.Second})
		return err == nil
	}
	requireWorking := func() {
		t.Helper()
		l.Node.ForgetFlows()
		h.AwaitSeenAs(lab.Inside4, client.Addr4)
		l.Eventually("the ports answer", func() bool {
			return answers(l.Internet, "tcp", lab.Node4, 8080) && answers(l.Internet, "udp", lab.Node4, 8080) &&
				answers(l.Node, "tcp", "127.0.0.1", 8080) && answers(l.Node, "tcp", "127.0.0.1", 8081)
		})
	}
	requireWorking()
	assert.False(t, answers(l.Internet, "tcp", lab.Node4, 8081), "a port on loopback")
	l.Internet.Serve(lab.Outside4, 8080)
	answer, err := l.Node.Ask(lab.Call{Addr: lab.Outside4, Port: 8080})
	require.NoError(t, err)
	assert.Equal(t, lab.Node4, answer.Caller, "another host's port of that number")

	reloadFirewall(l)
	assert.False(t, answers(l.Internet, "tcp", lab.Node4, 8080), "the control")
	assert.Contains(t, l.Ctl(1, "doctor"), "has lost its published ports")
	assert.Regexp(t, name+":eth0 +masquerade.*published ports", l.Ctl(0, "sync"))
	requireWorking()

	startAgent(l, "--interval", "1000h")
	for range 2 {
		reloadFirewall(l)
		requireWorking()
	}
	l.Ctl(0, "down", name)
	requireNoRunLeft(l)
}

func TestTunnelOfANetworkGetsItsMasqueradeBackFromTheAgent(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network().Attach(vpn)
	startAgent(l, "--interval", "1000h")
	plain := l.Conflist(lab.Encode(JSON{"cniVersion": "1.1.0", "name": "plain", "plugins": []JSON{l.Plugin(JSON{
		"delegate": l.Bridge(JSON{"bridge": "kb1", "ipam": JSON{"type": "host-local", "dataDir": l.Path("leases"), "subnet": "10.89.0.0/24"}}),
	})}})).Attach()
	reloadFirewall(l)
	l.Node.ForgetFlows()
	plain.AwaitSeenAs(lab.Inside4, lab.Node4)
	w.AwaitSeenAs(lab.Inside4, client.Addr4)
}

func TestRunLeavesNothingOfAChainThatFails(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	l.Script("broken", `echo '{"code": 1, "msg": "incompatible CNI versions"}'; exit 1`)
	network := l.WriteFile("broken.conflist", string(l.Chain(l.Plugin(), JSON{"type": "broken"}).Bytes))
	l.Ctl(125, "run", "vpn", "--network", network, "--", "true")
	assert.Contains(t, l.Printed(), "incompatible CNI versions")
	assert.NotContains(t, l.Printed(), "not wholly removed")
	l.RequireClean()
}

func TestTunnelGoesEvenIfAChainedDELFails(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	failing := l.WriteFile("failing", "")
	l.Script("moody", `[ $CNI_COMMAND = DEL ] || exec echo '{"cniVersion": "1.1.0"}'
		[ ! -e `+failing+` ] || { echo '{"code": 11, "msg": "not now"}'; exit 1; }`)
	name, _ := up(l, "--secret", "vpn", "--network", l.WriteFile("moody.conflist", string(l.Chain(l.Plugin(), JSON{"type": "moody"}).Bytes)))
	l.Ctl(1, "down", name)
	assert.Empty(t, list(l, 0))
	assert.Empty(t, l.Workers())
	require.NoError(t, os.Remove(failing))
	assert.Contains(t, l.Ctl(0, "sync"), "removed it")
	l.RequireClean()
}

func TestTunnelWaitsForTheNodesResolver(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", func(c *lab.Client) { c.Endpoint = lab.GatewayName + ":51820" })
	_, err := l.Network(JSON{"timeout": "1s"}).Add(l.Workload(vpn))
	lab.RequireCode(t, err, 11, "resolver did not answer")

	w, added := l.Workload(vpn), make(chan error)
	go func() {
		_, err := l.Network().Add(w)
		added <- err
	}()
	time.Sleep(time.Second)
	l.Resolver(lab.Endpoint4)
	require.NoError(t, <-added)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
}
