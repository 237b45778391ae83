//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/yaml"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const (
	manifests  = "/deploy/kubernetes"
	chart      = "/deploy/helm/keybridge"
	chainedCNI = "00-net-keybridge-chained.conflist"
)

// deployed is a cluster that runs the shipped chart from the shipped image, with no rights but its own.
// Its agent is the one without privileges.
type deployed struct {
	*cluster
	daemon, webhook *sandbox
	client          *lab.Client
}

func TestKubernetes(t *testing.T) {
	l := lab.New(t)
	d := &deployed{cluster: startCluster(t, l)}
	// In order: each step builds on those before it.
	for _, step := range []func(*testing.T){
		d.unfitNodes, d.install, d.presets, d.renewal, d.admission, d.badPolicy, d.guardResources, d.agentRights, d.debugging,
		d.tunnels, d.refusals, d.multus, d.vault, d.outages, d.uninstall,
	} {
		if step(t); t.Failed() {
			t.Log(run(t, l.Node, "sh", "-c", `tail -n 15 "$0"/*/*`, l.Path("pod-logs")))
			return
		}
	}
}

func newPod(namespace, name string, annotations ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Annotations: map[string]string{}}}
	pod.Spec.Containers = []corev1.Container{{Name: "main", Image: busyboxImage}}
	for pair := range slices.Chunk(annotations, 2) {
		pod.Annotations[pair[0]] = pair[1]
	}
	return pod
}

func (d *deployed) mainCNI(bridge JSON) {
	d.lab.WriteFile("net.d/10-main.conflist", lab.Encode(JSON{"cniVersion": "1.0.0", "name": "main", "plugins": []JSON{d.lab.Bridge(JSON{"ipMasq": true}, bridge)}}))
}

func (d *deployed) fileHas(path, text string) func() bool {
	return func() bool { data, _ := os.ReadFile(path); return strings.Contains(string(data), text) }
}

func (d *deployed) putSecret(name string, client *lab.Client) *lab.Client {
	client.Extra = "DNS = " + lab.Gateway4
	d.kubectl.do("apply", "-n", "team", "-f", d.lab.WriteFile("servers/secret.json", lab.Encode(JSON{
		"apiVersion": "v1", "kind": "Secret", "metadata": JSON{"name": name}, "stringData": JSON{"wireguard": client.File()},
	})))
	return client
}

// sync runs inside the agent's container, with its capabilities and mounts.
func (d *deployed) sync() string { return d.daemon.exec("agent", "/keybridgectl", "sync") }

