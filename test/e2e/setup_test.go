//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// An installation is a copy of keybridge's programs that a test can remove, beside an engine that they set up.
type installation struct {
	*engine
	// kind is docker or podman, and secret the flag that names the secret vpn.
	kind, secret string
	dir          string
	ctl          cli
}

func install(e *engine, kind string) *installation {
	i := &installation{engine: e, kind: kind, secret: strings.Join(e.tunnel[2:4], " "), dir: e.lab.Path("servers", "it's installed")}
	i.copyPrograms()
	path := "PATH=" + filepath.Dir(e.name) + ":" + os.Getenv("PATH")
	i.ctl = cli{e.lab, i.dir + "/keybridgectl", append(slices.Clone(e.env), path)}
	return i
}

func (i *installation) copyPrograms() {
	run(i.t, i.lab.Node, "install", "-D", "-t", i.dir, lab.Bin+"/keybridge", lab.Bin+"/keybridgectl", lab.Bin+"/keybridge-runc")
}

func (i *installation) setup(flags ...string) string {
	i.t.Helper()
	return i.ctl.do(append([]string{"setup", i.kind}, flags...)...)
}

func (i *installation) fails(args ...string) string {
	i.t.Helper()
	output, err := i.ctl.try(args...)
	require.Error(i.t, err, output)
	return output
}

func (i *installation) defaultRuntime() string {
	return i.run("info --format " + map[string]string{"docker": "{{.DefaultRuntime}}", "podman": "{{.Host.OCIRuntime.Name}}"}[i.kind])
}

func (i *installation) remove(names string) {
	i.run("kill " + names)
	i.run("rm -f " + names)
}

