//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// An engine is Docker or podman on the node, whose own resolver is on loopback.
type engine struct {
	cli
	t testing.TB
	// tunnel is what puts a container behind the secret vpn, and runtime its first part.
	runtime, tunnel []string
	// resolves is set where the engine's networks have names.
	resolves bool
	// keepsTasks is set where a stopped container gets its delete only when it is removed or started again.
	keepsTasks    bool
	node          *lab.NameServer
	first, second *lab.Gateway
}

const podmanFolder = "/etc/containers/containers.conf.d"

var podman5 = filepath.Join(lab.Root, ".build", "e2e-podman5")

func newEngine(t testing.TB, policy JSON) *engine {
	t.Helper()
	l := lab.New(t)
	useDefaultPaths(t, l)
	// A gateway's keepalive to a container whose network has gone would come back by the node's default route, and count as a leak.
	run(t, l.Node, "nft", "add table ip lab; add chain ip lab forward { type filter hook forward priority 0; }; "+
		"add rule ip lab forward iifname uplink oifname uplink drop")
	e := &engine{cli: cli{lab: l}, t: t, node: l.Node.NameServer("127.0.0.1", 53), first: l.NewGateway(), second: l.NewGateway()}
	var accounts []*lab.Client
	for _, g := range []*lab.Gateway{e.first, e.second} {
		g.Configure("lo", providerDNS+"/32")
		g.NameServer(providerDNS, 53)
		accounts = append(accounts, g.NewClient())
		accounts[len(accounts)-1].Extra = "DNS = " + providerDNS
	}
	l.StoreServers("vpn", accounts...)
	l.Secret("no-dns")
	e.setPolicy(policy)
	return e
}

func (e *engine) setPolicy(policy JSON) {
	require.NoError(e.t, os.MkdirAll("/etc/keybridge", 0o755))
	require.NoError(e.t, os.WriteFile("/etc/keybridge/runtime.json", []byte(lab.Encode(JSON{"store": JSON{"dir": e.lab.Path("secrets")}}, policy)), 0o644))
}

func (e *engine) loadImage(name string, config JSON) {
	e.do("load", "-i", packImage(e.lab, busyboxRoot(e.lab), name, config))
}

func startDocker(t testing.TB) *engine {
	t.Helper()
	return startDockerWith(t, `{"runtimes": {"keybridge": {"path": "keybridge-runc"}}}`)
}

func startDockerWith(t testing.TB, daemonJSON string) *engine {
	t.Helper()
	e := newEngine(t, JSON{"environment": true})
	dir := e.lab.Path("servers", "docker")
	config := e.lab.WriteFile("servers/daemon.json", daemonJSON)
	daemon := startServer(t, e.lab, "env", "PATH="+lab.Bin+":"+os.Getenv("PATH"), "dockerd", "--config-file", config, "--storage-driver", "vfs",
		"--data-root", dir, "--exec-root", dir+"-run", "--pidfile", dir+".pid", "--host", "unix://"+dir+".sock", "--shutdown-timeout", "0",
		"--init-path", "/usr/bin/tini-static")
	t.Cleanup(func() { _, _ = daemon.Process.Signal(os.Interrupt), daemon.Wait() })
	e.name, e.env, e.resolves = debian+"/usr/bin/docker", []string{"DOCKER_HOST=unix://" + dir + ".sock"}, true
	e.runtime = []string{"--runtime", "keybridge"}
	e.tunnel = e.words("RUNTIME --env", vpn, "--dns", "192.0.2.53")
	e.await("info")
	e.loadImage("busybox:latest", JSON{"Env": []string{"PATH=/bin"}})
	return e
}

