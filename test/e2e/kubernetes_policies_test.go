//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// guardResources admits each pod with and without a tunnel, in a namespace that limits what it may ask for.
func (d *deployed) guardResources(t *testing.T) {
	amounts := func(cpu, memory string) corev1.ResourceList {
		return corev1.ResourceList{"cpu": resource.MustParse(cpu), "memory": resource.MustParse(memory)}
	}
	for namespace, tt := range map[string]struct {
		limit    JSON
		own, all corev1.ResourceRequirements
	}{
		"best-effort": {},
		"minimum": {
			limit: JSON{"kind": "LimitRange", "spec": JSON{"limits": []JSON{{"type": "Container", "min": JSON{"memory": "128Mi"}}}}},
			own:   corev1.ResourceRequirements{Requests: amounts("10m", "128Mi"), Limits: amounts("10m", "128Mi")},
		},
		"quota": {
			limit: JSON{"kind": "ResourceQuota", "spec": JSON{"hard": JSON{"requests.cpu": "50m"}}},
			own:   corev1.ResourceRequirements{Requests: amounts("50m", "16Mi")},
		},
		"pod-level": {all: corev1.ResourceRequirements{Requests: amounts("50m", "16Mi")}},
	} {
		d.kubectl.do("create", "namespace", namespace)
		d.kubectl.do("create", "-n", namespace, "serviceaccount", "default")
		if tt.limit != nil {
			d.kubectl.do("create", "-n", namespace, "-f", d.lab.WriteFile("servers/limit.json", lab.Encode(tt.limit, JSON{"apiVersion": "v1", "metadata": JSON{"name": "limit"}})))
		}
		if namespace == "quota" {
			d.kubectl.do("patch", "-n", namespace, "resourcequota/limit", "--subresource=status", "-p", `{"status":{"hard":{"requests.cpu":"50m"},"used":{"requests.cpu":"0"}}}`)
		}
		var classes []corev1.PodQOSClass
		for _, pod := range []*corev1.Pod{newPod(namespace, "plain"), newPod(namespace, "tunnelled", "keybridge/secret", "vpn")} {
			if pod.Spec.Containers[0].Resources = tt.own; tt.all.Requests != nil {
				pod.Spec.Resources = &tt.all
			}
			admitted, err := d.submit(pod, "--dry-run=server")
			require.NoError(t, err, namespace)
			assert.Len(t, admitted.Spec.InitContainers, len(classes), namespace)
			classes = append(classes, admitted.Status.QOSClass)
		}
		assert.Equal(t, classes[0], classes[1], namespace)
	}
}

// agentRights acts with the token of the DaemonSet's pod.
func (d *deployed) agentRights(t *testing.T) {
	d.addNode("node-2", "containerd")
	for name, node := range map[string]string{"near": nodeName, "far": "node-2"} {
		pod := newPod("team", name, "keybridge/secret", "vpn")
		pod.Spec.NodeName = node
		d.create(pod)
	}
	event := func(host string) string {
		return "create -n team -f " + d.lab.WriteFile("servers/event-"+host, lab.Encode(JSON{
			"apiVersion": "v1", "kind": "Event", "metadata": JSON{"name": "e"}, "involvedObject": JSON{"namespace": "team"}, "source": JSON{"host": host},
		}))
	}
	const gate = ` -n team --subresource=status -p {"status":{"conditions":[{"type":"keybridge/tunnel","status":"True"}]}}`
	const cordon = ` -p {"spec":{"unschedulable":true}}`
	// kubectl reads what it patches.
	d.kubectl.do("create", "role", "-n", "team", "status", "--verb=get", "--resource=pods/status")
	d.kubectl.do("create", "rolebinding", "-n", "team", "status", "--role=status", "--serviceaccount="+system+":keybridge-agent")
	token := d.token(system, "keybridge-agent", "--bound-object-kind=Pod", "--bound-object-name=keybridge")
	for line, refusal := range map[string]string{
		"patch pod/near" + gate:   "",
		"patch pod/far" + gate:    "only on its own node",
		"delete -n team pod/near": "",
		"delete -n team pod/far":  "only on its own node",
		event(nodeName):           "",
		event("node-2"):           "only on its own node",

		"delete -n team pod/early": "only a pod that the guard holds back",
		`patch pod/near -n team --subresource=status -p {"status":{"phase":"Failed"}}`: "only the condition",
		"patch node node-2" + cordon:                "only on its own node",
		"patch node " + nodeName + cordon:           "only remove the taint",
		"label node " + nodeName + " a=b":           "no metadata",
		"taint node " + nodeName + " a=b:NoExecute": "only remove the taint",
	} {
		output, err := d.kubectl.try(append(strings.Fields(line), "--dry-run=server", "--token", token)...)
		if assert.Contains(t, output, refusal, line); refusal == "" {
			assert.NoError(t, err, output)
		}
	}
}

// badPolicy breaks the ConfigMap as only an edit by hand can, under the running webhook and under a new one.
func (d *deployed) badPolicy(t *testing.T) {
	l := d.lab
	bad := map[string]string{"policy.json": `{"gateway": ["gw.example.net:51820"]}`}
	d.project("webhook", "config", bad)
	admitted, err := d.submit(newPod("team", "a", "keybridge/secret", "vpn"), "--dry-run=server")
	require.NoError(t, err)
	assert.Len(t, admitted.Spec.InitContainers, 1, "the guard")
	_, err = d.submit(newPod("team", "a", "keybridge/secret", "vpn"), "--dry-run=server", "--warnings-as-errors")
	require.ErrorContains(t, err, "did you mean gateways?")
	assert.Equal(t, "ok", l.Node.Get("http://10.88.0.2:8081/readyz"))
	d.project("webhook", "config", map[string]string{"policy.json": "{}"})

	pod := d.create(d.podOf(system, "deployment/keybridge-webhook", "second"))
	second := d.start(pod, false)
	container := d.configOf(pod, pod.Spec.Containers[0])
	d.project("second", "config", bad)
	second.start(container)
	readiness := func() string { return second.host().Get("http://127.0.0.1:8081/readyz") }
	l.Eventually("it serves, and is not ready", func() bool {
		return strings.Contains(readiness(), "[-]policy failed") && strings.Contains(readiness(), "[+]webhook ok")
	})
	d.project("second", "config", map[string]string{"policy.json": "{}"})
	l.Eventually("it is ready", func() bool { return readiness() == "ok" })
	second.remove()
}
