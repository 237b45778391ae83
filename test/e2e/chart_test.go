//go:build e2e

package e2e

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	gatewayconfig "github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// withGateway gives the gateway's chart the shipped file and values.
func withGateway(l *lab.Lab, args ...string) []string {
	return append([]string{
		"keybridge-gateway", lab.Root + gatewayChart, "-n", system, "-f", lab.Root + manifests + "/examples/gateway-values.yaml",
		"--set-json", "config=" + l.Shipped("deploy/gateway/replicas.json"),
	}, args...)
}

func TestChartsRefuseBadValues(t *testing.T) {
	l := lab.New(t)
	refuses := func(chart []string, values map[string]string) {
		helm := cli{l, "helm", nil}
		render := slices.Concat([]string{"template", "--kube-version", "1.30.0"}, chart)
		helm.do(render...)
		for value, says := range values {
			output, err := helm.try(append(render, "--set", value)...)
			require.Error(t, err, value)
			assert.Contains(t, output, says, value)
		}
	}
	refuses([]string{"keybridge", lab.Root + chart}, map[string]string{
		"clusterCIDRs={banana}":                 "/clusterCIDRs/0",
		"clusterCIDRs={10.96.0.0/33}":           "/clusterCIDRs/0",
		"clusterDNS={10.96.0.10}":               "/clusterDNS/0",
		"policy.gateway={gw.example.net:51820}": "'gateway' not allowed",
		"policy.gateways={gw.example.net}":      "/policy/gateways/0",
		"policy.timeout=20":                     "/policy/timeout",
		"policy.store.adress=https://vault":     "'adress' not allowed",
		"policy=null":                           "missing property 'policy'",
		"resourceQuota=null":                    "missing property 'resourceQuota'",
		"webhook.ports.health=null":             "missing property 'health'",
		"chain=null":                            "missing property 'chain'",
		"policy.requireSecret=null":             "/policy/requireSecret",
		"policy.allow.secret={null}":            "/policy/allow/secret/0",
		"policy.defaults.servers={null}":        "/policy/defaults/servers/0",
		"policy.defaults.secret=":               "/policy/defaults/secret",
		"webhook.defaults.secret=null":          "/webhook/defaults/secret",
		"allowNetAdmin=true":                    "/allowNetAdmin",
		"allowNetAdmin={null}":                  "/allowNetAdmin/0",
		"webhook.allowNetAdmin={a}":             "'allowNetAdmin' not allowed",
		"toleration[0].key=a":                   "'toleration' not allowed",
		"image.digest=latest":                   "/image/digest",
		"webhook.defaults.mtu=big":              "/webhook/defaults/mtu",
		"webhook.defaults.secrets=vpn":          "'secrets' not allowed",
		"agent.resources.limits.memory=1GB":     "/agent/resources/limits/memory",
	})
	ticket, hash := "config.profiles.billing.tickets.", strings.Repeat("ab", 32)
	refuses(withGateway(l), map[string]string{
		"config.profiles.billing.source={banana}":                           "/config/profiles/billing/source/0",
		"config.profiles.billing.destination={a}":                           "'destination' not allowed",
		"config.profiles.billing.tickets.a.sha256=abc":                      "/tickets/a/sha256",
		"config.endpoint=gw.example.net":                                    "/config/endpoint",
		"config.profiles.billing.destinations=null":                         "/config/profiles/billing/destinations",
		"config.profiles.billing.from=null":                                 "/config/profiles/billing/from",
		"config.profiles.billing.source={203.0.113.10,203.0.113.11}":        "one address for each family",
		ticket + "a.sha256=" + hash + "," + ticket + "b.sha256=" + hash:     "keep one",
		ticket + "a.sha256=" + hash + "," + ticket + "a.expires=2028-13-01": "a day that does not exist",
		"keepalived.image=":                                                 "/keepalived/image",
		"replica=3":                                                         "'replica' not allowed",
	})
}

type schema struct {
	Properties           map[string]*schema
	AdditionalProperties json.RawMessage
}

// TestSchemasKnowEveryKey has the code list its keys, as it does for one that is like none of them.
func TestSchemasKnowEveryKey(t *testing.T) {
	l := lab.New(t)
	read := func(text string) (s *schema) {
		require.NoError(t, json.Unmarshal([]byte(text), &s))
		return s
	}
	knows := func(s *schema, err error) {
		t.Helper()
		require.Error(t, err)
		listed := regexp.MustCompile(`use one of ([\w, ]+)`).FindStringSubmatch(err.Error())
		require.NotNil(t, listed, err.Error())
		assert.Subset(t, slices.Collect(maps.Keys(s.Properties)), strings.Split(listed[1], ", "))
	}
	policy := read(l.Shipped(chart + "/values.schema.json")).Properties["policy"]
	for text, s := range map[string]*schema{
		`{?}`: policy, `{"defaults":{?}}`: policy.Properties["defaults"], `{"allow":{?}}`: policy.Properties["allow"],
		`{"tunnel":{?}}`: policy.Properties["tunnel"], `{"orchestrator":{"type":"kubernetes",?}}`: policy.Properties["orchestrator"],
		`{"store":{?}}`: policy.Properties["store"], `{"store":{"type":"vault",?}}`: policy.Properties["store"],
	} {
		_, err := config.ParsePolicy([]byte(strings.Replace(text, "?", `"unheard-of-key":1`, 1)))
		knows(s, err)
	}
	gateway := read(l.Shipped(gatewayChart + "/values.schema.json")).Properties["config"]
	gateway.Properties["stateDir"] = nil // The chart sets these.
	gateway.Properties["metrics"] = nil
	gateway.Properties["secretsDir"] = nil
	profile := read(string(gateway.Properties["profiles"].AdditionalProperties))
	for text, s := range map[string]*schema{`{?}`: gateway, `{"profiles":{"a":{?}}}`: profile} {
		_, err := gatewayconfig.Load(l.WriteFile("gateway.json", strings.Replace(text, "?", `"unheard-of-key":1`, 1)))
		knows(s, err)
	}
}

