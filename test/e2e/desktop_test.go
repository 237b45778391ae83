//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const desktopUID = 4321

// A desktop is the node with an ordinary user, whose home has provider.conf, and provider.zip with two servers.
type desktop struct {
	*lab.Lab
	t             *testing.T
	home          string
	first, second *lab.Gateway
	// node and provider are the resolvers of the node and of the first server.
	node, provider *lab.NameServer
}

func newDesktop(t *testing.T) *desktop {
	t.Helper()
	l := lab.New(t)
	useDefaultPaths(t, l)
	d := &desktop{Lab: l, t: t, home: l.Path("home"), first: l.NewGateway(), second: l.NewGateway(), node: l.Node.NameServer("127.0.0.1", 53)}
	l.Private("home")
	serveExample(t, l)
	account := d.first.NewClient()
	account.Extra = "DNS = " + providerDNS
	for i, g := range []*lab.Gateway{d.second, d.first} {
		g.Configure("lo", providerDNS+"/32")
		d.provider = g.NameServer(providerDNS, 53)
		d.provider.Know("example.net", lab.Inside4)
		l.WriteFile(fmt.Sprintf("home/packed/se/se-%d.conf", 2-i), account.At(g).File())
	}
	l.WriteFile("home/provider.conf", account.File())
	// The checkout may be closed to the user, and so may this machine's /dev/net/tun.
	run(t, l.Node, "sh", "-ec", `cd "$0"; mkdir -p run .local/bin; cp "$2"/keybridge "$2"/keybridgectl "$3"/usr/bin/transmission-* .local/bin
		(cd packed; echo hello >README; chmod -R a+rX .; zip -qr ../provider.zip .); rm -r packed; chown -R "$1:$1" .
		echo "user:x:$1:$1::$0:/bin/sh" >>/etc/passwd; echo "user:x:$1:" >>/etc/group; echo 'user:*:::::::' >>/etc/shadow
		mknod -m 666 ../tun c 10 200; mount --bind ../tun /dev/net/tun`, d.home, fmt.Sprint(desktopUID), lab.Bin, debian)
	t.Cleanup(func() { _ = unix.Unmount("/dev/net/tun", unix.MNT_DETACH) })
	return d
}

// allowSudo lets the user call keybridgectl as root.
func (d *desktop) allowSudo() {
	rules := "Defaults env_reset, !fqdn, secure_path=" + lab.Bin + ":/usr/sbin:/usr/bin\nuser ALL=(ALL) NOPASSWD: ALL\n"
	require.NoError(d.t, os.WriteFile("/etc/sudoers", []byte(rules), 0o440))
}

// shell returns a script as the user would run it.
func (d *desktop) shell(script string) *exec.Cmd {
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = d.home
	cmd.Env = []string{"HOME=" + d.home, "XDG_RUNTIME_DIR=" + d.home + "/run", "PATH=" + d.home + "/.local/bin:/usr/bin:/usr/sbin"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: desktopUID, Gid: desktopUID}, Setpgid: true}
	return cmd
}

// try ends a script that hangs, so that its test fails and names it.
func (d *desktop) try(script string) (string, error) {
	var output strings.Builder
	cmd := d.shell(script)
	cmd.Stdout, cmd.Stderr = &output, &output
	d.Node.Must(cmd.Start)
	limit := time.AfterFunc(3*lab.Timeout, func() { _ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) })
	err := cmd.Wait()
	require.True(d.t, limit.Stop(), "this has hung: %s\n%s", script, &output)
	return output.String(), err
}

func (d *desktop) do(script string) string {
	d.t.Helper()
	output, err := d.try(script)
	require.NoError(d.t, err, "%s\n%s", script, output)
	return output
}

// start runs a script with a keybridgectl run in the background, and returns that run's name.
func (d *desktop) start(script string) (name string, stop func(syscall.Signal)) {
	d.t.Helper()
	cmd := d.shell(script)
	cmd.Stdout, cmd.Stderr = d.Lab, d.Lab
	d.Node.Start(cmd)
	d.t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		if d.t.Failed() {
			d.t.Log(d.Printed())
		}
	})
	d.Eventually("its program has started", func() bool {
		folders, _ := filepath.Glob(d.home + "/run/keybridge/*/*/guests")
		for _, folder := range folders {
			name, _, _ = strings.Cut(filepath.Base(filepath.Dir(folder)), ":")
		}
		return name != ""
	})
	return name, func(s syscall.Signal) {
		require.NoError(d.t, syscall.Kill(-cmd.Process.Pid, s))
		_ = cmd.Wait()
	}
}

// requireNothingLeft looks for the user's processes and records.
func (d *desktop) requireNothingLeft() {
	d.t.Helper()
	assert.EventuallyWithT(d.t, func(c *assert.CollectT) {
		left, _ := exec.Command("pgrep", "-a", "-u", fmt.Sprint(desktopUID)).Output()
		assert.Empty(c, string(left))
	}, lab.Timeout, 50*time.Millisecond)
	assert.Empty(d.t, d.do("find run/keybridge -mindepth 2; find run -path '*/netns/*'"))
	assert.Zero(d.t, d.InClear())
	assert.NotContains(d.t, d.node.Log(), "example.net")
}

