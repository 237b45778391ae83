//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// freshNode has Debian's reference plugins, Docker's FORWARD policy, and a provider's file in a user's folder.
func freshNode(t *testing.T) (l *lab.Lab, client *lab.Client, provider *lab.NameServer, shell func(string) *exec.Cmd) {
	t.Helper()
	l = lab.New(t)
	useDefaultPaths(t, l)
	l.Gateway.Configure("lo", providerDNS+"/32")
	client = l.Gateway.NewClient()
	client.Extra = "DNS = " + providerDNS
	l.WriteFile("servers/provider.conf", client.File())
	run(t, l.Node, "iptables", "-P", "FORWARD", "DROP")
	return l, client, l.Gateway.NameServer(providerDNS, 53), func(line string) *exec.Cmd {
		cmd := command(t, "sh", "-ec", line)
		cmd.Dir, cmd.Env = l.Path("servers"), []string{"PATH=" + lab.Bin + ":/usr/sbin:/usr/bin", "SUDO_UID=65534", "SUDO_GID=65534"}
		return cmd
	}
}

func TestRunOnAFreshNode(t *testing.T) {
	l, client, provider, shell := freshNode(t)
	say := func(line string) string {
		t.Helper()
		output, err := l.Node.Run(shell(line))
		require.NoError(t, err, output)
		return output
	}
	assert.Contains(t, say("keybridgectl doctor"), "keybridgectl run and keybridge-runc need none")
	const run = "keybridgectl run provider.conf "
	assert.Equal(t, "nobody /nonexistent\n"+client.Addr4+" "+lab.Inside4+"\n", say(run+`--wait 5s -- sh -c 'echo $(id -un) $HOME; busybox `+callOut+"'"))
	assert.Equal(t, "daemon\nfrom a pipe\n", say("echo from a pipe | "+run+"--user daemon -- sh -c 'id -un; cat'"))
	assert.Contains(t, say(run+"--user root -- ip link del wg0 || true"), "Operation not permitted")
	assert.Contains(t, say("script -qec '"+run+"-- tty' /dev/null </dev/null"), "/dev/pts/")

	// nscd looks names up on the node, for every program that finds its socket.
	node := l.Node.NameServer("127.0.0.1", 53)
	require.NoError(t, os.MkdirAll("/run/nscd", 0o755))
	defer os.RemoveAll("/run/nscd")
	startServer(t, l, "nscd", "--foreground", "--config-file", l.WriteFile("servers/nscd.conf", "enable-cache hosts yes\npersistent hosts no\n"))
	l.Eventually("nscd listens", func() bool { _, err := os.Stat("/run/nscd/socket"); return err == nil })
	say("unshare --net getent hosts control.example.net || true")
	assert.Contains(t, node.Log(), "control.example.net", "the control")
	// As systemd-resolved leaves the file.
	say("umount /etc/resolv.conf; mkdir -p /run/systemd/resolve; echo nameserver 127.0.0.1 >/run/systemd/resolve/stub-resolv.conf; ln -sf /run/systemd/resolve/stub-resolv.conf /etc/resolv.conf")
	defer os.RemoveAll("/run/systemd")
	assert.Empty(t, say(run+"-- sh -c 'getent hosts tunnelled.example.net; ls /run/systemd/resolve'"))
	assert.Contains(t, provider.Log(), "tunnelled.example.net")
	assert.NotContains(t, node.Log(), "tunnelled.example.net")
	assert.Zero(t, l.InClear())

	server := shell("exec " + run + "--publish 8080:8000 -- busybox httpd -f -p 8000 -h /proc/sys/debug")
	l.Node.Start(server)
	for from, to := range map[*lab.Host]string{l.Internet: lab.Node4, l.Node: "127.0.0.1"} {
		l.Eventually("the port answers at "+to, func() bool { return strings.Contains(from.Get("http://"+to+":8080"), "404 Not Found") })
	}
	require.NoError(t, server.Process.Signal(os.Interrupt))
	require.Error(t, server.Wait())
	l.RequireClean()
	assert.NotRegexp(t, `10\.58\.|kb[0-9a-f]{10}`, say("iptables-save; ip address"))

	assert.Contains(t, say("unshare --mount sh -c 'mount -t tmpfs none /usr/lib/cni; "+run+"-- true' || echo $?"), "install the package containernetworking-plugins")
}

// TestUnitOfALastingNamespace runs the unit's own lines, since the lab has no systemd.
func TestUnitOfALastingNamespace(t *testing.T) {
	l, client, _, shell := freshNode(t)
	unit := strings.ReplaceAll(l.Shipped("deploy/systemd/keybridge-netns@.service"), "%i", "vpn")
	step := func(key string) string { return regexp.MustCompile(key + "=(.*)").FindStringSubmatch(unit)[1] }
	for _, line := range []string{"install -D -m 600 provider.conf /etc/keybridge/secrets/default/vpn.conf; " + step("ExecStart"),
		"ip netns exec vpn busybox " + callOut + " | grep " + client.Addr4,
		"ip netns exec vpn busybox nslookup -type=txt example.net | grep '\"" + providerDNS + "'",
		"ls " + strings.Join(regexp.MustCompile(`/(etc|run)/netns/[\w/.]+`).FindAllString(l.Shipped("deploy/systemd/examples/behind-vpn.service"), -1), " "),
		step("ExecStop"), "! ls /run/netns/vpn", "! ls /etc/netns/vpn",
	} {
		output, err := l.Node.Run(shell(line))
		require.NoError(t, err, "%s: %s", line, output)
	}
	l.RequireClean()
	assert.Zero(t, l.InClear())
}
