//go:build peers

package integration

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// released has the last release's programs, which make peers builds.
var released = filepath.Join(lab.Root, ".build", "released", "bin")

func TestTunnelOutlastsAnUpgrade(t *testing.T) {
	l := newLab(t)
	networks := func() (delegating, chained *lab.Network) {
		return l.Network(), l.Chain(l.Bridge(), l.Plugin(JSON{"delegate": nil}))
	}
	l.Bin = released
	oldDelegating, oldChained := networks()
	l.Bin = lab.Bin
	delegating, chained := networks()

	type attached struct {
		*lab.Workload
		old, network *lab.Network
		client       *lab.Client
		conn         net.Conn
	}
	all := []*attached{
		{l.Workload("KEYBRIDGE_SECRET=full", "KEYBRIDGE_INBOUND=80/tcp"), oldDelegating, delegating, l.Secret("full", withDNS), nil},
		{l.Workload("KEYBRIDGE_SECRET=split", "KEYBRIDGE_MTU=1300"), oldDelegating, delegating, l.Secret("split", split, endpointAt(lab.Endpoint6)), nil},
		{l.Workload("IgnoreUnknown=1", "KEYBRIDGE_SECRET=chained"), oldChained, chained, l.Secret("chained"), nil},
		{l.Workload(), oldDelegating, delegating, nil, nil},
	}
	var workloads []*lab.Workload
	for _, a := range all {
		a.old.MustAdd(a.Workload)
		var err error
		a.conn, _, err = a.Dial(lab.Call{Addr: lab.Inside4})
		require.NoError(t, err)
		defer a.conn.Close()
		workloads = append(workloads, a.Workload)
	}
	workers := l.Workers()
	requireWorking := func(format string) {
		t.Helper()
		for _, a := range all {
			require.NoError(t, a.network.Check(a.Workload))
			lab.RequireEcho(t, a.conn, 1<<16)
			if record, err := os.ReadFile(recordPath(l, a.Workload)); a.client != nil {
				require.NoError(t, err)
				require.Contains(t, string(record), `"format":`+format)
			}
		}
		assert.Len(t, l.Workers(), len(workers))
	}

	requireWorking("3")
	assert.Equal(t, workers, l.Workers(), "the workers run on until the first sync")
	reports := list(l, 1)
	require.Len(t, reports, len(all))
	assert.Equal(t, []reconcile.Flag{"no-frame-filter"}, reports[0].Flags, "until the agent or a sync adds that")
	assert.Equal(t, all[0].client.Key.PublicKey().String(), reports[0].Tunnel.PublicKey)
	assert.Positive(t, reports[0].Tunnel.ReceivedBytes)

	// A kill switch of the old release is still checked, and comes back from its record alone.
	eachRule(all[1].Workload, func(c *nftables.Conn, name string, rule *nftables.Rule) {
		if strings.HasPrefix(name, "egress: protected destinations") {
			require.NoError(t, c.DelRule(rule))
		}
	})
	require.ErrorContains(t, delegating.Check(all[1].Workload), "has been changed")
	assert.Equal(t, []reconcile.Flag{"no-kill-switch"}, list(l, 1)[1].Flags)
	restore := takeStoreDown(l)
	assert.Contains(t, l.Ctl(1, "sync"), "kill switch")
	requireWorking("4")
	restore()

	assert.NotRegexp(t, "no longer protects|blocked", l.Ctl(0, "sync"))
	requireWorking("4")
	for i, name := range []string{"full", "split", "chained"} {
		all[i].client.Rekey()
		l.Store(name, all[i].client.File())
	}
	assert.Contains(t, l.Ctl(0, "sync"), "private key")
	requireWorking("4")
	assert.Equal(t, 1, list(l, 0)[0].Tunnel.Rotations)
	assert.Equal(t, 1300, all[1].Link("wg0").Attrs().MTU)

	// These two meet the new release without a sync in between.
	removed, rotated := oldDelegating.Attach("KEYBRIDGE_SECRET=split"), oldDelegating.Attach("KEYBRIDGE_SECRET=full")
	require.NoError(t, delegating.Del(removed))
	client := l.Secret("full")
	delegating.MustAdd(rotated)
	assert.Equal(t, client.Addr4, rotated.SeenAs(lab.Inside4))
	require.NoError(t, delegating.Del(rotated))

	for _, a := range all {
		require.NoError(t, a.network.Del(a.Workload))
	}
	l.RequireClean(append(workloads, removed, rotated)...)
}

// The last release leaves a lease, a tunnel that has failed over, a forwarded port, and a change that was interrupted.
func TestTunnelOutlastsAnUpgradeInEveryState(t *testing.T) {
	l := newLab(t)
	l.Bin = released
	g, spare := l.NewTicketGateway().Start(), l.NewGateway()
	startPortGateway(l, l.Gateway, 41234)
	l.Store("ticket", g.Ticket("billing"))
	leased := l.Network(lab.Listed(g)).Attach("KEYBRIDGE_SECRET=ticket")
	l.StoreServers("moved", accountsAt(l.Gateway, spare)...)
	moved := l.Network().Attach("KEYBRIDGE_SECRET=moved")
	l.Ctl(0, "sync", "--next", moved.ContainerID)
	forwardedAccount := l.Secret("forwarded", withDNS)
	forwarded := l.Network().Attach("KEYBRIDGE_SECRET=forwarded", "KEYBRIDGE_FORWARD=natpmp")
	forwarded.Serve(forwardedAccount.Addr4, 41234)
	agent, _ := startAgent(l, "--interval", "1000h")
	awaitFlags(l, forwarded)
	stopAgent(l, agent)
	l.Secret("vpn", split)
	pending := l.Network().Attach(vpn)
	next := l.Secret("vpn")
	record := syncAndCatchPending(l, pending)
	require.NoError(t, os.WriteFile(recordPath(l, pending), record, 0o600))
	all := []*lab.Workload{leased, moved, forwarded, pending}
	leases, workers := g.List().Leases, l.Workers()

	l.Bin = lab.Bin
	network := l.Network(lab.Listed(g))
	requireWorking := func() {
		t.Helper()
		for w, seenAs := range map[*lab.Workload]string{leased: g.Source4, moved: spare.Endpoint, pending: next.Addr4} {
			require.NoError(t, network.Check(w))
			w.AwaitSeenAs(lab.Inside4, seenAs)
		}
		_, err := l.Gateway.Ask(lab.Call{Addr: forwardedAccount.Addr4, Port: 41234})
		require.NoError(t, err)
		assert.Equal(t, 1, reportOf(l, moved).Tunnel.Failovers)
		assert.Equal(t, leases[0].PublicKey, g.List().Leases[0].PublicKey)
		assert.Len(t, l.Workers(), len(workers))
	}
	requireWorking()
	l.Ctl(0, "sync") // The gateway is still the last release's.
	requireWorking()
	assert.Nil(t, recordOf(l, pending).Pending)

	g.Stop(syscall.SIGTERM)
	g.Start()
	startAgent(l, "--interval", "1000h")
	l.Ctl(0, "sync")
	requireWorking()
	awaitFlags(l, forwarded)
	assert.EqualValues(t, 41234, *reportOf(l, forwarded).Tunnel.ForwardedPort)
	assert.Zero(t, l.InClear())
	require.NoError(t, lab.Each(all, network.Del))
	l.RequireClean(all...)
}
