package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file tests how hubs and their members come and go.

const share = "KEYBRIDGE_SHARE=true"

// linkAddress returns the address of a member's own link, in the family of addr.
func linkAddress(w *lab.Workload, addr string) (own string) {
	w.Must(func() error {
		conn, err := net.Dial("udp", net.JoinHostPort(addr, "9"))
		if err != nil {
			return err
		}
		own = conn.LocalAddr().(*net.UDPAddr).IP.String()
		return conn.Close()
	})
	return own
}

// requireNoLoss sends numbered datagrams to a server of its own until the returned function is called. That fails if one is missing.
func requireNoLoss(l *lab.Lab, w *lab.Workload) (stop func()) {
	var server net.PacketConn
	var client net.Conn
	l.Internet.Must(func() (err error) { server, err = net.ListenPacket("udp", lab.Inside4+":0"); return err })
	w.Must(func() (err error) { client, err = net.Dial("udp", server.LocalAddr().String()); return err })
	l.Cleanup(func() { _, _ = server.Close(), client.Close() })
	go func() {
		buffer := make([]byte, 16)
		for n, from, err := server.ReadFrom(buffer); err == nil; n, from, err = server.ReadFrom(buffer) {
			_, _ = server.WriteTo(buffer[:n], from)
		}
	}()
	done, outcome := make(chan struct{}), make(chan error, 1)
	go func() {
		for sent := 0; ; sent++ {
			_, _ = fmt.Fprint(client, sent)
			_ = client.SetReadDeadline(time.Now().Add(lab.Timeout / 2))
			if _, err := client.Read(make([]byte, 16)); err != nil {
				outcome <- fmt.Errorf("datagram %d is lost: %w", sent, err)
				return
			}
			select {
			case <-done:
				outcome <- nil
				return
			case <-time.After(time.Millisecond):
			}
		}
	}()
	return func() {
		l.Helper()
		close(done)
		require.NoError(l, <-outcome)
	}
}

func TestTunnelIsShared(t *testing.T) {
	for shape, allowedIPs := range tunnelShapes {
		t.Run(shape, func(t *testing.T) {
			l := newLab(t)
			client := l.Secret("vpn", withDNS, func(c *lab.Client) { c.AllowedIPs = allowedIPs })
			network := l.Network(allowAll)
			first := l.Workload(vpn, share)
			first.Sysctl("ipv4/conf/all/rp_filter", "1")
			assert.Equal(t, []string{lab.Gateway4, lab.Gateway6}, network.MustAdd(first).DNS.Nameservers)
			second := network.Attach(vpn, share)
			bypassing := network.Attach(vpn, share, "KEYBRIDGE_BYPASS="+lab.Inside4+"/32", "KEYBRIDGE_DNS=keep")
			for _, w := range []*lab.Workload{first, second} {
				assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
				assert.Equal(t, client.Addr6, w.SeenAs(lab.Inside6))
				answer, err := w.Ask(lab.Call{Network: "udp", Addr: lab.Outside4, Port: 53})
				require.NoError(t, err)
				assert.Equal(t, lab.Gateway4, answer.Server, "a query to another resolver")
				require.NoError(t, network.Check(w))
			}
			conn, _, err := first.Dial(lab.Call{Addr: lab.Inside6})
			require.NoError(t, err)
			lab.RequireEcho(t, conn, 100_000)
			require.NoError(t, conn.Close())
			assert.Zero(t, l.InClear())
			assert.Equal(t, lab.Node4, bypassing.SeenAs(lab.Inside4))
			assert.Equal(t, client.Addr6, bypassing.SeenAs(lab.Inside6))
			assert.Equal(t, shape == "split", second.SeenAs(lab.Outside4) == lab.Node4)
			assert.LessOrEqual(t, len(l.Workers()), 1)
			assert.Empty(t, l.Forwarders())

			reports := list(l, 0)
			require.Len(t, reports, 4)
			hub := reports[0]
			for _, member := range reports[1:] {
				assert.Equal(t, hub.ContainerID, member.Tunnel.Hub)
				assert.Equal(t, client.Key.PublicKey().String(), member.Tunnel.PublicKey)
				assert.Equal(t, hub.Tunnel.LastHandshake, member.Tunnel.LastHandshake)
				assert.Positive(t, member.Tunnel.SentBytes)
			}
			assert.Regexp(t, "hub +"+hub.ContainerID, l.Ctl(0, "show", first.ContainerID))
			assert.Equal(t, 4, strings.Count(l.Ctl(0, "sync"), "nothing"))

			// The first member restarts, with a port that changes the hub's rules.
			stop := requireNoLoss(l, second)
			require.NoError(t, network.Del(first))
			first.SetArgs(vpn, share, "KEYBRIDGE_INBOUND=80/tcp")
			network.MustAdd(first)
			assert.Equal(t, client.Addr4, first.SeenAs(lab.Inside4))
			require.NoError(t, network.Del(first))
			stop()

			require.NoError(t, network.Del(second))
			require.NoError(t, network.Del(bypassing))
			l.RequireClean(first, second, bypassing)
		})
	}
}

