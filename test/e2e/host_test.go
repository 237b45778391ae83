//go:build e2e

package e2e

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// inTunnel is how example.net answers a workload.
const inTunnel = `seen as 10\.77\.0\.\d+`

// The manual's workloads each run one httpd, and publish one port.
const (
	portOfDocker = 8080 + iota
	portOfUnit
	portOfQuadlet
	portOfPodmansCompose
	portOfPod
	portOfRun
)

// A busyHost is a real host with workloads, which must go on working whatever happens to the host.
type busyHost struct {
	*realHost
	ports []int
	// plain counts the containers without a tunnel, which run an httpd too.
	plain  int
	checks int
}

// restartResolved also replaces the files over which the workloads have mounts.
const restartResolved = `systemctl restart systemd-resolved; resolvectl domain "$(ls /sys/class/net | grep ^en)" lan
	cp /etc/nsswitch.conf /etc/new; mv /etc/new /etc/nsswitch.conf; ln -sfn ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf`

// TestRealHost has only what needs systemd, a firewall's daemon or a boot. Anything else is much faster in namespaces.
func TestRealHost(t *testing.T) {
	h := &busyHost{realHost: newRealHost(t)}
	h.step("boot", h.prepare)
	h.step("installation.md", h.install)
	h.step("first-network.md", h.followFirstNetwork)
	h.step("programs.md", h.followPrograms)
	h.step("containers.md", h.followContainers)
	h.step("the gateway's unit", h.runGateway)
	for _, event := range []struct{ name, script string }{
		// The package restarts the agent.
		{"resolved restarts, and the package is installed again", restartResolved + "; dpkg -i /mnt/keybridge.deb"},
		// The manual's unit then restarts Docker.
		{"nftables restarts", "systemctl restart nftables"},
		{"ufw is enabled", "ufw --force enable"},
		{"firewalld starts", "systemctl enable --now firewalld"},
	} {
		h.step(event.name, func() {
			h.do(event.script)
			h.requireWorking()
		})
	}
	h.step("what doctor finds", h.askDoctor)
	h.step("the agent's sandbox", h.reviveDaemons)
	h.step("the agent runs --on-port", h.runPortHook)
	h.step("run ends", h.endRun)
	h.step("a power cut", h.bootBeforeTheRouter)
	h.step("removal", h.remove)
}

func (h *busyHost) prepare() {
	h.sharePackage("keybridge.deb", packaged(h.t, "keybridge_*_amd64.deb"))
	h.sharePackage("gateway.deb", packaged(h.t, "keybridge-gateway_*_amd64.deb"))
	h.share("busybox.tar", packImage(h.lab, busyboxRoot(h.lab), "docker.io/library/busybox:latest", JSON{"Env": []string{"PATH=/bin"}}))
	h.share("check.sh", filepath.Join(lab.Root, "test", "e2e", "host", "check.sh"))
	h.share("cnitool", lab.Tools+"/cnitool")
	h.account = h.shareAccount("provider.conf")
	for i := range 12 {
		h.shareAccount(fmt.Sprintf("vpn/%02d.conf", i))
	}
	h.boot()
	h.do(`install -m 644 -o tester /mnt/provider.conf ~tester/; mkdir /var/www
		systemctl start docker; docker load -i /mnt/busybox.tar; podman load -i /mnt/busybox.tar`)
	assert.Equal(h.t, "seen as "+lab.Node4, h.do("getent hosts control.example.net || true; curl -sS http://"+lab.Inside4), "the control")
	assert.Contains(h.t, h.router.Log(), "control.example.net", "the control")
	assert.Positive(h.t, h.lab.InClear(), "the control")
}

