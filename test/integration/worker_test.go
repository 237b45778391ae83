package integration

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func readProc(t *testing.T, pid int, name string) string {
	t.Helper()
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	require.NoError(t, err)
	return string(text)
}

func requireNoPrivileges(t *testing.T, pid int) {
	t.Helper()
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	require.NoError(t, err)
	for _, thread := range threads {
		status := readProc(t, pid, "task/"+thread.Name()+"/status")
		for _, set := range []string{"Inh", "Prm", "Eff", "Bnd", "Amb"} {
			assert.Contains(t, status, "Cap"+set+":\t0000000000000000")
		}
		assert.Contains(t, status, "NoNewPrivs:\t1")
		assert.Contains(t, status, fmt.Sprint("NSsid:\t", pid))
		// A user namespace with one user has no other to become.
		if !regexp.MustCompile(` 1\n$`).MatchString(readProc(t, pid, "uid_map")) {
			assert.Contains(t, status, "Uid:\t65534\t65534\t65534\t65534")
			info, err := os.Stat(fmt.Sprintf("/proc/%d/mem", pid))
			require.NoError(t, err)
			assert.Zero(t, info.Sys().(*syscall.Stat_t).Uid, "the kernel gives root the files of a process that cannot be dumped")
		}
	}
	assert.Equal(t, "0\n", readProc(t, pid, "oom_score_adj"))
	assert.Regexp(t, `Max core file size +0 +0 `, readProc(t, pid, "limits"))
}

func TestWorkerHoldsNothing(t *testing.T) {
	l := newLab(t)
	client, w := l.Secret("vpn"), l.Workload(vpn)
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	cmd := l.Network().Command("ADD", w)
	cmd.Env = append(cmd.Env, "RUNTIME_TOKEN=hunter2")
	cmd.Path, cmd.Args = "/bin/sh", []string{"sh", "-c", `echo 500 >/proc/self/oom_score_adj && exec "$0"`, cmd.Path}
	cmd.ExtraFiles = []*os.File{writer, writer, writer, writer, writer, writer}
	_, err = l.Call(cmd)
	require.NoError(t, err)

	require.NoError(t, writer.Close())
	require.NoError(t, reader.SetReadDeadline(time.Now().Add(lab.Timeout)))
	_, err = io.ReadAll(reader)
	require.NoError(t, err, "the worker keeps a pipe of the runtime's open")

	pid := l.Workers()[0]
	requireNoPrivileges(t, pid)
	environ, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	assert.NotContains(t, string(environ), "hunter2")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
}

func TestWorkerEndsWithAnAbandonedNamespace(t *testing.T) {
	t.Parallel()
	for name, hold := range map[string]func(*lab.Lab, *lab.Workload) (abandon func()){
		"mount": func(_ *lab.Lab, w *lab.Workload) func() { return w.Destroy },
		"mount in a closed folder": func(l *lab.Lab, w *lab.Workload) func() {
			w.Host = lab.NewHost(l, l.WriteFile("closed/netns", ""))
			w.NetNS = w.Path
			return w.Destroy
		},
		"process": func(l *lab.Lab, w *lab.Workload) func() {
			cmd := exec.Command("sleep", "600")
			stop := w.Start(cmd)
			w.Destroy()
			w.NetNS = fmt.Sprintf("/proc/%d/ns/net", cmd.Process.Pid)
			w.Host = lab.HostAt(l, w.NetNS)
			return stop
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client, network, w := l.Secret("vpn"), l.Network(), l.Workload(vpn)
			abandon := hold(l, w)
			network.MustAdd(w)
			time.Sleep(2500 * time.Millisecond) // The worker has looked twice by now.
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))

			abandon()
			l.Eventually("the worker has ended", func() bool { return len(l.Workers()) == 0 })
			require.NoError(t, network.Del(w))
			l.RequireClean()
		})
	}
}