func TestThirtyADDsMakeOneHub(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network(allowAll)
	var members []*lab.Workload
	for range 30 {
		members = append(members, l.Workload(vpn, share, "KEYBRIDGE_WAIT=20s"))
	}
	require.NoError(t, lab.Each(members, func(w *lab.Workload) error { _, err := network.Add(w); return err }))
	assert.Len(t, l.Hubs(), 1)
	for _, w := range members {
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	}
	require.NoError(t, lab.Each(members[1:], network.Del))

	last := members[0]
	for i, next := range members[1:9] {
		next.SetArgs(vpn, share)
		require.NoError(t, lab.Each([]*lab.Workload{last, next}, func(w *lab.Workload) (err error) {
			if w == last {
				return network.Del(w)
			}
			time.Sleep(time.Duration(i) * 10 * time.Millisecond)
			_, err = network.Add(w)
			return err
		}))
		assert.Equal(t, client.Addr4, next.SeenAs(lab.Inside4))
		last = next
	}
	require.NoError(t, network.Del(last))
	l.RequireClean(members...)
}

// ageDepartures makes it seem that the members which have left a hub did so just under a minute ago.
func ageDepartures(l *lab.Lab) {
	path := filepath.Join(filepath.Dir(l.Hub().Path), "members.json")
	var members state.Members
	data, err := os.ReadFile(path)
	require.NoError(l, err)
	require.NoError(l, json.Unmarshal(data, &members))
	for i := range members.All {
		members.All[i].Left = time.Now().Add(time.Second - state.Linger)
	}
	data, _ = json.Marshal(members)
	require.NoError(l, os.WriteFile(path+".aged", data, 0o600))
	require.NoError(l, os.Rename(path+".aged", path))
}

func TestHubOutlastsItsLastMemberForAMinute(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network(allowAll)
	agent, _ := startAgent(l, "--interval", "1000h")
	w := network.Attach(vpn, share)
	w.SeenAs(lab.Inside4)
	index := l.Hub().Link("wg0").Attrs().Index
	before := l.Hub().Link("eth0").Attrs().ParentIndex
	require.NoError(t, network.Del(w))
	network.MustAdd(w)
	assert.Equal(t, []int{index, before}, []int{l.Hub().Link("wg0").Attrs().Index, l.Hub().Link("eth0").Attrs().ParentIndex}, "it is the same hub")

	// A hub without members gives its key up at once.
	require.NoError(t, network.Del(w))
	direct := network.Attach(vpn)
	assert.Empty(t, l.Hubs())
	assert.Equal(t, client.Addr4, direct.SeenAs(lab.Inside4))
	require.NoError(t, network.Del(direct))

	network.MustAdd(w)
	require.NoError(t, network.Del(w))
	ageDepartures(l)
	l.Eventually("the agent removes the hub", func() bool { return len(l.Leftovers(w)) == 0 })

	// Without the agent, the next call does.
	network.MustAdd(w)
	require.NoError(t, network.Del(w))
	stopAgent(l, agent)
	ageDepartures(l)
	l.Eventually("a DEL removes the hub", func() bool { return network.Del(direct) == nil && len(l.Hubs()) == 0 })
	l.RequireClean(w, direct)
}

func TestMemberThatFailsLeavesNothing(t *testing.T) {
	l := newLab(t)
	storeDead(l, "dead")
	l.Secret("vpn")
	startAgent(l, "--interval", "1000h")
	network := l.Network(allowAll)
	for code, args := range map[uint][]string{
		11:  {"KEYBRIDGE_SECRET=dead", "KEYBRIDGE_WAIT=300ms"},
		101: {"KEYBRIDGE_SECRET=absent"},
		999: {vpn, "IP=192.0.2.77"},
	} {
		w := l.Workload(append(args, share)...)
		_, err := network.Add(w)
		lab.RequireCode(t, err, code)
		l.RequireClean(w)
	}
}

func TestMemberWaitsForItsHub(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network(allowAll)
	guard := func(w *lab.Workload, wait string) error {
		_, err := w.Run(exec.Command(filepath.Join(lab.Bin, "keybridgectl"), "guard", "--wait", wait))
		return err
	}
	l.Gateway.Stop()
	early := network.Attach(vpn, share)
	require.Error(t, guard(early, "500ms"))
	l.Gateway.Start()
	network.Attach(vpn, share, "KEYBRIDGE_WAIT=20s").SeenAs(lab.Inside4)
	require.NoError(t, guard(early, "20s"))

	// The hub has a session by now, which says nothing about its server.
	l.Gateway.Stop()
	_, err := network.Add(l.Workload(vpn, share, "KEYBRIDGE_WAIT=500ms"))
	lab.RequireCode(t, err, 11, "did not answer")
	assert.Len(t, list(l, lab.AnyCode), 3)
}

