//go:build e2e

package e2e

import (
	"os"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file follows the guide for Kubernetes.

const (
	clusterGuide    = "guide-kubernetes.md"
	gatewayChart    = "/deploy/helm/keybridge-gateway"
	gatewayEndpoint = "192.168.50.100"
	gatewaySource   = "192.168.50.101"
	partnerName     = "api.partner.example"
	gatewayPods     = "app.kubernetes.io/name=keybridge-gateway"
)

// addKeepalived makes an image of Debian's, with busybox for wget.
func (c *realCluster) addKeepalived() {
	root := busyboxRoot(c.lab)
	run(c.t, c.lab.Node, "sh", "-ec", `cp "$1" "$0/bin/"; cp -L --parents $(ldd "$1" | grep -o '/[^ ]*') "$0"
		mkdir -p "$0/etc" "$0/usr/bin"; ln -s /bin/busybox "$0/usr/bin/wget"; echo root:x:0:0::/: >"$0/etc/passwd"`,
		root, command(c.t, "keepalived").Path)
	c.addImage("localhost/keepalived:test", root)
}

// follows runs a block of the manual, whose output must be what the manual shows.
func (c *realCluster) follows(page, words string) {
	c.t.Helper()
	b := blockWith(c.t, page, words)
	b.requireShown(c.t, c.inCheckout(b.commands), "203.0.113.10", gatewaySource, "198.51.100.80", lab.Inside4)
}

// inCheckout runs commands in a folder that has the project's deploy.
func (c *realCluster) inCheckout(commands string) string {
	script := `mkdir -p "$0"; cd "$0"; ln -sfn "$1/deploy" deploy; PATH=$1/bin:$2; ` + commands
	return cli{c.lab, "sh", c.kubectl.env}.do("-ec", script, c.lab.Path("servers", "checkout"), lab.Root, os.Getenv("PATH"))
}

func (c *realCluster) billingPods() []string {
	return strings.Fields(c.await(`^(\S+\n){2}\S+$`, "get", "pods", "-l", "app=billing", "-o", "name"))
}

// installGateway installs the chart, with the active replica on node-2. The file gets two more profiles than the manual's.
func (c *realCluster) installGateway() {
	c.second = c.boot("2")
	// The source is routed, as a public address is.
	run(c.t, c.lab.Node, "iptables", "-t", "nat", "-I", "POSTROUTING", "-s", gatewaySource, "-j", "ACCEPT")
	c.lab.Internet.Route(gatewaySource+"/32", lab.Node4)
	c.upstream.Know(partnerName, lab.Inside4)
	c.lab.Internet.Serve(lab.Inside4, 443)
	own := strings.NewReplacer("gw.example.net", gatewayEndpoint, "203.0.113.9", gatewayEndpoint, "203.0.113.10", gatewaySource,
		`:443"`, `:443", "`+partnerName+`:7"`, "registry.example.net/keepalived:2", "localhost/keepalived:test",
		`"profiles": {`, `"profiles": { "torrents": {"via": "provider", "admit": ["prod/default/default"]},
			"team": {"source": ["`+gatewaySource+`"], "destinations": ["`+partnerName+`:7", "`+lab.Inside4+`/32"]},`)
	c.lab.WriteFile("servers/checkout/gateway.json", own.Replace(c.lab.Shipped("deploy/gateway/cluster.json")))
	values := own.Replace(c.lab.Shipped(manifests + "/examples/gateway-values.yaml"))
	c.lab.WriteFile("servers/checkout/gateway-values.yaml", values+"tolerations: [{key: gateway, operator: Exists}]\n")
	c.provider = c.lab.Gateway.NewClient()
	c.secretFor(system, "provider", c.provider)
	c.follows(clusterGuide, "keybridge-gateway identity")
	c.inCheckout("keybridge-gateway ticket --config gateway.json --declare team-2027 team >team.conf")
	c.follows(clusterGuide, "helm upgrade --install keybridge-gateway")
	c.await("labeled", "label", "node", "node-2", "keybridge/gateway=true")
	c.awaitReplicasLog("keepalived", "Entering MASTER STATE")
	c.kubectl.do("label", "node", nodeName, "keybridge/gateway=true")
	c.rolledOut(system, "deployment/keybridge-gateway")
	c.await("^1$", "get", "-n", system, "poddisruptionbudget/keybridge-gateway", "-o", "jsonpath={.status.disruptionsAllowed}")
}

// awaitReplicasLog passes over a pod that has no log. The kubelet refuses one that comes before it has seen its node's new label.
func (c *realCluster) awaitReplicasLog(container, pattern string) {
	c.t.Helper()
	c.await(pattern, "logs", "-n", system, "-l", gatewayPods, "-c", container, "--tail=-1", "--ignore-errors")
}

func (c *realCluster) giveNodesTheTicket() {
	// This overrules what earlier steps have changed by hand.
	c.inCheckout("helm upgrade keybridge deploy/helm/keybridge -n " + system + " --reset-then-reuse-values --force-conflicts --set webhook.replicas=1")
	c.follows(clusterGuide, "nodeTicket.secretName")
	c.awaitKeybridge()
	c.until("Token", func() string {
		return c.onNode("grep -q node-tickets /etc/keybridge/pinned.json && grep -oi '^token' /etc/keybridge/node-tickets/*")
	})
	c.kubectl.await("annotate", "-n", system, "pods", "--all", "--overwrite", "policy=profiles") // The kubelet then updates their volumes.
	c.await("created", "run", "admitted", "--dry-run=server", "--image=busybox", "--annotations=keybridge/secret=profile:billing")
}

// runWithProfile starts a pod under the service account default.
func (c *realCluster) runWithProfile(name, profile string) {
	c.kubectl.do("run", name, "--image=busybox", "--image-pull-policy=Never", "--annotations=keybridge/secret=profile:"+profile)
}

// profiles rolls a Deployment that the gateway admits by its service account, and starts a pod that leaves through the provider.
func (c *realCluster) profiles() {
	c.follows(clusterGuide, "profile.yaml")
	c.seenByPartner("deployment/billing")
	c.follows(clusterGuide, "kubectl logs")
	c.runWithProfile("stranger", "billing")
	c.await(`add \\?"prod/default/default\\?" to the admit`, "events", "--for=pod/stranger")
	c.kubectl.do("delete", "pod/stranger", "--wait=false")
	c.runWithProfile("torrents", "torrents")
	c.viaPods = []string{"pod/torrents"}
	c.kubectl.do("rollout", "restart", "deployment/billing")
	c.rolledOut("default", "deployment/billing")
	for _, pod := range c.billingPods() {
		c.seenByPartner(pod)
		line := "msg=connection .*name=" + partnerName + " .*" + strings.TrimPrefix(pod, "pod/") + " .*identity=prod/default/billing"
		c.awaitReplicasLog("gateway", line)
	}
	c.await(`10\.96\.0\.1\b`, "exec", "deployment/billing", "--", "nslookup", "-type=a", "kubernetes.default.svc.cluster.local")
	c.seenAs("torrents", c.provider.Addr4)
	assert.NotContains(c.t, c.kubectl.do("events"), "TunnelKeyShared")
}

func (c *realCluster) seenByPartner(pod string) {
	c.t.Helper()
	c.await(gatewaySource+" "+lab.Inside4, "exec", pod, "--", "sh", "-c", "nc -w 3 "+partnerName+" 7 </dev/null")
}

// takeover cuts the power of the active replica's node. The other replica is on the pods' own.
func (c *realCluster) takeover() {
	assert.NotContains(c.t, c.onNode("ip address show eth0"), gatewaySource)
	pods := c.billingPods()
	fromNode := c.lab.Internet.Count(nftables.ChainHookInput, map[nftables.TableFamily][]expr.Any{
		nftables.TableFamilyIPv4: slices.Concat(lab.From(lab.Node4), lab.To(lab.Inside4)),
	})
	powerOff(c.second)
	lost := time.Now()
	for _, pod := range pods {
		c.seenByPartner(pod)
	}
	for _, pod := range c.viaPods {
		c.seenAs(pod, c.provider.Addr4)
	}
	c.t.Logf("all pods have got through %s after the loss of the gateway's node", time.Since(lost).Round(time.Second))
	assert.Equal(c.t, pods, c.billingPods())
	assert.Zero(c.t, fromNode.Packets())
	c.await(lab.Node4, "exec", "deployment/backend", "--", "sh", "-c", "nc -w 3 "+lab.Inside4+" 7 </dev/null")
	assert.NotZero(c.t, fromNode.Packets(), "the control")

	c.kubectl.do("delete", "node", "node-2")
	c.kubectl.do("delete", "pods", "-n", system, "--field-selector=spec.nodeName=node-2", "--force")
}

func (c *realCluster) removeGateway() {
	const traces = "ip link; ip address; ip rule; nft list tables"
	assert.Contains(c.t, c.onNode(traces), "kbgw0")
	c.kubectl.do(append([]string{"delete", "--cascade=foreground", "deployment/billing"}, c.viaPods...)...)
	cli{c.lab, "helm", c.kubectl.env}.do("uninstall", "-n", system, "keybridge-gateway")
	c.await("^$", "get", "pods", "-n", system, "-l", gatewayPods, "-o", "name")
	assert.NotRegexp(c.t, "kbgw0|kbv|0x40|"+gatewaySource, c.onNode(traces))
}
