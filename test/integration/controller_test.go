package integration

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file tests that the agent tries again, and that one attachment's trouble stays its own.

func TestTunnelIsNotMovedForAnotherServersSilence(t *testing.T) {
	l := newLab(t)
	dying := l.NewGateway()
	w := attachTo(l, accountsAt(dying, l.NewGateway(), l.Gateway))
	agent, _ := startAgent(l, "--interval", "1000h")
	w.Trickle(lab.Inside4, lab.Port)
	l.Eventually("the agent has found it well", func() bool { return recordOf(l, w).Tunnel().Choices.ProbedMTU != 0 })
	dying.Stop()
	handshakes := dying.Initiations()
	l.Eventually("the liveness check has made its last handshake", func() bool { return handshakes.Packets() >= 7 })

	// The verdict falls due while the agent is stopped, at a moment at which it holds no lock.
	unlock := lock(l, w)
	require.NoError(t, agent.Process.Signal(syscall.SIGSTOP))
	unlock()
	require.Contains(t, l.Ctl(0, "sync", "--next", w.ContainerID), "moved to")
	chosen := w.SeenAs(lab.Inside4) // It passes over a server that the agent was probing.
	time.Sleep(2 * time.Second)
	require.NoError(t, agent.Process.Signal(syscall.SIGCONT))

	l.Eventually("the agent has found it well again", func() bool { return recordOf(l, w).Tunnel().Choices.ProbedMTU != 0 })
	assert.Equal(t, chosen, w.SeenAs(lab.Inside4))
	assert.Equal(t, 1, reportOf(l, w).Tunnel.Failovers)
}

// leaveOneDescriptor returns the way to give a process its former limit.
func leaveOneDescriptor(l *lab.Lab, pid int) (restore func()) {
	var former unix.Rlimit
	require.NoError(l, unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &former))
	tight := unix.Rlimit{Max: former.Max}
	for free := 0; free < 1; tight.Cur++ {
		if _, err := os.Lstat(fmt.Sprintf("/proc/%d/fd/%d", pid, tight.Cur)); err != nil {
			free++
		}
	}
	require.NoError(l, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &tight, nil))
	return func() { require.NoError(l, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &former, nil)) }
}

func TestTunnelIsWatchedOnceTheAgentHasDescriptorsAgain(t *testing.T) {
	l := newLab(t)
	dying, spare := l.NewGateway(), l.NewGateway()
	agent, get := startAgent(l, "--interval", "1000h")
	var conn net.Conn
	l.Node.Must(func() (err error) { conn, err = net.Dial("tcp", "127.0.0.1:9762"); return err })
	defer conn.Close()
	healthz := func() string {
		fmt.Fprint(conn, "GET /healthz HTTP/1.1\r\nHost: agent\r\n\r\n")
		reply, err := http.ReadResponse(bufio.NewReader(conn), nil)
		require.NoError(t, err)
		defer reply.Body.Close()
		body, _ := io.ReadAll(reply.Body)
		return string(body)
	}
	require.Equal(t, "ok\n", healthz())

	restore := leaveOneDescriptor(l, agent.Process.Pid)
	w := attachTo(l, accountsAt(dying, spare))
	l.Eventually("the agent says so", func() bool {
		return strings.Contains(healthz(), "not watched") && strings.Contains(l.Printed(), "the tunnel is not watched")
	})
	restore()
	l.Eventually("the agent is healthy again", func() bool { return healthz() == "ok\n" })
	assert.Regexp(t, `keybridge_agent_failures_total\{task="watch"\} [1-9]`, get("/metrics"))

	w.Trickle(lab.Inside4, lab.Port)
	dying.Stop()
	w.AwaitSeenAs(lab.Inside4, spare.Endpoint)
}

func TestTunnelsThatWaitForTheResolverDelayNoOther(t *testing.T) {
	const waiting = 5
	l := newLab(t)
	dying, spare := l.NewGateway(), l.NewGateway()
	resolver := l.Resolver(dying.Endpoint)
	for i := range waiting {
		client := dying.NewClient()
		client.Endpoint = fmt.Sprintf("%d.%s:%d", i, lab.GatewayName, lab.GatewayPort)
		attachTo(l, []*lab.Client{client})
	}
	other := attachTo(l, accountsAt(dying, spare))
	resolver.Move()
	dying.Stop()
	startAgent(l, "--interval", "1000h", "--concurrency", "1")

	// One after the other, the first would be found unanswered before the others have asked.
	l.Eventually("a look-up has given up", func() bool { return strings.Contains(l.Printed(), "the tunnel is unanswered") })
	assert.Greater(t, resolver.Unanswered(), waiting/2, "they have waited side by side")
	other.AwaitSeenAs(lab.Inside4, spare.Endpoint)
}

func TestTunnelOfATicketStartsAfterASyncHasGivenUpOnItsGateway(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	l.Store("vpn", g.Ticket("billing"))
	network := l.Network(lab.Listed(g))
	network.Attach(vpn)
	require.NoError(t, g.Process.Process.Signal(syscall.SIGSTOP))
	assert.Contains(t, l.Ctl(1, "sync"), "no answer in time")

	// The gateway is slow for longer than the quarter of a second that one in an outage gets.
	time.AfterFunc(1500*time.Millisecond, func() { _ = g.Process.Process.Signal(syscall.SIGCONT) })
	assert.Equal(t, g.Source4, network.Attach(vpn).SeenAs(lab.Inside4))
	assert.NoDirExists(t, l.Path("state", ".outages"))
}

// No resync runs here, and the agent asks an engine by itself only once a minute.
func TestTunnelIsRevivedWithoutAResync(t *testing.T) {
	l := newLab(t)
	faults := []func(*lab.Workload){
		func(w *lab.Workload) { w.DeleteLink("wg0") },
		func(w *lab.Workload) { l.SignalWorker(w.Host, unix.SIGSTOP) },
		func(w *lab.Workload) { w.FlushFirewall() },
	}
	startAgent(l, "--interval", "1000h")
	accounts := accountsAt(l.Gateway, l.Gateway, l.Gateway)
	var workloads []*lab.Workload
	for i, fault := range faults {
		w := attachTo(l, accounts[i:i+1])
		l.Eventually("the agent has found it well", func() bool { return recordOf(l, w).Tunnel().Choices.ProbedMTU != 0 })
		fault(w)
		workloads = append(workloads, w)
	}
	deadline := time.Now().Add(20 * time.Second)
	for i, w := range workloads {
		w.AwaitSeenAs(lab.Inside4, accounts[i].Addr4)
		awaitFlags(l, w)
	}
	assert.True(t, time.Now().Before(deadline), "it has taken the agent's round of a minute")
}

func TestAgentRetriesAndCountsAFailure(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network().Attach(vpn)
	_, get := startAgent(l, "--interval", "1000h")
	restore := takeStoreDown(l)
	l.KillTunnel(w.Host)
	retrying := `keybridge_agent_retrying{container_id="workload-1",ifname="eth0",network="lab",task="sync"} 1`
	l.Eventually("the failure shows", func() bool { return strings.Contains(get("/metrics"), retrying) })
	assert.Equal(t, "ok\n", get("/healthz"), "a store that is down is no fault of the agent's")

	restore()
	w.AwaitSeenAs(lab.Inside4, client.Addr4)
	l.Eventually("the failure is over", func() bool { return !strings.Contains(get("/metrics"), "keybridge_agent_retrying") })
	assert.Regexp(t, `keybridge_agent_failures_total\{task="sync"\} [1-9]`, get("/metrics"))
}
