package integration

import (
	"bufio"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// startExec returns once a program of keybridgectl exec runs in the workload.
func startExec(l *lab.Lab, w *lab.Workload) (*exec.Cmd, *lab.Host) {
	l.Helper()
	cmd := l.CtlCommand("exec", w.ContainerID, "--", "sh", "-c", "echo $$; exec sleep 600")
	cmd.Stderr = l
	stdout, err := cmd.StdoutPipe()
	require.NoError(l, err)
	l.Node.Start(cmd)
	pid, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(l, err)
	return cmd, lab.HostAt(l, "/proc/"+strings.TrimSpace(pid)+"/ns/net")
}

func TestTunnelTakesAProgramOfTheNode(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", withDNS)
	// The interface outlives a chained keybridge's DEL.
	chained := l.Chain(l.Bridge(JSON{"ipMasq": true}), l.Plugin(JSON{"delegate": nil, "masquerade": nil}))
	w, plain := chained.Attach(vpn, "IgnoreUnknown=1"), chained.Attach()
	said := l.Ctl(7, "exec", w.ContainerID, "--", "sh", "-c", "cat /etc/resolv.conf /proc/self/status; sleep 600 >&- 2>&- & sleep 0.2; exit 7")
	assert.Contains(t, said, "nameserver "+lab.Gateway4)
	assert.Regexp(t, `CapBnd:\s+[0-9a-f]{12}[048c][0-9a-f]{3}\n`, said, "neither NET_ADMIN nor NET_RAW")
	assert.Contains(t, l.Printed(), "are now ended (sleep)")
	l.Ctl(125, "exec", plain.ContainerID, "--", "true")
	assert.Contains(t, l.Printed(), "has no tunnel")
	w.FlushFirewall()
	l.Ctl(125, "exec", w.ContainerID, "--", "true")
	assert.Contains(t, l.Printed(), "the kill switch is missing")
	l.Ctl(0, "sync")

	cmd, program := startExec(l, w)
	assert.Equal(t, client.Addr4, program.SeenAs(lab.Inside4))

	require.NoError(t, l.Chain(l.Plugin(JSON{"delegate": nil})).Del(w))
	require.Error(t, cmd.Wait())
	assert.Contains(t, l.Printed(), "its workload has ended")
	assert.Zero(t, l.InClear())
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4})
}

func TestProgramsThatAreRenewingTheirMasksNameTheWorkloadsEnd(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn", withDNS)
	network := l.Chain(l.Plugin(nil))
	w := network.Attach(vpn)
	var programs []*exec.Cmd
	for range 4 {
		cmd, _ := startExec(l, w)
		programs = append(programs, cmd)
	}

	// Each change of the attachment's folder has them renew their masks, so that DEL comes in the middle of that.
	folder := l.Path("state", "lab", w.ContainerID+":eth0")
	require.DirExists(t, folder)
	go func() {
		for err := error(nil); err == nil && t.Context().Err() == nil; {
			err = os.Chmod(folder, 0o700)
		}
	}()
	require.NoError(t, network.Del(w))
	for _, cmd := range programs {
		require.Error(t, cmd.Wait())
	}
	assert.Equal(t, len(programs), strings.Count(l.Printed(), "its workload has ended"), l.Printed())
}

func TestTunnelOfARunIsKeptForADaemon(t *testing.T) {
	l := newLab(t)
	client := l.Gateway.NewClient()
	path := l.Store("vpn", client.File())
	l.Ctl(0, "run", path, "--", "sh", "-c", "setsid sleep 600 >&- 2>&- & sleep 0.2")
	assert.Regexp(t, `are now ended \(sleep\): add --keep`, l.Printed())

	r := startRun(l, "setsid sleep 600 & echo $!; exit 3", path, "--keep")
	daemon := lab.HostAt(t, "/proc/"+r.said+"/ns/net")
	l.Eventually("the first process has ended", func() bool { _, err := os.Stat(r.host.Path); return err != nil })
	assert.Equal(t, client.Addr4, daemon.SeenAs(lab.Inside4))

	// Each waits ten seconds for the key.
	var refusals sync.WaitGroup
	refusals.Go(func() { l.Ctl(125, "run", path, "--", "true") })
	refusals.Go(func() { l.Ctl(1, "up", "second-"+filepath.Base(l.Dir), "--secret", path) })
	refusals.Wait()
	assert.Regexp(t, `is in use by run-\w+, and a second tunnel would cut that one off: set share`, l.Printed())
	assert.Equal(t, client.Addr4, daemon.SeenAs(lab.Inside4))

	require.NoError(t, r.Process.Signal(syscall.SIGTERM))
	assert.Equal(t, 3, r.exitCode())
	requireNoRunLeft(l)
	assert.Zero(t, l.InClear())
}

