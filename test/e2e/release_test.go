//go:build e2e

package e2e

import (
	"debug/elf"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// mainJob runs the manual's first conflist with cnitool, and with nothing of keybridge's but what is below root.
func mainJob(t *testing.T, l *lab.Lab, root, ctl string) {
	t.Helper()
	conflist := regexp.MustCompile("(?s)<<'JSON'\n(.*?)JSON").FindStringSubmatch(l.Shipped("docs/first-network.md"))[1]
	l.WriteFile("net.d/keybridge.conflist", conflist)
	client, w := l.Gateway.NewClient(), l.Workload()
	l.WriteFile("servers/provider.conf", client.File())
	// /etc/keybridge is the installed one, for these commands alone.
	shell := func(line string) string {
		return run(t, l.Node, "unshare", "--mount", "sh", "-ec", `mount -t overlay -o "ro,lowerdir=$0/etc:/etc" overlay /etc
			export CNI_PATH=$0/opt/cni/bin:$1 NETCONFPATH=$2 PATH=$1:$PATH; `+line, root, lab.Tools, l.Path("net.d"))
	}
	run(t, l.Node, "install", "-D", "-m", "600", l.Path("servers", "provider.conf"), root+"/etc/keybridge/secrets/default/vpn.conf")
	shell("CNI_ARGS=KEYBRIDGE_SECRET=vpn cnitool add keybridge " + w.Path)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	assert.Contains(t, shell(root+ctl+" list"), client.Key.PublicKey().String())
	shell("cnitool del keybridge " + w.Path)
	assert.Empty(t, w.Contents())
	assert.Contains(t, shell(root+ctl+" run vpn -- busybox "+callOut), client.Addr4)
	assert.Contains(t, shell(root+filepath.Dir(ctl)+"/keybridge-runc --version"), "runc version")
	assert.FileExists(t, root+filepath.Dir(ctl)+"/../lib/systemd/system/keybridge-netns@.service")
	assert.FileExists(t, root+"/etc/containers/containers.conf.d/50-keybridge.conf")

	version := regexp.MustCompile(`^CNI keybridge plugin (v\d+\.\d+\.\d+\S*)\n`).FindStringSubmatch(run(t, l.Node, root+"/opt/cni/bin/keybridge"))
	require.NotNil(t, version)
	assert.Equal(t, "keybridgectl version "+version[1]+"\n", run(t, l.Node, root+ctl, "--version"))
}

func packaged(t *testing.T, pattern string) string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(lab.Root, "dist", pattern))
	require.NoError(t, err)
	require.Len(t, paths, 1, "make dist has not left one %s", pattern)
	return paths[0]
}

const agentLink = "/etc/systemd/system/multi-user.target.wants/keybridge-agent.service"

func requireAgentEnabled(t *testing.T, root string) {
	t.Helper()
	unit, err := os.Readlink(root + agentLink)
	require.NoError(t, err)
	require.FileExists(t, root+unit)
}

func TestInstallFromTheDebianPackage(t *testing.T) {
	l := lab.New(t)
	root := l.Path("servers", "root")
	require.NoError(t, os.MkdirAll(root+"/var/lib/dpkg", 0o755))
	dpkg := func(args ...string) {
		run(t, l.Node, "dpkg", append([]string{"--root", root, "--force-script-chrootless", "--log", os.DevNull}, args...)...)
	}
	assert.Contains(t, run(t, l.Node, "dpkg", "--field", packaged(t, "keybridge_*_amd64.deb"), "Recommends"), "containernetworking-plugins")
	dpkg("-i", packaged(t, "keybridge_*_amd64.deb"))
	mainJob(t, l, root, "/usr/bin/keybridgectl")
	requireAgentEnabled(t, root)
	for _, file := range []string{"doc/keybridge/docs/installation.md", "keybridge/monitoring/alerts.yaml", "keybridge/monitoring/keybridge.json"} {
		assert.FileExists(t, root+"/usr/share/"+file)
	}
	require.NoError(t, os.Remove(root+agentLink))
	dpkg("-i", packaged(t, "keybridge_*_amd64.deb"))
	_, err := os.Lstat(root + agentLink)
	require.ErrorIs(t, err, os.ErrNotExist, "an upgrade has enabled what the operator had disabled")
	dpkg("--purge", "keybridge")
	assert.NoDirExists(t, root+"/var/lib/keybridge")
	assert.NoFileExists(t, root+"/opt/cni/bin/keybridge")
	assert.FileExists(t, root+"/etc/keybridge/secrets/default/vpn.conf")
}