func TestHubTakesItsSettingsFromTheNewestMember(t *testing.T) {
	l := newLab(t)
	first, second := l.NewGateway(), l.NewGateway()
	l.StoreServers("vpn", accountsAt(first, second)...)
	network := l.Network(allowAll)
	older := network.Attach(vpn, share, "KEYBRIDGE_MTU=1400")
	newer := network.Attach(vpn, share, "KEYBRIDGE_MTU=1300")
	silent := network.Attach(vpn, share)
	assert.Equal(t, 1300, l.Hub().Link("wg0").Attrs().MTU)
	l.Ctl(0, "sync")
	for _, w := range []*lab.Workload{older, newer, silent} {
		assert.Equal(t, 1300, w.Link("wg0").Attrs().MTU)
		assert.Equal(t, first.Endpoint, w.SeenAs(lab.Inside4))
	}

	elsewhere := network.Attach(vpn, share, "KEYBRIDGE_SERVERS=001*")
	assert.Len(t, l.Hubs(), 2)
	assert.Equal(t, second.Endpoint, elsewhere.SeenAs(lab.Inside4))
	require.NoError(t, network.Del(elsewhere))
	assert.Contains(t, l.Ctl(0, "sync", "--next", older.ContainerID), "moved to 001.conf")
	assert.Equal(t, second.Endpoint, silent.SeenAs(lab.Inside4))
}

func TestTunnelOfATicketIsShared(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	l.Store("vpn", g.Ticket("billing"))
	network := l.Network(allowAll, lab.Listed(g))
	members := []*lab.Workload{network.Attach(vpn, share), network.Attach(vpn, share)}
	for _, w := range members {
		assert.Equal(t, g.Source4, w.SeenAs(lab.Inside4))
		assert.Equal(t, g.Source6, w.SeenAs(lab.Inside6))
	}
	assert.Len(t, g.List().Leases, 1)
	assert.NotEmpty(t, reportOf(l, members[0]).Tunnel.Ticket)
	l.Ctl(0, "sync")
	require.NoError(t, lab.Each(members, network.Del))
	l.RequireClean(members...)
}

func TestRunAndUpJoinAHub(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", withDNS)
	path := l.Path("secrets", "default", "vpn.conf")
	name, lasting := up(l, "--secret", path, "--share")
	assert.Equal(t, client.Addr4, lasting.SeenAs(lab.Inside4))
	assert.Equal(t, client.Addr4, l.Network(allowAll).Attach(vpn, share).SeenAs(lab.Inside4))
	assert.Contains(t, l.Ctl(0, "exec", name, "--", "cat", "/etc/resolv.conf"), "nameserver "+lab.Gateway4)

	// Neither asks to share. The second has the key in a file of its own.
	copied := l.WriteFile("secrets/copy.conf", client.File())
	same, guest := startRun(l, "echo ready; exec sleep 600", path), startRun(l, "echo ready; exec sleep 600", copied)
	for _, r := range []running{same, guest} {
		assert.Equal(t, client.Addr4, r.host.SeenAs(lab.Inside4))
	}
	assert.Len(t, l.Hubs(), 1)

	l.WriteFile("secrets/copy.conf", l.Gateway.NewClient().File())
	assert.Contains(t, l.Ctl(1, "sync"), "no longer has the key of the hub")
	l.RequireUnreached(guest.host, lab.Call{Addr: lab.Inside4})
	assert.Equal(t, client.Addr4, same.host.SeenAs(lab.Inside4))
	cut := slices.DeleteFunc(list(l, 1), func(r reconcile.Report) bool { return !r.Has(reconcile.FlagRevoked) })
	assert.Len(t, cut, 1)
}

func TestSecondHolderOfAKeyIsRefused(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	hurried := l.Network(allowAll, JSON{"timeout": "500ms"})
	first := l.Network().Attach(vpn)
	first.SeenAs(lab.Inside4)
	stop := requireNoLoss(l, first)
	for _, args := range [][]string{{vpn}, {vpn, share}} {
		second := l.Workload(args...)
		_, err := hurried.Add(second)
		lab.RequireCode(t, err, 100, first.ContainerID, "share")
		assert.Empty(t, second.Contents())
		assert.Empty(t, l.Hubs())
	}

	// A running workload's secret gets the same key.
	own := l.Secret("other")
	other := l.Network().Attach("KEYBRIDGE_SECRET=other")
	l.Store("other", client.File())
	assert.Contains(t, l.Ctl(1, "sync"), "in use by "+first.ContainerID)
	assert.Equal(t, own.Addr4, other.SeenAs(lab.Inside4))
	stop()

	// A replacement that starts before the old workload has gone waits for that.
	replacement := l.Workload(vpn)
	require.NoError(t, lab.Each([]*lab.Workload{first, replacement}, func(w *lab.Workload) (err error) {
		if w == first {
			time.Sleep(300 * time.Millisecond)
			return l.Network().Del(w)
		}
		_, err = l.Network().Add(w)
		return err
	}))
	assert.Equal(t, client.Addr4, replacement.SeenAs(lab.Inside4))

	// A holder whose namespace has ended without a DEL holds nothing.
	replacement.Destroy()
	assert.Equal(t, client.Addr4, l.Network().Attach(vpn, share).SeenAs(lab.Inside4))
	_, err := hurried.Add(l.Workload(vpn))
	lab.RequireCode(t, err, 100, "hub:vpn", "set share")
}
