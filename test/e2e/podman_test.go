//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestPodman(t *testing.T) {
	l := lab.New(t)
	client := l.Secret("vpn")
	l.WriteFile("net.d/keybridge.conflist", l.Shipped("conflist/podman.conflist"))
	config := l.WriteFile("servers/containers.conf", fmt.Sprintf(`[containers]
default_ulimits = []
[network]
network_backend = "cni"
cni_plugin_dirs = [%q, %q]
network_config_dir = %q
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
`, lab.Bin, lab.Tools, l.Path("net.d")))

	podman := func(cniArgs string, args ...string) (string, error) {
		cmd := command(t, "podman", append([]string{"--root", l.Path("servers", "root"), "--runroot", l.Path("servers", "run"), "--storage-driver", "vfs"}, args...)...)
		cmd.Env = append(os.Environ(), "CONTAINERS_CONF="+config, "CNI_ARGS="+cniArgs)
		return l.Node.Run(cmd)
	}
	output, err := podman(vpn, "run", "--name", "web", "--network", "keybridge", "--ulimit", "host", "--rootfs", busyboxRoot(l), "/bin/sh", "-c", snoop)
	require.NoError(t, err, output)
	requireConfined(t, l, client, output)

	// podman does not keep the arguments.
	output, err = podman("", "start", "--attach", "web")
	require.Error(t, err)
	assert.Contains(t, output, "requires a secret")
	output, err = podman(vpn, "start", "--attach", "web")
	require.NoError(t, err, output)
	requireConfined(t, l, client, output)
	output, err = podman("", "rm", "web")
	require.NoError(t, err, output)
	l.RequireClean()
}

func (e *engine) startsAtALaterTry() {
	const late = " RUNTIME --annotation keybridge/secret=late busybox sleep 600"
	e.run("RUNTIME pod create --name waiting")
	e.run("create --name alone" + late)
	e.run("create --name member --pod waiting" + late)
	for _, name := range []string{"alone", "member"} {
		output, err := e.try("start", name)
		require.Error(e.t, err)
		assert.Contains(e.t, output, "there is no file")
	}
	e.lab.StoreServers("late", e.first.NewClient(), e.first.NewClient())
	e.setPolicy(JSON{"defaults": JSON{"dns": "keep"}})
	for _, name := range []string{"alone", "member"} {
		e.run("start " + name)
		assert.Equal(e.t, e.first.Endpoint, e.seenAs(name))
	}
	e.setPolicy(nil)
	e.run("rm -f -t 0 alone")
	e.run("pod rm -f -t 0 waiting")
	e.requireClean()
}

func (e *engine) podHasOneTunnel() {
	t, l := e.t, e.lab
	tunnels := func() int { return strings.Count(l.Ctl(0, "list"), "keybridge-runc") }
	e.run("RUNTIME pod create --name apps")
	e.run("run -d --pod apps --name first TUNNEL busybox sleep 600")
	e.run("run -d --pod apps --name second TUNNEL busybox sleep 600")
	e.refused("--pod apps RUNTIME --annotation keybridge/secret=no-dns busybox", "a namespace has one tunnel")
	assert.Equal(t, e.first.Endpoint, e.seenAs("first"))
	e.run("stop -t 0 first")
	assert.Equal(t, e.first.Endpoint, e.seenAs("second"), "the tunnel outlasts the member that has made it")
	e.run("pod stop -t 0 apps")
	e.requireClean()
	e.run("pod start apps")
	assert.Equal(t, e.first.Endpoint, e.seenAs("second"))
	assert.Equal(t, 1, tunnels())
	e.run("pod rm -f -t 0 apps")
	e.requireClean()

	e.run("RUNTIME kube play", l.WriteFile("servers/pod.yaml", `apiVersion: v1
kind: Pod
metadata: {name: played, annotations: {keybridge/secret: vpn}}
spec:
  containers:
    - {name: a, image: busybox, imagePullPolicy: Never, command: [sleep, "600"]}
    - {name: b, image: busybox, imagePullPolicy: Never, command: [sleep, "600"]}
`))
	for _, member := range []string{"played-a", "played-b"} {
		assert.Equal(t, e.first.Endpoint, e.seenAs(member))
	}
	assert.Equal(t, 1, tunnels())
	e.run("pod rm -f -t 0 played")
	e.requireClean()

	e.run("pod create --name mixed")
	e.run("run -d --pod mixed busybox sleep 600")
	e.refused("--pod mixed TUNNEL busybox", "another member of its pod runs without a tunnel")
	e.run("pod rm -f -t 0 mixed")
}

