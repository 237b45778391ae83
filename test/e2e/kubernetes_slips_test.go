//go:build e2e

package e2e

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// refusesSlips runs while no webhook does.
func (c *controlPlaneOnly) refusesSlips(t *testing.T) {
	c.kubectl.do("create", "namespace", "opted")
	c.kubectl.do("label", "namespace", "opted", "keybridge/enabled=true")
	c.kubectl.do("create", "deployment", "web", "--image=busybox", "--replicas=0")
	c.kubectl.do("create", "cronjob", "nightly", "--image=busybox", "--schedule=@yearly")
	const pod = "run pod --image=busybox "
	const both = `-p {"metadata":{"annotations":{"keybridge/secret":"vpn"}},` +
		`"spec":{"template":{"metadata":{"annotations":{"keybridge/secret":"vpn"}}}}}`
	for line, refusal := range map[string]string{
		pod + "--annotations=keybridge.secret=vpn":    "correct the key",
		pod + "--annotations=keybridge.io/secret=vpn": "correct the key",
		pod + "--annotations=keybrige/secret=vpn":     "correct the key",
		pod + "--annotations=keybrigde/secert=vpn":    "correct the key",
		pod + "--annotations=KEY-BRIDGE_SECRET=vpn":   "correct the key",
		pod + "--labels=keybridge/secret=vpn":         "not a label",
		pod + "--labels=keybrige/secret=vpn":          "not a label",
		pod + "--annotations=keybridge/wait=5s":       "failed calling webhook",

		pod + "--privileged":                                 "",
		pod + "--annotations=skybridge/secret=vpn":           "",
		pod + "--annotations=checksum/keybridge-secret=1":    "",
		pod + "--annotations=keybridge.example.com/owner=me": "",
		pod + "--labels=app=keybridge,secret=vpn":            "",

		"annotate deployment/web keybridge/secret=vpn":  "the pod template",
		"annotate cronjob/nightly keybridge/secret=vpn": "the pod template",
		"patch deployment/web " + both:                  "",
		"annotate deployment/web note=fine":             "",

		"annotate serviceaccount/default keybridge/secret=vpn":          "first label the namespace",
		"annotate -n opted serviceaccount/default keybrige/secret=vpn":  "correct the key",
		"annotate -n opted serviceaccount/default keybridge/secret=vpn": "",

		"annotate namespace/opted keybridge/secret=vpn":     "not on a namespace",
		"label namespace/default keybridge/enable=true":     "only the label keybridge/enabled",
		"label namespace/default keybridge/enabled=yes":     "only the label keybridge/enabled",
		"annotate namespace/default keybridge/enabled=true": "only the label keybridge/enabled",
		"label namespace/default keybridge/enabled=false":   "",
	} {
		output, err := c.kubectl.try(append(strings.Fields(line), "--dry-run=server")...)
		assert.Equal(t, refusal == "", err == nil, "%s: %s", line, output)
		assert.Contains(t, output, refusal, line)
	}
}

// upgradesOnAKS imitates the admissions enforcer of AKS, which adds to the selectors of every webhook that has not opted out.
func (c *controlPlaneOnly) upgradesOnAKS() {
	const webhooks = "mutatingwebhookconfiguration/keybridge-webhook"
	if c.kubectl.do("get", webhooks, "-o", `jsonpath={.metadata.annotations.admissions\.enforcer/disabled}`) != "true" {
		c.kubectl.do("patch", webhooks, "--field-manager=admissionsenforcer", "--type=json", "-p",
			`[{"op":"add","path":"/webhooks/0/namespaceSelector/matchExpressions","value":[{"key":"control-plane","operator":"DoesNotExist"}]}]`)
	}
	c.helm.do("upgrade", "keybridge", lab.Root+chart, "-n", system, "--reset-then-reuse-values")
}

// TestClusterWithoutServiceCIDRs has the API server act as that of Kubernetes 1.32.
func TestClusterWithoutServiceCIDRs(t *testing.T) {
	l := lab.New(t)
	useDefaultPaths(t, l)
	kubectl, _, _ := startAPIServer(t, l, lab.Node4, "--emulated-version=1.32")
	helm, install := cli{l, "helm", kubectl.env}, []string{"install", "keybridge", lab.Root + chart, "-n", system, "--dry-run=server"}
	assert.Contains(t, helm.do(install...), "This cluster has no ServiceCIDR API")
	assert.NotContains(t, helm.do(append(install, "--set", "clusterCIDRs={10.96.0.0/16}")...), "This cluster has no ServiceCIDR API")

	l.WriteFile("servers/account/token", "operator")
	run(t, l.Node, "cp", l.Path("servers", "api", "apiserver.crt"), l.Path("servers", "account", "ca.crt"))
	l.WriteFile("net.d/10-main.conflist", lab.Encode(JSON{"cniVersion": "1.0.0", "name": "main", "plugins": []JSON{l.Bridge()}}))
	run(t, l.Node, "install", "-D", "-t", l.Path("cni"), lab.Tools+"/bridge")
	log, err := os.Create(l.Path("servers", "install.log"))
	require.NoError(t, err)
	defer log.Close()
	installer := l.CtlCommand("install", "--node-name", nodeName, "--server", "https://"+lab.Node4+":6443",
		"--service-account-dir", l.Path("servers", "account"), "--bin-dir", l.Path("cni"), "--conf-dir", l.Path("net.d"))
	installer.Stderr = log
	l.Node.Start(installer)
	l.Eventually("the installer is ready", func() bool { return l.Node.Get("http://127.0.0.1:9763/readyz") == "OK\n" })
	assert.Contains(t, run(t, l.Node, "cat", "/etc/keybridge/pinned.json"), `"defaults": {}`, "nothing goes around a tunnel")
	for _, said := range []string{run(t, l.Node, "cat", log.Name()), l.Ctl(1, "doctor", l.Path("net.d"), "--cni-path", l.Path("cni"))} {
		assert.Equal(t, 1, strings.Count(said, "has no ServiceCIDR API"), said)
		assert.Equal(t, 1, strings.Count(said, "set the chart's clusterDNS"), said)
	}
}
