package integration

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestTunnelCarriesEverything(t *testing.T) {
	l := newLab(t)
	client, network, w := l.Secret("vpn"), l.Network(), l.Workload(vpn)
	result := network.MustAdd(w)

	assert.Equal(t, client.Addr4, w.SeenAs(lab.Outside4))
	assert.Equal(t, client.Addr6, w.SeenAs(lab.Outside6))
	answer, err := w.Ask(lab.Call{Network: "udp", Addr: lab.Inside4})
	require.NoError(t, err)
	assert.Equal(t, client.Addr4, answer.Caller)

	conn, _, err := w.Dial(lab.Call{Addr: lab.Inside6})
	require.NoError(t, err)
	lab.RequireEcho(t, conn, 1<<20)
	require.NoError(t, conn.Close())
	assert.Zero(t, l.InClear())

	assert.Len(t, result.Interfaces, 3, "the bridge and both ends of the veth, but not the tunnel")
	assert.Equal(t, map[string]string{"kernel": "wireguard", "userspace": "tuntap"}[lab.Engine], w.Link("wg0").Type())
	assert.Len(t, l.Workers(), map[string]int{"kernel": 0, "userspace": 1}[lab.Engine])
	require.NoError(t, network.Check(w))
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
	require.NoError(t, network.Del(w), "a repeated DEL")
}

func TestTunnelAutoPrefersTheKernel(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network(JSON{"tunnel": JSON{"name": "vpn0"}}).Attach(vpn)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))

	_, err := l.Network(JSON{"tunnel": JSON{"engine": "kernel", "refuseSharedKey": false}}).Add(l.Workload(vpn))
	if _, absent := netlink.GenlFamilyGet("wireguard"); absent != nil {
		assert.Equal(t, "tuntap", w.Link("vpn0").Type())
		lab.RequireCode(t, err, 7, "no WireGuard")
	} else {
		assert.Equal(t, "wireguard", w.Link("vpn0").Type())
		require.NoError(t, err)
	}
}

func TestTunnelRoutes(t *testing.T) {
	const tunnel, direct, blocked = "tunnel", "direct", "blocked"
	tests := []struct {
		name, allowedIPs, bypass string
		want                     map[string]string
	}{
		{"split", lab.SplitTunnel, "",
			map[string]string{lab.Inside4: tunnel, lab.Inside6: tunnel, lab.Outside4: direct, lab.Outside6: direct}},
		{"bypass", lab.FullTunnel, "203.0.113.128/25,2001:db8:6::/64",
			map[string]string{lab.Inside4: tunnel, lab.Inside6: tunnel, lab.Outside4: direct, lab.Outside6: direct}},
		{"bypass outranks a narrower AllowedIPs", lab.Inside4 + ", " + lab.Inside6, "203.0.113.0/24",
			map[string]string{lab.Inside4: direct, lab.Inside6: tunnel}},
		{"all of IPv4 protects IPv6", "0.0.0.0/1, 128.0.0.0/1", "",
			map[string]string{lab.Outside4: tunnel, lab.Outside6: blocked}},
		{"all of IPv6 protects IPv4", "::/0", "",
			map[string]string{lab.Outside4: blocked, lab.Outside6: tunnel}},
		{"the DNS server outranks bypass", lab.FullTunnel, "10.0.0.0/8",
			map[string]string{lab.Gateway4: tunnel}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			l := newLab(t)
			client := l.Secret("vpn", withDNS, func(c *lab.Client) { c.AllowedIPs = tt.allowedIPs })
			w := l.Workload(vpn)
			if tt.bypass != "" {
				w.SetArgs(vpn, "KEYBRIDGE_BYPASS="+tt.bypass)
			}
			l.Network(allowAll).MustAdd(w)
			for addr, way := range tt.want {
				switch way {
				case tunnel:
					assert.Contains(t, []string{client.Addr4, client.Addr6}, w.SeenAs(addr), addr)
				case direct:
					assert.Contains(t, []string{lab.Node4, lab.Node6}, w.SeenAs(addr), addr)
				case blocked:
					l.RequireUnreached(w.Host, lab.Call{Addr: addr})
				}
			}
		})
	}
}

