//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestRotationTogetherWithTheGateway takes the steps of docs/operations.md under an open connection.
func TestRotationTogetherWithTheGateway(t *testing.T) {
	l := lab.New(t)
	client := l.Secret("vpn")
	conn, _, err := l.Network().Attach(vpn).Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer conn.Close()
	gateway := func(script string) string {
		script = "cd " + l.Path("servers") + " && " + strings.ReplaceAll(script, "wg0", l.Gateway.Device)
		return strings.TrimSpace(run(t, l.Gateway.Host, "sh", "-c", script))
	}
	l.WriteFile("servers/preshared.key", client.Preshared.String())

	old, fresh := client.Key.PublicKey().String(), gateway("umask 077; wg genkey | tee new.key | wg pubkey")
	gateway("wg set wg0 peer " + fresh + " preshared-key preshared.key")
	lab.RequireEcho(t, conn, 1000)
	l.Store("vpn", strings.Replace(client.File(), client.Key.String(), gateway("cat new.key"), 1))
	assert.Contains(t, l.Ctl(0, "sync"), "private key")
	l.Eventually("the tunnel shakes hands under the new key", func() bool {
		return !strings.Contains(gateway("wg show wg0 latest-handshakes"), fresh+"\t0")
	})
	gateway("wg set wg0 peer " + fresh + " allowed-ips " + client.Addr4 + "/32 peer " + old + " remove")
	lab.RequireEcho(t, conn, 1000)
	assert.Equal(t, fresh, gateway("wg show wg0 peers"))
	assert.Zero(t, l.InClear())
}
