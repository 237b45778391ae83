//go:build e2e && peers

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestPeersViaUnderSystemd has the host's own gateway leave through the provider, on each engine.
// It is outside CI, since it takes a machine of its own.
func TestPeersViaUnderSystemd(t *testing.T) {
	const dropIns = "/etc/systemd/system/keybridge-gateway.service.d"
	const fetch = "keybridgectl run /run/torrents.conf --gateway " + hostAddress + ":51820 --wait 60s -- curl -sS example.net"
	h := &busyHost{realHost: newRealHost(t)}
	start := func(engine string) {
		config := lab.Encode(JSON{
			"endpoint": hostAddress + ":51820", "subnets": []string{"10.78.0.0/16"}, "engine": engine,
			"profiles": JSON{"torrents": JSON{"via": "vpn"}},
		})
		h.do("echo '" + config + "' >/etc/keybridge/gateway.json; systemctl daemon-reload; systemctl start keybridge-gateway")
	}
	awaitOutput := func(script, words string) {
		h.until(func() string {
			if output, _ := h.try(script); !strings.Contains(output, words) {
				return output + "\n" + h.do("journalctl -n 5 -u keybridge-gateway")
			}
			return ""
		})
	}

	h.step("boot", func() {
		h.sharePackage("keybridge.deb", packaged(t, "keybridge_*_amd64.deb"))
		h.sharePackage("gateway.deb", packaged(t, "keybridge-gateway_*_amd64.deb"))
		h.account = h.shareAccount("provider.conf")
		h.boot()
		h.do("dpkg -i /mnt/keybridge.deb /mnt/gateway.deb; install -D -m 600 /mnt/provider.conf /etc/keybridge/gateway-secrets/vpn.conf")
		// Docker's forward chain drops by default, so the manual and the gateway's log ask for these rules.
		h.do("systemctl start docker; iptables -I FORWARD -i kbgw0 -j ACCEPT; iptables -I FORWARD -o kbgw0 -j ACCEPT")
	})
	h.step("without via.conf, the log asks for it", func() {
		start("kernel")
		awaitOutput("journalctl -u keybridge-gateway", "install via.conf")
		h.do("umask 077; keybridge-gateway ticket torrents >/run/torrents.conf; systemctl stop keybridge-gateway")
		h.do("install -D -m 644 -t " + dropIns + " /usr/share/keybridge-gateway/via.conf")
	})
	for _, engine := range []string{"kernel", "userspace"} {
		h.step(engine, func() {
			start(engine)
			awaitOutput(fetch, "seen as "+h.account.Addr4)
			h.do("systemctl restart keybridge-gateway")
			awaitOutput(fetch, "seen as "+h.account.Addr4)
			h.do("systemctl stop keybridge-gateway; keybridge-gateway down")
			assert.NotContains(t, h.do("nft list tables; findmnt -t nsfs || true; ps -e -o comm"), "keybridge-")
			h.requireNoLeak()
		})
	}
}
