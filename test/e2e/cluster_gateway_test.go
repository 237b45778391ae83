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

// This file follows docs/kubernetes-gateway.md.

const (
	gatewayChart    = "/deploy/helm/keybridge-gateway"
	gatewayEndpoint = "192.168.50.100"
	gatewaySource   = "192.168.50.101"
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

// follows runs a block of the manual in a folder that has the project's deploy.
func (c *realCluster) follows(page, words string) {
	script := `mkdir -p "$0"; cd "$0"; ln -sfn "$1/deploy" deploy; PATH=$1/bin:$2; ` + manual(c.t, page, words)
	cli{c.lab, "sh", c.kubectl.env}.do("-ec", script, c.lab.Path("servers", "checkout"), lab.Root, os.Getenv("PATH"))
}

func (c *realCluster) billingPods() []string {
	return strings.Fields(c.await(`^(\S+\n){2}\S+$`, "get", "pods", "-l", "app=billing", "-o", "name"))
}

// gateway installs the chart, with the active replica on node-2, and rolls a Deployment whose replicas share a ticket.
func (c *realCluster) gateway() {
	c.second = c.boot("2")
	// The source is routed, as a public address is.
	run(c.t, c.lab.Node, "iptables", "-t", "nat", "-I", "POSTROUTING", "-s", gatewaySource, "-j", "ACCEPT")
	c.lab.Internet.Route(gatewaySource+"/32", lab.Node4)
	own := strings.NewReplacer("gw.example.net", gatewayEndpoint, "203.0.113.9", gatewayEndpoint, "203.0.113.10", gatewaySource,
		"198.51.100.0/24", lab.Inside4+"/32", "registry.example.net/keepalived:2", "localhost/keepalived:test")
	c.lab.WriteFile("servers/checkout/gateway.json", own.Replace(c.lab.Shipped("deploy/gateway/replicas.json")))
	values := own.Replace(c.lab.Shipped(manifests + "/examples/gateway-values.yaml"))
	c.lab.WriteFile("servers/checkout/gateway-values.yaml", values+"tolerations: [{key: gateway, operator: Exists}]\n")
	c.follows("kubernetes-gateway.md", "keybridge-gateway identity")
	c.follows("kubernetes-gateway.md", "helm upgrade --install keybridge-gateway")

	c.setPolicy("tickets", JSON{"gateways": []string{gatewayEndpoint + ":51820"}})
	c.await("labeled", "label", "node", "node-2", "keybridge/gateway=true")
	c.await("Entering MASTER STATE", "logs", "-n", system, "-l", gatewayPods, "-c", "keepalived", "--tail=-1")
	c.kubectl.do("label", "node", nodeName, "keybridge/gateway=true")
	c.rolledOut(system, "deployment/keybridge-gateway")
	c.await("^1$", "get", "-n", system, "poddisruptionbudget/keybridge-gateway", "-o", "jsonpath={.status.disruptionsAllowed}")

	c.until(gatewayEndpoint, func() string { return c.onNode("cat /etc/keybridge/pinned.json") })
	c.follows("kubernetes-gateway.md", "create secret generic billing")
	c.kubectl.do("apply", "-f", c.copyManifests(lab.Root)+"/examples/ticket.yaml")
	c.kubectl.do("scale", "deployment/billing", "--replicas=3")
	c.rolledOut("default", "deployment/billing")
	c.kubectl.do("rollout", "restart", "deployment/billing")
	c.rolledOut("default", "deployment/billing")
	for _, pod := range c.billingPods() {
		c.seenAs(pod, gatewaySource)
		c.await("msg=connection .*"+strings.TrimPrefix(pod, "pod/"), "logs", "-n", system, "-l", gatewayPods, "-c", "gateway", "--tail=-1")
	}
	// Each of the six pods has had a lease of its own. A sandbox that the kubelet has made twice adds one.
	audit := c.await("outcome=new ", "logs", "-n", system, "-l", gatewayPods, "-c", "gateway", "--tail=-1")
	assert.GreaterOrEqual(c.t, strings.Count(audit, "outcome=new "), 6)
	assert.NotContains(c.t, c.kubectl.do("events"), "TunnelKeyShared")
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
		c.seenAs(pod, gatewaySource)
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
	c.kubectl.do("delete", "deployment/billing", "--cascade=foreground")
	cli{c.lab, "helm", c.kubectl.env}.do("uninstall", "-n", system, "keybridge-gateway")
	c.await("^$", "get", "pods", "-n", system, "-l", gatewayPods, "-o", "name")
	assert.NotRegexp(c.t, "kbgw0|0x40|"+gatewaySource, c.onNode(traces))
}
