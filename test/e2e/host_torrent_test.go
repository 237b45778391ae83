//go:build e2e && peers

package e2e

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestPeersTorrentStack runs the shipped stack as the manual says. The host has no registry, so the images are made here:
// one with Debian's Transmission, and two in which an httpd stands in for the other services.
func TestPeersTorrentStack(t *testing.T) {
	h := &busyHost{realHost: newRealHost(t)}
	l := h.lab
	h.shareTransmission()
	for name, port := range map[string]string{"prowlarr": "9696", "sonarr": "8989"} {
		config := JSON{"Env": []string{"PATH=/bin"}, "Cmd": []string{"httpd", "-f", "-p", port, "-h", "/var/www"}}
		h.share("images/"+name, packImage(l, busyboxRoot(l), "linuxserver/"+name+":latest", config))
	}
	stranger := l.Gateway.NewClient()
	stranger.Extra = "DNS = " + providerDNS
	h.share("stranger.conf", l.WriteFile("servers/stranger.conf", stranger.File()))
	stranger.Rekey()
	lendPortsAtDNS(t, l.Gateway)
	miniupnpd := startMiniupnpd(t, l, l.Gateway)

	h.step("boot", h.prepare)
	h.step("a key that the server does not know", func() {
		h.do(`dpkg -i /mnt/keybridge.deb; keybridgectl setup; for image in /mnt/images/*; do docker load -i $image; done
			install -D -m 600 /mnt/stranger.conf /etc/keybridge/secrets/default/vpn.conf`)
		h.refused(manual(t, "gluetun.md", "torrent.yaml"), "did not answer within 10s")
	})
	var port string
	h.step("the stack", func() {
		h.follow("guide-containers.md", "install -D")
		h.follow("gluetun.md", "torrent.yaml")
		port = h.awaitTorrentPort("")
		for _, service := range []string{"transmission", "prowlarr", "sonarr"} {
			assert.Equal(t, "seen as "+h.account.Addr4, h.do("docker exec media-"+service+"-1 wget -qO- http://example.net"))
		}
		h.refused("docker exec media-sonarr-1 wget -O- http://transmission:9091", "401 Unauthorized")
		assert.Contains(t, l.Node.Get("http://admin:choose-one@"+hostAddress+":9091/transmission/rpc"), "409: Conflict")
	})
	h.step("the provider lends another port", func() {
		require.NoError(t, miniupnpd.Process.Kill())
		_ = miniupnpd.Wait()
		run(t, l.Gateway.Host, "nft", "delete table inet ports")
		startMiniupnpd(t, l, l.Gateway, "deny "+port+" 0.0.0.0/0 0-65535")
		h.awaitTorrentPort(port)
		h.requireNoLeak()
	})
}

// shareTransmission makes an image that takes the variables of linuxserver's, and that looks for no peers.
func (h *busyHost) shareTransmission() {
	root := busyboxRoot(h.lab)
	run(h.t, h.lab.Node, "sh", "-ec", `cp "$1" "$2" "$0/bin/"; cp -L --parents $(ldd "$1" "$2" | grep -o '/[^ ]*\.so[^ ]*' | sort -u) "$0"`,
		root, command(h.t, "transmission-daemon").Path, command(h.t, "transmission-remote").Path)
	const start = `exec transmission-daemon --foreground --config-dir /config --no-dht --no-lpd --no-portmap --allowed '*' ` +
		`--auth --username "$USER" --password "$PASS"`
	config := JSON{"Env": []string{"PATH=/bin"}, "Cmd": []string{"sh", "-c", start}}
	h.share("images/transmission", packImage(h.lab, root, "linuxserver/transmission:latest", config))
}

// awaitTorrentPort waits until the client takes a call from the internet on a forwarded port other than the last.
func (h *busyHost) awaitTorrentPort(last string) (port string) {
	h.until(func() string {
		shown, _ := h.try("keybridgectl show media-transmission-1")
		match := regexp.MustCompile(`forwarded port +(\d+)`).FindStringSubmatch(shown)
		if match == nil || match[1] == last {
			return shown
		}
		port = match[1]
		if err := h.lab.Internet.Do(func() error { return connect(lab.Endpoint4 + ":" + port) }); err != nil {
			return fmt.Sprint(err, "\n", strings.TrimSpace(h.do("docker logs media-transmission-1 2>&1")))
		}
		return ""
	})
	return port
}