func (d *deployed) install(t *testing.T) {
	l := d.lab
	d.addNode(nodeName, "containerd")
	cli{l, "helm", d.kubectl.env}.do("install", "keybridge", lab.Root+chart, "--namespace", system, "--create-namespace",
		"--set", "allowNetAdmin={mesh-*},agent.revive=false,policy.timeout=20s,policy.logLevel=info,policy.tunnel.name=wg0",
		"--set", "image.pullSecrets[0].name=registry,webhook.defaults.failover=3s",
		// A quota admits no pod until its controller has run.
		"--set", "resourceQuota.enabled=false")
	for _, namespace := range []string{"team", "other", "opted"} {
		d.kubectl.do("create", "namespace", namespace)
		d.kubectl.do("create", "-n", namespace, "serviceaccount", "default")
	}
	d.kubectl.do("label", "namespace", "opted", "keybridge/enabled=true")
	for _, example := range []string{"secret-reader", "deployment"} {
		d.kubectl.do("apply", "--validate=strict", "-n", "team", "-f", lab.Root+manifests+"/examples/"+example+".yaml")
	}
	for _, account := range []string{"keybridge-node", "keybridge-agent", "keybridge-webhook"} {
		answer, _ := d.kubectl.try("auth", "can-i", "get", "secrets", "-n", "other", "--as=system:serviceaccount:"+system+":"+account)
		assert.Equal(t, "no\n", answer)
	}

	// Nothing waits for the webhook but the pods that it is there for.
	d.create(newPod("team", "early"))
	for _, pod := range []*corev1.Pod{newPod("team", "a", "keybridge/secret", "vpn"), newPod("opted", "a")} {
		_, err := d.submit(pod)
		require.ErrorContains(t, err, "failed calling webhook")
	}

	d.daemon = d.start(d.create(d.podOf(system, "daemonset/keybridge", "keybridge")), true)
	const ready = "http://127.0.0.1:9763/readyz"
	l.Eventually("the installer waits for the cluster's conflist", func() bool { return strings.Contains(l.Node.Get(ready), "Unavailable") })
	l.Eventually("it has written its files", d.fileHas("/etc/keybridge/pinned.json", "10.96.0.0/16"))
	assert.Contains(t, l.Node.Get(ready), "Unavailable")
	d.mainCNI(nil)
	l.Eventually("the installer is ready", func() bool { return l.Node.Get(ready) == "OK\n" })
	d.mainCNI(JSON{"mtu": 1450})
	l.Eventually("the copy follows the original", d.fileHas(l.Path("net.d", chainedCNI), "1450"))
	l.Eventually("containerd uses the copy", func() bool { return strings.Contains(d.status(), "1450") && strings.Contains(d.status(), "keybridge") })
	assert.Equal(t, "ok\n", l.Node.Get("http://127.0.0.1:9762/healthz"))

	d.webhook = d.start(d.create(d.podOf(system, "deployment/keybridge-webhook", "webhook")), true)
	// What kube-proxy would do.
	service := d.kubectl.do("get", "-n", system, "service/keybridge-webhook", "-o", "jsonpath={.spec.clusterIP}")
	run(t, l.Node, "iptables", "-t", "nat", "-A", "OUTPUT", "-p", "tcp", "-d", service, "--dport", "443", "-j", "DNAT", "--to", "10.88.0.2:9443")
	l.Eventually("the webhook is ready", func() bool { return l.Node.Get("http://10.88.0.2:8081/readyz") == "ok" })
	l.Eventually("the API server trusts it", func() bool { _, err := d.submit(newPod("opted", "a"), "--dry-run=server"); return err == nil })
	assert.Contains(t, l.Node.Get("http://10.88.0.2:8080/metrics"), "controller_runtime_webhook_requests_total")
}

func (d *deployed) presets(t *testing.T) {
	dryRun := func(args ...string) string {
		return d.kubectl.do(append([]string{"apply", "--validate=strict", "--dry-run=server", "-o", "yaml"}, args...)...)
	}
	assert.Contains(t, dryRun("-k", lab.Root+manifests+"/k3s"), "/var/lib/rancher/k3s/data/cni")
	helm, render := cli{d.lab, "helm", nil}, []string{"template", "keybridge", lab.Root + chart, "--namespace", system, "--kube-version", "1.30.0", "--set"}
	for preset, path := range map[string]string{"k3s": "/var/lib/rancher/k3s/data/cni", "rke2": "/opt/cni/bin", "gke": "/home/kubernetes/bin", "talos": "/var/lib/keybridge"} {
		assert.Contains(t, dryRun("-f", d.lab.WriteFile("servers/preset.yaml", helm.do(append(render, "preset="+preset)...))), "path: "+path)
	}
	assert.Regexp(t, `(?s)--listen=:9762.*kind: PodMonitor`, helm.do(append(render, "podMonitor.enabled=true")...))
	output, _ := helm.try(append(render, "preset=eks")...)
	assert.Contains(t, output, "'/preset': value must be one of")
}

// renewal gives the webhook a certificate that is about to end.
func (d *deployed) renewal(t *testing.T) {
	chain, key, err := cert.GenerateSelfSignedCertKeyWithOptions(cert.SelfSignedCertKeyOptions{Host: "old", MaxAge: 24 * time.Hour})
	require.NoError(t, err)
	d.kubectl.do("patch", "-n", system, "secret/keybridge-webhook", "-p", lab.Encode(JSON{"data": JSON{"tls.crt": chain, "tls.key": key}}))
	d.lab.Eventually("the webhook has published a new one beside it", func() bool {
		var registration registrationv1.MutatingWebhookConfiguration
		d.get(&registration, "get", "mutatingwebhookconfiguration/keybridge-webhook")
		return bytes.Index(registration.Webhooks[0].ClientConfig.CABundle, chain) > 0
	})
	d.lab.Eventually("the API server trusts that", func() bool { _, err := d.submit(newPod("opted", "a"), "--dry-run=server"); return err == nil })
}

