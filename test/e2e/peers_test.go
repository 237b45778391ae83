//go:build e2e && peers

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestPeers runs the container and cluster tests on what scripts/build-peers.sh has built. The cluster begins with the last release.
func TestPeers(t *testing.T) {
	t.Setenv("PATH", filepath.Join(lab.Root, ".build", "peers", "bin")+":"+os.Getenv("PATH"))
	for program, version := range map[string]string{"dockerd": "version 28.", "containerd": "containerd/v2 2."} {
		output, err := command(t, program, "--version").Output()
		require.NoError(t, err)
		require.Contains(t, string(output), version, "run scripts/build-peers.sh")
	}
	t.Run("Docker", TestDocker)
	t.Run("Docker's resolver", TestDockersResolverSeesNoName)
	t.Run("Docker's setup", TestSetupOfDocker)
	t.Run("containerd", TestContainerd)
	t.Run("nerdctl", testNerdctl)
	t.Run("Kubernetes", TestKubernetes)
	t.Run("cluster", testClusterWithPolicies)
}

func testClusterWithPolicies(t *testing.T) {
	c := newRealCluster(t, lab.New(t))
	// go build names the program after its folder.
	c.addPrograms("localhost/kube-network-policies:test", filepath.Join(lab.Root, ".build", "peers", "bin", "cmd"))
	c.addPrograms("localhost/keybridge:released", released+"/bin/*")
	c.follow(c.upgrade, c.services, c.newSecret, c.health, c.revival, c.badRollout,
		c.installGateway, c.teamsTicket, c.networkPolicy, c.takeover, c.removeGateway, c.reboot, c.uninstall, c.earlyPods)
}

// teamsTicket starts a Deployment whose replicas have a profile's own ticket as their Secret.
func (c *realCluster) teamsTicket() {
	c.setPolicy("tickets", JSON{"gateways": []string{gatewayEndpoint + ":51820"}})
	c.until(gatewayEndpoint, func() string { return c.onNode("cat /etc/keybridge/pinned.json") })
	c.inCheckout("kubectl create secret generic billing --from-file=wireguard=team.conf")
	c.kubectl.do("apply", "-f", c.copyManifests(lab.Root)+"/examples/ticket.yaml")
	c.kubectl.do("scale", "deployment/billing", "--replicas=3")
	c.rolledOut("default", "deployment/billing")
	for _, pod := range c.billingPods() {
		c.seenAs(pod, gatewaySource)
	}
}

func TestPeersThirtyPodsShareAProvider(t *testing.T) {
	c := newRealCluster(t, lab.New(t))
	c.follow(c.helmInstall, c.installGateway, c.giveNodesTheTicket, c.thirtyPods)
}

// thirtyPods judges by the provider, which gives its one peer's address only to what comes with that key.
func (c *realCluster) thirtyPods() {
	const count = 30
	for i := range count {
		node := lab.Encode(JSON{"spec": JSON{"nodeName": fmt.Sprint("node-", 1+i%2)}})
		c.kubectl.do("run", fmt.Sprint("torrents-", i), "--image=busybox", "--image-pull-policy=Never",
			"--annotations=keybridge/secret=profile:torrents", "--overrides="+node)
		// An emulated node that gets them all at once misses every deadline.
		if i > 0 {
			c.kubectl.do("wait", "--for=condition=Ready", "--timeout="+patience.String(), fmt.Sprint("pod/torrents-", i-1))
		}
	}
	for i := range count {
		c.seenAs(fmt.Sprint("torrents-", i), c.provider.Addr4)
	}
}

// networkPolicy has the manual's example enforced, and in between one that allows only the partner.
func (c *realCluster) networkPolicy() {
	assert.Contains(c.t, c.kubectl.do("get", "node", nodeName, "-o", "jsonpath={.status.nodeInfo.containerRuntimeVersion}"), "containerd://2.")
	c.kubectl.do("apply", "-f", nodeFiles+"/network-policies.yaml")
	c.rolledOut("kube-system", "daemonset/kube-network-policies")
	pod := c.billingPods()[0]
	enforce := func(address, port string) {
		edits := strings.NewReplacer("203.0.113.9", address, "{protocol: UDP, port: 51820}", port)
		policy := edits.Replace(c.lab.Shipped(manifests + "/examples/network-policy.yaml"))
		c.kubectl.do("apply", "--validate=strict", "-f", c.lab.WriteFile("servers/policy.yaml", policy))
	}
	call := func(to string) []string {
		return []string{"exec", pod, "--", "sh", "-c", "nc -w 3 " + to + " </dev/null || echo blocked"}
	}
	backend, partner := call("backend.default.svc.cluster.local 80"), call(lab.Inside4+" 7")
	c.await("^backend", backend...)

	// A policy counts only for new flows, so the node is made to forget each as soon as it is idle.
	const timeouts = "sysctl net.netfilter.nf_conntrack_udp_timeout=%[1]d net.netfilter.nf_conntrack_udp_timeout_stream=%[1]d"
	c.onNode(fmt.Sprintf(timeouts, 2))
	enforce(lab.Inside4, "{protocol: TCP, port: 7}")
	c.until("^blocked", func() string {
		time.Sleep(4 * time.Second)
		return c.kubectl.do(partner...)
	})
	c.t.Log(c.await("TunnelUnanswered.*have the pod's NetworkPolicy allow UDP", "events", "--for", pod))
	c.onNode(fmt.Sprintf(timeouts, 120))

	enforce(gatewayEndpoint, "{protocol: UDP, port: 51820}")
	c.seenAs(pod, gatewaySource)
	c.await("Name:.*\nAddress: 10.96", "exec", pod, "--", "nslookup", "-type=a", "backend.default.svc.cluster.local.")
	c.await("^blocked", backend...)
}

func testNerdctl(t *testing.T) {
	e := newEngine(t, nil)
	l := e.lab
	socket := startContainerd(t, l).socket
	e.name = "nerdctl"
	e.keepsTasks = true
	e.env = []string{
		"PATH=" + lab.Bin + ":" + os.Getenv("PATH"), "CNI_PATH=/usr/lib/cni", "CONTAINERD_ADDRESS=" + socket, "CONTAINERD_SNAPSHOTTER=native",
	}
	e.runtime = []string{"--runtime", "keybridge-runc"}
	e.tunnel = e.words("RUNTIME --annotation keybridge/secret=vpn")
	e.loadImage("docker.io/library/busybox:latest", JSON{"Env": []string{"PATH=/bin"}})
	e.lifeOfAContainer()
	assert.NotContains(t, e.node.Log(), "tunnelled.example.net")
	e.refusals()
}
