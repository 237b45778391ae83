//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestRunWithAndWithoutRoot runs each case both ways. What differs must be named by run, and be in the manual's list.
func TestRunWithAndWithoutRoot(t *testing.T) {
	d := newDesktop(t)
	d.allowSudo()
	d.Node.Serve(lab.Node4, lab.Port)
	d.do(`mkdir -p old/keys new; cp provider.conf old/keys/; ln -s "$HOME/old/keys/provider.conf" link.conf; cp provider.conf vpn.txt
		unzip -q provider.zip -d provider; chmod -R go= provider; mkfifo pipe`)
	const fetch = " -- curl -sS example.net"
	seen := "seen as " + d.first.Endpoint
	for _, tt := range []struct{ script, says, withoutRoot string }{
		{script: "RUN provider.conf --wait 20s" + fetch, says: seen},
		{script: "RUN link.conf" + fetch, says: seen},
		{script: "cat provider.conf | RUN -" + fetch, says: seen},
		{script: "cat provider.conf >pipe & RUN ./pipe" + fetch, says: seen},
		{script: "true | RUN /dev/stdin" + fetch, says: "it is empty"},
		{script: "RUN provider/ --servers 'se/se-2,se/*' --order listed" + fetch, says: "seen as " + d.second.Endpoint},
		{script: "RUN provider.conf --mtu 1300 -- ip link show wg0", says: "mtu 1300"},
		{script: "RUN provider.conf --status 9000 -- sh -c 'echo $0' own", says: "own"},
		{script: "RUN provider.conf -- sh -c 'exit 7' || echo code $?", says: "code 7"},
		// These two go through pasta, and so do without nc: Debian 12's pasta can lose the end of a connection that is half closed.
		{script: "RUN provider.conf --bypass 192.0.2.0/24 -- bash -c 'head -n 1 </dev/tcp/" + lab.Node4 + "/7'", says: " " + lab.Node4},
		{
			script: `echo served >page; RUN provider.conf -p 127.0.0.1:8090:8080 -- sh -c 'echo $$ >pid; exec busybox httpd -f -p 8080' &
				until curl -sm 1 127.0.0.1:8090/page; do sleep 0.1; done; kill $(cat pid); wait`,
			says: "served",
		},
		{script: "RUN provider.conf curl -sS example.net", says: "put -- between"},
		{script: "RUN provider.conf curl example.net", says: "put -- between"},
		{script: "RUN vpn.txt" + fetch, says: "write ./vpn.txt"},
		{"RUN provider.conf --user daemon -- id -un", "daemon", "--user takes root"},
		{"RUN provider.conf --network absent -- true", "absent", "--network takes root"},
		{"RUN provider.conf -p 127.0.0.1:80:80 -- echo started", "started", "below 1024"},
		{"RUN provider.conf --share" + fetch, seen, "share"},
	} {
		for _, command := range []string{"keybridgectl run", "sudo keybridgectl run"} {
			script := strings.Replace(tt.script, "RUN", command, 1)
			output, err := d.try(script)
			if tt.withoutRoot == "" || strings.HasPrefix(command, "sudo") {
				assert.Contains(t, output, tt.says, script)
				continue
			}
			require.Error(t, err, script)
			assert.Contains(t, output, tt.withoutRoot, script)
			assert.Contains(t, output, "root", script)
			assert.Contains(t, d.Shipped("docs/rootless.md"), strings.TrimSuffix(tt.withoutRoot, " takes root"))
		}
	}
	assert.Contains(t, d.do("bash -c 'keybridgectl run <(cat provider.conf)"+fetch+"'"), seen)
	assert.Contains(t, d.do("bash -c 'sudo keybridgectl run <(cat provider.conf)"+fetch+" || true'"), "sudo closes it")
	assert.Empty(t, d.do("sudo find run /run/keybridge/ -name piped.conf"))
}

func TestRunWaitsForItsUplink(t *testing.T) {
	d := newDesktop(t)
	d.allowSudo()
	for _, command := range []string{"keybridgectl run", "sudo keybridgectl run"} {
		run(t, d.Node, "sh", "-ec", "ip route del default; ip -6 route flush default")
		late := time.AfterFunc(2*time.Second, func() { d.Node.Route("0.0.0.0/0", "192.0.2.1") })
		t.Cleanup(func() { late.Stop() })
		assert.Contains(t, d.do(command+" provider.conf --wait 20s -- curl -sS example.net"), "seen as", command)
		require.False(t, late.Stop())
	}
	run(t, d.Node, "ip", "route", "del", "default")
	assert.Contains(t, d.do("keybridgectl run provider.conf -- true || true"), "no default route")
}

