//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// A realHost is a Debian 13 machine with systemd. The lab's node plays its router.
//
//	 virtual machine               the lab's node                the lab's internet
//	┌───────────────────────┐     ┌─────────────────────────┐
//	│ systemd, resolved,    │     │ NAT, and a resolver     │
//	│ firewalls, engines    ├─────┤ tap0             uplink ├───── the gateway, and example.net
//	│          192.168.77.2 │     │ 192.168.77.1            │
//	└───────────────────────┘     └─────────────────────────┘
type realHost struct {
	t   *testing.T
	lab *lab.Lab
	// dir has the disks. What is in its folder share shows in the machine as /mnt.
	dir string
	// bootOptions are added to the kernel's command line.
	bootOptions      string
	machine          *exec.Cmd
	shell            net.Conn
	replies          *bufio.Reader
	router, provider *lab.NameServer
	// account is that of provider.conf.
	account *lab.Client
}

const (
	routerAddress, hostAddress = "192.168.77.1", "192.168.77.2"
	endpointName               = "vpn.example.org"
	// hostPatience allows for another emulated machine beside this one.
	hostPatience = 15 * time.Minute
)

var emulator = filepath.Join(lab.Root, "scripts", "emulate.sh")

var hostImage = filepath.Join(lab.Root, ".build", "e2e-host")

func newRealHost(t *testing.T) *realHost {
	t.Helper()
	l := lab.New(t)
	h := &realHost{t: t, lab: l, dir: t.TempDir()}
	run(t, l.Node, "sh", "-ec", `ip tuntap add tap0 mode tap; ip address add "$0/24" dev tap0; ip link set tap0 up
		echo 1 >/proc/sys/net/ipv4/ip_forward; iptables -t nat -A POSTROUTING -s "$0/24" -o uplink -j MASQUERADE
		cp --sparse=always "$1/disk" "$2"; mkdir "$2/share"`, routerAddress, hostImage, h.dir)
	// The gateway's own datagrams to a namespace that has gone come back by the host's default route.
	run(t, l.Node, "iptables", "-A", "FORWARD", "-i", "tap0", "-s", lab.Endpoint4, "-j", "DROP")
	// So do those of a gateway on the host itself.
	run(t, l.Node, "iptables", "-A", "FORWARD", "-i", "tap0", "-s", hostAddress, "-d", "10.58.0.0/16", "-p", "udp", "--sport", "51820", "-j", "DROP")
	h.router = l.Node.NameServer(routerAddress, 53)
	h.router.Know(endpointName, lab.Endpoint4)
	l.Gateway.Configure("lo", providerDNS+"/32")
	h.provider = l.Gateway.NameServer(providerDNS, 53)
	h.provider.Know("example.net", lab.Inside4)
	h.provider.Know("ifconfig.me", lab.Inside4)

	serveExample(t, l)
	return h
}

// serveExample plays example.net and ifconfig.me/ip, which say whom they see.
func serveExample(t *testing.T, l *lab.Lab) {
	t.Helper()
	var listener net.Listener
	l.Internet.Must(func() (err error) { listener, err = net.Listen("tcp", lab.Inside4+":80"); return err })
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		caller, _, _ := net.SplitHostPort(r.RemoteAddr)
		if r.URL.Path != "/ip" {
			fmt.Fprint(w, "seen as ")
		}
		fmt.Fprintln(w, caller)
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
}

// share puts a file into /mnt, before the first boot.
func (h *realHost) share(name, path string) {
	run(h.t, h.lab.Node, "install", "-D", "-m", "644", path, filepath.Join(h.dir, "share", name))
}

// sharePackage is [realHost.share] for a Debian package. It takes the compression off, which the emulator is slow to undo.
func (h *realHost) sharePackage(name, path string) {
	run(h.t, h.lab.Node, "sh", "-ec", `dpkg-deb --raw-extract "$0" "$1"; dpkg-deb -Z none --build "$1" "$2"`,
		path, h.t.TempDir()+"/package", filepath.Join(h.dir, "share", name))
}

// shareAccount is [realHost.share] for a new account's WireGuard file.
func (h *realHost) shareAccount(name string) *lab.Client {
	account := h.lab.Gateway.NewClient()
	account.Extra = "DNS = " + providerDNS
	account.Endpoint = fmt.Sprint(endpointName, ":", lab.GatewayPort)
	h.share(name, h.lab.WriteFile("servers/account.conf", account.File()))
	return account
}

