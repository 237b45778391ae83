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

// A year is what happens to a host, and to the workloads that run on it meanwhile.
type year struct {
	*realHost
	ports []int
	// plain counts the containers without a tunnel, which run an httpd too.
	plain  int
	checks int
}

func TestRealHost(t *testing.T) {
	y := &year{realHost: newRealHost(t)}
	y.step("boot", y.prepare)
	y.step("upgrade", y.upgrade)
	y.step("programs.md", y.followPrograms)
	y.step("containers.md", y.followContainers)
	y.step("the gateway's unit", y.runGateway)
	for _, event := range []struct{ name, script string }{
		{"resolved restarts", `systemctl restart systemd-resolved; resolvectl domain "$(ls /sys/class/net | grep ^en)" lan
			cp /etc/nsswitch.conf /etc/new; mv /etc/new /etc/nsswitch.conf; ln -sfn ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf`},
		{"the agent restarts", "systemctl restart keybridge-agent"},
		{"the package is installed again", "dpkg -i /mnt/keybridge.deb"},
		{"Docker restarts", "systemctl restart docker"},
		{"nftables restarts", "systemctl restart nftables"},
		{"ufw is enabled", "ufw --force enable"},
		{"firewalld starts", "systemctl enable --now firewalld"},
		{"firewalld reloads", "firewall-cmd --reload"},
	} {
		y.step(event.name, func() {
			y.do(event.script)
			y.requireWorking()
		})
	}
	y.step("what doctor finds", y.askDoctor)
	y.step("the agent's sandbox", y.reviveDaemons)
	y.step("the agent runs --on-port", y.tellPort)
	y.step("run ends", y.endRun)
	y.step("a reboot", func() {
		y.reboot()
		y.requireWorking()
	})
	y.step("a power cut", y.bootBeforeTheRouter)
	y.step("removal", y.remove)
}

func (y *year) prepare() {
	y.share("keybridge.deb", packaged(y.t, "keybridge_*_amd64.deb"))
	y.share("gateway.deb", packaged(y.t, "keybridge-gateway_*_amd64.deb"))
	y.share("released.deb", filepath.Join(lab.Root, ".build", "released", "6e9f2e4", "keybridge.deb"))
	y.share("busybox.tar", packImage(y.lab, busyboxRoot(y.lab), "docker.io/library/busybox:latest", JSON{"Env": []string{"PATH=/bin"}}))
	y.share("check.sh", filepath.Join(lab.Root, "test", "e2e", "host", "check.sh"))
	y.shareAccount("provider.conf")
	y.shareAccount("old.conf")
	for i := range 12 {
		y.shareAccount(fmt.Sprintf("vpn/%02d.conf", i))
	}
	y.boot()
	y.do(`install -m 600 -o tester /mnt/provider.conf ~tester/; systemctl start docker; docker load -i /mnt/busybox.tar; podman load -i /mnt/busybox.tar`)
	assert.Equal(y.t, "seen as "+lab.Node4, y.do("getent hosts control.example.net || true; curl -sS http://"+lab.Inside4), "the control")
	assert.Contains(y.t, y.router.Log(), "control.example.net", "the control")
	assert.Positive(y.t, y.lab.InClear(), "the control")
}

// requireWorking waits until every workload has its tunnel on a new flow, its names and its published port.
func (y *year) requireWorking() {
	y.t.Helper()
	y.until(func() string {
		// The checks would only slow down what is still starting.
		if jobs := y.do("systemctl list-jobs --no-legend"); jobs != "" {
			return jobs
		}
		y.checks++
		y.do("conntrack -F")
		output, _ := y.try(fmt.Sprintf("bash /mnt/check.sh check-%d.example.net", y.checks))
		callers := regexp.MustCompile(inTunnel).FindAllString(output, -1)
		slices.Sort(callers)
		if len(slices.Compact(callers)) != len(y.ports) || strings.Count(output, "knows its neighbour") != y.plain {
			return fmt.Sprintf("not %d tunnels, and %d neighbours:\n%s", len(y.ports), y.plain, output)
		}
		for _, port := range y.ports {
			if !strings.Contains(y.lab.Node.Get(fmt.Sprintf("http://%s:%d", hostAddress, port)), "404 Not Found") {
				return fmt.Sprintf("the port %d does not answer", port)
			}
		}
		if output, code := y.try("keybridgectl doctor"); code != 0 {
			return output
		}
		return ""
	})
	y.requireNoLeak()
}

