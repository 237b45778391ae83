package integration

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file tests that a change is made whole or not at all, whatever runs beside it.

const (
	otherSecret = "KEYBRIDGE_SECRET=other"
	bypassAll   = "KEYBRIDGE_BYPASS=203.0.113.0/24"
)

// storeDead stores a secret whose server does not run.
func storeDead(l *lab.Lab, name string) {
	dead := l.NewGateway()
	dead.Stop()
	client := dead.NewClient()
	client.Extra = "MTU = 1300"
	l.Store(name, client.File())
}

func TestTunnelIsAsBeforeAfterAFailedAdd(t *testing.T) {
	for name, tt := range map[string]struct {
		args []string
		says string
	}{
		"its server is dead":                {[]string{otherSecret, bypassAll, "KEYBRIDGE_INBOUND=all", "KEYBRIDGE_WAIT=1s"}, "did not answer"},
		"its probe fails":                   {[]string{vpn, "KEYBRIDGE_PROBE=" + lab.Gateway4 + ":1", bypassAll, "KEYBRIDGE_WAIT=3s"}, "did not answer"},
		"the delegate refuses its address":  {[]string{otherSecret, bypassAll, "IP=192.0.2.77"}, "192.0.2.77"},
		"its server is dead, with a new IP": {[]string{otherSecret, bypassAll, "IP=10.88.0.77", "KEYBRIDGE_WAIT=1s"}, "did not answer"},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client, network := l.Secret("vpn", withDNS), l.Network(allowAll)
			storeDead(l, "other")
			w := network.Attach(vpn)
			conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
			require.NoError(t, err)
			defer conn.Close()
			defer w.Flood(lab.Outside4, underlay4)()
			before, leases := takeSnapshot(l, w), l.Leases()

			w.SetArgs(tt.args...)
			_, err = network.Add(w)
			require.ErrorContains(t, err, tt.says)
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
			require.Zero(t, l.InClear())
			assert.Equal(t, before, takeSnapshot(l, w))
			assert.Equal(t, leases, l.Leases())
			lab.RequireEcho(t, conn, 1000)
			require.NoError(t, network.Check(w))
			assert.Contains(t, l.Ctl(0, "sync"), "nothing")

			require.NoError(t, os.Remove(l.Store("vpn", "")))
			assert.Contains(t, l.Ctl(1, "sync"), "cut the tunnel", "its secret is still the first")
			require.NoError(t, network.Del(w))
			l.RequireClean(w)
		})
	}
}

func TestTunnelOfATicketIsAsBeforeAfterAFailedAdd(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	l.Store("vpn", g.Ticket("billing"))
	network := l.Network(allowAll, lab.Listed(g))
	w := network.Attach(vpn)
	before := takeSnapshot(l, w)
	// A ticket of the same profile takes the lease's key over, and one of another gets a lease of its own.
	for _, profile := range []string{"billing", "open"} {
		l.Store("other", g.Ticket(profile))
		w.SetArgs(otherSecret, "KEYBRIDGE_PROBE="+lab.Inside4+":1", "KEYBRIDGE_WAIT=2s")
		_, err := network.Add(w)
		lab.RequireCode(t, err, 11, "did not answer")
		assert.Equal(t, g.Source4, w.SeenAs(lab.Inside4), profile)
		assert.Equal(t, before, takeSnapshot(l, w), profile)
	}
}

