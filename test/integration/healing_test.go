package integration

import (
	"context"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file tests that a program needs no restart after its tunnel has healed.

// listenOnLink is how a torrent client keeps to a VPN. The listener accepts nothing, which a caller does not notice at first.
func listenOnLink(t *testing.T, h *lab.Host, port string) {
	t.Helper()
	config := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) (err error) {
		_ = conn.Control(func(fd uintptr) { err = unix.BindToDevice(int(fd), "wg0") })
		return err
	}}
	h.Must(func() error {
		listener, err := config.Listen(context.Background(), "tcp4", ":"+port)
		t.Cleanup(func() { _ = listener.Close() })
		return err
	})
}

func awaitCall(l *lab.Lab, from *lab.Host, address string) {
	l.Helper()
	l.Eventually("it takes a call at "+address, func() bool {
		return from.Do(func() error {
			conn, err := net.DialTimeout("tcp", address, time.Second)
			if err == nil {
				_ = conn.Close()
			}
			return err
		}) == nil
	})
}

// requireEnds waits on a connection as a program does that only reads.
func requireEnds(t *testing.T, conn net.Conn) {
	t.Helper()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(lab.Timeout)))
	_, err := conn.Read(make([]byte, 1))
	require.Error(t, err)
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
}

func TestTunnelKeepsItsSocketsWhenItIsMadeAnew(t *testing.T) {
	for name, tt := range map[string]struct {
		args   []string
		damage func(*lab.Lab, *lab.Workload, *lab.Client)
	}{
		"its engine dies": {damage: func(l *lab.Lab, w *lab.Workload, _ *lab.Client) { l.KillTunnel(w.Host) }},
		"it gets a new key": {damage: func(l *lab.Lab, _ *lab.Workload, c *lab.Client) {
			c.Rekey()
			l.Store("vpn", c.File())
		}},
		"its hub's namespace goes": {[]string{"KEYBRIDGE_SHARE=true"}, func(l *lab.Lab, _ *lab.Workload, _ *lab.Client) {
			l.KillTunnel(l.Hub())
			l.DropReturns()
			l.Hub().Destroy()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client := l.Secret("vpn")
			startAgent(l, "--interval", "1000h")
			w := l.Network(allowAll).Attach(append(tt.args, vpn, "KEYBRIDGE_INBOUND=6881/tcp")...)
			listenOnLink(t, w.Host, "6881")
			stream := l.Streams(w.Host)[0]
			awaitCall(l, l.Gateway.Host, client.Addr4+":6881")

			tt.damage(l, w, client)
			awaitCall(l, l.Gateway.Host, client.Addr4+":6881")
			require.NoError(t, lab.Pass(stream.Far, stream.Near, lab.Timeout), "the far side speaks first")
			assert.Zero(t, l.InClear())
		})
	}
}

func TestTunnelLeavesNoConnectionHangingAtAFailover(t *testing.T) {
	for name, tt := range map[string]struct {
		keepsAddress bool
		share        string
	}{
		"to the same address": {true, "false"}, "to another address": {false, "false"}, "of a hub": {false, "true"},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			dying, spare := l.NewGateway(), l.NewGateway()
			accounts := accountsAt(dying, spare)
			if tt.keepsAddress {
				accounts[1] = accounts[0].At(spare)
			}
			startAgent(l, "--interval", "1000h")
			w := attachTo(l, accounts, "KEYBRIDGE_FAILOVER=1s", "KEYBRIDGE_INBOUND=6881/tcp", "KEYBRIDGE_SHARE="+tt.share)
			listenOnLink(t, w.Host, "6881")
			streams := l.Streams(w.Host, w.Host)
			// A firewall before the far side drops the second without a word.
			silent := uint16(streams[1].Near.LocalAddr().(*net.TCPAddr).Port)
			l.Internet.AddRule(nftables.ChainHookInput, append(lab.FromPort(silent), &expr.Verdict{Kind: expr.VerdictDrop})...)

			dying.Stop()
			bound := make(chan error, 1)
			go func() {
				_, err := w.Ask(lab.Call{Addr: lab.Inside4, Source: streams[0].Near.LocalAddr().(*net.TCPAddr).IP.String()})
				bound <- err
			}()
			pending, err := w.Ask(lab.Call{Addr: lab.Inside4})
			require.NoError(t, err)
			assert.Equal(t, spare.Endpoint, pending.Caller)
			for _, s := range streams {
				requireEnds(t, s.Near)
			}
			if err := <-bound; err != nil {
				require.ErrorIs(t, err, syscall.ECONNABORTED, "a call that is bound to the former address")
			}
			awaitCall(l, spare.Host, accounts[1].Addr4+":6881")
			assert.Zero(t, l.InClear())
		})
	}
}

func TestTunnelKeepsTheConnectionsThatCanGoOnAfterAFailover(t *testing.T) {
	l := newLab(t)
	// These are two ways to one server.
	near := l.Gateway.NewClient()
	far := *near
	far.Endpoint = l.Relay(51000, l.Gateway, 30*time.Millisecond).Endpoint
	startAgent(l, "--interval", "1000h")
	w := attachTo(l, []*lab.Client{near, &far})
	kept, _, err := w.Dial(lab.Call{Addr: lab.Inside6})
	require.NoError(t, err)
	defer kept.Close()
	streams := l.Streams(w.Host, w.Host)
	l.Internet.AddRule(nftables.ChainHookInput,
		append(lab.FromPort(uint16(streams[1].Near.LocalAddr().(*net.TCPAddr).Port)), &expr.Verdict{Kind: expr.VerdictDrop})...)

	l.Ctl(0, "sync", "--next", w.ContainerID)
	requireEnds(t, streams[1].Near) // The control shows that all have been probed.
	require.NoError(t, lab.Pass(streams[0].Far, streams[0].Near, lab.Timeout))
	lab.RequireEcho(t, kept, 1000)
}