// A controlPlaneOnly has the real controllers and scheduler, and three nodes on which nothing runs.
// Like GKE, it admits pods of the critical priority classes only under a quota.
type controlPlaneOnly struct {
	cluster
	helm cli
}

func startControlPlaneOnly(t *testing.T, l *lab.Lab) *controlPlaneOnly {
	t.Helper()
	critical := JSON{"scopeName": "PriorityClass", "operator": "In", "values": []string{"system-node-critical", "system-cluster-critical"}}
	admission := lab.Encode(JSON{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration", "plugins": []JSON{{
		"name": "ResourceQuota", "configuration": JSON{
			"apiVersion": "apiserver.config.k8s.io/v1", "kind": "ResourceQuotaConfiguration",
			"limitedResources": []JSON{{"resource": "pods", "matchScopes": []JSON{critical}}},
		},
	}}})
	kubectl, kubeconfig, _ := startAPIServer(t, l, lab.Node4, "--disable-admission-plugins=TaintNodesByCondition",
		"--admission-control-config-file", l.WriteFile("servers/admission.json", admission))
	common := []string{"--kubeconfig", kubeconfig, "--leader-elect=false", "--secure-port=0"}
	startServer(t, l, "kube-scheduler", common...)
	startServer(t, l, "kube-controller-manager", append(common, "--controllers=daemonset,deployment,replicaset,resourcequota,serviceaccount")...)
	// The scheduler would put every replica on the largest.
	for name, size := range map[string]string{"a": "1000", "b": "1", "c": "1"} {
		room := JSON{"pods": "100", "cpu": size, "memory": size + "Gi"}
		kubectl.do("create", "-f", l.WriteFile("servers/node.json", lab.Encode(JSON{
			"apiVersion": "v1", "kind": "Node", "status": JSON{"capacity": room, "allocatable": room},
			"metadata": JSON{"name": name, "labels": JSON{"kubernetes.io/os": "linux", "kubernetes.io/hostname": name}},
		})))
	}
	return &controlPlaneOnly{cluster{containerd: &containerd{t: t, lab: l}, kubectl: kubectl}, cli{l, "helm", kubectl.env}}
}

// awaitNodes waits until the pods of a component are on these nodes.
func (c *controlPlaneOnly) awaitNodes(component string, want ...string) {
	c.t.Helper()
	c.lab.Eventually(component+" is on "+strings.Join(want, " and "), func() bool {
		var pods corev1.PodList
		c.get(&pods, "get", "pods", "-n", system)
		var nodes []string
		for _, pod := range pods.Items {
			switch {
			case pod.DeletionTimestamp != nil:
				c.kubectl.do("delete", "pod", "-n", system, pod.Name, "--force", "--ignore-not-found") // That is a kubelet's part.
			case pod.Labels["app.kubernetes.io/component"] == component && pod.Spec.NodeName != "":
				nodes = append(nodes, pod.Spec.NodeName)
			}
		}
		slices.Sort(nodes)
		return slices.Equal(nodes, want)
	})
}

// commonValues are values that many operators give.
const commonValues = `
image: {repository: registry.example.net/keybridge, tag: 2, pullSecrets: [registry]}
clusterCIDRs: [10.96.0.0/16, "fd00:10:244::/56"]
clusterDNS: cluster.local@10.96.0.10
chain: "true"
policy: {gateways: ["gw.example.net:51820"], defaults: {mtu: 1380}, allow: {secret: ["vpn-*"], mtu: true}}
webhook: {replicas: 3, runtimeClasses: [crun], resources: {limits: {memory: 1Gi}, requests: {cpu: 400m}}}
`

// requireCommonValues checks that the DaemonSet has those values and the chart's defaults, and is on every node.
func (c *controlPlaneOnly) requireCommonValues(t *testing.T) {
	pod := c.podOf(system, "daemonset/keybridge", "").Spec
	assert.Equal(t, "registry.example.net/keybridge:2", pod.Containers[0].Image)
	assert.Equal(t, []corev1.LocalObjectReference{{Name: "registry"}}, pod.ImagePullSecrets)
	assert.Equal(t, []corev1.Toleration{{Operator: "Exists"}}, pod.Tolerations)
	assert.Equal(t, "system-node-critical", pod.PriorityClassName)
	assert.Equal(t, "spc_t", pod.SecurityContext.SELinuxOptions.Type)
	c.awaitNodes("node", "a", "b", "c")
}

