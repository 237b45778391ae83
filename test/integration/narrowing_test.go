package integration

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestTunnelKeepsWhatItsFileGivesUp(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn", split), l.Network()
	narrow := client.File()
	l.Store("vpn", narrow+"AllowedIPs = "+lab.Outside4+", "+lab.Outside6+"\n")
	w, restarted := network.Attach(vpn), l.Workload(vpn)
	require.Equal(t, client.Addr4, w.SeenAs(lab.Outside4))
	requireKept := func() {
		t.Helper()
		require.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
		for _, call := range []lab.Call{{Addr: lab.Outside4}, {Addr: lab.Outside6}, {Addr: lab.Outside4, Source: underlay4}} {
			l.RequireUnreached(w.Host, call)
		}
		assert.Equal(t, []reconcile.Flag{"narrowed"}, list(l, 1)[0].Flags)
	}

	// The write has stopped at the end of a line.
	l.Store("vpn", narrow)
	assert.Contains(t, l.Ctl(0, "sync"), "keeps "+lab.Outside4+"/32 "+lab.Outside6+"/128 blocked")
	requireKept()
	assert.Regexp(t, `given up 203\.0\.113\.200/32.*--allow-narrower`, l.Ctl(1, "doctor"))

	client.Rekey()
	l.Store("vpn", client.File())
	l.Ctl(0, "sync", "--force")
	network.MustAdd(w)
	w.FlushFirewall()
	l.Ctl(0, "sync")
	requireKept()

	l.Store("vpn", client.File()+"AllowedIPs = "+lab.Outside4+", "+lab.Outside6+"\n")
	l.Ctl(0, "sync")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Outside4), "the file is whole again")
	list(l, 0)

	l.Store("vpn", client.File())
	l.Ctl(0, "sync")
	requireKept()
	assert.Contains(t, l.Ctl(0, "sync", "--allow-narrower"), "no longer protects "+lab.Outside4)
	assert.Equal(t, lab.Node4, w.SeenAs(lab.Outside4))
	list(l, 0)

	require.NoError(t, network.Del(w))
	network.MustAdd(restarted)
	assert.Equal(t, lab.Node4, restarted.SeenAs(lab.Outside4), "a new workload gets the narrower tunnel")
}

// TestNoCutOfAFileLeaks has a real workload follow its file as that is cut at every byte from its first peer's AllowedIPs on.
// An earlier cut leaves no usable file. The unit tests of package reconcile cut several files at every byte.
func TestNoCutOfAFileLeaks(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", func(c *lab.Client) { c.AllowedIPs = lab.Inside4 })
	head := client.File()
	whole := head + "AllowedIPs = " + lab.Outside4 + "/32\n[Interface]\nDNS = " + lab.Inside4 + "\n"
	l.Store("vpn", whole)
	w := l.Network().Attach(vpn)
	require.Equal(t, client.Addr4, w.SeenAs(lab.Outside4))
	for end := strings.Index(whole, "AllowedIPs"); end <= len(whole); end++ {
		l.Store("vpn", whole[:end])
		l.Ctl(lab.AnyCode, "sync")
		for _, call := range []lab.Call{{Addr: lab.Inside4}, {Addr: lab.Outside4}, {Addr: lab.Outside6, Port: 53}} {
			call.Network = "udp"
			w.Attempt(call)
		}
		require.Zero(t, l.InClear(), "after a cut at %q", whole[max(len(head)-40, end-20):max(len(head)-40, end)])
	}
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Outside4))
	assert.Equal(t, lab.Node6, w.SeenAs(lab.Outside6), "the control")
	assert.Positive(t, l.InClear(), "the control")
}

func TestDestinationThatLeavesAProfileStaysBlocked(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	setProfile := func(profile JSON) {
		g.Config["profiles"].(JSON)["partner"] = profile
		before := strings.Count(g.Log(), "msg=reloaded")
		g.WriteConfig()
		l.Eventually("the gateway has followed its file", func() bool { return strings.Count(g.Log(), "msg=reloaded") > before })
		l.Ctl(0, "sync")
	}
	both, one := []string{lab.Inside4 + "/32", lab.Outside4 + "/32"}, []string{lab.Inside4 + "/32"}
	setProfile(JSON{"destinations": both})
	l.Store("vpn", g.Ticket("partner"))
	w := l.Network(lab.Listed(g)).Attach(vpn)
	require.Equal(t, g.Own4, w.SeenAs(lab.Outside4))

	setProfile(JSON{"destinations": one})
	w.RequireBlocked(lab.Call{Addr: lab.Outside4}, l.Internet, func() { w.AwaitAnswer(lab.Call{Addr: lab.Inside4}) })
	assert.Equal(t, []reconcile.Flag{"narrowed"}, list(l, 1)[0].Flags)
	assert.Zero(t, l.InClear())

	// A change of otherTraffic says what is meant.
	setProfile(JSON{"destinations": one, "otherTraffic": "block"})
	list(l, 0)
	setProfile(JSON{"destinations": one, "otherTraffic": "direct"})
	assert.Equal(t, lab.Node4, w.SeenAs(lab.Outside4))
	list(l, 0)
}

func TestPublicIPv4AloneBlocksIPv6(t *testing.T) {
	l := newLab(t)
	// This is all but the multicast and reserved addresses.
	client := l.Secret("vpn", func(c *lab.Client) { c.AllowedIPs = "0.0.0.0/1, 128.0.0.0/2, 192.0.0.0/3" })
	w := l.Network().Attach(vpn)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside6})
}

func TestRemovedFolderCutsItsTunnels(t *testing.T) {
	for name, hasSibling := range map[string]bool{"the only namespace": false, "one of two": true} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client := l.Secret("vpn")
			if hasSibling {
				l.WriteFile("secrets/other/vpn.conf", "")
			}
			w := l.Network().Attach(vpn)
			startAgent(l, "--interval", "1000h")

			// The store's own folder is away, and then an empty mount point stands in its place.
			restore := takeStoreDown(l)
			assert.Equal(t, []reconcile.Flag{"no-secret"}, list(l, 1)[0].Flags)
			assert.Regexp(t, `FAIL.*the store's folder .* does not exist`, l.Ctl(1, "doctor"))
			require.NoError(t, os.Mkdir(l.Path("secrets"), 0o700))
			assert.NotContains(t, l.Ctl(1, "sync"), "cut the tunnel")
			assert.Equal(t, []reconcile.Flag{"no-secret"}, list(l, 1)[0].Flags)
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
			require.NoError(t, os.Remove(l.Path("secrets")))
			restore()
			list(l, 0)

			require.NoError(t, os.RemoveAll(l.Path("secrets", "default")))
			awaitFlags(l, w, "cut")
			l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4})
		})
	}
}
