//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestDocker(t *testing.T) {
	e := startDocker(t)
	e.lifeOfAContainer()
	assert.Contains(t, e.run("run --rm RUNTIME --env "+vpn+" busybox nslookup -type=txt default.example.net"), `"`+providerDNS+`"`)

	// Where the node's resolver is not on loopback, Docker before 28 asks from inside the container.
	require.NoError(t, os.WriteFile("/etc/resolv.conf", []byte("nameserver "+lab.Outside4+"\n"), 0o644))
	assert.Contains(t, e.run("run --rm --network apps RUNTIME --env "+vpn+" busybox nslookup -type=txt far.example.net"), `"`+providerDNS+`"`)

	e.containersShareAKey()

	compose := cli{e.lab, podman5 + "/bin/docker-compose", e.env}
	files := []string{"-f", lab.Root + "/deploy/compose/compose.yaml", "-f", lab.Root + "/deploy/compose/before-docker-24.yaml"}
	compose.do(append(files, "up", "--detach", "--pull", "never")...)
	assert.Equal(t, e.first.Endpoint, e.seenAs("compose-app-1"))
	for from, to := range map[string]string{"app": "plain", "plain": "app"} {
		assert.Contains(t, e.run("exec compose-"+from+"-1 sh -c", "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc -w 5 "+to+" 8080"), "404 Not Found")
	}
	compose.do(append(files, "down", "--timeout", "0")...)
	e.refusals()

	// A firewall that restarts removes Docker's rules, and only Docker can put them back.
	e.setPolicy(JSON{"environment": true})
	e.run("run -d --name stranded TUNNEL busybox sleep 600")
	assert.Equal(t, e.first.Endpoint, e.seenAs("stranded"))
	run(t, e.lab.Node, "iptables", "-t", "nat", "-F", "POSTROUTING")
	assert.Regexp(t, `FAIL.*stranded: .*no rule masquerades it.*restart docker`, e.lab.Ctl(1, "doctor"))
	e.run("rm -f stranded")
}

func TestDockersResolverSeesNoName(t *testing.T) {
	e := startDocker(t)
	// Docker would move the default route to a network whose name comes before bridge.
	e.run("network create shop")
	e.run("run -d --name plain --network shop busybox nc -ll -p 80 -e echo neighbour")
	lookUp := func(container, arguments string) string {
		output, _ := e.try(e.words("exec " + container + " nslookup " + arguments)...)
		return output
	}
	lookUp("plain", "-type=a control")
	assert.Contains(t, e.node.Log(), ";control.", "the control")

	e.run("run -d --name early --network shop RUNTIME --env " + vpn + " busybox sleep 600")
	e.run("run -d --name late RUNTIME --env " + vpn + " busybox sleep 600")
	e.run("network connect shop late")
	assert.Contains(t, e.lab.Ctl(0, "sync"), "nothing")
	for _, container := range []string{"early", "late"} {
		assert.Contains(t, lookUp(container, "-type=txt private.example.net"), `"`+providerDNS+`"`)
		assert.Regexp(t, `Name:\s+plain\s+Address: \d`, lookUp(container, "-type=a plain"))
		lookUp(container, "-type=a private")
		// The resolver's own port is no way round.
		var port int
		sockets := e.run("exec " + container + " cat /proc/net/udp")
		_, after, _ := strings.Cut(sockets, " 0B00007F:")
		_, err := fmt.Sscanf(after, "%4x", &port)
		require.NoError(t, err, sockets)
		assert.NotContains(t, lookUp(container, fmt.Sprintf("-type=txt -timeout=1 private.example.net 127.0.0.11:%d", port)), `"127.0.0.1"`)
	}
	assert.Equal(t, "neighbour", e.run("exec early sh -c", "nc -w 5 plain 80 </dev/null"))
	e.run("rm -f early late")

	// The manual's way to a later network that is of use.
	e.setPolicy(JSON{"environment": true, "defaults": JSON{"bypass": []string{"172.16.0.0/12"}}})
	e.run("network create apps")
	e.run("run -d --name late RUNTIME --env " + vpn + " busybox sleep 600")
	e.run("network connect apps late")
	e.run("network connect shop late")
	assert.Equal(t, e.first.Endpoint, e.seenAs("late"))
	assert.Equal(t, "neighbour", e.run("exec late sh -c", "nc -w 5 plain 80 </dev/null"))
	e.run("rm -f late")

	noDNS := "RUNTIME --env KEYBRIDGE_SECRET=no-dns busybox"
	e.refused("--network shop "+noDNS, "add DNS to the WireGuard file")
	e.run("run -d --name late " + noDNS + " sleep 600")
	e.run("network connect shop late")
	lookUp("late", "-type=txt -timeout=1 private.example.net 127.0.0.11")
	e.run("rm -f late")
	lookUp("plain", "-type=a last")
	assert.Contains(t, e.node.Log(), ";last.", "the control")
	assert.NotContains(t, e.node.Log(), "private")
	e.requireClean()
}
