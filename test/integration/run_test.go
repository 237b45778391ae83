package integration

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// A running is a keybridgectl run whose program has started.
type running struct {
	*exec.Cmd
	host *lab.Host
	// said is the program's first line.
	said string
}

// startRun runs a script, which must print a line.
func startRun(l *lab.Lab, script string, args ...string) running {
	l.Helper()
	r := running{Cmd: l.CtlCommand(append(append([]string{"run"}, args...), "--", "sh", "-c", "echo $$; "+script)...)}
	r.Dir, r.Stderr, r.SysProcAttr = l.Path("secrets"), l, &syscall.SysProcAttr{Setpgid: true}
	stdout, err := r.StdoutPipe()
	require.NoError(l, err)
	l.Node.Start(r.Cmd)
	lines := bufio.NewScanner(stdout)
	require.True(l, lines.Scan(), l.Printed())
	r.host = lab.HostAt(l, "/proc/"+lines.Text()+"/ns/net")
	require.True(l, lines.Scan())
	r.said = lines.Text()
	return r
}

func (r running) exitCode() int { _ = r.Wait(); return r.ProcessState.ExitCode() }

func requireNoRunLeft(l *lab.Lab) {
	l.Helper()
	l.RequireClean()
	l.Node.Must(func() error {
		links, err := netlink.LinkList()
		assert.Empty(l, slices.DeleteFunc(links, func(link netlink.Link) bool { return link.Type() != "bridge" }))
		return err
	})
}

func TestTunnelForOneProgram(t *testing.T) {
	l := newLab(t)
	client := l.Gateway.NewClient()
	withDNS(client)
	// A file as it was downloaded.
	l.WriteFile("secrets/my vpn {1}.txt", client.File())
	l.Node.Route("10.58.0.0/17", "192.0.2.1")

	r := startRun(l, `echo $(cat /etc/resolv.conf; grep CapBnd /proc/self/status); setsid sleep 600 & trap 'exit 7' TERM; wait`, "./my vpn {1}.txt", "--mtu", "1300")
	assert.Contains(t, r.said, "nameserver 10.77.0.1 nameserver fd77::1 search corp.example")
	var capabilities uint64
	_, err := fmt.Sscanf(strings.Split(r.said, "CapBnd:")[1], "%x", &capabilities)
	require.NoError(t, err)
	assert.Zero(t, capabilities&(1<<unix.CAP_NET_ADMIN|1<<unix.CAP_NET_RAW))
	assert.Equal(t, client.Addr4, r.host.SeenAs(lab.Inside4))
	assert.Equal(t, 1300, r.host.MTUTo(lab.Inside4))
	r.host.Serve("127.0.0.1", 80)
	report := list(l, 0)[0]
	assert.Equal(t, "10.58.128.2/30", report.Addresses[0].String())

	client.Rekey()
	l.WriteFile("secrets/my vpn {1}.txt", client.File())
	assert.Contains(t, l.Ctl(0, "sync"), "private key")
	assert.Equal(t, client.Addr4, r.host.SeenAs(lab.Inside4))
	assert.Contains(t, l.Ctl(1, "down", report.ContainerID)+l.Printed(), "ends with its program")

	stray, err := os.Open(r.host.Path)
	require.NoError(t, err)
	defer stray.Close()
	require.NoError(t, r.Process.Signal(syscall.SIGTERM))
	assert.Equal(t, 7, r.exitCode())
	requireNoRunLeft(l)
	assert.NoFileExists(t, "/run/netns/"+report.ContainerID)
	processes, _ := filepath.Glob("/proc/[0-9]*/ns/net")
	was, _ := stray.Stat()
	for _, path := range processes {
		now, _ := os.Stat(path)
		assert.False(t, os.SameFile(was, now), "%s is left", path)
	}
	assert.Zero(t, l.InClear())
}