// startPodman takes the one with that prefix. Without one it is Debian's, whose networks are CNI's.
func startPodman(t testing.TB, prefix string) *engine {
	t.Helper()
	e := newEngine(t, nil)
	l, network := e.lab, `network_backend = "cni"`
	if e.name = "/usr/bin/podman"; prefix != "" {
		e.name, e.resolves, network = prefix+"/bin/podman", true, `firewall_driver = "nftables"`
	}
	e.env = []string{
		"PATH=" + lab.Bin + ":" + os.Getenv("PATH"), "PODMAN_IGNORE_CGROUPSV1_WARNING=1",
		"CONTAINERS_STORAGE_CONF=" + l.WriteFile("servers/storage.conf", fmt.Sprintf("[storage]\ndriver = \"vfs\"\ngraphroot = \"%[1]s\"\nrunroot = \"%[1]s-run\"\n", l.Path("servers", "podman"))),
	}
	hook := l.WriteFile("servers/hooks/keybridge.json",
		regexp.MustCompile(`/usr/share/[^"]*`).ReplaceAllString(l.Shipped("deploy/podman/keybridge-hook.json"), lab.Bin+"/keybridge-runc"))
	config := l.WriteFile("servers/10-lab.conf", fmt.Sprintf(`[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
default_capabilities = ["NET_RAW", "NET_BIND_SERVICE", "SETUID", "SETGID"]
[network]
%s
network_config_dir = %q
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
lock_type = "file"
tmp_dir = %q
helper_binaries_dir = ["%[4]s/lib/podman", "%[4]s/bin", "/usr/bin", "/usr/libexec/podman"]
hooks_dir = [%[5]q]
conmon_path = ["%[4]s/bin/conmon"]
`, network, l.Path("servers", "networks"), l.Path("servers", "podman-tmp"), prefix, filepath.Dir(hook)))
	run(t, l.Node, "install", "-D", "-t", podmanFolder, config, lab.Root+"/deploy/podman/50-keybridge.conf")
	if prefix != "" {
		// conda-forge's build has the folder below its prefix, and reads a user's too.
		run(t, l.Node, "sh", "-ec", `mkdir -p "$0"; ln -s "$1" "$0/"`, l.Path("servers", ".config", "containers"), podmanFolder)
	}
	e.runtime = []string{"--runtime", "keybridge-runc"}
	e.tunnel = e.words("RUNTIME --annotation keybridge/secret=vpn")
	e.loadImage("docker.io/library/busybox:latest", JSON{"Env": []string{"PATH=/bin"}})
	t.Cleanup(func() { _, _ = e.try("rm", "--all", "--force", "--time", "0") })
	return e
}

// words splits a command line, and puts in the engine's own for TUNNEL and RUNTIME.
func (e *engine) words(line string, more ...string) (args []string) {
	for _, word := range strings.Fields(line) {
		if own, ok := map[string][]string{"TUNNEL": e.tunnel, "RUNTIME": e.runtime}[word]; ok {
			args = append(args, own...)
		} else {
			args = append(args, word)
		}
	}
	return append(args, more...)
}

func (e *engine) run(line string, more ...string) string {
	e.t.Helper()
	return e.do(e.words(line, more...)...)
}

// callOut is a command that prints how the internet sees a container.
const callOut = "nc -w 5 " + lab.Inside4 + " 7 </dev/null"

func (e *engine) seenAs(container string) string {
	seen, _, _ := strings.Cut(e.run("exec "+container+" sh -c", callOut), " ")
	return seen
}

// refused requires that a container fails before its program has run.
func (e *engine) refused(flags, says string) {
	e.t.Helper()
	output, err := e.try(e.words("run --rm "+flags+" sh -c", "echo it has run; "+callOut)...)
	require.Error(e.t, err, flags)
	assert.Contains(e.t, output, says)
	assert.NotContains(e.t, output, "it has run")
}

func (e *engine) requireClean() {
	e.lab.Eventually("nothing of keybridge's is left", func() bool {
		if e.keepsTasks {
			e.lab.Ctl(lab.AnyCode, "sync")
		}
		records, _ := filepath.Glob(e.lab.Path("state", "*", "*"))
		return len(records)+len(e.lab.Workers())+len(e.lab.Forwarders()) == 0
	})
	assert.Zero(e.t, e.lab.InClear())
}