func adding(capabilities ...corev1.Capability) *corev1.SecurityContext {
	return &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: capabilities}}
}

func (d *deployed) admission(t *testing.T) {
	d.kubectl.do("create", "-n", "opted", "serviceaccount", "tunnelled")
	d.kubectl.do("annotate", "-n", "opted", "serviceaccount/tunnelled", "keybridge/secret=vpn", "keybridge/mtu=1300", "keybridge/inbound=80/tcp")
	pod := newPod("opted", "inherits", "keybridge/mtu", "1340")
	pod.Spec.ServiceAccountName, pod.Spec.InitContainers = "tunnelled", []corev1.Container{{Name: "own", Image: busyboxImage}}
	pod = d.create(pod)
	assert.Equal(t, map[string]string{"keybridge/secret": "vpn", "keybridge/mtu": "1340", "keybridge/inbound": "80/tcp", "keybridge/failover": "3s"}, pod.Annotations)
	assert.Equal(t, []corev1.LocalObjectReference{{Name: "registry"}}, pod.Spec.ImagePullSecrets, "for the guard")
	assert.Equal(t, "keybridge-guard", pod.Spec.InitContainers[0].Name)
	for _, container := range []corev1.Container{pod.Spec.InitContainers[1], pod.Spec.Containers[0]} {
		assert.Equal(t, []corev1.Capability{"NET_RAW"}, container.SecurityContext.Capabilities.Drop)
	}
	again := d.create(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "opted", Name: "again", Annotations: pod.Annotations}, Spec: pod.Spec})
	assert.Equal(t, pod.Spec, again.Spec, "patching twice changes nothing")
	assert.Empty(t, d.create(newPod("opted", "plain")).Spec.InitContainers)
	assert.Empty(t, d.create(newPod("team", "unguarded", "keybridge/secret", "vpn", "keybridge/guard", "false")).Spec.InitContainers)

	d.kubectl.do("create", "-f", d.lab.WriteFile("servers/class.json", `{"apiVersion":"node.k8s.io/v1","kind":"RuntimeClass","metadata":{"name":"kata"},"handler":"kata"}`))
	for says, change := range map[string]func(*corev1.Pod){
		"did you mean keybridge/secret?":  func(p *corev1.Pod) { p.Annotations = map[string]string{"keybridge/secrets": "vpn"} },
		"keybridge/mtu: must be a whole":  func(p *corev1.Pod) { p.Annotations["keybridge/mtu"] = "big" },
		"sets bypass, which this network": func(p *corev1.Pod) { p.Annotations["keybridge/bypass"] = "0.0.0.0/0" },
		"{index} has no value":            func(p *corev1.Pod) { p.Annotations["keybridge/secret"] = "vpn-{index}" },
		"keybridge/guard: must be":        func(p *corev1.Pod) { p.Annotations["keybridge/guard"] = "no" },
		"hostNetwork":                     func(p *corev1.Pod) { p.Spec.HostNetwork = true },
		`runtime class "kata"`:            func(p *corev1.Pod) { p.Spec.RuntimeClassName = new("kata") },
		"can send around the tunnel":      func(p *corev1.Pod) { p.Spec.Containers[0].SecurityContext = adding("NET_RAW") },
		`"main" adds NET_ADMIN`:           func(p *corev1.Pod) { p.Spec.Containers[0].SecurityContext = adding("NET_ADMIN") },
		"no secret":                       func(p *corev1.Pod) { p.Annotations = map[string]string{"keybridge/wait": "5s"} },
	} {
		pod := newPod("team", "refused", "keybridge/secret", "vpn")
		change(pod)
		_, err := d.submit(pod, "--dry-run=server", "--warnings-as-errors")
		require.ErrorContains(t, err, says)
	}
	meshed := newPod("team", "meshed", "keybridge/secret", "vpn")
	meshed.Spec.InitContainers = []corev1.Container{{Name: "mesh-init", Image: busyboxImage, SecurityContext: adding("NET_ADMIN", "NET_RAW")}}
	_, err := d.submit(meshed, "--dry-run=server", "--warnings-as-errors")
	require.NoError(t, err, "allowNetAdmin has its name")
	for pod, change := range map[string]string{"opted/inherits": "keybridge/mtu=1300", "opted/again": "keybridge/secret-", "team/early": "keybridge/secret=vpn"} {
		namespace, name, _ := strings.Cut(pod, "/")
		output, _ := d.kubectl.try("annotate", "--overwrite", "-n", namespace, "pod/"+name, change)
		assert.Contains(t, output, "cannot be changed", change)
	}
	d.kubectl.do("annotate", "-n", "opted", "pod/inherits", "note=fine")
}