func TestRunWithoutRoot(t *testing.T) {
	d := newDesktop(t)
	assert.Equal(t, "seen as "+d.first.Endpoint+"\n", d.do("keybridgectl run provider.conf -- curl -sS example.net"))
	said := d.do("OWN=kept keybridgectl run provider.conf -- sh -c 'echo $(id -u) $(id -g) $OWN $PWD; grep CapPrm /proc/self/status'")
	assert.Equal(t, "4321 4321 kept "+d.home+"\nCapPrm:\t0000000000000000\n", said)
	d.requireNothingLeft()

	name, stop := d.start("exec keybridgectl run provider.conf -- sleep 600")
	inside := "keybridgectl exec " + name + " -- "
	assert.Regexp(t, name+` .* ok +userspace`, d.do("keybridgectl list"))
	assert.Contains(t, d.do("keybridgectl show "+name), "0.0.0.0/0")
	assert.Contains(t, d.do("keybridgectl sync"), "nothing")
	assert.Contains(t, d.do(inside+"curl -sS example.net"), d.first.Endpoint)
	d.Node.Serve("127.0.0.1", 7)
	for _, attempt := range []string{
		"ip link del wg0", "nft flush ruleset", "unshare -Ur nft flush ruleset", "nsenter -t $(pgrep -o keybridgectl) -U --preserve-credentials true",
		"curl -m 1 --interface eth0 " + lab.Inside4, "busybox nc 127.0.0.1 7",
	} {
		output, err := d.try(inside + attempt)
		require.Error(t, err, "%s: %s", attempt, output)
	}
	assert.Contains(t, d.do("keybridgectl run provider.conf -- true || true"), "keybridgectl exec "+name)

	stop(syscall.SIGKILL)
	d.do("keybridgectl run provider.conf -- true")
	d.requireNothingLeft()
	assert.Contains(t, d.do("curl -sS "+lab.Inside4), lab.Node4, "the control")
	assert.Positive(t, d.InClear(), "the control")
}

func TestRunSaysWhatAUserLacks(t *testing.T) {
	d := newDesktop(t)
	d.do("ln -s /usr/bin/unshare /usr/bin/true .local/bin")
	// Only Ubuntu's kernel has this sysctl, and a limit stands in for its refusal.
	const asOnUbuntu = `unshare -Urm sh -c 'echo 1 >/proc/sys/user/max_user_namespaces; mount -t tmpfs none /proc/sys/kernel
		echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns; unshare --map-user 5 `
	for says, script := range map[string]string{
		"install the package passt":   "PATH=$HOME/.local/bin keybridgectl run provider.conf -- true",
		"user.max_user_namespaces":    "unshare -Ur sh -c 'echo 1 >/proc/sys/user/max_user_namespaces; unshare --map-user 5 keybridgectl run provider.conf -- true'",
		"apparmor_parser --replace":   asOnUbuntu + "keybridgectl run provider.conf -- true'",
		"set XDG_RUNTIME_DIR":         "XDG_RUNTIME_DIR= keybridgectl run provider.conf -- true",
		"a lasting namespace takes":   "keybridgectl up vpn --secret provider.conf",
		"--user takes root":           "keybridgectl run provider.conf --user daemon -- true",
		".config/keybridge/secrets\"": "keybridgectl run vpn -- true",
	} {
		output, err := d.try(script)
		require.Error(t, err, script)
		assert.Contains(t, output, says)
	}
}

// TestPastaGetsOnlyPathsThatItsProfileAllows reads the AppArmor profile of Debian's package, since the lab's kernel may not enforce it.
func TestPastaGetsOnlyPathsThatItsProfileAllows(t *testing.T) {
	d := newDesktop(t)
	profile := run(t, d.Node, "cat", "/etc/apparmor.d/usr.bin.passt", "/etc/apparmor.d/abstractions/pasta")
	toPattern := strings.NewReplacer("@{run}/user/@{uid}", d.home+"/run", "**", ".*", "*", "[^/]*")
	allows := func(path, access string) bool {
		rules := regexp.MustCompile(`(?m)^\s*(?:owner )?([/@]\S+)\s+[rw]*`+access+`[rw]*,`).FindAllStringSubmatch(profile, -1)
		return slices.ContainsFunc(rules, func(rule []string) bool {
			return regexp.MustCompile("^" + toPattern.Replace(rule[1]) + "$").MatchString(path)
		})
	}
	_, stop := d.start("exec keybridgectl run provider.conf -- sleep 600")
	args := strings.Fields(d.do("pgrep -a -u $(id -u) '^pas[st][at]'"))
	for flag, access := range map[string]string{"--netns": "r", "--pid": "w"} {
		path := args[slices.Index(args, flag)+1]
		assert.True(t, allows(path, access), "%s %s", flag, path)
		defer assert.NoFileExists(t, path)
	}
	stop(syscall.SIGTERM)
	d.requireNothingLeft()
}

func TestRunUnderSudoKeepsTheUsersEnvironment(t *testing.T) {
	d := newDesktop(t)
	d.allowSudo()
	d.do(`mkdir own; printf '#!/bin/sh\necho $(id -u) $HOME $XDG_RUNTIME_DIR $LATE $SUDO_USER\n' >own/program; chmod +x own/program`)
	said := d.do(`export LATE=exported PATH=$HOME/own:$PATH; sudo keybridgectl run provider.conf -- program; true`)
	assert.Contains(t, said, fmt.Sprintf("4321 %s %[1]s/run exported", d.home))
}