func TestTunnelOfARunThatIsInterrupted(t *testing.T) {
	l := newLab(t)
	path := l.Store("vpn", l.Gateway.NewClient().File())
	const script = "echo started; exec sleep 600"
	interrupted := startRun(l, script, path)
	killed := startRun(l, script, l.Store("other", l.Gateway.NewClient().File()))
	assert.Contains(t, l.Printed(), "the tunnel has no DNS server")
	require.NoError(t, syscall.Kill(-interrupted.Process.Pid, syscall.SIGINT)) // As Ctrl-C does.
	assert.Equal(t, 130, interrupted.exitCode())

	assert.Contains(t, l.Ctl(0, "sync"), "nothing", "one that runs is left alone")
	require.NoError(t, killed.Process.Kill())
	killed.exitCode()
	assert.Contains(t, l.Ctl(0, "sync"), "since its keybridgectl was killed")
	requireNoRunLeft(l)

	// Wherever it is killed, the next run cleans up. The last of these comes after the program's start.
	began := time.Now()
	l.Ctl(0, "run", path, "--", "true")
	for step, took := 0, time.Since(began); step < 12; step++ {
		cmd := l.CtlCommand("run", path, "--", "sleep", "600")
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		l.Node.Start(cmd)
		time.Sleep(took * time.Duration(step/2) / 5)
		require.NoError(t, syscall.Kill(-cmd.Process.Pid, []syscall.Signal{syscall.SIGINT, syscall.SIGKILL}[step%2]))
		if _ = cmd.Wait(); step%2 == 1 {
			l.Ctl(0, "run", path, "--", "true")
		}
		requireNoRunLeft(l)
	}
	assert.Zero(t, l.InClear())
}

func TestRunRefusals(t *testing.T) {
	l := newLab(t)
	client := l.Gateway.NewClient()
	path := l.Store("vpn", client.File())
	client.Rekey()
	other := l.WriteFile("other.conflist", string(l.Chain(l.Bridge()).Bytes))
	marker := l.Path("ran")
	for _, tt := range []struct {
		code int
		says string
		args []string
	}{
		{2, "put -- between", []string{path, "touch", marker}},
		{2, "--mtu: must be a whole number", []string{path, "--mtu", "1300;KEYBRIDGE_DNS=keep", "--", "touch", marker}},
		{2, "as in 8080:80", []string{path, "--publish", "8080", "--", "touch", marker}},
		{2, "add --forward natpmp", []string{path, "--on-port", "true", "--", "touch", marker}},
		{2, "--order: must be name, listed, random or fastest", []string{path, "--order", "nearest", "--", "touch", marker}},
		{2, "--servers: item 1: must be a server's name or a pattern", []string{path, "--servers", "se-[", "--", "touch", marker}},
		{125, "80/tcp is published twice", []string{path, "-p", "80:80", "-p", "127.0.0.1:80:81", "--", "touch", marker}},
		{125, "the network has no name", []string{path, "--network", l.WriteFile("nameless.conflist", `{"plugins": []}`), "--", "touch", marker}},
		{125, "no such file", []string{"absent.conf", "--", "touch", marker}},
		{125, "did not answer within 1s", []string{path, "--wait", "1s", "--", "touch", marker}},
		{125, "gives no tunnel", []string{path, "--network", other, "--", "touch", marker}},
		{125, `no user or group "nosuchuser"`, []string{path, "--user", "nosuchuser", "--", "touch", marker}},
		{126, "permission denied", []string{path, "--", path}},
		{127, "not found", []string{path, "--", "no-such-program"}},
	} {
		l.Ctl(tt.code, append([]string{"run"}, tt.args...)...)
		assert.Contains(t, l.Printed(), tt.says)
	}
	assert.NoFileExists(t, marker)
	requireNoRunLeft(l)
}

func TestFailedRunShowsItsWarnings(t *testing.T) {
	l := newLab(t)
	dead := l.Gateway.NewClient()
	l.WriteFile("secrets/provider/a.conf", dead.File())
	dead.Rekey()
	l.WriteFile("secrets/provider/b.conf.txt", l.Gateway.NewClient().File())
	folder := l.Path("secrets", "provider")
	l.Ctl(125, "run", folder, "--wait", "1s", "--", "true")
	l.Ctl(1, "up", "warned-"+filepath.Base(l.Dir), "--secret", folder, "--wait", "1s")
	assert.Len(t, regexp.MustCompile(`passed over.*b\.conf\.txt`).FindAllString(l.Printed(), -1), 2, l.Printed())
	assert.Equal(t, 2, strings.Count(l.Printed(), "did not answer"), "each error is shown once")

	l.WriteFile("secrets/provider/a.conf", "[Interface]\n")
	l.Ctl(125, "run", folder, "--", "true")
	assert.Len(t, regexp.MustCompile(`passed over.*b\.conf\.txt`).FindAllString(l.Printed(), -1), 3, "beside a file that cannot be used")
}