func (d *deployed) debugging(t *testing.T) {
	debug := func(namespace, name, profile string) (pod corev1.Pod) {
		d.kubectl.do("debug", "-n", namespace, "pod/"+name, "--image="+busyboxImage, "--profile="+profile)
		d.get(&pod, "get", "-n", namespace, "pod/"+name)
		return pod
	}
	debug("team", "unguarded", "general")
	containers := debug("team", "unguarded", "baseline").Spec.EphemeralContainers
	require.Len(t, containers, 2)
	for _, container := range containers {
		assert.Equal(t, []corev1.Capability{"NET_RAW"}, container.SecurityContext.Capabilities.Drop)
	}
	output, _ := d.kubectl.try("debug", "-n", "opted", "pod/inherits", "--image="+busyboxImage, "--profile=netadmin")
	assert.Contains(t, output, "allowNetAdmin")
	d.kubectl.do("debug", "-n", "opted", "pod/inherits", "--image="+busyboxImage, "--profile=netadmin", "--container=mesh-debug")
	assert.Empty(t, debug("opted", "plain", "general").Spec.EphemeralContainers[0].SecurityContext.Capabilities.Drop)
}

func (d *deployed) awaitEvent(pod, reason string) {
	d.lab.Eventually("the agent has written "+reason, func() bool {
		return strings.Contains(d.kubectl.do("events", "-n", "team", "--for", "pod/"+pod), reason)
	})
}