// lifeOfAContainer is the same for every engine.
func (e *engine) lifeOfAContainer() {
	t, l := e.t, e.lab
	e.run("network create --subnet 10.90.0.0/24 apps")
	e.run("run -d --name plain --network apps --ip 10.90.0.9 busybox nc -ll -p 80 -e echo neighbour")
	assert.Equal(t, lab.Node4, e.seenAs("plain"), "the control")
	assert.Contains(t, e.run("exec plain ping -c 1 10.90.0.1"), "1 packets received", "the control for NET_RAW")
	if e.resolves {
		_, _ = e.try(e.words("exec plain nslookup -type=txt plain.example.net")...)
		assert.Contains(t, e.node.Log(), "plain.example.net", "the control")
	}
	l.InClear()

	// The program calls out as its first act, and ends when it is told to.
	e.run("run -d --name web --network apps -p 8080:80 --restart always TUNNEL busybox sh -c",
		callOut+"; grep CapBnd /proc/self/status; httpd -p 80; until rm /stop 2>/dev/null; do usleep 50000; done")
	started := func(times int) {
		t.Helper()
		l.Eventually(fmt.Sprint("it has called out ", times, " times"), func() bool {
			logs, _ := e.try("logs", "web")
			return strings.Count(logs, e.first.Endpoint+" "+lab.Inside4) == times
		})
		assert.Equal(t, e.first.Endpoint, e.seenAs("web"))
	}
	started(1)
	output, _ := e.try(e.words("exec web ping -c 1 " + lab.Inside4)...)
	assert.Contains(t, output, "permission denied", "exec has got NET_RAW")
	assert.Contains(t, e.run("exec web nslookup -type=txt tunnelled.example.net"), `"`+providerDNS+`"`)
	assert.NotContains(t, e.node.Log(), "tunnelled.example.net")
	neighbour := map[bool]string{true: "plain", false: "10.90.0.9"}[e.resolves]
	assert.Equal(t, "neighbour", e.run("exec web sh -c", "nc -w 5 "+neighbour+" 80 </dev/null"))
	assert.Zero(t, l.InClear())
	l.Eventually("the published port answers", func() bool { return strings.Contains(l.Internet.Get("http://"+lab.Node4+":8080"), "404 Not Found") })
	time.Sleep(100 * time.Millisecond) // The last acknowledgement is on its way.
	l.InClear()

	e.run("stop -t 0 web")
	e.requireClean()
	e.run("start web")
	started(2)
	e.run("exec -d web touch /stop")
	started(3)
	e.run("restart -t 0 web")
	started(4)

	e.run("run -d --name joined --network container:web RUNTIME busybox sleep 600")
	assert.Equal(t, e.first.Endpoint, e.seenAs("joined"))
	output, _ = e.try(e.words("exec joined ping -c 1 " + lab.Inside4)...)
	assert.Contains(t, output, "permission denied")
	var reports []reconcile.Report
	require.NoError(t, json.Unmarshal([]byte(l.Ctl(1, "list", "--json", "web")), &reports))
	require.Len(t, reports, 1)
	assert.Contains(t, l.Ctl(0, "sync", reports[0].ContainerID[:12]), "nothing")

	startAgent(t, l)
	e.run("exec -d joined sh -c", "while true; do "+callOut+"; usleep 100000; done")
	e.first.Stop()
	l.Eventually("it has moved", func() bool { return strings.Contains(l.Ctl(lab.AnyCode, "show", "web"), "001.conf") })
	l.Eventually("the next server carries", func() bool {
		output, _ := e.try(e.words("exec web sh -c", callOut)...)
		return strings.HasPrefix(output, e.second.Endpoint)
	})
	e.first.Start()

	// The container that has joined keeps calling while the other one goes.
	e.run("stop -t 0 web")
	time.Sleep(time.Second)
	e.run("rm -f joined")
	e.run("rm -f web")
	e.requireClean()
}