func TestRunFollowsItsSecret(t *testing.T) {
	d := newDesktop(t)
	d.do(`unzip -q provider.zip; chmod -R go= se; mkdir one two; cp se/se-1.conf one/vpn.conf; cp se/se-2.conf two/vpn.conf
		ln -s one current; ln -s "$HOME/current/vpn.conf" link.conf`)
	name, stop := d.start("exec keybridgectl run link.conf -- sleep 600")
	awaitSeenAs := func(g *lab.Gateway) {
		d.Eventually("it is seen as "+g.Endpoint, func() bool {
			output, _ := d.try("keybridgectl exec " + name + " -- curl -sm 1 " + lab.Inside4)
			return strings.Contains(output, g.Endpoint)
		})
	}
	d.do("ln -sfn two current")
	awaitSeenAs(d.second)
	d.do("ln -sfn se/se-1.conf link.conf; rm -r two")
	awaitSeenAs(d.first)
	d.do("rm se/se-1.conf")
	d.Eventually("it is cut", func() bool { return strings.Contains(d.do("keybridgectl list || true"), "cut") })
	stop(syscall.SIGTERM)

	// An engine that dies gets its key again, though the pipe has long ended.
	name, stop = d.start("cat provider.conf | keybridgectl run - -- sleep 600")
	workers := d.Workers()
	require.Len(t, workers, 1)
	require.NoError(t, syscall.Kill(workers[0], syscall.SIGKILL))
	awaitSeenAs(d.first)
	stop(syscall.SIGTERM)
	d.requireNothingLeft()

	onDisk := fmt.Sprint(lab.Root, "/.build/state-", os.Getpid())
	defer os.RemoveAll(onDisk)
	output, err := d.Node.Run(command(t, "sh", "-c", `cat "$0" | "$1" run --state-dir "$2" - -- true`, d.home+"/provider.conf", lab.Bin+"/keybridgectl", onDisk))
	require.Error(t, err)
	assert.Contains(t, output, "must stay in memory")
}

func TestUpFollowsItsSecret(t *testing.T) {
	d := newDesktop(t)
	d.allowSudo()
	startAgent(t, d.Lab)
	awaitSeenAs := func(g *lab.Gateway) {
		d.Eventually("it is seen as "+g.Endpoint, func() bool {
			output, _ := d.try("sudo keybridgectl exec vpn -- curl -sm 1 " + lab.Inside4)
			return strings.Contains(output, g.Endpoint)
		})
	}
	d.do(`unzip -q provider.zip; chmod -R go= se; ln -s se/se-1.conf link.conf; sudo keybridgectl up vpn --secret link.conf`)
	awaitSeenAs(d.first)
	d.do("ln -sfn se/se-2.conf link.conf")
	awaitSeenAs(d.second)

	d.do("sudo keybridgectl down vpn; cat provider.conf | sudo keybridgectl up vpn --secret -; sudo keybridgectl exec vpn -- true")
	require.NoError(t, syscall.Kill(d.Workers()[0], syscall.SIGKILL))
	awaitSeenAs(d.first)
	d.do("sudo keybridgectl down vpn")
	assert.Empty(t, d.do("sudo find /run/keybridge/ -name piped.conf"))
}

func TestUserLeavesRootsTunnelsAlone(t *testing.T) {
	d := newDesktop(t)
	d.allowSudo()
	d.do("keybridgectl run provider.conf -- true; keybridgectl list; sudo keybridgectl up roots --secret provider.conf")
	assert.Contains(t, d.do("keybridgectl run provider.conf -- true || echo code $?"), "in use by a workload of root's")
	for _, verb := range []string{"list", "doctor"} {
		assert.Regexp(t, "root has tunnels.*sudo.*\ncode 1", d.do("keybridgectl "+verb+" || echo code $?"))
	}
	assert.NotContains(t, d.do("find /run/keybridge/ /run/keybridge/.keys /run/keybridge/keybridge-run 2>&1 || true"), "roots")
	d.do("sudo keybridgectl down roots; keybridgectl run provider.conf -- true")
}