func (d *deployed) tunnels(t *testing.T) {
	l := d.lab
	d.client = d.putSecret("vpn", l.Gateway.NewClient())
	pod := d.create(d.podOf("team", "deployment/web", "web"))
	web := d.start(pod, false)
	_, code := web.run(d.configOf(pod, pod.Spec.InitContainers[0]))
	assert.Zero(t, code, "the guard")
	main := d.configOf(pod, pod.Spec.Containers[0])
	main.Image.Image, main.Command = busyboxImage, []string{"sh", "-c", snoop + "; ping -c 1 " + lab.Inside4}
	l.InClear()
	output, _ := web.run(main)
	requireConfined(t, l, d.client, output)
	assert.Contains(t, output, "permission denied", "a raw socket")
	assert.Equal(t, 1370, web.host().MTUTo(lab.Inside4))

	l.Node.Configure("lo", "10.96.0.10/32")
	l.Node.Serve("10.96.0.10", 80)
	answer, err := web.host().Ask(lab.Call{Network: "udp", Addr: "10.96.0.10", Port: 80})
	require.NoError(t, err)
	assert.Equal(t, "10.96.0.10", answer.Server, "a Service")

	conn, _, err := web.host().Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	d.client.Rekey()
	d.putSecret("vpn", d.client)
	awaitChange(t, l, web.host(), "a new key", true)
	lab.RequireEcho(t, conn, 1000)
	require.NoError(t, conn.Close())
	assert.Contains(t, l.Node.Get("http://127.0.0.1:9762/metrics"), `workload="web",workload_namespace="team"} 1`)
	d.kubectl.do("delete", "-n", "team", "secret/vpn")
	awaitChange(t, l, web.host(), "a deletion", false)
	assert.Contains(t, d.sync(), "there is no such Secret")
	d.awaitEvent("web", "TunnelCut")
	d.putSecret("vpn", d.client)
	awaitChange(t, l, web.host(), "its return", true)
	d.awaitEvent("web", "TunnelRecovered")
	d.refused(t, d.create(newPod("team", "twin", "keybridge/secret", "vpn")), "the secret's key is in use by team/web")
	assert.Equal(t, d.client.Addr4, web.host().SeenAs(lab.Inside4))
	assert.Contains(t, d.daemon.exec("agent", "/keybridgectl", "doctor"), "to [10.96.0.0/16] and the pods' range")
	require.NoError(t, unix.Kill(l.Workers()[0], unix.SIGKILL))
	d.awaitEvent("web", "TunnelDead")
	web.remove()

	// An operator's own role may not allow a watch.
	setVerbs := func(verbs string) {
		d.kubectl.do("patch", "clusterrole/keybridge-secret-reader", "--type=json", "-p", `[{"op":"replace","path":"/rules/0/verbs","value":`+verbs+`}]`)
	}
	setVerbs(`["get"]`)
	d.putSecret("polled", l.Gateway.NewClient())
	polled := d.start(d.create(newPod("team", "polled", "keybridge/secret", "polled")), false)
	l.Eventually("the agent says so", func() bool {
		time.Sleep(time.Second)
		return strings.Contains(run(t, l.Node, "sh", "-c", `cat "$0"/*/*`, l.Path("pod-logs")), "the verbs list and watch")
	})
	next := d.putSecret("polled", l.Gateway.NewClient())
	d.sync()
	polled.host().AwaitSeenAs(lab.Inside4, next.Addr4)
	polled.remove()
	setVerbs(`["get","list","watch"]`)

	second := d.putSecret("vpn-1", l.Gateway.NewClient())
	pod = newPod("team", "batch-1-x7k2p", "keybridge/secret", "vpn-{index}", "batch.kubernetes.io/job-completion-index", "1")
	pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: "Job", Name: "batch", UID: "1"}}
	indexed := d.start(d.create(pod), false)
	assert.Equal(t, second.Addr4, indexed.host().SeenAs(lab.Inside4))
	indexed.remove()
}

func (d *deployed) refused(t *testing.T, pod *corev1.Pod, says string) {
	t.Helper()
	_, err := d.sandboxOf(pod)
	require.ErrorContains(t, err, says)
}

func (d *deployed) refusals(t *testing.T) {
	stranger := d.create(newPod("other", "web", "keybridge/secret", "vpn"))
	d.refused(t, stranger, "bind the ClusterRole keybridge-secret-reader")
	d.kubectl.do("apply", "-n", "other", "-f", lab.Root+manifests+"/examples/secret-reader.yaml")
	d.refused(t, stranger, `no such Secret in the namespace "other"`)
	stranger.Namespace = "team"
	d.refused(t, stranger, "another UID")

	stale := d.create(newPod("team", "again", "keybridge/secret", "vpn"))
	d.kubectl.do("delete", "-n", "team", "pod/again", "--force")
	d.create(newPod("team", "again", "keybridge/secret", "vpn"))
	d.refused(t, stale, "another UID")

	elsewhere := newPod("team", "elsewhere", "keybridge/secret", "vpn")
	elsewhere.Spec.NodeName = "node-2"
	d.refused(t, d.create(elsewhere), `on the node "node-2"`)
	assert.Empty(t, d.lab.Workers())

	// The kubelet starts a static pod under a UID of its own, and makes the mirror pod later.
	static := newPod("team", "static", "keybridge/secret", "vpn", corev1.MirrorPodAnnotationKey, "hash")
	started := make(chan error)
	var s *sandbox
	go func(pod *corev1.Pod) {
		var err error
		pod.UID = "hash"
		s, err = d.sandboxOf(pod)
		started <- err
	}(static.DeepCopy())
	time.Sleep(time.Second)
	d.create(static)
	require.NoError(t, <-started)
	assert.Equal(t, d.client.Addr4, s.host().SeenAs(lab.Inside4))
	s.remove()
}

