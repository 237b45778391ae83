//go:build e2e

package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// A session is an ordinary user's on the real host, who uses no sudo. The secret vpn has one key for four servers.
type session struct {
	*realHost
	gateways []*lab.Gateway
	checks   int
}

// A tunnelled is a workload of that user's. It runs an httpd, whose port is forwarded and published.
type tunnelled struct {
	name string
	port int
	// inside runs a command there.
	inside string
}

func TestRealHostWithoutRoot(t *testing.T) {
	s := &session{realHost: newRealHost(t)}
	s.step("boot", s.prepare)
	for _, engine := range []string{"userspace", "kernel"} {
		s.step(engine, func() { s.useEngine(engine) })
		s.do("rm -f /etc/modprobe.d/no-wireguard.conf")
	}
	s.step("the example unit's masks", s.restartResolvers)
}

// restartResolvers is root's, and is here because this machine has the time. A unit that makes and removes the folders of nscd and Avahi stands in for both.
func (s *session) restartResolvers() {
	const sockets = "/run/nscd/socket /run/avahi-daemon/socket"
	s.do(`install -D -m 600 /mnt/provider.conf /etc/keybridge/secrets/default/vpn.conf
		install -m 644 /usr/local/share/keybridge/examples/behind-vpn.service /etc/systemd/system/
		systemd-run -u resolvers -p 'RuntimeDirectory=nscd avahi-daemon' -p 'ExecStartPre=touch ` + sockets + `' sleep 1000
		systemctl start behind-vpn`)
	const inside = `nsenter -t "$(systemctl show -P MainPID behind-vpn)" -n -m -r -w `
	// systemctl returns before the service's process has entered its namespaces. Until then, nsenter would stay on the node.
	s.do(`until grep -qa httpd "/proc/$(systemctl show -P MainPID behind-vpn)/cmdline"; do sleep 1; done`)
	s.until(func() string {
		if output, _ := s.try(inside + "curl -sS example.net"); !regexp.MustCompile(inTunnel).MatchString(output) {
			return "the service has no tunnel: " + output
		}
		return ""
	})
	s.do("systemctl restart resolvers systemd-resolved; ls " + sockets)
	assert.Empty(s.t, s.do(inside+"sh -c 'ls -d "+sockets+" /run/dbus/* /run/systemd/resolve/io.* 2>/dev/null || true'"))
	assert.Regexp(s.t, inTunnel, s.do(inside+"curl -sS example.net"))
	assert.NotRegexp(s.t, `example\.net`, s.router.Log())
}

func (s *session) prepare() {
	s.share("keybridge-1-linux-amd64.tar.gz", packaged(s.t, "keybridge-*-linux-amd64.tar.gz"))
	s.share("busybox.tar", packImage(s.lab, busyboxRoot(s.lab), "docker.io/library/busybox:latest", JSON{"Env": []string{"PATH=/bin"}}))
	s.account = s.shareAccount("provider.conf")
	account := s.lab.Gateway.NewClient()
	account.Extra = "DNS = " + providerDNS
	for i := range 4 {
		g := s.lab.NewGateway()
		g.Configure("lo", providerDNS+"/32")
		g.NameServer(providerDNS, 53).Know("example.net", lab.Inside4)
		startMiniupnpd(s.t, s.lab, g)
		s.share(fmt.Sprintf("servers/%d.conf", i), s.lab.WriteFile("servers/account.conf", account.At(g).File()))
		s.gateways = append(s.gateways, g)
	}
	s.router.Know("lan", routerAddress)
	s.bootOptions = "systemd.mask=docker.socket systemd.mask=docker.service systemd.mask=containerd.service"
	s.boot()
	s.do("ln -s /mnt/*.tar.gz ~tester/")
	s.follow("installation.md", "tar -xzf") // The other host has the package.
	s.do(`rm /etc/sudoers.d/operator; loginctl enable-linger tester; mkdir /var/www
		echo 'install wireguard /bin/false' >/etc/modprobe.d/no-wireguard.conf; install -m 600 -o tester /mnt/provider.conf ~tester/`)
	assert.Contains(s.t, s.as("podman load -i /mnt/busybox.tar; install -D -m 600 -t servers /mnt/servers/*; curl -sS "+lab.Inside4), "seen as "+lab.Node4)
	assert.Positive(s.t, s.lab.InClear(), "the control")
	s.as(manual(s.t, "rootless.md", "install -D") + "cp -r servers ~/.config/keybridge/secrets/default/")
}

func asUser(script string) string {
	return "runuser -l tester -c \"$(cat <<'END'\nset -e\n" + script + "\nEND\n)\""
}

func (s *session) as(script string) string {
	s.t.Helper()
	return s.do(asUser(script))
}

