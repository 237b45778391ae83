package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

func list(l *lab.Lab, code int) (reports []reconcile.Report) {
	l.Helper()
	require.NoError(l, json.Unmarshal([]byte(l.Ctl(code, "list", "--json")), &reports))
	return reports
}

// download starts a transfer in which the workload only receives, and returns its progress.
func download(l *lab.Lab, w *lab.Workload) (advances func()) {
	var listener net.Listener
	var conn net.Conn
	l.Internet.Must(func() (err error) { listener, err = net.Listen("tcp", lab.Inside4+":8000"); return err })
	w.Must(func() (err error) { conn, err = net.Dial("tcp", listener.Addr().String()); return err })
	server, err := listener.Accept()
	require.NoError(l, err)
	l.Cleanup(func() { _, _, _ = listener.Close(), conn.Close(), server.Close() })
	go func() {
		for n := 0; ; n++ {
			if _, err := fmt.Fprintf(server, "%1000d", n); err != nil {
				return
			}
			time.Sleep(2 * time.Millisecond)
		}
	}()
	var blocks atomic.Int64
	go func() {
		block := make([]byte, 1000)
		for _, err := io.ReadFull(conn, block); err == nil && strings.TrimSpace(string(block)) == fmt.Sprint(blocks.Load()); _, err = io.ReadFull(conn, block) {
			blocks.Add(1)
		}
	}()
	return func() {
		l.Helper()
		goal := blocks.Load() + 50
		l.Eventually("the transfer goes on", func() bool { return blocks.Load() > goal })
	}
}

func TestTunnelRotatesUnderATransfer(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	w := network.Attach(vpn)
	advances, index := download(l, w), w.Link("wg0").Attrs().Index
	defer w.Flood(lab.Outside4, "10.88.0.2")()
	for range 2 {
		advances()
		client.Rekey()
		l.Store("vpn", client.File())
		assert.Contains(t, l.Ctl(0, "sync"), "private key, peers and preshared keys")
	}
	advances()
	assert.Zero(t, l.InClear())
	assert.Equal(t, index, w.Link("wg0").Attrs().Index)
	require.NoError(t, network.Check(w))
	report := list(l, 0)[0].Tunnel
	assert.Equal(t, client.Key.PublicKey().String(), report.PublicKey)
	assert.Equal(t, 2, report.Rotations)
}

func TestTunnelFollowsItsSecret(t *testing.T) {
	l := newLab(t)
	resolver := l.Resolver(lab.Endpoint4)
	byName := func(c *lab.Client) { c.Endpoint = fmt.Sprint(lab.GatewayName, ":", lab.GatewayPort) }
	client, network := l.Secret("vpn", split, byName), l.Network()
	w := network.Attach(vpn)
	defer w.Flood(lab.Inside4, "10.88.0.2")()
	follow := func(text string) {
		t.Helper()
		l.Store("vpn", text)
		l.Ctl(0, "sync")
		require.NoError(t, network.Check(w))
		assert.Contains(t, l.Ctl(0, "sync"), "nothing")
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
		assert.Zero(t, l.InClear())
	}

	client.AllowedIPs, client.Extra = lab.FullTunnel, "MTU = 1300\nListenPort = 5000\nDNS = "+lab.Gateway4
	follow(client.File())
	assert.Equal(t, client.Addr6, w.SeenAs(lab.Outside6))
	assert.Equal(t, 1300, w.Link("wg0").Attrs().MTU)

	resolver.Move(lab.Endpoint6)
	follow(client.File())
	assert.Equal(t, lab.Endpoint6, list(l, 0)[0].Tunnel.Endpoint.Addr().String())
	resolver.Move(lab.Endpoint4, lab.Endpoint6)
	assert.Contains(t, l.Ctl(0, "sync"), "nothing", "the address in use is still among the name's")

	client = l.Gateway.NewClient() // Another address, and a second peer.
	follow(client.File() + "[Peer]\nPublicKey = " + l.Gateway.NewClient().Key.PublicKey().String() + "\nAllowedIPs = " + lab.Outside4)
	w.RequireBlocked(lab.Call{Addr: lab.Outside4}, l.Internet, func() { w.SeenAs(lab.Inside4) })

	split(client)
	follow(client.File())
	l.Ctl(0, "sync", "--allow-narrower")
	assert.Equal(t, lab.Node4, w.SeenAs(lab.Outside4))
}

func TestTunnelGivesUpLinkLocalAddresses(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", func(c *lab.Client) { c.Extra = "Address = 169.254.7.2/30, fe80::7/64" })
	w := l.Network().Attach(vpn)
	addresses := func() (all string) {
		link := w.Link("wg0")
		w.Must(func() error {
			listed, err := netlink.AddrList(link, netlink.FAMILY_ALL)
			all = fmt.Sprint(listed)
			return err
		})
		return all
	}
	require.Regexp(t, "169.254.7.2/30.*fe80::7/64", addresses())
	client.Extra = ""
	l.Store("vpn", client.File())
	assert.Contains(t, l.Ctl(0, "sync"), "addresses")
	assert.NotRegexp(t, "169.254.7.2/30|fe80::7/64", addresses())
	assert.Equal(t, client.Addr6, w.SeenAs(lab.Inside6))
}