func TestTunnelIsNotLeftBehindByAFailedAdd(t *testing.T) {
	l := newLab(t)
	storeDead(l, "vpn")
	network := l.Network()
	w := network.Attach()
	before := takeSnapshot(l, w)
	w.SetArgs(vpn, "KEYBRIDGE_WAIT=1s")
	_, err := network.Add(w)
	lab.RequireCode(t, err, 11, "did not answer")
	assert.Equal(t, lab.Node4, w.SeenAs(lab.Inside4))
	assert.Equal(t, before, takeSnapshot(l, w))
	assert.Empty(t, l.Workers())
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestTunnelGoesBackAfterAnAddThatWasKilled(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network(allowAll)
	storeDead(l, "other")
	w := network.Attach(vpn)
	defer w.Flood(lab.Outside4, underlay4)()
	before := takeSnapshot(l, w)

	w.SetArgs(otherSecret, bypassAll, "KEYBRIDGE_WAIT=30s")
	add := network.Command("ADD", w)
	kill := l.Node.Start(add)
	l.Eventually("the other key runs", func() bool {
		d, err := engineOf(l, w).Device()
		return err == nil && d.PublicKey.String() != before.PublicKey
	})
	kill()
	require.NoError(t, network.Check(w))
	restore := takeStoreDown(l)
	l.Ctl(1, "sync")
	restore()
	l.Ctl(0, "sync")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	require.Zero(t, l.InClear())
	assert.Equal(t, before, takeSnapshot(l, w))
}

func TestTunnelStaysProtectedAfterAFailedAddWithoutItsRecord(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	dead := l.NewGateway()
	dead.Stop()
	l.StoreServers("other", accountsAt(dead, dead)...)
	network := l.Network(allowAll)
	w := network.Attach(vpn)
	defer w.Flood(lab.Outside4, underlay4)()
	require.NoError(t, os.Remove(recordPath(l, w)))

	// The second has an address that the interface is about to get, so it fails late.
	l.Store("collides", strings.Replace(l.Gateway.NewClient().File(), "Address = ", "Address = 10.88.0.77/32, ", 1))
	for says, args := range map[string][]string{
		"did not answer": {otherSecret, bypassAll, "KEYBRIDGE_WAIT=1s"},
		"another subnet": {"KEYBRIDGE_SECRET=collides", bypassAll, "IP=10.88.0.77"},
	} {
		w.SetArgs(args...)
		_, err := network.Add(w)
		require.ErrorContains(t, err, says)
		l.RequireUnreached(w.Host, lab.Call{Addr: lab.Outside4})
	}
	assert.NotContains(t, l.Printed(), "goroutine ")
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestTunnelOfAnAddBesideADel(t *testing.T) {
	l := newLab(t)
	client, network, w := l.Secret("vpn"), l.Network(), l.Workload(vpn)
	l.Script("bridge", fmt.Sprintf(`[ "$CNI_COMMAND" != DEL ] || { touch %[1]s/paused; until [ -e %[1]s/go ]; do sleep 0.02; done; }
exec `+realBridge, l.Dir))
	deleted, added := make(chan error, 1), make(chan error, 1)
	go func() { deleted <- network.Del(w) }()
	l.Eventually("the DEL has found nothing", func() bool { _, err := os.Stat(l.Path("paused")); return err == nil })
	go func() { _, err := network.Add(w); added <- err }()
	select {
	case err := <-added:
		added <- err
	case <-time.After(2 * time.Second): // An ADD that did not wait would be done.
	}
	l.WriteFile("go", "")
	require.NoError(t, <-deleted)
	require.NoError(t, <-added)

	require.NoError(t, network.Check(w))
	assert.Len(t, l.Leases(), 2)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
}

// pauseAtStore starts a sync, and stops its process once it has looked into the store's folder.
func pauseAtStore(l *lab.Lab, cmd *exec.Cmd) {
	events, err := unix.InotifyInit1(unix.IN_CLOEXEC)
	require.NoError(l, err)
	defer unix.Close(events)
	_, err = unix.InotifyAddWatch(events, l.Path("secrets", "default"), unix.IN_ACCESS)
	require.NoError(l, err)
	l.Node.Start(cmd)
	_, err = unix.Read(events, make([]byte, 4096))
	require.NoError(l, err)
	require.NoError(l, cmd.Process.Signal(syscall.SIGSTOP))
}

func TestTunnelIsCutWhateverIsWrittenMeanwhile(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	w := l.Network().Attach(vpn)
	path := l.Path("secrets", "default", "vpn.conf")
	require.NoError(t, os.Rename(path, path+"~"))
	var output strings.Builder
	sync := l.CtlCommand("sync")
	sync.Stdout = &output
	pauseAtStore(l, sync)

	// The agent finds the secret in its place, so it cuts nothing itself.
	require.NoError(t, os.Rename(path+"~", path))
	agent, _ := startAgent(l, "--interval", "1000h")
	l.Eventually("the agent has probed the MTU", func() bool { return recordOf(l, w).Tunnel().Choices.ProbedMTU != 0 })
	stopAgent(l, agent)
	require.NoError(t, os.Remove(path))

	require.NoError(t, sync.Process.Signal(syscall.SIGCONT))
	require.Error(t, sync.Wait(), output.String())
	assert.Contains(t, output.String(), "cut the tunnel")
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4})
}

