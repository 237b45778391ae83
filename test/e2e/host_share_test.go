//go:build e2e && peers

package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestHostSharesOneKey runs the manual's five services on Docker and on podman, all on one provider's file.
// It is outside CI, since it waits for minutes.
func TestHostSharesOneKey(t *testing.T) {
	h := &busyHost{realHost: newRealHost(t)}
	h.step("boot", h.prepare)
	h.step("ten services", func() {
		h.do("dpkg -i /mnt/keybridge.deb")
		h.followHosts()
		h.follow("guide-containers.md", "install -D")
		h.follow("guide-containers.md", "keybridgectl setup")
		h.follow("containers.md", "one-key.yaml")
		h.do(`install -m 644 /usr/share/keybridge/examples/admit-podman.service /etc/systemd/system/; systemctl enable --now admit-podman podman.socket
			PORTS=819 DOCKER_HOST=unix:///run/podman/podman.sock docker compose -p shared -f /usr/share/keybridge/examples/one-key.yaml up -d`)
		h.requireOnePeer()
	})
	h.step("the first of each restarts", func() {
		h.do(`systemd-run -u pings keybridgectl exec "$(docker inspect -f '{{.Id}}' shared-two-1)" -- busybox sh -c \
			'until [ -e /run/stop ]; do busybox wget -q -T 60 -O /dev/null http://` + lab.Inside4 + ` || touch /run/lost; sleep 0.5; done'
			docker restart -t 0 shared-one-1; podman restart -t 0 shared-one-1; systemctl is-active pings; touch /run/stop; [ ! -e /run/lost ]`)
		h.requireOnePeer()
	})
	h.step("a reboot while the router is down for three minutes", func() {
		h.router.Mute(true)
		restore := h.lab.Node.DropForwarded()
		h.reboot()
		time.Sleep(3 * time.Minute)
		restore()
		h.router.Mute(false)
		h.requireOnePeer()
	})
}

// requireOnePeer waits until all ten services have their tunnel, their names and their own port.
func (h *busyHost) requireOnePeer() {
	h.t.Helper()
	h.until(func() string {
		h.checks++
		output, _ := h.try(fmt.Sprintf("bash /mnt/check.sh check-%d.example.net", h.checks))
		callers := regexp.MustCompile(inTunnel).FindAllString(output, -1)
		if len(callers) != 10 {
			return output
		}
		assert.Len(h.t, slices.Compact(callers), 1)
		for _, port := range []int{8181, 8182, 8183, 8184, 8185, 8191, 8192, 8193, 8194, 8195} {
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
