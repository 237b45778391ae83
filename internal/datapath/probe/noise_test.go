package probe

import (
	"fmt"
	"net"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun/tuntest"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// exchange sends an initiation to wireguard-go on loopback, which has that preshared key, and returns its reply.
func exchange(t *testing.T, serversPreshared, ownPreshared wgtypes.Key) (*initiation, []byte) {
	serverKey, ownKey := wgtypes.Key{1: 1}, wgtypes.Key{1: 2}
	server := device.NewDevice(tuntest.NewChannelTUN().TUN(), conn.NewStdNetBind(), device.NewLogger(device.LogLevelSilent, ""))
	defer server.Close()
	ownPublic := ownKey.PublicKey()
	require.NoError(t, server.IpcSet(fmt.Sprintf("private_key=%x\npublic_key=%x\npreshared_key=%x\n", serverKey[:], ownPublic[:], serversPreshared[:])))
	require.NoError(t, server.Up())
	settings, err := server.IpcGet()
	require.NoError(t, err)
	socket, err := net.Dial("udp", "127.0.0.1:"+regexp.MustCompile(`listen_port=(\d+)`).FindStringSubmatch(settings)[1])
	require.NoError(t, err)
	defer socket.Close()

	sent, message, err := initiate(Keys{Private: ownKey, Peer: serverKey.PublicKey(), Preshared: ownPreshared}, nil)
	require.NoError(t, err)
	_, err = socket.Write(message)
	require.NoError(t, err)
	require.NoError(t, socket.SetReadDeadline(time.Now().Add(30*time.Second)))
	reply := make([]byte, 128)
	n, err := socket.Read(reply)
	require.NoError(t, err)
	return sent, reply[:n]
}

func TestOnlyTheServersOwnReplyIsAnAnswer(t *testing.T) {
	for _, preshared := range []wgtypes.Key{{}, {1: 3}} {
		sent, reply := exchange(t, preshared, preshared)
		for _, offset := range []int{0, 8, 12, 44, 59} {
			damaged := slices.Clone(reply)
			damaged[offset]++
			assert.False(t, sent.isAnsweredBy(damaged), "byte %d", offset)
		}
		assert.False(t, sent.isAnsweredBy(reply[:60]))
		assert.True(t, sent.isAnsweredBy(reply), "damaged replies do not spoil the handshake")
	}
	sent, reply := exchange(t, wgtypes.Key{1: 3}, wgtypes.Key{})
	assert.False(t, sent.isAnsweredBy(reply), "the preshared keys differ")
}
