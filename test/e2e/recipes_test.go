//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// lendPortsAtDNS has a server's miniupnpd answer at the address of the tunnel's DNS server too, as a provider's does.
func lendPortsAtDNS(t *testing.T, g *lab.Gateway) {
	run(t, g.Host, "nft", fmt.Sprintf(`table ip pmp { chain in { type nat hook prerouting priority -150; udp dport 5351 dnat to %s; }; }`, lab.Gateway4))
}

func (d *desktop) startPorts() {
	for _, g := range []*lab.Gateway{d.first, d.second} {
		lendPortsAtDNS(d.t, g)
		startMiniupnpd(d.t, d.Lab, g)
	}
}

// learnsItsPorts requires that a client listens on the forwarded port of the first server, and then on that of the second.
func (d *desktop) learnsItsPorts(name string) {
	var ports []string
	for _, g := range []*lab.Gateway{d.first, d.second} {
		var port []string
		d.Eventually("the client takes a call from the internet", func() bool {
			time.Sleep(500 * time.Millisecond)
			shown, _ := d.try("keybridgectl exec " + name + " -- curl -sm 1 example.net || true; keybridgectl show " + name)
			port = regexp.MustCompile(`forwarded port +(\d+)`).FindStringSubmatch(shown)
			return port != nil && d.Internet.Do(func() error { return connect(g.Endpoint + ":" + port[1]) }) == nil
		})
		ports = append(ports, port[1])
		g.Stop()
	}
	assert.NotEqual(d.t, ports[0], ports[1])
	assert.Zero(d.t, d.InClear())
}

func connect(address string) error {
	conn, err := net.DialTimeout("tcp", address, time.Second)
	if err != nil {
		return err
	}
	return conn.Close()
}

// configure writes a file of the user's.
func (d *desktop) configure(path, text string) {
	cmd := d.shell(`mkdir -p "$(dirname "$FILE")"; cat >"$FILE"`)
	cmd.Env = append(cmd.Env, "FILE="+path)
	cmd.Stdin = strings.NewReader(text)
	require.NoError(d.t, d.Node.Do(cmd.Run))
}

func newTorrentDesktop(t *testing.T) *desktop {
	t.Helper()
	d := newDesktop(t)
	d.startPorts()
	assert.Contains(t, d.do(manual(t, "providers.md", "unzip")), "servers: 2")
	assert.Contains(t, d.do(manual(t, "providers.md", "--order fastest")), "seen as")
	return d
}

func TestRecipeForTransmission(t *testing.T) {
	d := newTorrentDesktop(t)
	d.configure(".config/transmission-daemon/settings.json", lab.Encode(JSON{
		"dht-enabled": false, "pex-enabled": false, "lpd-enabled": false, "rpc-username": "me", "rpc-password": "mine",
	}))
	d.configure(".netrc", "machine localhost login me password mine\n")
	name, stop := d.start(manual(t, "recipes.md", "transmission-daemon"))
	d.Eventually("its control port is published", func() bool {
		return strings.Contains(d.Node.Get("http://me:mine@127.0.0.1:9091/transmission/rpc"), "409: Conflict")
	})
	assert.Contains(t, d.Node.Get("http://127.0.0.1:9091/transmission/rpc"), "401: Unauthorized", "another user of the machine")
	d.learnsItsPorts(name)
	d.do("pkill transmission")
	stop(0) // It ends by itself.
	d.requireNothingLeft()
}

// configureQBittorrent sets the options that the recipe asks for, and keeps it from looking for peers.
func (d *desktop) configureQBittorrent() {
	d.configure(".config/qBittorrent/qBittorrent.conf", `[LegalNotice]
Accepted=true
[BitTorrent]
Session\DHTEnabled=false
Session\LSDEnabled=false
Session\PeXEnabled=false
[Network]
PortForwardingEnabled=false
[Preferences]
Connection\ResolvePeerCountries=false
WebUI\AuthSubnetWhitelistEnabled=true
WebUI\AuthSubnetWhitelist=127.0.0.2/32
`)
}

func TestRecipeForQBittorrent(t *testing.T) {
	d := newTorrentDesktop(t)
	d.configureQBittorrent()
	name, stop := d.start(manual(t, "recipes.md", "qbittorrent-nox"))
	d.Eventually("its page is published", func() bool { return strings.Contains(d.Node.Get("http://127.0.0.1:8080"), "qBittorrent") })
	for _, source := range []string{"127.0.0.1", "127.0.0.2"} {
		reply := run(t, d.Node, "curl", "-sS", "--interface", source, "http://127.0.0.1:8080/api/v2/app/preferences")
		assert.Equal(t, "Forbidden", reply, "another user of the machine, from %s", source)
	}
	d.learnsItsPorts(name)
	stop(syscall.SIGTERM)
	d.requireNothingLeft()
}

func TestRecipeForABrowser(t *testing.T) {
	d := newDesktop(t)
	d.configure(".local/bin/chromium", `#!/bin/sh
exec /usr/bin/chromium --headless --dump-dom --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking \
	--disable-component-update --disable-sync "$@"`)
	require.NoError(t, os.Chmod(d.home+"/.local/bin/chromium", 0o755))
	assert.Contains(t, d.do(manual(t, "recipes.md", "--user-data-dir")), "seen as "+d.first.Endpoint)
	assert.Contains(t, d.provider.Log(), "example.net")
	d.requireNothingLeft()
}