func (h *realHost) boot() {
	h.t.Helper()
	run(h.t, h.lab.Node, "sh", "-ec", `cd "$0"; rm -f test debug; [ -e files ] || mkfs.ext4 -q -d share files 500M`, h.dir)
	args := []string{
		"-kernel", hostImage + "/vmlinuz", "-initrd", hostImage + "/initrd", "-append", "root=/dev/vda rw " + h.bootOptions,
		"-drive", "file=" + h.dir + "/disk,format=raw,if=virtio,cache=unsafe", "-drive", "file=" + h.dir + "/files,format=raw,if=virtio,readonly=on",
		"-netdev", "tap,id=lan,ifname=tap0,script=no,downscript=no", "-device", "virtio-net-pci,netdev=lan,romfile=",
		"-device", "virtio-rng-pci", "-device", "virtio-serial-pci",
	}
	// The second port is for whoever looks into a failure.
	for _, port := range []string{"test", "debug"} {
		args = append(args, "-chardev", fmt.Sprintf("socket,id=%s,path=%s/%[1]s,server=on,wait=off", port, h.dir),
			"-device", fmt.Sprintf("virtserialport,chardev=%s,name=%[1]s", port))
	}
	h.machine = startServer(h.t, h.lab, emulator, args...)
	h.lab.Eventually("the machine's port is there", func() bool {
		var err error
		h.shell, err = net.Dial("unix", h.dir+"/test")
		return err == nil
	})
	h.t.Cleanup(func() { _ = h.shell.Close() })
	h.replies = bufio.NewReader(h.shell)
	// A switch between processes costs the emulator its caches, so each process gets a longer turn.
	h.do("cd /sys/kernel/debug/sched; echo 20000000 >base_slice_ns; echo NO_WAKEUP_PREEMPTION >features; echo none >preempt")
}

func (h *realHost) cutPower() {
	require.NoError(h.t, h.machine.Process.Kill())
	_ = h.machine.Wait()
}

// try runs a script as root, and returns what it has printed and its exit code.
func (h *realHost) try(script string) (output string, code int) {
	h.t.Helper()
	began := time.Now()
	require.NoError(h.t, h.shell.SetDeadline(began.Add(hostPatience)))
	_, err := h.shell.Write([]byte(script + "\x00"))
	require.NoError(h.t, err)
	reply, err := h.replies.ReadString(0)
	require.NoError(h.t, err, script)
	if os.Getenv("KEYBRIDGE_TIME_SCRIPTS") != "" {
		h.t.Logf("%5.1f s: %.150s", time.Since(began).Seconds(), strings.Join(strings.Fields(script[strings.LastIndex(script, "<<")+1:]), " "))
	}
	number, output, _ := strings.Cut(strings.TrimSuffix(reply, "\x00"), " ")
	code, err = strconv.Atoi(number)
	require.NoError(h.t, err)
	return output, code
}

func (h *realHost) do(script string) string {
	h.t.Helper()
	output, code := h.try(script)
	require.Zero(h.t, code, "%s\n%s", script, output)
	return output
}

// refused requires that a script fails with these words.
func (h *realHost) refused(script, pattern string) {
	h.t.Helper()
	output, code := h.try(script)
	require.NotZero(h.t, code, "%s\n%s", script, output)
	require.Regexp(h.t, pattern, output, script)
	require.NotContains(h.t, output, "seen as")
}

// until repeats a check until it finds no problem. The pause is long because each check takes time from what it waits for.
func (h *realHost) until(problem func() string) {
	h.t.Helper()
	for deadline := time.Now().Add(hostPatience); ; time.Sleep(5 * time.Second) {
		found := problem()
		if found == "" {
			return
		}
		require.True(h.t, time.Now().Before(deadline), found)
	}
}

// follow runs the block of a page that has these words.
func (h *realHost) follow(page, words string) string {
	h.t.Helper()
	return h.followBlock(blockWith(h.t, page, words))
}

// followPage runs a page from top to bottom.
func (h *realHost) followPage(page string) (output string) {
	h.t.Helper()
	for _, b := range blocksOf(h.t, page) {
		output += h.followBlock(b) + "\n"
	}
	return output
}

// followBlock runs commands as a user with sudo, who has not logged in. Their output must be what the manual shows.
func (h *realHost) followBlock(b block) string {
	h.t.Helper()
	output := h.do("cd ~tester; setpriv --reuid tester --regid tester --init-groups --reset-env bash -ec \"$(cat <<'END'\n" + b.commands + "END\n)\"")
	b.requireShown(h.t, output, providersAddress, h.account.Addr4)
	return output
}

// step is a subtest on which the later ones build.
func (h *realHost) step(name string, f func()) {
	outer := h.t
	began := time.Now()
	defer func() {
		outer.Logf("%s: %.0f s", name, time.Since(began).Seconds())
		if outer.Failed() {
			h.diagnose()
		}
	}()
	f()
	require.False(outer, outer.Failed(), name)
}

// diagnose keeps the machine for as long as KEYBRIDGE_HOLD says, so that one can look at it through its port debug.
func (h *realHost) diagnose() {
	hold, _ := time.ParseDuration(os.Getenv("KEYBRIDGE_HOLD"))
	if hold > 0 {
		fmt.Println("holding", h.dir+"/debug")
	}
	time.Sleep(hold)
	output, _ := h.try("keybridgectl doctor || true; docker ps -a; podman ps -a; journalctl -b -n 80 --no-pager -o short-monotonic")
	h.t.Log(output)
}