func TestTunnelInALastingNamespace(t *testing.T) {
	l := newLab(t)
	client, name := l.Secret("vpn", withDNS), "lasting-"+filepath.Base(l.Dir)
	// A chained keybridge goes before the interface does.
	network := l.WriteFile("net.d/lab.conflist", string(l.Chain(l.Bridge(), l.Plugin(JSON{"delegate": nil})).Bytes))
	l.Ctl(0, "up", name, "--secret", "vpn", "--network", network)
	h := lab.HostAt(t, "/run/netns/"+name)
	assert.Equal(t, client.Addr4, h.SeenAs(lab.Inside4))
	resolver, err := os.ReadFile("/etc/netns/" + name + "/resolv.conf")
	require.NoError(t, err)
	assert.Contains(t, string(resolver), "nameserver "+lab.Gateway4)
	l.Ctl(1, "up", name, "--secret", "vpn")
	assert.Contains(t, l.Printed(), "is up already")
	assert.NotContains(t, l.Ctl(0, "sync"), "removed")

	defer h.Flood(lab.Inside4, "10.88.0.2")()
	assert.Contains(t, l.Ctl(0, "down", name), "is down")
	assert.Contains(t, l.Ctl(0, "down", name), "was not up")
	l.RequireClean()
	assert.NoFileExists(t, h.Path)
	assert.NoDirExists(t, "/etc/netns/"+name)
	assert.Zero(t, l.InClear())
}

// onTerminal returns what keybridgectl prints there.
func onTerminal(l *lab.Lab, args ...string) string {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR, 0)
	require.NoError(l, err)
	defer master.Close()
	require.NoError(l, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	require.NoError(l, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(l, err)
	cmd := l.CtlCommand(args...)
	cmd.Stdout = terminal
	_, _ = l.Node.Do(cmd.Run), terminal.Close()
	output, _ := io.ReadAll(master) // It ends with an error once the other side is closed.
	return string(bytes.ReplaceAll(output, []byte("\r"), nil))
}

func TestWorkloadsByName(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network(sharedKeys)
	l.WriteFile("net.d/any.conflist", string(network.Bytes))
	web, long := l.Workload(vpn, "KEYBRIDGE_MTU=1300", "K8S_POD_NAME=web"), l.Workload(vpn, "K8S_POD_NAME="+strings.Repeat("long", 60))
	web.ContainerID, long.ContainerID = strings.Repeat("0123abcd", 8), strings.Repeat("0199ffff", 8)
	network.MustAdd(web)
	network.MustAdd(long)

	short := onTerminal(l, "list")
	assert.Regexp(t, `0123abcd0123 +web +key-reused +`+client.Addr4+` +198.51.100.2:51820`, short)
	for line := range strings.Lines(short) {
		assert.LessOrEqual(t, utf8.RuneCountInString(strings.TrimSpace(line)), 100, line)
	}
	assert.Regexp(t, `PUBLIC KEY .* TUNNEL ADDRESS\n.*`+client.Addr6, onTerminal(l, "list", "--wide"))
	for _, name := range []string{"web", "0123abcd0123", web.ContainerID[:20]} {
		assert.Regexp(t, `(?s)key-reused +its key is used twice\n +cure +set share.*mtu=1300, from CNI_ARGS.*protected +0.0.0.0/0,::/0`, l.Ctl(1, "show", name))
		assert.Regexp(t, `(?s)mtu +1300 +CNI_ARGS.*secrets/default/vpn.conf`, l.Ctl(0, "explain", name))
		assert.Equal(t, 2, strings.Count(l.Ctl(1, "list", name), "\n"))
	}
	l.Ctl(1, "show", "01")
	assert.Contains(t, l.Printed(), "give more of the id")
	cmd := l.CtlCommand("explain", "lab", "--container-id", "0123", "--args", "KEYBRIDGE_SECRET={workload}")
	cmd.Env = append(cmd.Env, "NETCONFPATH="+l.Path("net.d"))
	output, err := l.Node.Run(cmd)
	require.NoError(t, err, output)
	assert.Contains(t, output, web.ContainerID+".conf")
}