func (s *session) useEngine(engine string) {
	assert.Regexp(s.t, inTunnel, s.as(manual(s.t, "rootless.md", "keybridgectl run provider.conf")))
	assert.Regexp(s.t, inTunnel, s.as(manual(s.t, "rootless.md", "podman run")))
	if engine == "kernel" {
		s.refused(asUser("podman run --rm --annotation keybridge/secret=vpn busybox wget -O- "+lab.Inside4), "annotation-needs-the-runtime")
	}

	flags, annotations := "", ""
	for _, setting := range []string{"zones=lan@" + routerAddress, "forward=natpmp:8080@" + lab.Gateway4} {
		flags += " --" + setting
		annotations += " --annotation keybridge/" + setting
	}
	const httpd = " busybox httpd -f -p 8080 -h /var/www"
	s.as("systemd-run --user --collect -u program keybridgectl run servers --publish 8081:8080" + flags + " --" + httpd + "\n" +
		"podman run -d --init --name web -p 8082:8080 --runtime keybridge-runc --annotation keybridge/secret=servers" + annotations + httpd)
	listed := s.awaitAsUser("keybridgectl list", `(?s)run-\w+ .* ok +`+engine+`.* web .* ok +`+engine)
	name := regexp.MustCompile(`run-\w+`).FindString(listed)
	workloads := []tunnelled{{name, 8081, "keybridgectl exec " + name + " -- busybox "}, {"web", 8082, "podman exec web busybox "}}

	var inUse []*lab.Gateway
	for _, w := range workloads {
		inUse = append(inUse, s.requireWorking(w, nil))
		s.requireConfined(w)
	}
	assert.Contains(s.t, s.as("keybridgectl exec web -- curl -sS example.net"), inUse[1].Endpoint)
	require.NotSame(s.t, inUse[0], inUse[1], "both have the one key on one server")
	for _, g := range inUse {
		g.Stop()
	}
	for _, w := range workloads {
		s.requireWorking(w, inUse)
	}
	for _, g := range inUse {
		g.Start()
	}

	s.as("systemctl --user stop program; podman rm -f -t 0 web")
	assert.Empty(s.t, s.do("find /run/user/*/keybridge -name '*.json'; pgrep -l '^(keybridge-|pasta)' || true"))
	assert.Zero(s.t, s.lab.InClear())
	assert.NotRegexp(s.t, `example\.net`, s.router.Log())
}

func (s *session) awaitAsUser(script, pattern string) (output string) {
	s.t.Helper()
	s.until(func() string {
		output, _ = s.try(asUser(script))
		if regexp.MustCompile(pattern).MatchString(output) {
			return ""
		}
		return script + ": " + output
	})
	return output
}

// requireWorking returns the server that carries a workload's traffic, which is none of those that are dead.
func (s *session) requireWorking(w tunnelled, dead []*lab.Gateway) *lab.Gateway {
	s.t.Helper()
	s.checks++
	printer := fmt.Sprintf("printer-%d.lan", s.checks)
	said := s.awaitAsUser(fmt.Sprintf("%ssh -c 'busybox timeout 20 busybox wget -qO- example.net; busybox nslookup -type=a %s'", w.inside, printer),
		`(?s)seen as 198\.18\..*Address: `+routerAddress+`(\s|$)`)
	assert.Contains(s.t, s.router.Log(), printer)
	i := slices.IndexFunc(s.gateways, func(g *lab.Gateway) bool { return strings.Contains(said, "seen as "+g.Endpoint) })
	g := s.gateways[i]
	require.NotContains(s.t, dead, g)
	assert.Contains(s.t, s.lab.Node.Get(fmt.Sprintf("http://%s:%d/absent", hostAddress, w.port)), "404 Not Found", "the published port")
	s.until(func() string {
		shown, _ := s.try(asUser("keybridgectl show " + w.name))
		port := regexp.MustCompile(`forwarded port +(\d+)`).FindStringSubmatch(shown)
		if port == nil || !strings.Contains(s.lab.Internet.Get("http://"+g.Endpoint+":"+port[1]+"/absent"), "404 Not Found") {
			return "the forwarded port does not answer:\n" + shown
		}
		return ""
	})
	return g
}

// requireConfined tries the ways around the tunnel that a workload has. The far side counts what arrives.
func (s *session) requireConfined(w tunnelled) {
	s.t.Helper()
	s.refused(asUser(w.inside+"ip link del wg0"), "Operation not permitted")
	underlay := strings.Fields(s.as(w.inside + "ip -o -4 address | grep -v -e wg0 -e ' lo '"))
	link := underlay[1]
	address, _, _ := strings.Cut(underlay[3], "/")
	s.refused(asUser(fmt.Sprintf(`keybridgectl exec %s -- sh -c "curl -m 3 --interface %s %s || curl -m 3 --interface %s %[3]s"`, w.name, link, lab.Inside4, address)),
		`(?s)curl: \((7|28)\).*curl: \((7|28)\)`)
	assert.Zero(s.t, s.lab.InClear())
}