// formerRuntime writes one that logs its calls beside itself, and drops the argument --tag.
func formerRuntime(t testing.TB) string {
	path := filepath.Join(t.TempDir(), "former")
	script := "#!/bin/sh\necho \"$@\" >>\"$0.log\"\n[ \"$1\" != --tag ] || shift\nexec /usr/sbin/runc \"$@\"\n"
	require.NoError(t, os.WriteFile(path, []byte(script), 0o755))
	return path
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func readText(t testing.TB, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// looks is what a plain container finds, which keybridge must not change.
func (i *installation) looks() string {
	i.t.Helper()
	defer i.lab.InClear()
	return i.run("run --rm --cap-add NET_ADMIN --env KEYBRIDGE_PORT=1 busybox sh -c",
		"grep 'Cap\\|Sig[BI]' /proc/self/status; ulimit -n; ls /proc/self/fd; ip -o link | wc -l; "+callOut)
}

// lifeOfASetup is the same for both engines. Each call to the former default runtime begins with its args.
func (i *installation) lifeOfASetup(former, args string) {
	t, l := i.t, i.lab
	before := i.looks()
	require.Contains(t, before, lab.Node4+" "+lab.Inside4)
	i.run("run -d --name bystander busybox sleep 600")
	bystander := i.run("inspect --format {{.State.Pid}} bystander")

	assert.Contains(t, i.setup("--dry-run"), "would write")
	assert.Equal(t, "former", i.defaultRuntime())
	i.namesWhatStaysInClear()
	assert.Equal(t, "keybridge-auto", i.defaultRuntime())
	assert.Contains(t, i.setup(), "no file needs a change")

	id := i.run("run -d --name plain busybox sleep 600")
	assert.Regexp(t, "(?m)^"+args+".*create .*"+id, readText(t, former+".log"))
	assert.Equal(t, before, i.looks())
	assert.FileExists(t, "/run/keybridge-auto/"+id)
	i.run("stop -t 0 plain")
	l.Eventually("its mark has gone", func() bool { return !exists("/run/keybridge-auto/" + id) })
	i.run("start plain")
	i.run("run -d --name web " + i.secret + " busybox sleep 600")
	assert.Equal(t, i.first.Endpoint, i.seenAs("web"))
	i.refused("--runtime keybridge busybox", "names no secret")
	i.refused("--env KEYBRIGDE_SECRET=vpn busybox", "names no secret")
	i.refusesNetAdmin()
	i.run("stop -t 0 web")
	i.requireClean()
	i.survivesFaults(before)

	i.run("start web")
	assert.Contains(t, i.setup("--undo", "--dry-run"), "would write")
	assert.Equal(t, "keybridge-auto", i.defaultRuntime())
	i.setup("--undo")
	assert.Equal(t, "former", i.defaultRuntime())
	assert.Equal(t, i.first.Endpoint, i.seenAs("web"))
	i.run("stop -t 0 web")
	i.requireClean()
	i.requireStub()

	i.setup()
	require.NoError(t, os.RemoveAll(i.dir))
	i.requireStub()
	assert.Equal(t, before, i.looks())
	i.refused(i.secret+" busybox", "keybridge is removed or not set up")
	i.copyPrograms()
	i.run("start web")
	assert.Equal(t, i.first.Endpoint, i.seenAs("web"))
	assert.Equal(t, bystander, i.run("inspect --format {{.State.Pid}} bystander"))
	i.remove("web plain bystander")
	i.requireClean()
	assert.Zero(t, l.InClear())
}

func (i *installation) namesWhatStaysInClear() {
	i.run("create --name early " + i.secret + " busybox true")
	i.run("run -d --name labelled --label keybridge/secret=vpn busybox sleep 600")
	i.run("create --name foreign --label keybridge.example.com/owner=us busybox true")
	for _, output := range []string{i.fails("setup", i.kind), i.fails("doctor")} {
		assert.Regexp(i.t, `FAIL.*early asks for a tunnel, and would get no tunnel.*`+i.kind+` rm -f early`, output)
		assert.Regexp(i.t, `FAIL.*labelled has "keybridge/secret" as a label.*runs in clear.*`+i.kind+` rm -f labelled`, output)
		assert.NotRegexp(i.t, "bystander|foreign", output)
	}
	i.run("kill labelled")
	i.run("rm -f early labelled foreign")
}

// refusesNetAdmin needs the container web, with its tunnel.
func (i *installation) refusesNetAdmin() {
	const refusal = `the container .*mesh-init.* is privileged or has NET_ADMIN.*allowNetAdmin`
	const removesTunnel = " busybox ip link del wg0"
	for _, flags := range []string{
		"--cap-add NET_ADMIN " + i.secret, "--cap-add NET_ADMIN --runtime keybridge " + i.secret, "--cap-add NET_ADMIN --network container:web",
		"--privileged " + i.secret, "--privileged --network container:web",
	} {
		output, err := i.try(i.words("run --rm --name mesh-init " + flags + removesTunnel)...)
		require.Error(i.t, err, flags)
		assert.Regexp(i.t, refusal, output, flags)
	}
	i.run("run -d --name joined --network container:web busybox sleep 600")
	for _, name := range []string{"web", "joined"} {
		output, err := i.try(i.words("exec --privileged " + name + " ip link del wg0")...)
		require.Error(i.t, err)
		assert.Regexp(i.t, `would have NET_ADMIN in the container .*`+name+`.*allowNetAdmin`, output)
		output, _ = i.try(i.words("exec " + name + " ping -c 1 " + lab.Inside4)...)
		assert.Contains(i.t, output, "permission denied", "it has NET_RAW")
		assert.Equal(i.t, i.first.Endpoint, i.seenAs(name))
	}
	i.run("run -d --name unseen --runtime former --cap-add NET_ADMIN --network container:web busybox sleep 600")
	assert.Contains(i.t, i.fails("doctor"), `the container "unseen" is privileged or has NET_ADMIN`)
	i.remove("joined unseen")

	i.setPolicy(JSON{"environment": true, "allowNetAdmin": []string{"mesh-*"}})
	i.run("run --rm --name mesh-init --cap-add NET_ADMIN --network container:web busybox ip link set lo mtu 60000")
	i.refused("--name other --cap-add NET_ADMIN --network container:web busybox", "allowNetAdmin")
}

func (i *installation) survivesFaults(before string) {
	require.NoError(i.t, os.WriteFile("/etc/keybridge/runtime.json", []byte(`{"stateDir": `), 0o644))
	assert.Equal(i.t, before, i.looks(), "with a broken runtime.json")
	i.refused(i.secret+" busybox", "runtime.json")

	i.setPolicy(JSON{"environment": true, "stateDir": "/etc/passwd/state"})
	assert.Equal(i.t, before, i.looks(), "with a broken state folder")
	i.run("restart -t 0 plain")
	i.run("exec plain true")
	i.refused(i.secret+" busybox", "/etc/passwd")
	i.setPolicy(JSON{"environment": true})
}

// requireStub needs the stopped container web and the running plain, both made with keybridge-auto.
func (i *installation) requireStub() {
	i.t.Helper()
	output, err := i.try("start", "web")
	require.Error(i.t, err)
	assert.Contains(i.t, output, "keybridge is removed or not set up")
	i.run("restart -t 0 plain")
	assert.Equal(i.t, lab.Node4, i.seenAs("plain"))
	i.lab.InClear()
}

func TestSetupOfDocker(t *testing.T) {
	former := formerRuntime(t)
	own := JSON{"path": former, "runtimeArgs": []string{"--tag"}}
	others := JSON{"default-runtime": "former", "log-opts": JSON{"max-size": "1m"}}
	i := install(startDockerWith(t, lab.Encode(others, JSON{"runtimes": JSON{"former": own}})), "docker")
	i.lifeOfASetup(former, "--tag")

	file := i.lab.Path("servers", "daemon.json")
	i.setup("--undo")
	stub := JSON{"path": i.lab.Path("servers", "keybridge-auto")}
	assert.JSONEq(t, lab.Encode(others, JSON{"runtimes": JSON{"former": own, "keybridge-auto": stub}}), readText(t, file))

	// A tool that manages the file puts its own back.
	i.setup()
	i.lab.WriteFile("servers/daemon.json", `{"default-runtime": "runc"}`)
	run(t, i.lab.Node, "sh", "-c", `kill -HUP $(cat "$0")`, i.lab.Path("servers", "docker.pid"))
	i.lab.Eventually("Docker has reloaded", func() bool { return i.defaultRuntime() == "runc" })
	assert.Contains(t, i.fails("doctor"), `the default runtime of Docker has become "runc"`)
	i.setup()
	assert.Equal(t, i.first.Endpoint+" "+lab.Inside4, i.run("run --rm "+i.secret+" busybox sh -c", callOut))
}

// TestSetupAfterTheManualWay starts from keybridge-runc as the default runtime.
func TestSetupAfterTheManualWay(t *testing.T) {
	t.Run("docker", func(t *testing.T) {
		e := startDockerWith(t, `{"runtimes": {"keybridge": {"path": "keybridge-runc"}}, "default-runtime": "keybridge"}`)
		install(e, "docker").takeOverFrom("keybridge")
	})
	t.Run("podman", func(t *testing.T) {
		e := startPodman(t, "")
		config := fmt.Sprintf("[engine]\nruntime = 'keybridge-runc'\n[engine.runtimes]\nkeybridge-runc = [%q]\n", lab.Bin+"/keybridge-runc")
		require.NoError(t, os.WriteFile(podmanFolder+"/60-default-runtime.conf", []byte(config), 0o644))
		install(e, "podman").takeOverFrom("keybridge-runc")
	})
}

func (i *installation) takeOverFrom(name string) {
	assert.Contains(i.t, i.setup(), "as before")
	i.refused("busybox", "names no secret")

	i.setPolicy(JSON{"environment": true, "requireSecret": false})
	i.run("run -d --name plain busybox sleep 600")
	i.run("run -d --name web " + i.secret + " busybox sleep 600")
	i.setup()
	assert.Equal(i.t, "keybridge-auto", i.defaultRuntime())
	i.run("restart -t 0 plain web")
	assert.Equal(i.t, lab.Node4, i.seenAs("plain"))
	assert.Equal(i.t, i.first.Endpoint, i.seenAs("web"))
	assert.Equal(i.t, lab.Node4+" "+lab.Inside4, i.run("run --rm busybox sh -c", callOut))
	i.setup("--undo")
	assert.Equal(i.t, name, i.defaultRuntime())
	i.remove("plain web")
}

func TestSetupOfPodman(t *testing.T) {
	for name, prefix := range map[string]string{"4.3": "", "5": podman5} {
		t.Run(name, func(t *testing.T) {
			i, former := install(startPodman(t, prefix), "podman"), formerRuntime(t)
			i.refused("--annotation keybridge.secret=vpn busybox", "would run in clear")
			config := fmt.Sprintf("[engine]\nruntime = 'former'\nruntime_supports_json = ['former']\n"+
				"[engine.runtimes]\nformer = [%q]\n[engine.runtimes_flags]\nformer = ['tag']\n", former)
			require.NoError(t, os.WriteFile(podmanFolder+"/95-former.conf", []byte(config), 0o644))
			assert.Contains(t, i.fails("setup", "podman"), `default runtime stays "former"`)
			assert.NoFileExists(t, podmanFolder+"/90-keybridge-auto.conf")
			require.NoError(t, os.Rename(podmanFolder+"/95-former.conf", podmanFolder+"/60-former.conf"))

			// podman 4.3 has no runtimes_flags.
			i.lifeOfASetup(former, map[string]string{"5": "--tag"}[name])
			for _, key := range []string{"keybridge.secret", "keybrige/secret", "Keybridge/secret"} {
				i.refused("--annotation "+key+"=vpn busybox", "did you mean keybridge/secret")
			}
			i.refused("--annotation keybridge/wait=5s busybox", "no secret")
			i.refused("--annotation keybridge/secret= busybox", "secret")
			i.run("run --rm --annotation keybridge.example.com/owner=us busybox true")
			i.podUnderAuto()
			i.clones()
			i.failedStartMeetsTheStub()
		})
	}
}

func (i *installation) podUnderAuto() {
	i.run("pod create --name apps")
	i.run("create --pod apps --name early busybox sleep 600")
	i.run("init early")
	i.run("run -d --pod apps --name first " + i.secret + " busybox sleep 600")
	output, err := i.try("start", "early")
	require.Error(i.t, err)
	assert.Contains(i.t, output, "has kept NET_RAW")
	i.run("stop -t 0 early")
	i.run("start early")
	assert.Equal(i.t, i.first.Endpoint, i.seenAs("early"))
	i.refused("--pod apps --cap-add NET_ADMIN busybox", "allowNetAdmin")
	i.run("pod rm -f -t 0 apps")
	i.requireClean()
}

func (i *installation) clones() {
	i.run("run --name original "+i.secret+" busybox sh -c", callOut)
	i.run("container clone original")
	output, err := i.try("start", "--attach", "original-clone")
	require.Error(i.t, err)
	assert.Contains(i.t, output, "has the name of a clone")
	i.run("container clone --name copy original")
	assert.Contains(i.t, i.fails("doctor"), "copy is a clone")
	i.run("rm original original-clone copy")
	i.requireClean()
}

// failedStartMeetsTheStub has a container that podman keeps created, so that the stub gets only its start.
func (i *installation) failedStartMeetsTheStub() {
	i.run("create --name waiting --annotation keybridge/secret=absent busybox sh -c", callOut)
	_, err := i.try("start", "waiting")
	require.Error(i.t, err)
	require.NoError(i.t, os.RemoveAll(i.dir))
	output, err := i.try("start", "--attach", "waiting")
	require.Error(i.t, err)
	assert.Contains(i.t, output, "keybridge is removed or not set up")
	assert.Zero(i.t, i.lab.InClear())
}

// BenchmarkPlainStart times the engine's start command for two containers without a tunnel, one on runc and one on keybridge-auto.
// They take turns, so that the machine's load falls on both alike. ms-slower is the median of the rounds' differences.
func BenchmarkPlainStart(b *testing.B) {
	for _, kind := range []string{"docker", "podman"} {
		b.Run(kind, func(b *testing.B) {
			var i *installation
			if kind == "docker" {
				i = install(startDocker(b), kind)
			} else {
				i = install(startPodman(b, podman5), kind)
			}
			i.run("create --name on-runc busybox sleep 600")
			i.setup()
			i.run("create --name on-auto busybox sleep 600")
			require.Contains(b, i.run("inspect on-auto"), "keybridge-auto")
			names := []string{"on-runc", "on-auto"}
			times := map[string][]float64{}
			for round := 0; b.Loop(); round++ {
				for _, name := range names {
					began := time.Now()
					i.run("start " + name)
					times[name] = append(times[name], time.Since(began).Seconds()*1000)
					i.run("stop -t 0 " + name)
					time.Sleep(100 * time.Millisecond) // The kernel takes the namespace apart.
				}
				times["slower"] = append(times["slower"], times["on-auto"][round]-times["on-runc"][round])
				slices.Reverse(names)
			}
			for name, values := range times {
				slices.Sort(values)
				b.ReportMetric(values[len(values)/2], "ms-"+name)
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
