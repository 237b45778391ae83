//go:build e2e || vm

package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestWorkerHasACgroup runs under the machine's version of cgroups, and under version 2 in the virtual one.
func TestWorkerHasACgroup(t *testing.T) {
	require.True(t, lab.HasCgroups, "run it through scripts/in-cgroup.sh")
	l := lab.New(t) // Not beside other tests, since it counts all groups.
	client, network := l.Secret("vpn"), l.Network(JSON{"tunnel": JSON{"engine": "userspace"}})
	groups := func() []string {
		v1, _ := filepath.Glob("/sys/fs/cgroup/*/keybridge/*/cgroup.procs")
		v2, _ := filepath.Glob("/sys/fs/cgroup/keybridge/*/cgroup.procs")
		return append(v1, v2...)
	}
	before := groups()
	requireOwnGroup := func() {
		pid, limited := l.Workers()[0], false
		for line := range strings.Lines(readProc(t, pid, "cgroup")) {
			// systemd stops a unit by one of these.
			if regexp.MustCompile(`^\d+:(|memory|name=systemd):`).MatchString(line) {
				require.Contains(t, line, ":/keybridge/")
			}
		}
		for _, procs := range slices.DeleteFunc(groups(), func(path string) bool { return slices.Contains(before, path) }) {
			l.Eventually("the worker is alone in "+procs, func() bool { text, _ := os.ReadFile(procs); return string(text) == fmt.Sprintln(pid) })
			for _, name := range []string{"memory.max", "memory.limit_in_bytes"} {
				limit, _ := os.ReadFile(filepath.Join(filepath.Dir(procs), name))
				limited = limited || string(limit) == fmt.Sprintln(256<<20)
			}
		}
		require.True(t, limited, "no memory limit")
	}

	w := network.Attach(vpn)
	requireOwnGroup()
	dead := l.Workers()[0]
	agent, _ := startAgent(l, "--interval", "1000h")
	require.NoError(t, syscall.Kill(dead, syscall.SIGKILL))
	assert.Equal(t, client.Addr4, w.AwaitAnswer(lab.Call{Addr: lab.Inside4}).Caller)
	requireOwnGroup()
	assert.Equal(t, readProc(t, os.Getpid(), "cgroup"), readProc(t, agent.Process.Pid, "cgroup"))
	require.NoError(t, network.Del(w))
	assert.Equal(t, before, groups())

	network.MustAdd(w)
	require.NoError(t, os.RemoveAll(l.Path("state", "lab")))
	require.NoError(t, network.Del(w))
	assert.Equal(t, before, groups(), "after a DEL without a record")
}
