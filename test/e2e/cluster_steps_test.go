//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const providerDNS = "10.77.53.1"

// TestRealCluster follows docs/guide-kubernetes.md and docs/kubernetes.md. Each step builds on those before it.
func TestRealCluster(t *testing.T) {
	c := newRealCluster(t, lab.New(t))
	c.follow(c.install, c.services, c.newSecret, c.health, c.revival, c.badRollout, c.sharing,
		c.installGateway, c.giveNodesTheTicket, c.profiles, c.takeover, c.removeGateway, c.hubIsGone, c.reboot, c.uninstall, c.earlyPods)
}

// follow boots the node, and takes steps.
func (c *realCluster) follow(steps ...func()) {
	c.lab.Gateway.Configure("lo", providerDNS+"/32")
	c.lab.Gateway.NameServer(providerDNS, 53)
	c.makeDisks()
	c.machine = c.boot("1")
	c.kubectl.do("apply", "-f", nodeFiles+"/services.yaml")
	defer func() {
		if c.t.Failed() {
			c.diagnose()
		}
	}()
	for _, step := range steps {
		began := time.Now()
		step()
		c.t.Logf("%s: %.0f s", methodName(step), time.Since(began).Seconds())
	}
}

func methodName(method func()) string {
	symbol := runtime.FuncForPC(reflect.ValueOf(method).Pointer()).Name()
	return strings.TrimSuffix(symbol[strings.LastIndex(symbol, ".")+1:], "-fm")
}

// copyManifests returns a checkout's, made fit for the test's node.
func (c *realCluster) copyManifests(checkout string, edits ...string) string {
	dir := c.t.TempDir() + "/kubernetes"
	run(c.t, c.lab.Node, "cp", "-r", checkout+manifests, dir)
	edits = append(edits,
		// The node has no registry and little time.
		`s|^\( *\)image: busybox|&\n\1imagePullPolicy: Never|`, `s|^      containers:|      terminationGracePeriodSeconds: 1\n&|`, `s|replicas: [23]|replicas: 1|`)
	run(c.t, c.lab.Node, "sh", "-ec", `sed -i "$1" "$0"/*/*.yaml`, dir, strings.Join(edits, ";"))
	return dir
}

func (c *realCluster) secretFor(namespace, name string, accounts ...*lab.Client) {
	args := []string{"create", "secret", "generic", "-n", namespace, name}
	for i, account := range accounts {
		account.Extra = "DNS = " + providerDNS
		field := map[bool]string{true: "wireguard", false: fmt.Sprint(i, ".conf")}[len(accounts) == 1]
		args = append(args, "--from-file="+field+"="+c.lab.WriteFile(fmt.Sprint("servers/upload-", i), account.File()))
	}
	c.kubectl.do(args...)
}

// seenAs waits until a pod's call reaches the internet from an address.
func (c *realCluster) seenAs(pod, addr string) {
	c.t.Helper()
	c.await(regexp.QuoteMeta(addr+" "+lab.Inside4), "exec", pod, "--", "sh", "-c", "nc -w 3 "+lab.Inside4+" 7 </dev/null")
}

// configure changes a key of the ConfigMap, and waits until the installer runs with it.
func (c *realCluster) configure(key, value string) {
	c.kubectl.do("patch", "-n", system, "configmap/keybridge", "-p", lab.Encode(JSON{"data": JSON{key: value}}))
	c.kubectl.do("rollout", "restart", "-n", system, "daemonset/keybridge")
}

// setPolicy replaces the policy without a restart. Each policy has another name.
func (c *realCluster) setPolicy(name string, policy JSON) {
	c.kubectl.do("patch", "-n", system, "configmap/keybridge", "-p", lab.Encode(JSON{"data": JSON{"policy.json": lab.Encode(policy)}}))
	// The kubelet updates a pod's volumes when the pod changes, and otherwise after a minute.
	c.kubectl.await("annotate", "-n", system, "pods", "--all", "--overwrite", "policy="+name)
}

const webAddress, crawlerAddress = "10.77.0.2", "10.77.0.3"

// install gives the chart no value, and starts the example's Deployment.
func (c *realCluster) install() {
	c.until("^done", func() string { return c.onNode("chown 999 /opt/cni/bin && echo done") }) // The owner is as kubespray leaves it.
	c.helmInstall()
	c.startWeb(c.copyManifests(lab.Root))
	c.requireDiscovered()
}

func (c *realCluster) helmInstall() {
	c.follows(clusterGuide, "helm install")
	c.awaitKeybridge()
}

func (c *realCluster) awaitKeybridge() {
	c.rolledOut(system, "daemonset/keybridge")
	c.rolledOut(system, "deployment/keybridge-webhook")
}