// How much it returns, and how soon, is for make bench to say.
func TestWorkerReturnsTheMemoryOfABurst(t *testing.T) {
	// wireguard-go's two readers keep 128 buffers of 64 KiB each for good.
	const kept = 24
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network().Attach(vpn)
	w.SeenAs(lab.Inside4)
	worker := l.Workers()[0]
	var burst float64
	l.Eventually("a burst has taken more than is kept", func() bool {
		var streams sync.WaitGroup
		for range 8 {
			conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
			require.NoError(t, err)
			streams.Go(func() { lab.RequireEcho(t, conn, 4<<20); _ = conn.Close() })
		}
		streams.Wait()
		burst = lab.Memory(worker, "RssAnon")
		return burst > kept+2
	})
	l.Eventually("the rest has been returned", func() bool { return lab.Memory(worker, "RssAnon") < kept })
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
}

// The peak itself is for make bench to say. Without a bound it is several times this limit.
func TestWorkerCannotBeInflated(t *testing.T) {
	for name, obstruct := range map[string]func(*lab.Lab, *lab.Client, *lab.Workload) (unblock func()){
		"a slow uplink": func(_ *lab.Lab, _ *lab.Client, w *lab.Workload) func() {
			w.Throttle("eth0", 10e6)
			return func() { w.Throttle("eth0", 10e9) }
		},
		"no session": func(l *lab.Lab, c *lab.Client, _ *lab.Workload) func() {
			c.Rekey()
			return func() { l.Store("vpn", c.File()); l.Ctl(0, "sync") }
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client := l.Secret("vpn")
			w := l.Network().Attach(vpn)
			unblock, worker := obstruct(l, client, w), l.Workers()[0]
			stop := w.Blast(lab.Inside4)
			l.Eventually("the workload has sent far more than the worker may hold", func() bool { return w.Link("wg0").Attrs().Statistics.TxDropped > 200_000 })
			stop()
			assert.Less(t, lab.Memory(worker, "VmHWM"), 128.0)
			unblock()
			upload(l, w)
		})
	}
}

// Neither kind of packet ever comes out of wireguard-go, and neither may use its window up.
func TestWorkerDoesNotCountWhatIsDropped(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", split)
	w := l.Network().Attach(vpn)
	w.SeenAs(lab.Inside4)
	for range 300 {
		w.Attempt(lab.Call{Network: "udp", Addr: lab.Outside4, Device: "wg0"})
		l.Internet.Attempt(lab.Call{Network: "udp", Addr: client.Addr4, Source: lab.Outside4})
	}
	upload(l, w)
}

func TestFrozenWorkersAreFlagged(t *testing.T) {
	l := newLab(t)
	for i := range 8 {
		l.Secret(fmt.Sprint("vpn-", i))
		l.Network().Attach(fmt.Sprint("KEYBRIDGE_SECRET=vpn-", i))
	}
	_, get := startAgent(l, "--interval", "1000h")
	for _, pid := range l.Workers()[1:] {
		require.NoError(t, syscall.Kill(pid, syscall.SIGSTOP))
	}
	// One after the other, at five seconds each, they would outlast the client's timeout.
	assert.Equal(t, 7, strings.Count(get("/metrics"), `flag="dead"`))
}

func TestStoppedWorkerDoesNotBlockDel(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network()
	w := network.Attach(vpn)
	require.NoError(t, syscall.Kill(l.Workers()[0], syscall.SIGSTOP))
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestReusedProcessIDIsNotSignalled(t *testing.T) {
	l := lab.New(t) // Not beside other tests, which would take the id.
	l.Secret("vpn")
	network := l.Network()
	w := network.Attach(vpn)
	pid := l.Workers()[0]
	l.KillTunnel(w.Host)

	var heir *exec.Cmd
	l.Eventually("another process has the worker's id", func() bool {
		// This counter belongs to the lab's own PID namespace.
		require.NoError(t, os.WriteFile("/proc/sys/kernel/ns_last_pid", []byte(strconv.Itoa(pid-1)), 0))
		heir = exec.Command("sleep", "600")
		require.NoError(t, heir.Start())
		if heir.Process.Pid != pid {
			_, _ = heir.Process.Kill(), heir.Wait()
		}
		return heir.Process.Pid == pid
	})
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
	require.NoError(t, heir.Process.Signal(syscall.SIGUSR1))
	require.ErrorContains(t, heir.Wait(), "user defined signal 1", "another signal came first")
}
