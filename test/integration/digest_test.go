package integration

import (
	"os"
	"testing"

	"github.com/google/nftables"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// While a revision is pending the record has no digest to compare with, so the table's own must show the loss.
func TestLostRuleIsFoundDuringAChange(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	w := network.Attach(vpn)
	client.Rekey()
	l.Store("vpn", client.File())
	require.NoError(t, os.WriteFile(recordPath(l, w), syncAndCatchPending(l, w), 0o600))
	require.NoError(t, network.Check(w))

	eachRule(w, func(c *nftables.Conn, name string, rule *nftables.Rule) {
		if name == "ingress: new connections from the tunnel" {
			require.NoError(t, c.DelRule(rule))
		}
	})
	require.ErrorContains(t, network.Check(w), "kill switch has been changed")
	assert.Equal(t, []reconcile.Flag{"no-kill-switch"}, list(l, 1)[0].Flags)
	assert.Contains(t, l.Ctl(0, "sync"), "kill switch")
	require.NoError(t, network.Check(w))
}

// A sync that is killed after it has installed another release's rules leaves the record with the digest of the former ones.
func TestCheckPassesOnRulesThatTheRecordDoesNotNameYet(t *testing.T) {
	l := newLab(t)
	own := l.Bin
	installOtherRelease(l)
	l.Secret("vpn")
	w := l.Network().Attach(vpn)
	before, err := os.ReadFile(recordPath(l, w))
	require.NoError(t, err)
	l.Bin = own
	assert.Contains(t, l.Ctl(0, "sync"), "kill switch")
	require.NoError(t, os.WriteFile(recordPath(l, w), before, 0o600))
	require.NoError(t, l.Network().Check(w))
}

func TestSplitTunnelWithoutItsRecordStaysProtected(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn", split)
	dead := l.NewGateway()
	dead.Stop()
	l.StoreServers("other", accountsAt(dead)...)
	network := l.Network(allowAll)
	w := network.Attach(vpn)
	require.NoError(t, os.Remove(recordPath(l, w)))

	w.SetArgs(otherSecret, bypassAll, "KEYBRIDGE_WAIT=300ms")
	_, err := network.Add(w)
	require.ErrorContains(t, err, "did not answer")
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4, Device: "eth0"})

	w.SetArgs(vpn)
	network.MustAdd(w)
	require.NoError(t, network.Check(w))
	assert.NotEqual(t, w.SeenAs(lab.Inside4), w.SeenAs(lab.Outside4), "what the split tunnel leaves out goes in clear again")
}
