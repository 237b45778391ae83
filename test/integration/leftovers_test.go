package integration

import (
	"bufio"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// aliveCheck returns a check for a process that the test has started. If it is left when the test ends, it is killed.
func aliveCheck(l *lab.Lab, pid string) (isAlive func() bool) {
	number, err := strconv.Atoi(strings.TrimSpace(pid))
	require.NoError(l, err)
	process, err := os.FindProcess(number)
	require.NoError(l, err)
	l.Cleanup(func() { _ = process.Kill() })
	return func() bool {
		_, err := os.Stat(fmt.Sprintf("/proc/%d/ns/net", number)) // A zombie has none.
		return err == nil
	}
}

// hangingHook returns the flags for a port hook whose child hangs, and a function that waits for the hook's next run.
func hangingHook(l *lab.Lab) (flags []string, awaitChild func() (isAlive func() bool)) {
	startPortGateway(l, l.Gateway, 41234)
	path := l.Path("hook.pid")
	flags = []string{"--forward", "natpmp", "--on-port", fmt.Sprintf("sleep 600 >&- 2>&- & echo $! >%q; wait", path)}
	return flags, func() func() bool {
		var pid []byte
		l.Eventually("the hook runs", func() bool { pid, _ = os.ReadFile(path); return len(pid) > 0 })
		require.NoError(l, os.Remove(path))
		return aliveCheck(l, string(pid))
	}
}

func TestKilledExecLeavesNoProcess(t *testing.T) {
	l := newLab(t)
	name, _ := up(l, "--secret", l.Store("vpn", l.Gateway.NewClient().File()))
	start := func() (group int, childIsAlive func() bool) {
		cmd := l.CtlCommand("exec", name, "--", "sh", "-c", "setsid sh -c 'echo $$; exec sleep 600' & wait")
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		l.Node.Start(cmd)
		pid, err := bufio.NewReader(stdout).ReadString('\n')
		require.NoError(t, err)
		return cmd.Process.Pid, aliveCheck(l, pid)
	}
	killed, orphanIsAlive := start()
	_, otherIsAlive := start()

	require.NoError(t, syscall.Kill(-killed, syscall.SIGKILL))
	l.Eventually("what the killed exec has left has ended", func() bool { return !orphanIsAlive() })
	assert.True(t, otherIsAlive(), "another exec goes on")

	l.Ctl(0, "down", name)
	l.Eventually("the other ends with the workload", func() bool { return !otherIsAlive() })
}

func TestKilledAgentLeavesNoPortHook(t *testing.T) {
	l := newLab(t)
	flags, awaitChild := hangingHook(l)
	l.Secret("vpn", withDNS)
	name, _ := up(l, append(flags, "--secret", l.Path("secrets", "default", "vpn.conf"))...)
	agent, _ := startAgent(l, "--interval", "1000h")
	firstIsAlive := awaitChild()

	require.NoError(t, agent.Process.Kill())
	_ = agent.Wait()
	l.Eventually("the killed agent's hook has ended", func() bool { return !firstIsAlive() })

	startAgent(l, "--interval", "1000h")
	secondIsAlive := awaitChild()
	l.Ctl(0, "down", name)
	l.Eventually("the next agent's hook ends with the workload", func() bool { return !secondIsAlive() })
}

func TestKeptRunWaitsOnlyForItsOwnProgram(t *testing.T) {
	l := newLab(t)
	flags, awaitChild := hangingHook(l)
	l.Secret("vpn", withDNS)
	startAgent(l, "--interval", "1000h")
	// The daemon has a mount namespace of its own, as one in a sandbox has.
	r := startRun(l, "setsid unshare --mount sh -c 'echo $$; exec sleep 600' & exit 3", append(flags, "default/vpn.conf", "--keep")...)
	daemonIsAlive := aliveCheck(l, r.said)
	hookIsAlive := awaitChild()
	require.True(t, daemonIsAlive(), "the program's own daemon is waited for")

	daemon, _ := strconv.Atoi(r.said)
	require.NoError(t, syscall.Kill(daemon, syscall.SIGKILL))
	// The hook's own timeout would end it after a minute.
	require.Eventually(t, func() bool { return !hookIsAlive() }, 40*time.Second, 10*time.Millisecond, "the hook has kept the run alive")
	assert.Equal(t, 3, r.exitCode())
	requireNoRunLeft(l)
}