func TestTunnelWithSeveralPeers(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", split)
	// The second peer takes the narrower range, and has nobody behind it.
	l.Store("vpn", client.File()+"[Peer]\nPublicKey = "+l.Gateway.NewClient().Key.PublicKey().String()+"\nAllowedIPs = "+lab.Inside4+"\n")
	network := l.Network()
	w := network.Attach(vpn)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Gateway4))
	w.RequireBlocked(lab.Call{Addr: lab.Inside4}, l.Internet, func() { w.SeenAs(lab.Gateway4) })
	assert.Zero(t, l.InClear())
	require.NoError(t, network.Check(w))
}

func TestTunnelEndpoints(t *testing.T) {
	named := fmt.Sprint(lab.GatewayName, ":", lab.GatewayPort)
	tests := []struct{ name, endpoint, onlySubnet string }{
		{"IPv6", fmt.Sprint("[", lab.Endpoint6, "]:", lab.GatewayPort), ""},
		{"name", named, ""},
		{"name, over an IPv4 underlay", named, "10.88.0.0/16"},
		{"name, over an IPv6 underlay", named, "fd88::/64"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			l := newLab(t)
			l.Resolver(lab.Endpoint6, lab.Endpoint4)
			client := l.Secret("vpn", func(c *lab.Client) { c.Endpoint = tt.endpoint })
			bridge := l.Bridge()
			if tt.onlySubnet != "" {
				bridge["ipam"] = JSON{"type": "host-local", "dataDir": l.Path("leases"), "subnet": tt.onlySubnet}
			}
			network := l.Network(JSON{"delegate": bridge})
			w := network.Attach(vpn)
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
			assert.Zero(t, l.InClear())
			require.NoError(t, network.Check(w))
		})
	}
}

func TestEndpointNameFails(t *testing.T) {
	l := newLab(t)
	resolver, network, w := l.Resolver(lab.Endpoint4), l.Network(JSON{"timeout": "500ms"}), l.Workload(vpn)
	l.Secret("vpn", func(c *lab.Client) { c.Endpoint = "nowhere.example.net:1" })
	_, err := network.Add(w)
	lab.RequireCode(t, err, 102, "nowhere.example.net", "no address")
	resolver.Move()
	_, err = network.Add(w)
	lab.RequireCode(t, err, 11, "resolver")
	l.RequireClean(w)
}

func TestTunnelDNS(t *testing.T) {
	for name, allowedIPs := range map[string]string{"full": lab.FullTunnel, "split": lab.SplitTunnel} {
		t.Run("redirected/"+name, func(t *testing.T) {
			l := newLab(t)
			client, w := l.Secret("vpn", withDNS, func(c *lab.Client) { c.AllowedIPs = allowedIPs }), l.Workload(vpn)
			w.Sysctl("ipv4/conf/all/rp_filter", "1")
			result := l.Network().MustAdd(w)
			assert.Equal(t, []string{lab.Gateway4, lab.Gateway6}, result.DNS.Nameservers)
			assert.Equal(t, []string{"corp.example"}, result.DNS.Search)
			w.Serve("127.0.0.11", 53)
			for _, network := range []string{"udp", "tcp"} {
				for asked, want := range map[string]lab.Answer{
					lab.Outside4: {Caller: client.Addr4, Server: lab.Gateway4},
					lab.Outside6: {Caller: client.Addr6, Server: lab.Gateway6},
					"127.0.0.11": {Caller: "127.0.0.1", Server: "127.0.0.11"},
				} {
					answer, err := w.Ask(lab.Call{Network: network, Addr: asked, Port: 53})
					require.NoError(t, err, "%s to %s", network, asked)
					assert.Equal(t, want, answer)
				}
			}
			assert.Zero(t, l.InClear())
		})
	}
	t.Run("keep, with the cluster's resolver bypassed", func(t *testing.T) {
		l := newLab(t)
		l.Secret("vpn", withDNS)
		l.Node.Configure("lo", "10.96.0.10/32")
		l.Node.Serve("10.96.0.10", 53)
		w := l.Workload(vpn, "KEYBRIDGE_DNS=keep")
		result := l.Network(JSON{"defaults": JSON{"bypass": []string{"10.96.0.0/12"}}}).MustAdd(w)
		assert.Empty(t, result.DNS.Nameservers)
		answer, err := w.Ask(lab.Call{Network: "udp", Addr: "10.96.0.10", Port: 53})
		require.NoError(t, err)
		assert.Equal(t, "10.96.0.10", answer.Server)
	})
}