// multus calls the example's configuration as Multus would: for a second interface, without annotations.
func (d *deployed) multus(t *testing.T) {
	l := d.lab
	var definition struct{ Spec struct{ Config string } }
	require.NoError(t, yaml.Unmarshal([]byte(l.Shipped(manifests+"/examples/network-attachment.yaml")), &definition))
	var entry JSON
	require.NoError(t, yaml.Unmarshal([]byte(definition.Spec.Config), &entry))
	network := func(extra JSON) *lab.Network {
		return l.Conflist(`{"cniVersion":"1.0.0","name":"keybridge","plugins":[` + lab.Encode(entry, extra) + `]}`)
	}
	pod := d.create(newPod("team", "multus", "keybridge/secret", "vpn"))
	withoutChain := pod.DeepCopy()
	withoutChain.Annotations = nil
	s := d.start(withoutChain, false)
	w := &lab.Workload{Host: s.host()}
	w.ContainerID, w.NetNS, w.IfName = s.id, w.Path, "net1"
	w.SetArgs("IgnoreUnknown=true", "K8S_POD_NAMESPACE=team", "K8S_POD_NAME=multus", "K8S_POD_UID="+string(pod.UID), "IgnoreUnknown=1")

	for key, value := range (JSON{"store": JSON{"dir": "/etc"}, "logFile": l.Path("chosen"), "allow": JSON{"bypass": true}}) {
		_, err := network(JSON{key: value}).Add(w)
		lab.RequireCode(t, err, 7, key, "pinned.json")
	}
	assert.NoFileExists(t, l.Path("chosen"))
	_, err := network(JSON{"defaults": JSON{"bypass": "0.0.0.0/0"}}).Add(w)
	lab.RequireCode(t, err, 100, "defaults sets bypass")
	network(nil).MustAdd(w)
	assert.Equal(t, d.client.Addr4, w.SeenAs(lab.Inside4))
	require.NoError(t, network(nil).Del(w))
	s.remove()
}

func (d *deployed) vault(t *testing.T) {
	l := d.lab
	v := startVault(t, l)
	// As docs/kubernetes.md has it, with a reviewer's token because this Vault runs outside the cluster.
	d.kubectl.do("create", "-n", "other", "serviceaccount", "vault")
	d.kubectl.do("create", "clusterrolebinding", "vault", "--clusterrole=system:auth-delegator", "--serviceaccount=other:vault")
	v.do("auth", "enable", "kubernetes")
	v.do("write", "auth/kubernetes/config", "kubernetes_host=https://"+lab.Node4+":6443", "kubernetes_ca_cert=@"+l.Path("servers", "api", "apiserver.crt"), "token_reviewer_jwt="+d.token("other", "vault"))
	accessor := v.do("read", "-field=accessor", "sys/auth/kubernetes")
	v.do("policy", "write", "keybridge-pod", l.WriteFile("servers/pod.hcl", strings.ReplaceAll(l.Shipped("deploy/vault/pod.policy.hcl"), "ACCESSOR", accessor)))
	v.do("write", "auth/kubernetes/role/keybridge", "bound_service_account_names=*", "bound_service_account_namespaces=*", "audience=keybridge", "token_policies=keybridge-pod", "token_ttl=1m")
	client := l.Gateway.NewClient()
	client.Extra = "DNS = " + lab.Gateway4
	v.put("secret/keybridge/team/default/vpn", client)

	// A path without {workload}, so that only Vault's policy keeps the accounts apart.
	run(t, l.Node, "cp", l.Path("vault-ca.pem"), "/etc/keybridge/")
	policy := func(text string) {
		d.project("keybridge", "config", map[string]string{"policy.json": text})
		d.project("webhook", "config", map[string]string{"policy.json": text})
		l.Eventually("the policy is pinned", func() bool {
			return d.fileHas("/etc/keybridge/pinned.json", "vault")() == strings.Contains(text, "vault")
		})
	}
	policy(lab.Encode(v.store(JSON{
		"caFile": "/etc/keybridge/vault-ca.pem", "path": "keybridge/{namespace}/default/{secret}", "auth": JSON{"method": "kubernetes", "role": "keybridge", "audience": "keybridge"},
	}), JSON{"allowAlso": JSON{"share": true}}))
	defer policy("{}")
	pod := d.create(newPod("team", "vaulted", "keybridge/secret", "vpn"))
	d.refused(t, pod, "bind the ClusterRole keybridge-token-requester")
	d.kubectl.do("apply", "--validate=strict", "-n", "team", "-f", lab.Root+manifests+"/examples/token-requester.yaml")
	s := d.start(pod, false)
	assert.Equal(t, client.Addr4, s.host().SeenAs(lab.Inside4))

	d.kubectl.do("create", "-n", "team", "serviceaccount", "stranger")
	stranger := newPod("team", "stranger", "keybridge/secret", "vpn")
	stranger.Spec.ServiceAccountName = "stranger"
	d.refused(t, d.create(stranger), "permission denied")

	client.Rekey()
	v.put("secret/keybridge/team/default/vpn", client)
	assert.Contains(t, d.sync(), "private key")
	assert.Equal(t, 1, v.tokens(), "only the operator's")
	assert.Contains(t, l.Ctl(1, "doctor", l.Path("net.d"), "--cni-path", l.Path("absent")), "the vault store answers")
	s.remove()
	d.membersKeepTheirOwnRights(t, v, client)
}