func TestPodmanWithOtherStores(t *testing.T) {
	e := startPodman(t, podman5)
	l, callsOut := e.lab, e.first.Endpoint+" "+lab.Inside4
	assert.Equal(t, callsOut, e.run("--transient-store run --rm TUNNEL busybox sh -c", callOut))

	// The image is then only in the store from before.
	l.WriteFile("servers/storage.conf", fmt.Sprintf(`[storage]
driver = "vfs"
graphroot = "%[1]s-own"
runroot = "%[1]s-own-run"
[storage.options]
additionalimagestores = [%[1]q]
`, l.Path("servers", "podman")))
	assert.Equal(t, callsOut, e.run("run --rm --pull never TUNNEL busybox sh -c", callOut))

	// A clone has neither the runtime nor the annotations, and keeps the variables.
	e.run("create --name annotated TUNNEL busybox sh -c", callOut)
	output, err := e.try(e.words("RUNTIME container clone --run annotated")...)
	require.Error(t, err)
	assert.Contains(t, output, "names no secret")
	e.setPolicy(JSON{"environment": true})
	e.run("create --name variable RUNTIME --env "+vpn+" busybox sh -c", callOut)
	e.run("RUNTIME container clone variable")
	assert.Equal(t, callsOut, e.run("start --attach variable-clone"))
	e.requireClean()
}

func (e *engine) zonesAddUp() {
	lan := e.lab.Node.NameServer(lab.Node4, 53)
	const lookUps = "nslookup -type=txt printer.lan; nc -w 5 plain 80 </dev/null"
	e.setPolicy(JSON{"defaults": JSON{"zones": []string{"lan@" + lab.Node4}}})
	assert.Contains(e.t, e.run("run --rm --network apps TUNNEL busybox sh -c", lookUps), "neighbour")
	assert.Contains(e.t, lan.Log(), "printer.lan")
	e.setPolicy(nil)
	assert.Contains(e.t, e.run("run --rm --network apps TUNNEL --annotation keybridge/zones=lan@"+lab.Node4+" busybox sh -c", lookUps), "neighbour")
}

func (e *engine) annotationsNeedNoAllow() {
	const bypass = " --annotation keybridge/bypass=" + lab.Inside4 + "/32 busybox"
	inClear := lab.Node4 + " " + lab.Inside4
	assert.Equal(e.t, inClear, e.run("run --rm TUNNEL"+bypass+" sh -c", callOut))
	// An image's variable is held to the default, whatever the annotations say.
	e.setPolicy(JSON{"environment": true})
	e.refused("TUNNEL --env KEYBRIDGE_BYPASS=0.0.0.0/0"+bypass, "does not allow")

	e.setPolicy(JSON{"allow": JSON{"bypass": true}})
	output, _ := e.try(e.words("run --rm TUNNEL"+bypass+" sh -c", callOut)...)
	advice := regexp.MustCompile(`"allowAlso": (\{.*?\})`).FindStringSubmatch(strings.ReplaceAll(output, `\"`, `"`))
	require.NotNil(e.t, advice, output)
	e.setPolicy(JSON{"allow": JSON{"bypass": true}, "allowAlso": json.RawMessage(advice[1])})
	assert.Equal(e.t, inClear, e.run("run --rm TUNNEL"+bypass+" sh -c", callOut))
	e.setPolicy(nil)
	e.lab.InClear()
}