func TestTunnelKeepsItsKeyWhileItTriesAnother(t *testing.T) {
	l := newLab(t)
	resolver, accounts := l.Resolver(lab.Endpoint4), accountsAt(l.Gateway, l.Gateway, l.Gateway)
	named(accounts[1])
	l.StoreServers("vpn", accounts...)
	network := l.Network()
	first := network.Attach(vpn, "KEYBRIDGE_SERVERS=000,001")
	resolver.Move()
	move := l.CtlCommand("sync", "--next", first.ContainerID)
	kill := l.Node.Start(move)
	l.Eventually("the move waits for its server's address", func() bool { return resolver.Unanswered() > 0 })
	require.NoError(t, move.Process.Signal(syscall.SIGSTOP))

	second := network.Attach(vpn)
	assert.Equal(t, accounts[2].Addr4, second.SeenAs(lab.Inside4))
	assert.Equal(t, accounts[0].Addr4, first.SeenAs(lab.Inside4))

	// The key that was only tried is free again after the next call.
	kill()
	resolver.Move(lab.Endpoint4)
	l.Ctl(0, "sync")
	assert.Equal(t, accounts[1].Addr4, network.Attach(vpn).SeenAs(lab.Inside4))
	claims, err := filepath.Glob(l.Path("state", ".keys", "*", "*"))
	require.NoError(t, err)
	assert.Len(t, claims, 2*3, "each workload claims its key, and that key at its server")
}

// The kernel takes more than 32 peers or 256 prefixes in several requests, and a kill can fall between them.
func TestTunnelThatWasHalfConfiguredIsFinished(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn", split), l.Network()
	w := network.Attach(vpn)
	manyRoutes(600)(client)
	client.AllowedIPs += ", " + lab.Outside4
	client.Rekey()
	text := client.File()
	for i := range 40 {
		text += fmt.Sprintf("[Peer]\nPublicKey = %s\nAllowedIPs = 172.20.%d.0/24\n", wgtypes.Key{1, byte(i)}.PublicKey(), i)
	}
	l.Store("vpn", text)
	pending := syncAndCatchPending(l, w)
	whole := takeSnapshot(l, w)

	for _, storeIsUp := range []bool{false, true} {
		d, err := engineOf(l, w).Device()
		require.NoError(t, err)
		var half wgtypes.Config
		for i, peer := range d.Peers {
			change := wgtypes.PeerConfig{PublicKey: peer.PublicKey, Remove: i%2 == 0}
			if len(peer.AllowedIPs) > 256 {
				change = wgtypes.PeerConfig{PublicKey: peer.PublicKey, ReplaceAllowedIPs: true, AllowedIPs: peer.AllowedIPs[:100]}
			}
			half.Peers = append(half.Peers, change)
		}
		require.NoError(t, engineOf(l, w).Configure(half))
		require.NoError(t, os.WriteFile(recordPath(l, w), pending, 0o600))
		if storeIsUp {
			l.Ctl(0, "sync")
		} else {
			restore := takeStoreDown(l)
			l.Ctl(1, "sync")
			restore()
		}
		require.Equal(t, whole.Peers, takeSnapshot(l, w).Peers)
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Outside4))
		require.NoError(t, network.Check(w))
	}
}

func TestTunnelMustHaveAnsweredAuthenticallyForWait(t *testing.T) {
	l := newLab(t)
	client := l.Gateway.NewClient()
	l.Store("vpn", strings.Replace(client.File(), client.Preshared.String(), wgtypes.Key{7}.String(), 1))
	w := l.Workload(vpn, "KEYBRIDGE_WAIT=2s")
	_, err := l.Network().Add(w)
	lab.RequireCode(t, err, 11, "did not answer")
	l.RequireClean(w)
}