func TestTunnelRunsItsPortHook(t *testing.T) {
	l := newLab(t)
	gateway := startPortGateway(l, l.Gateway, 41234)
	_, get := startAgent(l, "--interval", "1000h")
	told := func(name string) string {
		text, _ := os.ReadFile(l.Path(name))
		return string(text)
	}
	// It fails once.
	flags := func(name string) []string {
		script := `cd %q; [ -e %[2]s ] || { : >%[2]s; exit 1; }; grep -q wg0 /proc/net/dev && echo "$KEYBRIDGE_PORT" >>%[2]s`
		l.Secret(name, withDNS)
		return []string{"--forward", "natpmp", "--status", "8099", "--on-port", fmt.Sprintf(script, l.Dir, name)}
	}
	r := startRun(l, "echo started; exec sleep 600", append(flags("run"), "default/run.conf")...)
	lasting := "told-" + filepath.Base(l.Dir)
	l.Ctl(0, append([]string{"up", lasting, "--secret", l.Path("secrets", "default", "up.conf")}, flags("up")...)...)
	defer l.Ctl(0, "down", lasting)
	l.Eventually("both are told", func() bool { return told("run") == "41234\n" && told("up") == "41234\n" })
	assert.JSONEq(t, `{"port": 41234}`, r.host.Get("http://127.0.0.1:8099/v1/openvpn/portforwarded"))
	assert.Contains(t, get("/metrics"), `keybridge_agent_failures_total{task="tell"} 1`)

	time.Sleep(2 * time.Second) // A renewal.
	gateway.port.Store(41235)
	l.Eventually("both are told again", func() bool { return told("run") == "41234\n41235\n" && told("up") == "41234\n41235\n" })
}

func TestTunnelOfARunPublishesUDP(t *testing.T) {
	l := newLab(t)
	path := l.Store("vpn", l.Gateway.NewClient().File())
	r := startRun(l, "echo started; exec sleep 600", path, "--publish", "127.0.0.1:5353:53/udp", "--publish", "0.0.0.0:7000:53/udp")
	var server *net.UDPConn
	r.host.Must(func() (err error) { server, err = net.ListenUDP("udp", &net.UDPAddr{Port: 53}); return err })
	defer server.Close()
	go func() {
		datagram := make([]byte, 100)
		for n, caller, err := server.ReadFrom(datagram); err == nil; n, caller, err = server.ReadFrom(datagram) {
			_, _ = server.WriteTo(datagram[:n], caller)
		}
	}()
	lab.Tag(t, server)
	arrivals := l.Node.Arrivals()
	node := list(l, 0)[0].Addresses[0].Addr().Prev()
	_, _ = server.WriteToUDPAddrPort([]byte("unasked"), netip.AddrPortFrom(node, 9))
	r.host.SeenAs(lab.Inside4)
	assert.Zero(t, arrivals.Packets(), "the route of the replies has let something else out")
	for address, from := range map[string]*lab.Host{"127.0.0.1:5353": l.Node, lab.Node4 + ":7000": l.Internet} {
		var conn net.Conn
		from.Must(func() (err error) { conn, err = net.Dial("udp", address); return err })
		lab.RequireEcho(t, conn, 10)
	}
	assert.Positive(t, arrivals.Packets(), "the control")

	other := l.Store("other", l.Gateway.NewClient().File())
	l.Ctl(125, "run", other, "--publish", "5353:80/udp", "--", "true")
	assert.Regexp(t, `the port 5353/udp is published by run-\w+ already`, l.Printed())
	l.Node.Serve(lab.Node4, 8080)
	l.Ctl(125, "run", other, "--publish", "8080:80", "--", "true")
	assert.Contains(t, l.Printed(), "a program on this machine has the port 8080/tcp already")
	l.Ctl(0, "run", other, "--publish", "127.0.0.1:8080:80", "--publish", "5353:80", "--", "true")
}