func (y *year) requireNoLeak() {
	y.t.Helper()
	require.Zero(y.t, y.lab.InClear())
	// When the node's own look-up of the endpoint times out, it tries its search domain too.
	for _, question := range regexp.MustCompile(`(?m)^;(\S+)\tin\t`).FindAllStringSubmatch(y.router.Log(), -1) {
		require.Regexp(y.t, `^(`+endpointName+`(\.lan)?|control\.example\.net)\.$`, question[1], "the router has seen a name")
	}
}

// upgrade starts workloads with the released package. They go on under the new one, which also restores their rules.
func (y *year) upgrade() {
	y.do(`dpkg -i /mnt/released.deb; install -D -m 600 /mnt/old.conf /etc/keybridge/secrets/default/old.conf
		install -D -m 600 /mnt/provider.conf /etc/keybridge/secrets/default/older.conf
		keybridgectl up old --publish 8090:8080; mkdir -p /var/www
		systemd-run -u old -p NetworkNamespacePath=/run/netns/old -p BindReadOnlyPaths=/etc/netns/old/resolv.conf:/etc/resolv.conf \
			-p 'TemporaryFileSystem=/run/systemd/resolve /run/dbus' busybox httpd -f -p 8080 -h /var/www
		echo '{"runtimes": {"old": {"path": "keybridge-runc"}}}' >/etc/docker/daemon.json; systemctl reload docker
		until docker info | grep -q 'Runtimes:.*old'; do sleep 1; done
		docker run -d --init --name old --runtime old --annotation keybridge/secret=older -p 8091:8080 busybox httpd -f -p 8080 -h /var/www
		dpkg -i /mnt/keybridge.deb`)
	y.ports = []int{8090, 8091}
	y.requireWorking()

	// Without the manual's unit for that, Docker's rules stay lost.
	y.do("systemctl restart nftables")
	y.until(func() string {
		output, _ := y.try("keybridgectl doctor")
		if strings.Contains(output, "keybridge-run/") || !regexp.MustCompile(`FAIL.*keybridge-runc/.*no rule masquerades it.*restart docker`).MatchString(output) {
			return output
		}
		return ""
	})
	y.do("docker rm -f old")
	y.ports = []int{8090}
	y.requireWorking()
	// Docker's FORWARD policy comes after up.
	y.do("systemctl restart docker")
	y.requireWorking()
	y.do("systemctl stop old; keybridgectl down old; rm /etc/keybridge/secrets/default/*")
	assert.NotRegexp(y.t, `kb[0-9a-f]{10}|10\.58\.`, y.do("nft list ruleset 2>&1; ip link"))
	y.ports = nil
}

func (y *year) followPrograms() {
	assert.Regexp(y.t, inTunnel, y.follow("programs.md", "sudo keybridgectl run provider.conf"))
	assert.Regexp(y.t, inTunnel, y.follow("programs.md", "keybridgectl up vpn"))
	y.requireNoLeak()
}

func (y *year) followContainers() {
	for _, words := range []string{"enable restore-engine-rules", "netavark-firewalld-reload", "firewall_driver", "enable podman-restart"} {
		y.follow("hosts.md", words)
	}
	y.follow("containers.md", "install -D -m 600 provider.conf")
	y.refused("podman run --rm --annotation keybridge/secret=vpn busybox wget -O- http://example.net", "annotation-needs-the-runtime-keybridge-runc")
	withoutRunc := "runc=$(command -v runc); mv $runc $runc.away; trap 'mv $runc.away $runc' EXIT; "
	assert.Regexp(y.t, inTunnel, y.do(withoutRunc+"podman run --rm --runtime keybridge-runc --annotation keybridge/secret=vpn busybox wget -O- example.net"))
	y.setUpEngines()
	y.follow("programs.md", "enable --now behind-vpn")
	y.do(`cd /etc/keybridge/secrets/default; install -D -m 600 -t .new /mnt/vpn/*; mv vpn.conf .new/; mv .new vpn`)

	y.follow("containers.md", "web.container")
	y.follow("containers.md", "pod create")
	y.follow("containers.md", "sudo docker compose")
	y.follow("containers.md", "podman.socket")
	y.do(fmt.Sprintf("systemd-run -u program keybridgectl run vpn --publish %d:8080 -- busybox httpd -f -p 8080 -h /var/www", portOfRun))
	y.ports = []int{portOfDocker, portOfUnit, portOfQuadlet, portOfPodmansCompose, portOfPod, portOfRun}
	y.plain = 2
	y.requireWorking()
	assert.Contains(y.t, y.lab.Node.Get(fmt.Sprintf("http://%s:%d/etc/passwd", hostAddress, portOfUnit)), "404 Not Found")
}

