//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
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

// startNscd starts the daemon that looks names up on the node, for every program that finds its socket.
// stop removes its folder too, as systemd does.
func startNscd(t *testing.T, l *lab.Lab) (stop func()) {
	t.Helper()
	require.NoError(t, os.MkdirAll("/run/nscd", 0o755))
	nscd := startServer(t, l, "nscd", "--foreground", "--config-file", l.WriteFile("servers/nscd.conf", "enable-cache hosts yes\npersistent hosts no\n"))
	l.Eventually("nscd listens", func() bool { _, err := os.Stat("/run/nscd/socket"); return err == nil })
	stop = sync.OnceFunc(func() {
		_ = nscd.Process.Kill()
		_ = nscd.Wait()
		require.NoError(t, os.RemoveAll("/run/nscd"))
	})
	t.Cleanup(stop)
	return stop
}

func TestRunOnAFreshNode(t *testing.T) {
	l, client, provider, shell := freshNode(t)
	say := func(line string) string {
		t.Helper()
		output, err := l.Node.Run(shell(line))
		require.NoError(t, err, output)
		return output
	}
	assert.Contains(t, say("keybridgectl doctor"), "programs and containers need none")
	const run = "keybridgectl run provider.conf "
	assert.Equal(t, "nobody /nonexistent\n"+client.Addr4+" "+lab.Inside4+"\n", say(run+`--wait 5s -- sh -c 'echo $(id -un) $HOME; busybox `+callOut+"'"))
	assert.Equal(t, "daemon\nfrom a pipe\n", say("echo from a pipe | "+run+"--user daemon -- sh -c 'id -un; cat'"))
	assert.Contains(t, say(run+"--user root -- ip link del wg0 || true"), "Operation not permitted")
	assert.Contains(t, say("script -qec '"+run+"-- tty' /dev/null </dev/null"), "/dev/pts/")

	node := l.Node.NameServer("127.0.0.1", 53)
	startNscd(t, l)
	say("unshare --net getent hosts control.example.net || true")
	assert.Contains(t, node.Log(), "control.example.net", "the control")
	// As systemd-resolved leaves the file.
	say("umount /etc/resolv.conf; mkdir -p /run/systemd/resolve; echo nameserver 127.0.0.1 >/run/systemd/resolve/stub-resolv.conf; ln -sf /run/systemd/resolve/stub-resolv.conf /etc/resolv.conf")
	defer os.RemoveAll("/run/systemd")
	assert.Empty(t, say(run+"-- sh -c 'getent hosts tunnelled.example.net; ls /run/systemd/resolve'"))
	assert.Contains(t, provider.Log(), "tunnelled.example.net")
	assert.NotContains(t, node.Log(), "tunnelled.example.net")
	assert.Zero(t, l.InClear())

	server := shell("exec " + run + "--publish 0.0.0.0:8080:8000 -- busybox httpd -f -p 8000 -h /proc/sys/debug")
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

func TestManualsLastingNamespaceBesideNscd(t *testing.T) {
	l, client, provider, shell := freshNode(t)
	node := l.Node.NameServer("127.0.0.1", 53)
	node.Know("example.net", lab.Inside4)
	provider.Know("example.net", lab.Inside4)
	serveExample(t, l)
	startNscd(t, l)
	output, err := l.Node.Run(shell(strings.ReplaceAll(manual(t, "programs.md", "keybridgectl up vpn"), "sudo ", "")))
	require.NoError(t, err, output)
	assert.Contains(t, output, "seen as "+client.Addr4)
	assert.NotContains(t, node.Log(), "example.net")
	run(t, l.Node, "unshare", "--net", "getent", "hosts", "example.net")
	assert.Contains(t, node.Log(), "example.net", "the control")
}

// TestExampleUnitsMasksOutlastNscdsRestart makes the unit's mounts itself. TestRealHostWithoutRoot has systemd make them.
func TestExampleUnitsMasksOutlastNscdsRestart(t *testing.T) {
	l, _, provider, shell := freshNode(t)
	node := l.Node.NameServer("127.0.0.1", 53)
	stopNscd := startNscd(t, l)
	output, err := l.Node.Run(shell("keybridgectl up vpn --secret provider.conf"))
	require.NoError(t, err, output)
	t.Cleanup(func() { _, _ = l.Node.Run(shell("keybridgectl down vpn")) })

	masks := regexp.MustCompile(`(?m)^TemporaryFileSystem=(.*)`).FindStringSubmatch(l.Shipped("deploy/systemd/examples/behind-vpn.service"))[1]
	service := shell(`exec ip netns exec vpn sh -c 'for mask in ` + masks + `; do mount -m -t tmpfs none "${mask%:ro}"; done
		echo started; read -r name; getent hosts "$name"; echo asked'`)
	stdin, err := service.StdinPipe()
	require.NoError(t, err)
	stdout, err := service.StdoutPipe()
	require.NoError(t, err)
	l.Node.Start(service)
	lines := bufio.NewScanner(stdout)
	require.True(t, lines.Scan())

	stopNscd()
	startNscd(t, l)
	fmt.Fprintln(stdin, "service.example.net")
	require.True(t, lines.Scan())
	assert.Contains(t, provider.Log(), "service.example.net")
	assert.NotContains(t, node.Log(), "service.example.net")
	_, _ = l.Node.Run(shell("ip netns exec vpn getent hosts control.example.net"))
	assert.Contains(t, node.Log(), "control.example.net", "the control")
}

func TestRunSaysWhatLeavesInClear(t *testing.T) {
	l, client, provider, shell := freshNode(t)
	node := l.Internet.NameServer("192.0.2.1", 53)
	require.NoError(t, os.WriteFile("/etc/resolv.conf", []byte("nameserver 192.0.2.1\n"), 0o644))
	const traffic, names = `all traffic except that to 10\.77\.0\.0/16, 203\.0\.113\.0/25`, `every name .* goes to 192\.0\.2\.1`
	const dns = "DNS = " + providerDNS
	for i, tt := range []struct {
		allowed, dns, flags, says string
		resolver                  *lab.NameServer
		isInClear                 bool
	}{
		{lab.SplitTunnel, "", "", "in clear: " + traffic + ".*" + names, node, true},
		{lab.SplitTunnel, dns, "", "in clear: " + traffic + "[^;]*$", provider, false},
		{lab.FullTunnel, "", "--bypass 192.0.2.0/24", "in clear: " + names, node, true},
		{lab.FullTunnel, "", "", "the node's are asked through it", node, false},
		{lab.FullTunnel, dns, "--bypass 8.8.8.0/24", "^$", provider, false},
	} {
		client.AllowedIPs, client.Extra = tt.allowed, tt.dns
		l.WriteFile("servers/provider.conf", client.File())
		name := fmt.Sprintf("name-%d.example.net", i)
		for _, script := range []string{
			"keybridgectl run provider.conf " + tt.flags + " -- sh -c 'getent hosts " + name + " || true'",
			"keybridgectl up vpn --secret provider.conf " + tt.flags + " >/dev/null; keybridgectl down vpn >/dev/null",
		} {
			output, err := l.Node.Run(shell(script))
			require.NoError(t, err, output)
			assert.Regexp(t, tt.says, output, script)
			assert.LessOrEqual(t, strings.Count(output, "\n"), 1, output)
		}
		assert.Contains(t, tt.resolver.Log(), name)
		assert.Equal(t, tt.isInClear, l.InClear() > 0, "%+v", tt)
	}
}