func (d *deployed) outages(t *testing.T) {
	l := d.lab
	running := d.start(d.create(newPod("team", "running", "keybridge/secret", "vpn")), false)
	d.putSecret("late", l.Gateway.NewClient())
	late := d.create(newPod("team", "late", "keybridge/secret", "late"))
	// As after a reboot, before the main CNI is back.
	require.NoError(t, os.Rename(l.Path("net.d", "10-main.conflist"), l.Path("main.conflist")))
	l.Eventually("the installer has noticed", func() bool { return strings.Contains(l.Node.Get("http://127.0.0.1:9763/readyz"), "Unavailable") })
	d.daemon.terminate("install")
	assert.FileExists(t, l.Path("net.d", chainedCNI))

	ordinary := func(name string) {
		pod := newPod("team", name)
		pod.UID = "unknown-to-the-API"
		s := d.start(pod, false)
		assert.Equal(t, lab.Node4, s.host().SeenAs(lab.Inside4))
		s.remove()
	}
	run(t, l.Node, "sed", "-i.good", `s/token: "/&expired/`, "/etc/keybridge/kubeconfig")
	d.refused(t, late, "token has expired")
	ordinary("beside-an-old-token")
	require.NoError(t, os.Rename("/etc/keybridge/kubeconfig.good", "/etc/keybridge/kubeconfig"))
	d.start(late, false).remove()

	// The key in use stays good, so that only the watch can bring the new one.
	commandLine, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", d.apiServer.Pid))
	require.NoError(t, err)
	require.NoError(t, d.apiServer.Kill())
	_, _ = d.apiServer.Wait()
	args := strings.Split(strings.TrimSuffix(string(commandLine), "\x00"), "\x00")
	d.apiServer = startServer(t, l, args[0], args[1:]...).Process
	d.kubectl.await("get", "-n", "team", "secret/vpn")
	d.client = d.putSecret("vpn", l.Gateway.NewClient())
	running.host().AwaitSeenAs(lab.Inside4, d.client.Addr4)

	require.NoError(t, d.apiServer.Kill())
	ordinary("without-an-api-server")
	running.remove()
	assert.Empty(t, l.Workers())
}

func (d *deployed) uninstall(t *testing.T) {
	l := d.lab
	d.webhook.remove()
	d.daemon.remove()
	l.Ctl(0, "uninstall", "--bin-dir", l.Path("cni"), "--conf-dir", l.Path("net.d"))
	for _, path := range []string{l.Path("net.d", chainedCNI), l.Path("cni", "keybridge"), "/etc/keybridge/pinned.json", "/etc/keybridge/kubeconfig"} {
		assert.NoFileExists(t, path)
	}
	l.RequireClean()
}