// requireWorking waits until every workload has its tunnel on a new flow, its names and its published port.
func (h *busyHost) requireWorking() {
	h.t.Helper()
	h.until(func() string {
		// The checks would only slow down what is still starting.
		if jobs := h.do("systemctl list-jobs --no-legend"); jobs != "" {
			return jobs
		}
		h.checks++
		h.do("conntrack -F")
		output, _ := h.try(fmt.Sprintf("bash /mnt/check.sh check-%d.example.net", h.checks))
		callers := regexp.MustCompile(inTunnel).FindAllString(output, -1)
		slices.Sort(callers)
		if len(slices.Compact(callers)) != len(h.ports) || strings.Count(output, "knows its neighbour") != h.plain {
			return fmt.Sprintf("not %d tunnels, and %d neighbours:\n%s", len(h.ports), h.plain, output)
		}
		for _, port := range h.ports {
			if !strings.Contains(h.lab.Node.Get(fmt.Sprintf("http://%s:%d", hostAddress, port)), "404 Not Found") {
				return fmt.Sprintf("the port %d does not answer", port)
			}
		}
		if output, code := h.try("keybridgectl doctor"); code != 0 {
			return output
		}
		return ""
	})
	h.requireNoLeak()
}

func (h *busyHost) requireNoLeak() {
	h.t.Helper()
	require.Zero(h.t, h.lab.InClear())
	// When the node's own look-up of the endpoint times out, it tries its search domain too.
	for _, question := range regexp.MustCompile(`(?m)^;(\S+)\tin\t`).FindAllStringSubmatch(h.router.Log(), -1) {
		require.Regexp(h.t, `^(`+endpointName+`(\.lan)?|control\.example\.net)\.$`, question[1], "the router has seen a name")
	}
}

func (h *busyHost) install() {
	h.do("ln -s /mnt/keybridge.deb ~tester/keybridge_1_amd64.deb")
	h.follow("installation.md", "apt install")
}

func (h *busyHost) followFirstNetwork() {
	h.do("install /mnt/cnitool /usr/local/bin/")
	h.followPage("first-network.md")
	h.do("rm -r /etc/cni/net.d/keybridge.conflist /etc/keybridge/secrets/default; ip link delete kb0")
}

func (h *busyHost) followPrograms() {
	h.followPage("guide-program.md")
	assert.Regexp(h.t, inTunnel, h.follow("programs.md", "keybridgectl up vpn"))
	h.requireNoLeak()
}

// followHosts has the engines put their rules back, and start their containers at a boot.
func (h *busyHost) followHosts() {
	for _, words := range []string{"enable restore-engine-rules", "netavark-firewalld-reload", "firewall_driver", "enable podman-restart"} {
		h.follow("hosts.md", words)
	}
}

func (h *busyHost) followContainers() {
	h.followHosts()
	h.follow("guide-containers.md", "install -D")
	h.refused("podman run --rm --annotation keybridge/secret=vpn busybox wget -O- http://example.net", "annotation-needs-the-runtime-keybridge-runc")
	withoutRunc := "runc=$(command -v runc); mv $runc $runc.away; trap 'mv $runc.away $runc' EXIT; "
	assert.Regexp(h.t, inTunnel, h.do(withoutRunc+"podman run --rm --runtime keybridge-runc --annotation keybridge/secret=vpn busybox wget -O- example.net"))
	h.setUpEngines()
	h.follow("programs.md", "enable --now behind-vpn")
	h.do(`cd /etc/keybridge/secrets/default; install -D -m 600 -t .new /mnt/vpn/*; mv vpn.conf .new/; mv .new vpn`)

	// Docker's FORWARD policy drops the callers of podman's published ports. This unit admits them until ufw's rule does.
	h.do("install -m 644 /usr/share/keybridge/examples/admit-podman.service /etc/systemd/system/; systemctl start admit-podman")
	h.follow("containers.md", "web.container")
	h.follow("containers.md", "pod create")
	h.follow("containers.md", "sudo docker compose -p example")
	h.follow("containers.md", "podman.socket")
	h.do(fmt.Sprintf("systemd-run -u program keybridgectl run vpn --share --publish %d:8080 -- busybox httpd -f -p 8080 -h /var/www", portOfRun))
	h.ports = []int{portOfDocker, portOfUnit, portOfQuadlet, portOfPodmansCompose, portOfPod, portOfRun}
	h.plain = 2
	h.requireWorking()
	assert.Contains(h.t, h.lab.Node.Get(fmt.Sprintf("http://%s:%d/etc/passwd", hostAddress, portOfUnit)), "404 Not Found")
}