func TestTunnelMTU(t *testing.T) {
	l := newLab(t)
	network := l.Network(sharedKeys, JSON{"delegate": l.Bridge(JSON{"mtu": 1450})})
	l.Secret("vpn")
	l.Secret("given", func(c *lab.Client) { c.Extra = "MTU = 1300" })
	assert.Equal(t, 1370, network.Attach(vpn).Link("wg0").Attrs().MTU)
	assert.Equal(t, 1300, network.Attach("KEYBRIDGE_SECRET=given").Link("wg0").Attrs().MTU)
	w := network.Attach("KEYBRIDGE_SECRET=given", "KEYBRIDGE_MTU=1290")
	assert.Equal(t, 1290, w.Link("wg0").Attrs().MTU)
	assert.Equal(t, 1450, w.Link("eth0").Attrs().MTU)
}

func TestTunnelWithoutIPv6(t *testing.T) {
	for name, prepare := range map[string]func(*lab.Workload){
		"disabled":       func(w *lab.Workload) { w.Sysctl("ipv6/conf/default/disable_ipv6", "1") },
		"MTU below 1280": func(w *lab.Workload) { w.SetArgs(vpn, "KEYBRIDGE_MTU=1200") },
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client, network, w := l.Secret("vpn", withDNS), l.Network(), l.Workload(vpn)
			prepare(w)
			network.MustAdd(w)
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
			w.RequireBlocked(lab.Call{Addr: lab.Inside6}, l.Internet, func() { w.SeenAs(lab.Inside4) })
			assert.Zero(t, l.InClear())
			assert.Contains(t, l.Printed(), "only IPv4")
			require.NoError(t, network.Check(w))
		})
	}
}

func TestTunnelFollowsIPv6OffAndOn(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	w := network.Attach(vpn)
	w.Sysctl("ipv6/conf/wg0/disable_ipv6", "1")
	l.Ctl(0, "sync")
	require.NoError(t, network.Check(w))
	w.RequireBlocked(lab.Call{Addr: lab.Inside6}, l.Internet, func() { w.SeenAs(lab.Inside4) })

	w.Sysctl("ipv6/conf/wg0/disable_ipv6", "0")
	assert.Contains(t, l.Ctl(0, "sync"), "addresses, routes")
	assert.Equal(t, client.Addr6, w.SeenAs(lab.Inside6))
	assert.Zero(t, l.InClear())
}

func TestTunnelInbound(t *testing.T) {
	l := newLab(t)
	network := l.Network()
	for i, tt := range []struct {
		inbound string
		open    []string
	}{
		{"", nil},
		{"80/tcp,81-82/udp", []string{"80/tcp", "81/udp"}},
		{"all", []string{"80/tcp", "80/udp", "81/tcp", "81/udp"}},
	} {
		name := fmt.Sprint("vpn", i)
		client, w := l.Secret(name), l.Workload("KEYBRIDGE_SECRET="+name)
		if tt.inbound != "" {
			w.SetArgs("KEYBRIDGE_SECRET="+name, "KEYBRIDGE_INBOUND="+tt.inbound)
		}
		network.MustAdd(w)
		w.SeenAs(lab.Gateway4) // Tells the gateway where the workload is.
		requirePing(t, l.Gateway.Host, client.Addr4)
		for _, addr := range []string{client.Addr4, client.Addr6} {
			for _, port := range []uint16{80, 81} {
				w.Serve(addr, port)
				for _, protocol := range []string{"tcp", "udp"} {
					open := strings.Contains(fmt.Sprint(tt.open), fmt.Sprint(port, "/", protocol))
					if call := (lab.Call{Network: protocol, Addr: addr, Port: port}); open {
						_, err := l.Gateway.Ask(call)
						require.NoError(t, err, "inbound %q", tt.inbound)
					} else {
						l.Gateway.RequireBlocked(call, w.Host, func() { requirePing(t, l.Gateway.Host, client.Addr4) })
					}
				}
			}
		}
	}
}