// TestInstallTheGateway runs it with the capabilities of its unit.
func TestInstallTheGateway(t *testing.T) {
	l := lab.New(t)
	root := l.Path("servers", "root")
	run(t, l.Node, "sh", "-ec", `mkdir -p "$0/var/lib/dpkg"; dpkg --root "$0" --force-script-chrootless --log /dev/null -i "$1"`, root, packaged(t, "keybridge-gateway_*_amd64.deb"))
	assert.Contains(t, run(t, l.Node, "rpm", "-qlp", packaged(t, "keybridge-gateway-*.x86_64.rpm")), "/usr/bin/keybridge-gateway\n")
	assert.FileExists(t, root+"/usr/share/keybridge-gateway/monitoring/alerts.yaml")
	unit, err := os.ReadFile(root + "/usr/lib/systemd/system/keybridge-gateway.service")
	require.NoError(t, err)
	capabilities := regexp.MustCompile(`CapabilityBoundingSet=(.*)`).FindStringSubmatch(string(unit))[1]

	g := l.NewTicketGateway()
	startOn(t, l, g.Host, "setpriv", "--no-new-privs", "--bounding-set=-all"+strings.ReplaceAll(strings.ToLower(" "+capabilities), " cap_", ",+"),
		root+"/usr/bin/keybridge-gateway", "serve", "--config", g.WriteConfig())
	l.Store("vpn", g.Ticket("billing"))
	assert.Equal(t, g.Source4, l.Network(lab.Listed(g)).Attach(vpn).SeenAs(lab.Inside4))
}

func TestInstallFromTheRPM(t *testing.T) {
	l := lab.New(t)
	root := l.Path("servers", "root")
	// rpm runs the package's scripts in a chroot.
	require.NoError(t, os.Rename(busyboxRoot(l), root))
	run(t, l.Node, "rpm", "--root", root, "--dbpath", "/var/lib/rpm", "--nodeps", "-i", packaged(t, "keybridge-[0-9]*.x86_64.rpm"))
	requireAgentEnabled(t, root)
	mainJob(t, l, root, "/usr/bin/keybridgectl")
}

func TestInstallFromAClone(t *testing.T) {
	l := lab.New(t)
	root, clone := l.Path("servers", "root"), l.Path("servers", "clone")
	run(t, l.Node, "git", "clone", "-q", "file://"+lab.Root, clone)
	// This sudo has the real one's PATH, which lacks Go. The lab has no systemd.
	const sudo = `sudo() { [ "$1" = systemctl ] || PATH=/usr/sbin:/usr/bin "$@"; }; `
	run(t, l.Node, "env", "-C", clone, "DESTDIR="+root, "sh", "-ec", sudo+manual(t, "installation.md", "make build"))
	require.NoError(t, os.RemoveAll(clone+"/bin"))
	mainJob(t, l, root, "/usr/local/bin/keybridgectl")
	run(t, l.Node, "make", "-C", clone, "uninstall", "DESTDIR="+root)
	assert.Equal(t, root+"/etc/keybridge/secrets/default/vpn.conf\n", run(t, l.Node, "find", root, "-type", "f"))
}

func TestTarballs(t *testing.T) {
	l := lab.New(t)
	assert.Len(t, regexp.MustCompile(": OK").FindAllString(run(t, l.Node, "env", "-C", lab.Root+"/dist", "sha256sum", "-c", "SHA256SUMS"), -1), 10)
	for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		run(t, l.Node, "tar", "-C", l.Dir, "-xf", packaged(t, "keybridge-v*-linux-"+arch+".tar.gz"))
		for _, name := range []string{"keybridge", "keybridgectl", "keybridge-runc", "keybridge-gateway"} {
			binary, err := elf.Open(l.Path("keybridge", "bin", name))
			require.NoError(t, err)
			assert.Equal(t, machine, binary.Machine)
			assert.Nil(t, binary.Section(".interp"), "it must be static")
			require.NoError(t, binary.Close())
		}
	}
}