// setUpEngines finds the daemon.json of the step upgrade, which it has to keep.
func (y *year) setUpEngines() {
	y.do("docker run -d --init --name early --annotation keybridge/secret=vpn busybox sleep 1000")
	y.refused(manual(y.t, "containers.md", "keybridgectl setup\n"),
		`(?s)docker .* is keybridge-auto.* runc\n.*podman .* is keybridge-auto.*/crun\n.*FAIL .* early asks for a tunnel.*docker rm -f early`)
	assert.Contains(y.t, y.do("docker exec early true; docker rm -f early; cat /etc/docker/daemon.json"), `"old"`)
	assert.Regexp(y.t, inTunnel, y.follow("containers.md", "podman run --rm"))
	assert.Regexp(y.t, inTunnel, y.follow("containers.md", "docker run --rm"))
	y.refused("docker run --rm --annotation keybridge.secret=vpn busybox wget -O- "+lab.Inside4, "did you mean keybridge/secret")
}

// runGateway enrols with the machine's own gateway, on each engine.
func (y *year) runGateway() {
	y.do("dpkg -i /mnt/gateway.deb")
	for _, engine := range []string{"kernel", "userspace"} {
		config := lab.Encode(JSON{
			"endpoint": hostAddress + ":51820", "subnets": []string{"10.78.0.0/16"}, "engine": engine,
			"profiles": JSON{"billing": JSON{"source": []string{hostAddress}}},
		})
		y.do(`echo '` + config + `' >/etc/keybridge/gateway.json; systemctl start keybridge-gateway; umask 077
			until keybridge-gateway ticket billing >/run/billing.conf; do sleep 1; systemctl is-active keybridge-gateway; done
			systemctl reload keybridge-gateway
			keybridgectl run /run/billing.conf --gateway ` + hostAddress + `:51820 --wait 30s -- true
			systemctl stop keybridge-gateway; keybridge-gateway down`)
	}
	y.do("dpkg --purge keybridge-gateway")
}

func (y *year) askDoctor() {
	const doctor = "keybridgectl doctor"
	y.do("systemctl stop keybridge-agent; firewall-cmd --reload")
	y.refused(doctor, `keybridge-run/vpn:eth0: a datagram .* is dropped in the forwarding .* table inet "firewalld", which is firewalld's`)
	y.do("keybridgectl sync; iptables -S FORWARD | grep -e '-[io] kb' | sed s/-A/-D/ | xargs -L 1 iptables")
	y.refused(doctor, `keybridge-run/vpn:eth0: a datagram .* by the policy of the chain "FORWARD" .* which is ufw's`)
	y.do("systemctl start keybridge-agent")

	y.do(`systemd-run -u exposed -p NetworkNamespacePath=/run/netns/vpn sleep 1000
		docker run -d --init --name ignored --runtime runc --annotation keybridge/secret=vpn busybox sleep 1000
		docker run -d --init --name joined --network container:example-app-1 busybox sleep 1000; docker restart example-app-1`)
	y.refused(doctor, `(?s)vpn: process \d+ can look names up around the tunnel.*ignored asks for a tunnel.*joined has joined a container that has stopped`)
	y.do("systemctl stop exposed; docker rm -f ignored joined")
	y.requireWorking()
}