// startWeb applies the example's Deployment from a folder of manifests, and waits for its tunnel.
func (c *realCluster) startWeb(dir string) {
	c.kubectl.do("apply", "-f", dir+"/examples/secret-reader.yaml")
	c.web = c.lab.Gateway.NewClient()
	c.secretFor("default", "vpn", c.web)
	c.kubectl.do("apply", "-f", dir+"/examples/deployment.yaml")
	c.seenAs("deployment/web", webAddress)
}

// requireDiscovered checks what the installer has found out about the cluster, and written on the node.
func (c *realCluster) requireDiscovered() {
	assert.Equal(c.t, "00-net-keybridge-chained.conflist\n10-main.conflist\n", c.onNode("ls /etc/cni/net.d"))
	var pinned struct{ Defaults map[string][]string }
	require.NoError(c.t, json.Unmarshal([]byte(c.onNode("cat /etc/keybridge/pinned.json")), &pinned))
	assert.Equal(c.t, map[string][]string{"bypass": {"10.96.0.0/16"}, "zones": {"cluster.local@10.96.0.10"}}, pinned.Defaults)
}

// callService has the StatefulSet's pod call one by name.
func callService(name string) []string {
	return []string{"exec", "crawler-0", "--", "sh", "-c", "nc -w 3 " + name + " 80 </dev/null || echo blocked"}
}

func doctorIn(container string) []string {
	return []string{"exec", "-n", system, "daemonset/keybridge", "-c", container, "--", "/keybridgectl", "doctor"}
}

func (c *realCluster) services() {
	t := c.t
	c.secretFor("default", "vpn-0", c.lab.Gateway.NewClient())
	c.kubectl.do("apply", "-f", c.copyManifests(lab.Root)+"/examples/statefulset.yaml")
	c.seenAs("crawler-0", crawlerAddress)
	c.await("^backend", callService("backend")...)
	assert.Equal(t, "blocked", c.kubectl.do(callService("headless")...), "the pods' range is not guessed")
	c.await(`"`+providerDNS+`"`, "exec", "crawler-0", "--", "nslookup", "-type=txt", "tunnelled.example.net.")
	c.await(`"`+controlPlane+`"`, "exec", "deployment/backend", "--", "nslookup", "-type=txt", "plain.example.net.")
	asked := c.await("plain.example.net", "logs", "-n", "kube-system", "deployment/coredns") // That name is the control.
	for _, query := range regexp.MustCompile(`"\w+ IN (\S+)`).FindAllStringSubmatch(asked, -1) {
		assert.Regexp(t, `^plain.example.net.$|\.cluster.local.$`, query[1])
	}
	assert.Contains(t, asked, "backend.default.svc.cluster.local")
	assert.NotContains(t, c.upstream.Log(), "tunnelled.example.net")
	c.until("404 Not Found", func() string { return c.lab.Node.Get("http://" + machine + ":30080") })
	assert.Zero(t, c.lab.InClear())
	advice, _ := c.kubectl.try(doctorIn("agent")...)
	assert.Contains(t, advice, "to [10.96.0.0/16] and the pods' range")
	assert.Equal(t, "nameserver "+controlPlane+"\n", c.onNode("cat /proc/$(pgrep -f '^/keybridgectl agent')/root/etc/resolv.conf"), "the agent's")
}

// newSecret makes the old key void, so the pod gets through only with the new one.
func (c *realCluster) newSecret() {
	c.web.Rekey()
	changed := time.Now()
	c.kubectl.do("patch", "secret/vpn", "--patch-file", c.lab.WriteFile("servers/patch", lab.Encode(JSON{"stringData": JSON{"wireguard": c.web.File()}})))
	c.seenAs("deployment/web", webAddress)
	c.t.Logf("on a real node, a new key counts after %s at most", time.Since(changed).Round(time.Second/10))
	// A resync would have brought it too, but only after minutes.
	assert.Less(c.t, time.Since(changed), time.Minute)
}

func (c *realCluster) health() {
	first, second := c.lab.NewGateway(), c.lab.NewGateway()
	c.kubectl.do("create", "namespace", "strict")
	c.kubectl.do("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")
	c.kubectl.do("apply", "-n", "strict", "-f", lab.Root+manifests+"/examples/secret-reader.yaml")
	c.secretFor("strict", "servers", first.NewClient(), second.NewClient())
	c.await("created", "create", "-n", "strict", "-f", nodeFiles+"/probed.yaml")
	ready := func(status string) {
		c.t.Helper()
		c.await("^"+status, "get", "-n", "strict", "pod/probed", "-o", `jsonpath={.status.conditions[?(@.type=="Ready")].status}`)
	}
	ready("True")
	first.Stop()
	second.Stop()
	ready("False")
	second.Start()
	ready("True")
	c.await("(?s)TunnelUnanswered.*TunnelRecovered", "get", "events", "-n", "strict", "--field-selector", "involvedObject.name=probed")
	c.await("TunnelMoved", "events", "-n", "strict", "--for", "pod/probed")
	c.kubectl.do("delete", "-n", "strict", "pod/probed")
	// The kubelet sends DEL after the pod's object has gone.
	c.until("^$", func() string { return c.onNode(`grep -ls '"name":"probed"' /run/keybridge/*/*/record.json || true`) })
}