func (e *engine) refusals() {
	e.refused("RUNTIME busybox", "names no secret")
	e.refused("--network host TUNNEL busybox", "host's network")
	e.refused("--cap-add NET_ADMIN TUNNEL busybox", "allowNetAdmin")
	e.refused("--network container:plain RUNTIME busybox", "names no secret")
	secret := strings.Join(e.tunnel[:4], " ")
	e.refused("--network container:plain "+secret+" busybox", "joins a container that has no tunnel")
	e.refused("--network none "+secret+" busybox", "no interface")
	e.refused(strings.Replace(secret, "=vpn", "=absent", 1)+" busybox", "there is no file")
	e.refused(strings.NewReplacer("SECRET", "SECRT", "secret", "secrt").Replace(secret)+" busybox", "did you mean")
	e.setPolicy(JSON{"environmen": true})
	e.refused("TUNNEL busybox", "did you mean environment?")
	e.setPolicy(nil)
	e.loadImage("localhost/chooser:latest", JSON{"Env": []string{"PATH=/bin", vpn}})
	e.refused("RUNTIME localhost/chooser", "variables count only with")
	e.setPolicy(JSON{"requireSecret": false})
	if e.tunnel[2] == "--annotation" {
		e.refused("RUNTIME --annotation keybridge/wait=5s busybox", "no secret")
		e.refused("RUNTIME --annotation keybridge.secret=vpn busybox", "did you mean keybridge/secret")
	}
	e.requireClean()
	const looksAround = "grep Cap /proc/self/status; env | grep KEYBRIDGE; ip -o link | wc -l"
	assert.Equal(e.t, e.run("run --rm --env KEYBRIDGE_PORT=1 busybox sh -c", looksAround),
		e.run("run --rm --env KEYBRIDGE_PORT=1 RUNTIME busybox sh -c", looksAround))
	assert.Equal(e.t, lab.Node4+" "+lab.Inside4, e.run("run --rm RUNTIME busybox sh -c", callOut), "one that asks for nothing, where that is allowed")
	e.lab.InClear()
}

func TestPodmanWithTheRuntime(t *testing.T) {
	for name, prefix := range map[string]string{"4.3": "", "5": podman5} {
		t.Run(name, func(t *testing.T) {
			e := startPodman(t, prefix)
			require.Contains(t, e.do("--version"), "version "+name)
			e.lifeOfAContainer()
			e.containersShareAKey()
			if e.resolves {
				e.refused("--network apps RUNTIME --annotation keybridge/secret=no-dns busybox", "add DNS to the WireGuard file")
				e.run("run --rm --network apps TUNNEL busybox sh -c", "nslookup absent.dns.podman; nslookup other.example; true")
				assert.NotRegexp(t, "absent|other", e.node.Log())
				e.zonesAddUp()
			}

			// An image's own annotations reach the runtime, or else must have no effect.
			e.do("build", "--annotation", "keybridge/dns=keep", "-t", "annotated", filepath.Dir(e.lab.WriteFile("servers/build/Containerfile", "FROM busybox\nENV A=b\n")))
			output, _ := e.try(e.words("run --rm TUNNEL annotated nslookup -type=txt chosen.example.net")...)
			assert.Regexp(t, `the image has the annotation|"`+providerDNS+`"`, output)

			e.run("create --name idle TUNNEL busybox sleep 600")
			e.run("init idle")
			output, _ = e.try(e.words("exec idle sh -c", callOut)...)
			assert.NotContains(t, output, lab.Inside4)
			e.run("rm -f -t 0 idle")
			e.refused("--annotation keybridge/secret=vpn busybox", "would run in clear")
			e.annotationsNeedNoAllow()
			e.startsAtALaterTry()
			e.podHasOneTunnel()
			e.refusals()
		})
	}
}

// TestRuntimeRefusesWhatStartsAtOnce calls the runtime as an engine does for a checkpoint, which would take CRIU.
func TestRuntimeRefusesWhatStartsAtOnce(t *testing.T) {
	e := startPodman(t, "")
	id := e.run("run -d TUNNEL busybox sleep 600")
	runtime, bundle := cli{e.lab, lab.Bin + "/keybridge-runc", nil}, e.lab.Path("servers", "podman", "vfs-containers", id, "userdata")
	for line, says := range map[string]string{
		"checkpoint --image-path /run/checkpoint " + id:                    "would be restored without its tunnel",
		"restore --image-path /run/checkpoint --bundle " + bundle + " new": "restore would start the program before it has a tunnel",
		"--log-format json run -b=" + bundle + " new":                      "run would start the program before it has a tunnel",
	} {
		output, err := runtime.try(strings.Fields(line)...)
		require.Error(t, err)
		assert.Contains(t, output, says)
	}
	assert.Equal(t, e.first.Endpoint, e.seenAs(id))
}
