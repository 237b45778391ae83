//go:build e2e || peers

package integration

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// qBittorrent binds its sockets to the link. Every server lends the same port, so no command has to tell it another.
const qBittorrentOptions = `[LegalNotice]
Accepted=true
[BitTorrent]
Session\Port=41234
Session\Interface=wg0
Session\InterfaceName=wg0
Session\DHTEnabled=false
Session\LSDEnabled=false
Session\PeXEnabled=false
[Network]
PortForwardingEnabled=false
[Preferences]
Connection\ResolvePeerCountries=false
`

func TestQBittorrentIsReachedAfterEachHealing(t *testing.T) {
	for _, share := range []string{"KEYBRIDGE_SHARE=false", "KEYBRIDGE_SHARE=true"} {
		t.Run(share, func(t *testing.T) {
			l := newLab(t)
			gateways := []*lab.Gateway{l.NewGateway(), l.NewGateway(), l.NewGateway()}
			for _, g := range gateways {
				startPortGateway(l, g, 41234)
			}
			accounts := accountsAt(gateways...)
			accounts[1] = accounts[0].At(gateways[1])
			l.StoreServers("vpn", accounts...)
			startAgent(l, "--interval", "1000h")
			w := l.Network(allowAll).Attach(vpn, share, "KEYBRIDGE_FORWARD=natpmp@"+lab.Gateway4, "KEYBRIDGE_FAILOVER=2s",
				"KEYBRIDGE_SERVERS=000,001,002", "KEYBRIDGE_ORDER=listed")
			l.WriteFile("servers/qBittorrent/config/qBittorrent.conf", qBittorrentOptions)
			w.Start(exec.Command("qbittorrent-nox", "--profile="+l.Path("servers")))
			awaitReached := func(server int) { awaitCall(l, gateways[server].Host, accounts[server].Addr4+":41234") }
			awaitReached(0)

			if strings.HasSuffix(share, "true") {
				l.KillTunnel(l.Hub())
				awaitReached(0)
				l.KillTunnel(l.Hub())
				l.DropReturns()
				l.Hub().Destroy()
			} else {
				l.KillTunnel(w.Host)
			}
			awaitReached(0)

			accounts[0].Rekey()
			l.WriteFile(archive+"000.conf", accounts[0].File())
			awaitReached(0)

			w.Trickle(lab.Inside4, lab.Port)
			for next := 1; next < len(gateways); next++ {
				gateways[next-1].Stop()
				awaitReached(next)
			}
			assert.Zero(t, l.InClear())
		})
	}
}