// revival kills the forwarders, and then replaces the agent that has revived them, by giving the chart the pods' range.
func (c *realCluster) revival() {
	const forwarders = "grep -ls ^keybridge-forw /proc/[0-9]*/comm | cut -d/ -f3"
	dead := strings.Fields(c.until(`^(\d+\n)+$`, func() string { return c.onNode(forwarders) }))
	c.onNode("kill -9 " + strings.Join(dead, " "))
	others := forwarders + " | grep -vxE '" + strings.Join(dead, "|") + "'"
	revived := c.until(fmt.Sprintf(`^(\d+\n){%d}$`, len(dead)), func() string { return c.onNode(others) })
	c.follows("kubernetes.md", "clusterCIDRs=")
	c.rolledOut(system, "daemonset/keybridge")
	c.kubectl.do("scale", "-n", system, "deployment/keybridge-webhook", "--replicas=1") // The node has little time.
	surviving := strings.Fields(c.onNode(forwarders))
	assert.NotEmpty(c.t, surviving)
	assert.Subset(c.t, strings.Fields(revived), surviving, "the new agent has had to start a forwarder")
	c.kubectl.do(doctorIn("install")...)
	c.kubectl.do(doctorIn("agent")...)
	c.await(`"`+providerDNS+`"`, "exec", "crawler-0", "--", "nslookup", "-type=txt", "tunnelled.example.net.")
}

func (c *realCluster) badRollout() {
	c.kubectl.do("set", "image", "-n", system, "daemonset/keybridge", "install=localhost/keybridge:absent", "agent=localhost/keybridge:absent")
	c.await("ErrImage|ImagePull", "get", "pods", "-n", system)
	time.Sleep(11 * time.Second) // The API server remembers a token that was good for ten.
	c.kubectl.do("delete", "pod/crawler-0")
	c.seenAs("crawler-0", crawlerAddress)
	c.await("^backend", callService("headless")...) // The new pod has the pods' range.
	c.kubectl.do("rollout", "undo", "-n", system, "daemonset/keybridge")
	c.kubectl.do("delete", "statefulset/crawler")
	c.rolledOut(system, "daemonset/keybridge")
}

func (c *realCluster) reboot() {
	c.onNode("sync")
	powerOff(c.machine)
	c.lab.InClear()
	c.machine = c.boot("1")
	c.seenAs("deployment/web", webAddress)
	assert.Zero(c.t, c.lab.InClear())
}

func (c *realCluster) uninstall() {
	c.configure("UNINSTALL", "true")
	c.await("still need the plugin .default/web-", "logs", "-n", system, "daemonset/keybridge", "-c", "install")
	c.kubectl.do("scale", "deployment/web", "--replicas=0")
	c.rolledOut(system, "daemonset/keybridge")
	assert.Empty(c.t, c.onNode("find /etc/keybridge /run/keybridge /opt/cni/bin /etc/cni/net.d /sys/fs/cgroup -mindepth 1 -maxdepth 1 -path '*keybridge*'"))
}

// earlyPods finds the node as a new one is: without keybridge.
func (c *realCluster) earlyPods() {
	c.kubectl.do("scale", "deployment/web", "--replicas=1")
	c.await("created", "run", "bare", "--image=busybox", "--image-pull-policy=Never", "--annotations=keybridge/secret=vpn-0")
	c.await(`(?s)bare .*Init:(Error|CrashLoop).*web-\S+ .*Init:(Error|CrashLoop)`, "get", "pods")
	backend := c.kubectl.do("get", "pods", "-l", "app=backend", "-o", "name")
	c.kubectl.do("taint", "node", nodeName, "keybridge/not-ready:NoSchedule", "other:PreferNoSchedule",
		"startup-taint.cluster-autoscaler.kubernetes.io/keybridge:NoSchedule")

	c.configure("UNINSTALL", "false")
	c.rolledOut(system, "daemonset/keybridge")
	installed := time.Now()
	c.seenAs("deployment/web", webAddress)
	c.t.Logf("the early pod has its tunnel %s after the installer is ready", time.Since(installed).Round(time.Second))
	c.await("TunnelMissing.*Delete it, and create it again", "events", "--for", "pod/bare")
	assert.Equal(c.t, "other", c.kubectl.do("get", "node", nodeName, "-o", "jsonpath={.spec.taints[*].key}"))
	assert.Equal(c.t, backend, c.kubectl.do("get", "pods", "-l", "app=backend", "-o", "name"))
	assert.Zero(c.t, c.lab.InClear())
}