func TestChartsOnAControlPlane(t *testing.T) {
	l := lab.New(t)
	c := startControlPlaneOnly(t, l)
	c.helm.do("install", "keybridge", lab.Root+chart, "-n", system, "--create-namespace",
		"-f", l.WriteFile("servers/values.yaml", commonValues), "--set", "resourceQuota.enabled=false")
	l.Eventually("the control: without a quota there is no pod", func() bool {
		return strings.Contains(c.kubectl.do("events", "-n", system), "insufficient quota")
	})
	c.helm.do("upgrade", "keybridge", lab.Root+chart, "-n", system, "--reset-then-reuse-values", "--set", "resourceQuota.enabled=true")
	c.requireCommonValues(t)
	c.awaitNodes("webhook", "a", "b", "c")
	c.takesOperatorsValues(t)
	c.refusesSlips(t)
	c.upgradesOnAKS()

	c.kubectl.do("label", "node", "a", "c", "keybridge/gateway=true")
	c.helm.do(append([]string{"install"}, withGateway(l, "--set", "replicas=3")...)...)
	c.awaitNodes("gateway", "a", "c")
	monitored := c.helm.do(append([]string{"template"}, withGateway(l, "--set", "podMonitor.enabled=true,podMonitor.interval=5s")...)...)
	assert.Regexp(t, `(?s)"metrics": ":9764".*kind: PodMonitor.*interval: "5s"`, monitored)
}

func (c *controlPlaneOnly) takesOperatorsValues(t *testing.T) {
	const digest = "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
	pod := JSON{
		"tolerations": []JSON{{"key": "own", "operator": "Exists"}}, "nodeSelector": JSON{"own": "node"}, "priorityClassName": "own",
		"podLabels": JSON{"own": "label", "app.kubernetes.io/name": "other"}, "podAnnotations": JSON{"own": "annotation"},
		"affinity":     JSON{"podAntiAffinity": JSON{"requiredDuringSchedulingIgnoredDuringExecution": []JSON{{"topologyKey": "own"}}}},
		"extraVolumes": []JSON{{"name": "own", "emptyDir": JSON{}}}, "podSecurityContext": JSON{"fsGroup": 7},
	}
	container := JSON{
		"extraArgs": []string{"--own"}, "extraEnv": []JSON{{"name": "OWN", "value": "1"}},
		"extraVolumeMounts": []JSON{{"name": "own", "mountPath": "/own"}},
	}
	values := lab.Encode(pod, JSON{
		"image":        JSON{"digest": digest, "pullPolicy": "Always", "pullSecrets": []JSON{{"name": "r"}}},
		"commonLabels": JSON{"team": "network"}, "install": container, "agent": container,
		"webhook": json.RawMessage(lab.Encode(pod, container, JSON{"podDisruptionBudget": JSON{"minAvailable": 1}})),
	})
	c.helm.do("upgrade", "keybridge", lab.Root+chart, "-n", system, "-f", c.lab.WriteFile("servers/values.json", values))
	for _, workload := range []string{"daemonset/keybridge", "deployment/keybridge-webhook"} {
		var object appsv1.Deployment
		c.get(&object, "get", "-n", system, workload)
		assert.Subset(t, object.Labels, map[string]string{"team": "network", "app.kubernetes.io/managed-by": "Helm", "app.kubernetes.io/version": "dev"})
		template := object.Spec.Template
		assert.Subset(t, template.Labels, map[string]string{"own": "label", "app.kubernetes.io/name": object.Name})
		assert.Equal(t, "annotation", template.Annotations["own"])
		assert.Contains(t, template.Spec.Tolerations, corev1.Toleration{Key: "own", Operator: "Exists"})
		assert.Equal(t, map[string]string{"own": "node", "kubernetes.io/os": "linux"}, template.Spec.NodeSelector)
		assert.Equal(t, "own", template.Spec.PriorityClassName)
		assert.NotNil(t, template.Spec.Affinity.PodAntiAffinity)
		assert.Equal(t, new(int64(7)), template.Spec.SecurityContext.FSGroup)
		assert.Equal(t, []corev1.LocalObjectReference{{Name: "r"}}, template.Spec.ImagePullSecrets)
		for _, container := range template.Spec.Containers {
			assert.Equal(t, "localhost/keybridge:dev@"+digest, container.Image)
			assert.Equal(t, corev1.PullAlways, container.ImagePullPolicy)
			assert.Equal(t, []string{"--own"}, container.Args)
			assert.Contains(t, container.Env, corev1.EnvVar{Name: "OWN", Value: "1"})
			assert.Contains(t, container.VolumeMounts, corev1.VolumeMount{Name: "own", MountPath: "/own"})
		}
	}
	assert.Equal(t, "1", c.kubectl.do("get", "-n", system, "poddisruptionbudget/keybridge-webhook", "-o", "jsonpath={.spec.minAvailable}"))
}