// reviveDaemons has the agent start a worker and a forwarder, and clean up after a run that is killed.
func (y *year) reviveDaemons() {
	y.do(`sed 's/"masquerade": true,/& "tunnel": {"engine": "userspace"},/; /cniVersions/d' /usr/share/keybridge/conflist/portmap.conflist >/run/own.conflist
		ufw route allow in on kb0; ufw route allow out on kb0
		systemd-run -u own keybridgectl run vpn --network /run/own.conflist --publish 8092:8080 -- busybox httpd -f -p 8080 -h /var/www`)
	y.ports = append(y.ports, 8092)
	y.requireWorking()
	y.do(`kill -KILL $(pgrep '^keybridge-(work|forw)'); firewall-cmd --reload`)
	y.requireWorking()

	y.ports = y.ports[:len(y.ports)-1]
	y.do(`systemctl kill -s KILL own; mkdir /run/systemd/system/keybridge-agent.service.d
		printf '[Service]\nExecStart=\nExecStart=keybridgectl agent --interval 5s\n' >/run/systemd/system/keybridge-agent.service.d/often.conf
		systemctl daemon-reload; systemctl restart keybridge-agent
		until journalctl -u keybridge-agent | grep 'its keybridgectl was killed'; do sleep 2; done
		rm -r /run/systemd/system/keybridge-agent.service.d; systemctl daemon-reload; systemctl restart keybridge-agent`)
	assert.NotContains(y.t, y.do("journalctl -u keybridge-agent"), "not permitted")
}

func (y *year) tellPort() {
	startMiniupnpd(y.t, y.lab, y.lab.Gateway)
	y.do(`keybridgectl up told --secret vpn --forward natpmp@` + lab.Gateway4 + ` --on-port 'curl -sS example.net >/run/told.new; mv /run/told.new /run/told'`)
	y.until(func() string {
		if output, _ := y.try("cat /run/told"); !strings.Contains(output, "seen as 10.77.") {
			return output + y.do("journalctl -n 5 -u keybridge-agent")
		}
		return ""
	})
	y.do("keybridgectl down told")
}

func (y *year) endRun() {
	y.ports = slices.DeleteFunc(y.ports, func(port int) bool { return port == portOfRun })
	y.do("systemctl stop program")
	bridges := regexp.MustCompile(`kb[0-9a-f]{10}`).FindAllString(y.do("firewall-cmd --zone trusted --list-interfaces; nft list ruleset 2>&1"), -1)
	slices.Sort(bridges)
	assert.Len(y.t, slices.Compact(bridges), 1, "only the unit's is left")
	assert.NotContains(y.t, y.do("firewall-cmd --permanent --zone trusted --list-all"), "kb")
}

func (y *year) bootBeforeTheRouter() {
	y.cutPower()
	y.router.Mute(true)
	y.boot()
	// Each way of starting a workload has failed once before the router is back.
	y.until(func() string {
		output, _ := y.try(`systemctl show -p NRestarts keybridge-netns@vpn web podman-restart; timeout 20 docker logs example-app-1 2>&1 | tail -n 1`)
		if strings.Contains(output, "NRestarts=0") || !strings.Contains(output, "resolver did not answer") {
			return output
		}
		return ""
	})
	y.refused("keybridgectl doctor", `keybridge-netns@vpn.service has failed.*resolver did not answer`)
	y.router.Mute(false)
	y.requireWorking()
}

// remove leaves Compose's plain containers running on both engines. They need no keybridge, and the others do not start without it.
func (y *year) remove() {
	y.refused("dpkg --remove keybridge", `could not be stopped without keybridge: .*example-app-1.*vpn`)
	y.do(`keybridgectl list; systemctl stop web keybridge-netns@vpn; docker stop -t 0 example-app-1; podman stop -t 0 example-app-1
		podman pod rm -a -f -t 0; dpkg --remove keybridge`)
	assert.NotContains(y.t, y.do("nft list ruleset 2>&1; ip netns; find /run/keybridge -name record.json"), "keybridge")
	for _, engine := range []string{"docker", "podman"} {
		y.do(engine + " restart -t 0 example-plain-1")
	}
	y.refused("podman start example-app-1", "keybridge is removed")
	y.refused("docker run --rm --annotation keybridge/secret=vpn busybox wget -O- "+lab.Inside4, "keybridge is removed")
	y.requireNoLeak()
}