func (h *busyHost) setUpEngines() {
	assert.Regexp(h.t, `(?s)docker .* is keybridge-auto.* runc\n.*podman .* is keybridge-auto.*/crun`, h.followPage("guide-containers.md"))
	// Only Docker 24 and later have annotations.
	h.refused("docker run --rm --annotation keybridge.secret=vpn busybox wget -O- "+lab.Inside4, "did you mean keybridge/secret")
}

// runGateway enrols with the machine's own gateway, on each engine.
func (h *busyHost) runGateway() {
	h.do("dpkg -i /mnt/gateway.deb")
	for _, engine := range []string{"kernel", "userspace"} {
		config := lab.Encode(JSON{
			"endpoint": hostAddress + ":51820", "subnets": []string{"10.78.0.0/16"}, "engine": engine,
			"profiles": JSON{"billing": JSON{"source": []string{hostAddress}}},
		})
		h.do(`echo '` + config + `' >/etc/keybridge/gateway.json; systemctl start keybridge-gateway; umask 077
			until keybridge-gateway ticket billing >/run/billing.conf; do sleep 1; systemctl is-active keybridge-gateway; done
			systemctl reload keybridge-gateway
			keybridgectl run /run/billing.conf --gateway ` + hostAddress + `:51820 --wait 30s -- true
			systemctl stop keybridge-gateway; keybridge-gateway down`)
	}
	h.do("dpkg --purge keybridge-gateway")
}

func (h *busyHost) askDoctor() {
	const doctor = "keybridgectl doctor"
	h.do("systemctl stop keybridge-agent; firewall-cmd --reload")
	h.refused(doctor, `keybridge-run/vpn:eth0: a datagram .* is dropped in the forwarding .* table inet "firewalld", which is firewalld's`)
	h.do("keybridgectl sync; iptables -S FORWARD | grep -e '-[io] kb' | sed s/-A/-D/ | xargs -L 1 iptables")
	h.refused(doctor, `keybridge-run/vpn:eth0: a datagram .* by the policy of the chain "FORWARD" .* which is ufw's`)
	h.do("systemctl start keybridge-agent")

	h.do(`systemd-run -u exposed -p NetworkNamespacePath=/run/netns/vpn sleep 1000
		docker run -d --init --name ignored --runtime runc --annotation keybridge/secret=vpn busybox sleep 1000
		docker run -d --init --name joined --network container:example-app-1 busybox sleep 1000; docker restart example-app-1`)
	h.refused(doctor, `(?s)vpn: process \d+ can look names up around the tunnel.*ignored asks for a tunnel.*joined has joined a container that has stopped`)
	h.do("systemctl stop exposed; docker rm -f ignored joined")
}

