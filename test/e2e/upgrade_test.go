//go:build e2e && peers

package e2e

import (
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// released has the last release's source, programs and package, which make peers has built.
var released = filepath.Join(lab.Root, ".build", "released")

func TestUpgradeOfTheChart(t *testing.T) {
	l := lab.New(t)
	c := startControlPlaneOnly(t, l)
	values := l.WriteFile("servers/values.yaml", commonValues)
	c.helm.do("install", "keybridge", released+chart, "-n", system, "--create-namespace", "-f", values)
	var before, after corev1.ConfigMap
	c.get(&before, "get", "-n", system, "configmap/keybridge")
	before.Data["ALLOW_NET_ADMIN"] = ""

	for _, how := range [][]string{{"--reset-then-reuse-values"}, {"-f", values}} {
		c.helm.do(append([]string{"upgrade", "keybridge", lab.Root + chart, "-n", system}, how...)...)
		c.get(&after, "get", "-n", system, "configmap/keybridge")
		assert.Equal(t, before.Data, after.Data)
		c.requireCommonValues(t)
	}
}

// TestUpgradeOfThePackage starts workloads with the last release. They go on under the new package, and come back after a reboot.
func TestUpgradeOfThePackage(t *testing.T) {
	h := &busyHost{realHost: newRealHost(t)}
	h.sharePackage("released.deb", released+"/keybridge.deb")
	h.step("boot", h.prepare)
	h.step("the last release", func() {
		h.do(`dpkg -i /mnt/released.deb
			echo '{"runtimes": {"old": {"path": "keybridge-runc"}}}' >/etc/docker/daemon.json; systemctl reload docker
			until docker info | grep -q 'Runtimes:.*old'; do sleep 1; done`)
		h.followHosts()
		h.do("ufw --force enable")
		h.follow("programs.md", "enable --now behind-vpn")
		h.do(`cd /etc/keybridge/secrets/default; install -D -m 600 -t .new /mnt/vpn/*; mv vpn.conf .new/; mv .new vpn
			docker run -d --init --restart always --runtime old --annotation keybridge/secret=vpn -p 8080:8080 busybox httpd -f -p 8080 -h /var/www`)
		h.follow("containers.md", "web.container")
		h.ports = []int{portOfDocker, portOfUnit, portOfQuadlet}
		h.requireWorking()
	})
	h.step("the upgrade", func() {
		const programs = "pgrep -f '^(busybox )?httpd'"
		before := h.do(programs)
		h.do("dpkg -i /mnt/keybridge.deb")
		h.requireWorking()
		assert.Equal(t, before, h.do(programs), "the workloads have been restarted")
	})
	h.step("the new agent restores the rules", func() {
		h.do("systemctl restart nftables")
		h.requireWorking()
	})
	h.step("a reboot", func() {
		h.reboot()
		h.requireWorking()
	})
}

func (h *realHost) reboot() {
	h.do("systemd-run --on-active=1 --timer-property=AccuracySec=1ms systemctl reboot")
	timer := time.AfterFunc(hostPatience, func() { _ = h.machine.Process.Kill() })
	defer timer.Stop()
	require.NoError(h.t, h.machine.Wait(), "the machine has not shut down")
	h.boot()
}

// upgrade goes from the last release, which must be told about the cluster, to the kustomize base without a value, and then to the chart.
func (c *realCluster) upgrade() {
	old := c.copyManifests(released, "s|newTag: dev|newTag: released|", `s|CLUSTER_CIDRS: ""|CLUSTER_CIDRS: 10.96.0.0/16,10.244.0.0/16|`)
	c.kubectl.do("apply", "-k", old)
	c.awaitKeybridge()
	c.startWeb(old)
	before := c.kubectl.do("get", "pods", "-l", "app=web", "-o", "name")

	c.kubectl.do("apply", "-k", c.copyManifests(lab.Root))
	c.awaitKeybridge()
	c.seenAs("deployment/web", webAddress)
	assert.Equal(c.t, before, c.kubectl.do("get", "pods", "-l", "app=web", "-o", "name"))
	c.requireDiscovered()

	// The namespace goes first, and may take some of its objects along.
	c.kubectl.do("delete", "-k", lab.Root+manifests, "--ignore-not-found", "--timeout="+patience.String())
	c.onNode("rm /etc/keybridge/pinned.json")
	c.helmInstall()
}
