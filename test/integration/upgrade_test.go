//go:build e2e || vm

package integration

import (
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/nftables"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// released holds the binaries of the last release, which make e2e builds.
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
		assert.Equal(t, workers, l.Workers())
	}

	requireWorking("1")
	reports := list(l, 0)
	require.Len(t, reports, len(all))
	assert.Equal(t, all[0].client.Key.PublicKey().String(), reports[0].Tunnel.PublicKey)
	assert.Positive(t, reports[0].Tunnel.ReceivedBytes)

	// A kill switch of the old release is still checked, and comes back from its record alone.
	eachRule(all[1].Workload, func(c *nftables.Conn, name string, rule *nftables.Rule) {
		if name == "egress: protected destinations" {
			require.NoError(t, c.DelRule(rule))
		}
	})
	require.ErrorContains(t, delegating.Check(all[1].Workload), "protects less")
	assert.Equal(t, []reconcile.Flag{"no-kill-switch"}, list(l, 1)[1].Flags)
	restore := takeStoreDown(l)
	assert.Contains(t, l.Ctl(1, "sync"), "kill switch")
	requireWorking("2")
	restore()

	assert.NotContains(t, l.Ctl(0, "sync"), "no longer protects")
	requireWorking("2")
	for i, name := range []string{"full", "split", "chained"} {
		all[i].client.Rekey()
		l.Store(name, all[i].client.File())
	}
	assert.Contains(t, l.Ctl(0, "sync"), "private key")
	requireWorking("2")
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