// reviveDaemons has the agent start a worker and a forwarder, rebuild a hub, restore its rules after firewalld's reload, and clean up after a run that is killed.
// Its first check also shows that the host has recovered from the step before.
func (h *busyHost) reviveDaemons() {
	h.do(`sed 's/"masquerade": true,/& "tunnel": {"engine": "userspace"},/' /usr/share/keybridge/conflist/portmap.conflist >/run/own.conflist
		ufw route allow in on kb0; ufw route allow out on kb0
		systemd-run -u own keybridgectl run vpn --network /run/own.conflist --publish 8092:8080 -- busybox httpd -f -p 8080 -h /var/www`)
	h.ports = append(h.ports, 8092)
	h.requireWorking()
	h.do(`kill -KILL $(pgrep '^keybridge-(work|forw)'); umount -l /run/keybridge/_hub/*/netns; firewall-cmd --reload`)
	h.requireWorking()

	h.ports = h.ports[:len(h.ports)-1]
	h.do(`systemctl kill -s KILL own; mkdir /run/systemd/system/keybridge-agent.service.d
		printf '[Service]\nExecStart=\nExecStart=keybridgectl agent --interval 5s\n' >/run/systemd/system/keybridge-agent.service.d/often.conf
		systemctl daemon-reload; systemctl restart keybridge-agent
		until journalctl -u keybridge-agent | grep 'its keybridgectl was killed'; do sleep 2; done
		rm -r /run/systemd/system/keybridge-agent.service.d; systemctl daemon-reload; systemctl restart keybridge-agent`)

	// While firewalld reloads, it drops each datagram that the host sends. The sender gets the same error as from the sandbox.
	dropped := regexp.MustCompile(`write udp[46]? \S+ \w+: operation not permitted`)
	journal := dropped.ReplaceAllString(h.do("journalctl -u keybridge-agent"), "dropped by the firewall")
	assert.NotContains(h.t, journal, "not permitted")
}

func (h *busyHost) runPortHook() {
	startMiniupnpd(h.t, h.lab, h.lab.Gateway)
	h.do(`keybridgectl up hooked --secret vpn --forward natpmp@` + lab.Gateway4 + ` --on-port 'curl -sS example.net >/run/hooked.new; mv /run/hooked.new /run/hooked'`)
	h.until(func() string {
		if output, _ := h.try("cat /run/hooked"); !strings.Contains(output, "seen as 10.77.") {
			return output + h.do("journalctl -n 5 -u keybridge-agent")
		}
		return ""
	})
	h.do("keybridgectl down hooked")
}

func (h *busyHost) endRun() {
	h.ports = slices.DeleteFunc(h.ports, func(port int) bool { return port == portOfRun })
	h.do("systemctl stop program")
	bridges := regexp.MustCompile(`kb[0-9a-f]{10}`).FindAllString(h.do("firewall-cmd --zone trusted --list-interfaces; nft list ruleset 2>&1"), -1)
	slices.Sort(bridges)
	assert.Len(h.t, slices.Compact(bridges), 1, "only the unit's is left")
	assert.NotContains(h.t, h.do("firewall-cmd --permanent --zone trusted --list-all"), "kb")
}

func (h *busyHost) bootBeforeTheRouter() {
	h.cutPower()
	h.router.Mute(true)
	h.boot()
	// Each way of starting a workload has failed once before the router is back.
	h.until(func() string {
		output, _ := h.try(`systemctl show -p NRestarts keybridge-netns@vpn web podman-restart; timeout 20 docker logs example-app-1 2>&1 | tail -n 1`)
		if strings.Contains(output, "NRestarts=0") || !strings.Contains(output, "resolver did not answer") {
			return output
		}
		return ""
	})
	h.refused("keybridgectl doctor", `keybridge-netns@vpn.service has failed.*resolver did not answer`)
	h.router.Mute(false)
	h.requireWorking()
}

// remove leaves Compose's plain containers running on both engines. They need no keybridge, and the others do not start without it.
func (h *busyHost) remove() {
	h.refused("dpkg --remove keybridge", `could not be stopped without keybridge: .*example-app-1.*vpn`)
	h.do(`keybridgectl list; systemctl stop web keybridge-netns@vpn; docker stop -t 0 example-app-1; podman stop -t 0 example-app-1
		podman pod rm -a -f -t 0; dpkg --remove keybridge`)
	assert.NotContains(h.t, h.do("nft list ruleset 2>&1; ip netns; find /run/keybridge -name record.json"), "keybridge")
	for _, engine := range []string{"docker", "podman"} {
		h.do(engine + " restart -t 0 example-plain-1")
	}
	h.refused("podman start example-app-1", "keybridge is removed")
	h.refused("docker run --rm --annotation keybridge/secret=vpn busybox wget -O- "+lab.Inside4, "keybridge is removed")
	h.requireNoLeak()
}