func TestTunnelIsUntouchedByAnIdleSync(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn", withDNS)
	w := l.Network().Attach(vpn, "KEYBRIDGE_INBOUND=80/tcp")
	w.SeenAs(lab.Inside4)
	record := recordPath(l, w)
	before, err := os.Stat(record)
	require.NoError(t, err)
	handshake := awaitLastHandshake(l, w)

	// The kernel announces each change to those who listen.
	var listeners []int
	for protocol, groups := range map[int]uint32{
		unix.NETLINK_NETFILTER: 1 << (unix.NFNLGRP_NFTABLES - 1),
		unix.NETLINK_ROUTE:     unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_RULE,
	} {
		w.Must(func() error {
			fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
			listeners = append(listeners, fd)
			t.Cleanup(func() { _ = unix.Close(fd) })
			return errors.Join(err, unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}))
		})
	}
	assert.Contains(t, l.Ctl(0, "sync", "--json"), `"changed": []`)
	for _, fd := range listeners {
		_, err := unix.Read(fd, make([]byte, 1<<16))
		require.ErrorIs(t, err, unix.EAGAIN)
	}
	after, err := os.Stat(record)
	require.NoError(t, err)
	assert.Equal(t, before.ModTime(), after.ModTime())
	assert.Equal(t, handshake, list(l, 0)[0].Tunnel.LastHandshake)
}

func TestTunnelIsRepairedBySync(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	w := network.Attach(vpn)
	l.KillTunnel(w.Host)
	w.FlushFirewall()
	l.Node.FlushFirewall()
	rule := w.Rules()[0]
	w.Must(func() error { return netlink.RuleDel(&rule) })
	assert.ElementsMatch(t, []reconcile.Flag{"dead", "no-kill-switch", "no-masquerade"}, list(l, 1)[0].Flags)

	// Without its store the tunnel stays dead, but the kill switch and the rules come back from the record.
	restore := takeStoreDown(l)
	assert.Contains(t, l.Ctl(1, "sync"), "masquerade, kill switch, frame filter, rules")
	assert.Equal(t, []reconcile.Flag{"dead", "no-secret"}, list(l, 1)[0].Flags)

	restore()
	l.Ctl(0, "sync")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	require.NoError(t, network.Check(w))
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestTunnelIsCutOnlyByADeletedSecret(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network().Attach(vpn)
	var taken net.PacketConn
	w.Must(func() (err error) { taken, err = net.ListenPacket("udp", ":5000"); return err })
	defer taken.Close()
	for says, text := range map[string]string{
		"PrivateKey":     "",
		"line 4":         strings.Replace(client.File(), "\n\n", "\nbroken\n", 1),
		"another subnet": strings.Replace(client.File(), client.Addr4, "10.88.0.2", 1),
		"ListenPort":     strings.Replace(client.File(), "\n\n", "\nListenPort = 5000\n", 1),
	} {
		l.Store("vpn", text)
		assert.Contains(t, l.Ctl(1, "sync"), says)
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	}

	require.NoError(t, os.Remove(l.Store("vpn", "")))
	assert.Contains(t, l.Ctl(1, "sync"), "cut the tunnel")
	assert.Contains(t, l.Ctl(1, "sync"), "nothing")
	assert.Equal(t, []reconcile.Flag{"cut"}, list(l, 1)[0].Flags)
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4})
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4, Source: underlay4})

	l.Store("vpn", client.File())
	l.Ctl(0, "sync")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	assert.Positive(t, list(l, 0)[0].Tunnel.Stopped)
}

func TestSyncBesideAddAndDel(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	var done atomic.Bool
	syncs := make(chan []error)
	go func() {
		var problems []error
		for !done.Load() {
			if output, err := l.Node.Run(l.CtlCommand("sync")); err != nil {
				problems = append(problems, errors.New(output))
			}
		}
		syncs <- problems
	}()
	defer func() { done.Store(true); assert.Empty(t, <-syncs) }()
	for range 15 {
		w := network.Attach(vpn)
		client.Rekey()
		l.Store("vpn", client.File())
		network.MustAdd(w)
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
		require.NoError(t, network.Del(w))
		l.RequireClean(w)
	}
}

func TestSyncLeavesAReusedPathAlone(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	w := l.Network().Attach(vpn)
	w.Destroy()
	tenant := lab.NewHost(t, w.Path)
	assert.Contains(t, l.Ctl(0, "sync"), "namespace is gone")
	assert.Empty(t, tenant.Contents())
	assert.Equal(t, []reconcile.Flag{"gone"}, list(l, 1)[0].Flags)
}

func TestSyncFinishesADel(t *testing.T) {
	l := newLab(t)
	network := l.Network()
	w := network.Attach()
	broken := l.Script("bridge", "exit 1")
	require.Error(t, network.Del(w))
	require.NoError(t, os.Remove(broken))
	assert.Contains(t, l.Ctl(0, "sync"), "finished its DEL")
	l.RequireClean(w)
}
