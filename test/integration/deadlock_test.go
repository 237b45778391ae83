package integration

import (
	"net"
	"net/netip"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// wireguard-go holds locks while it checks a handshake's response. With a wrong preshared key it checks every copy of one,
// so the relay keeps it there for most of the time in which the requests arrive.
func TestWorkerAnswersWhileItChecksHandshakes(t *testing.T) {
	type tunnel struct {
		worker.Worker
		key, otherKey, peer wgtypes.Key
	}
	requests := map[string]func(*tunnel) error{
		"end the sessions": func(w *tunnel) error { return w.EndSessions(w.key) },
		"change the port":  func(w *tunnel) error { return w.ChangePort() },
		"set another key": func(w *tunnel) error {
			w.key, w.otherKey = w.otherKey, w.key
			return w.Configure(wgtypes.Config{PrivateKey: &w.key})
		},
		"remove the peer": func(w *tunnel) error {
			return w.Configure(wgtypes.Config{Peers: []wgtypes.PeerConfig{{PublicKey: w.peer, Remove: true}}})
		},
	}
	for name, request := range requests {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			relay := l.Relay(6000, l.Gateway, 0)
			client := l.Secret("vpn", func(c *lab.Client) { c.Endpoint = relay.Endpoint })
			workload := l.Network().Attach(vpn)
			w := &tunnel{Worker: worker.In(filepath.Dir(recordPath(l, workload))), key: client.Key, otherKey: l.Gateway.NewClient().Key}
			device, err := w.Device()
			require.NoError(t, err)
			w.peer = device.Peers[0].PublicKey
			// Turning keepalives on begins a handshake, unless one is under way.
			call := func(preshared wgtypes.Key) {
				for _, keepalive := range []time.Duration{0, time.Hour} {
					require.NoError(t, w.Configure(wgtypes.Config{Peers: []wgtypes.PeerConfig{{
						PublicKey: w.peer, PresharedKey: &preshared, PersistentKeepaliveInterval: &keepalive,
						Endpoint: net.UDPAddrFromAddrPort(netip.MustParseAddrPort(relay.Endpoint)),
					}}}))
				}
			}

			relay.Copies.Store(120)
			require.NoError(t, w.EndSessions(w.key))
			for range 24 {
				call(wgtypes.Key{1})
				time.Sleep(25 * time.Millisecond) // The gateway ignores a handshake that follows another within 20 ms.
				require.NoError(t, request(w))
			}

			relay.Copies.Store(0)
			since := time.Now()
			l.Eventually("the worker shakes hands", func() bool {
				device, err := w.Device()
				require.NoError(t, err)
				if len(device.Peers) == 1 && device.Peers[0].LastHandshakeTime.After(since) {
					return true
				}
				require.NoError(t, w.EndSessions(w.key))
				call(client.Preshared)
				time.Sleep(50 * time.Millisecond)
				return false
			})
		})
	}
}