func requirePing(t *testing.T, from *lab.Host, addr string) {
	t.Helper()
	var conn *icmp.PacketConn
	from.Must(func() (err error) { conn, err = icmp.ListenPacket("ip4:icmp", "0.0.0.0"); return err })
	defer conn.Close()
	request, err := (&icmp.Message{Type: ipv4.ICMPTypeEcho, Body: &icmp.Echo{ID: 1}}).Marshal(nil)
	require.NoError(t, err)
	_, err = conn.WriteTo(request, &net.IPAddr{IP: net.ParseIP(addr)})
	require.NoError(t, err)
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(lab.Timeout)))
	reply := make([]byte, 1500)
	_, sender, err := conn.ReadFrom(reply)
	require.NoError(t, err)
	require.Equal(t, addr, sender.String())
	require.EqualValues(t, ipv4.ICMPTypeEchoReply, reply[0])
}

func TestTunnelAnswersProbes(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn", withDNS)
	w := l.Workload(vpn)
	w.Sysctl("ipv4/conf/all/rp_filter", "1")
	result := l.Network().MustAdd(w)
	l.Internet.Route("10.88.0.0/16", lab.Node4)
	l.Internet.Route("fd88::/64", lab.Node6)
	for _, ip := range result.IPs {
		w.Serve(ip.Address.IP.String(), 53)
	}
	probe := func() {
		for _, ip := range result.IPs {
			for _, from := range []*lab.Host{l.Node, l.Internet} {
				for _, network := range []string{"tcp", "udp"} {
					_, err := from.Ask(lab.Call{Network: network, Addr: ip.Address.IP.String(), Port: 53})
					require.NoError(t, err)
				}
			}
		}
		requirePing(t, l.Node, result.IPs[0].Address.IP.String())
	}
	probe()
	l.KillTunnel(w.Host)
	probe()
}

func TestTunnelCheckFindsDamage(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network()
	for want, damage := range map[string]func(*lab.Workload){
		"link wg0 is missing":    func(w *lab.Workload) { l.KillTunnel(w.Host) },
		"kill switch is missing": func(w *lab.Workload) { w.FlushFirewall() },
		"delegate bridge":        func(w *lab.Workload) { w.DeleteLink("eth0") },
		"addresses":              func(w *lab.Workload) { w.Configure("wg0", "10.1.1.1/32") },
		"link settings": func(w *lab.Workload) {
			link := w.Link("wg0")
			w.Must(func() error { return netlink.LinkSetDown(link) })
		},
		"rules": func(w *lab.Workload) {
			rule := w.Rules()[0]
			w.Must(func() error { return netlink.RuleDel(&rule) })
		},
		"routes": func(w *lab.Workload) {
			route := netlink.Route{Table: 0x6b62, LinkIndex: w.Link("wg0").Attrs().Index, Dst: &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)}}
			w.Must(func() error { return netlink.RouteDel(&route) })
		},
	} {
		w := network.Attach(vpn)
		require.NoError(t, network.Check(w))
		damage(w)
		require.ErrorContains(t, network.Check(w), want)
		network.MustAdd(w)
		require.NoError(t, network.Check(w), "after a repeated ADD has repaired %q", want)
		w.SeenAs(lab.Inside4)
		require.NoError(t, network.Del(w))
		l.RequireClean(w)
	}
}
