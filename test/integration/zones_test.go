package integration

import (
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// The provider has two servers of its own, and the node has the zones' resolvers.
const (
	provider4, provider6  = "10.77.53.1", "fd77::53:1"
	cluster, corp, consul = "10.96.0.10", "fd96::10", "10.96.0.11"
	zones                 = "KEYBRIDGE_ZONES=Cluster.Local@" + cluster + ",corp.cluster.local.@" + corp + ",consul@" + consul + ":8600,96.10.in-addr.arpa@" + cluster
	inside, outside       = "inside.cluster.local.", "outside.example."
)

type zonesLab struct {
	*lab.Lab
	client          *lab.Client
	w               *lab.Workload
	provider, local []*lab.NameServer
}

// newZonesLab fails its test if a name that begins with inside reaches the provider, or one with outside the node.
func newZonesLab(t *testing.T, change ...func(*lab.Client)) *zonesLab {
	t.Helper()
	return newZonesLabWith(t, nil, change...)
}

func newZonesLabWith(t *testing.T, args []string, change ...func(*lab.Client)) *zonesLab {
	t.Helper()
	l := &zonesLab{Lab: newLab(t)}
	l.Gateway.Configure("lo", provider4+"/32", provider6+"/128")
	l.Node.Configure("lo", cluster+"/32", consul+"/32", corp+"/128")
	l.provider = []*lab.NameServer{l.Gateway.NameServer(provider4, 53), l.Gateway.NameServer(provider6, 53)}
	l.local = []*lab.NameServer{l.Node.NameServer(cluster, 53), l.Node.NameServer(corp, 53), l.Node.NameServer(consul, 8600)}
	l.client = l.Secret("vpn", onlyDNS(provider4+", "+provider6, change...))
	l.w = l.Workload(append(args, vpn, zones)...)
	l.w.Sysctl("ipv4/conf/all/rp_filter", "1")
	l.Network(allowAll).MustAdd(l.w)
	l.w.SeenAs(lab.Inside4)
	t.Cleanup(func() {
		for _, server := range l.provider {
			assert.NotContains(t, server.Log(), "inside")
		}
		for _, server := range l.local {
			assert.NotContains(t, server.Log(), "outside")
		}
		assert.Zero(t, l.InClear())
	})
	return l
}

func (l *zonesLab) answeredBy(name string) string {
	return l.w.AnsweredBy(lab.Call{Addr: cluster, Timeout: 8 * time.Second}, name)
}

func TestTunnelSplitsDNS(t *testing.T) {
	for name, allowedIPs := range map[string]string{"full": lab.FullTunnel, "split": lab.SplitTunnel} {
		t.Run(name, func(t *testing.T) {
			l := newZonesLab(t, func(c *lab.Client) { c.AllowedIPs = allowedIPs })
			for _, call := range []lab.Call{{Addr: cluster}, {Addr: provider4}, {Addr: lab.Outside6}, {Addr: consul, Port: 8600}} {
				for _, call.Network = range []string{"udp", "tcp"} {
					for name, want := range map[string]string{
						inside: cluster, "INSIDE.cluster.LOCAL.": cluster, "cluster.local.": cluster, "inside.corp.cluster.local.": corp,
						"inside.service.consul.": consul, "10.0.96.10.in-addr.arpa.": cluster,
						outside: provider4, "outside.xcluster.local.": provider4, `outside\.cluster.local.`: provider4,
						"consul.outside.": provider4, "1.0.77.10.in-addr.arpa.": provider4, ".": provider4,
					} {
						assert.Equal(t, want, l.w.AnsweredBy(call, name), "%s by %+v", name, call)
					}
				}
			}
			for _, name := range []string{"big." + inside, "big." + outside} {
				ask := func(network string, size uint16) *dns.Msg {
					query := new(dns.Msg).SetQuestion(name, dns.TypeTXT)
					if size > 0 {
						query.SetEdns0(size, true)
					}
					reply, err := l.w.Exchange(lab.Call{Network: network, Addr: cluster}, query)
					require.NoError(t, err)
					return reply
				}
				assert.True(t, ask("udp", 0).Truncated)
				assert.Len(t, ask("tcp", 0).Answer, 60)
				assert.Len(t, ask("udp", 4096).Answer, 60)
				assert.True(t, ask("udp", 1232).IsEdns0().Do())
			}
			// A resolver needs no bypass, and gets none.
			if allowedIPs == lab.FullTunnel {
				l.w.RequireBlocked(lab.Call{Addr: cluster, Port: 80, Source: underlay4}, l.Node, func() { l.answeredBy(inside) })
			}
			require.NoError(t, l.Network().Check(l.w))
			requireNoPrivileges(t, l.Forwarders()[0])
			require.NoError(t, l.Network().Del(l.w))
			l.RequireClean(l.w)
		})
	}
}

// TestTunnelSendsNoLookUpToTheWrongResolver asks from fresh sockets, which now and then get a port that the forwarder has just used.
// Few ports make that happen at once. KEYBRIDGE_LOOKUPS asks for a longer run, with the kernel's usual ports.
func TestTunnelSendsNoLookUpToTheWrongResolver(t *testing.T) {
	for shape, allowedIPs := range tunnelShapes {
		t.Run(shape, func(t *testing.T) {
			l := newZonesLab(t, func(c *lab.Client) { c.AllowedIPs = allowedIPs })
			lookUps, err := strconv.Atoi(os.Getenv("KEYBRIDGE_LOOKUPS"))
			if err != nil {
				lookUps = 300
				l.w.Sysctl("ipv4/ip_local_port_range", "40000 40063")
			}
			calls := []lab.Call{{Addr: consul, Port: 8600}, {Addr: provider4}, {Addr: cluster}, {Addr: corp}}
			names := [][2]string{{"inside.service.consul.", consul}, {outside, provider4}, {inside, cluster}, {"inside.corp.cluster.local.", corp}}
			random := rand.New(rand.NewPCG(1, 2))
			wrong := 0
			for range lookUps {
				name := names[random.IntN(len(names))]
				if l.w.AnsweredBy(calls[random.IntN(len(calls))], name[0]) != name[1] {
					wrong++
				}
			}
			assert.Zero(t, wrong, "of %d look-ups", lookUps)
		})
	}
}

// TestTunnelDropsAQueryThatMissesTheRedirect keeps a flow from the time before the workload had zones.
func TestTunnelDropsAQueryThatMissesTheRedirect(t *testing.T) {
	l := newZonesLab(t, split)
	network := l.Network(allowAll)
	l.w.SetArgs(vpn)
	network.MustAdd(l.w)
	ask := func(conn *dns.Conn, name string) error {
		return conn.WriteMsg(new(dns.Msg).SetQuestion(name, dns.TypeTXT))
	}
	flows := map[string]*dns.Conn{}
	for name, server := range map[string]string{outside: consul + ":8600", inside: provider4 + ":53"} {
		l.w.Must(func() (err error) { flows[name], err = dns.Dial("udp", server); return err })
		defer flows[name].Close()
		require.NoError(t, ask(flows[name], "earlier.example."))
		_, err := flows[name].ReadMsg()
		require.NoError(t, err, "the control")
	}
	l.w.SetArgs(vpn, zones)
	network.MustAdd(l.w)
	for name, conn := range flows {
		require.ErrorIs(t, ask(conn, name), syscall.EPERM)
	}
	assert.Equal(t, provider4, l.answeredBy(outside))
}

func TestTunnelSmugglesNoNamePastItsZones(t *testing.T) {
	l := newZonesLab(t)
	record := func(name string) []dns.RR {
		return []dns.RR{&dns.TXT{Hdr: dns.RR_Header{Name: name, Rrtype: dns.TypeTXT, Class: dns.ClassINET}, Txt: []string{name}}}
	}
	for _, names := range [][2]string{{inside, outside}, {outside, inside}} {
		for _, network := range []string{"udp", "tcp"} {
			for _, tt := range []struct {
				change func(*dns.Msg)
				code   int
			}{
				{func(m *dns.Msg) {
					m.Question = append(m.Question, dns.Question{Name: names[1], Qtype: dns.TypeA, Qclass: dns.ClassINET})
				}, dns.RcodeFormatError},
				{func(m *dns.Msg) { m.Question = nil; m.Extra = record(names[1]) }, dns.RcodeFormatError},
				{func(m *dns.Msg) { m.Opcode, m.Ns = dns.OpcodeUpdate, record(names[1]) }, dns.RcodeNotImplemented},
				{func(m *dns.Msg) { m.Answer, m.Ns, m.Extra = record(names[1]), record(names[1]), record(names[1]) }, dns.RcodeSuccess},
			} {
				query := new(dns.Msg).SetQuestion(names[0], dns.TypeTXT)
				tt.change(query)
				reply, err := l.w.Exchange(lab.Call{Network: network, Addr: cluster}, query)
				require.NoError(t, err)
				assert.Equal(t, tt.code, reply.Rcode)
			}
		}
		whole, err := (&dns.Msg{Question: []dns.Question{{Name: names[0]}, {Name: names[1]}}}).Pack()
		require.NoError(t, err)
		var conn net.Conn
		l.w.Must(func() (err error) { conn, err = net.Dial("udp", cluster+":53"); return err })
		for end := range whole {
			_, _ = conn.Write(whole[:end])
		}
		require.NoError(t, conn.Close())
	}
	assert.Equal(t, cluster, l.answeredBy(inside))
	assert.Contains(t, l.local[0].Log(), "inside", "the control")
	assert.Contains(t, l.provider[0].Log(), "outside", "the control")
}

func TestTunnelKeepsItsZonesApartUnderFaults(t *testing.T) {
	l := newZonesLab(t)
	l.provider[0].Mute(true)
	assert.Equal(t, provider6, l.answeredBy(outside), "the first server is silent")
	l.provider[0].Mute(false)

	l.local[0].Mute(true)
	assert.Equal(t, "SERVFAIL", l.answeredBy(inside), "the zone's resolver is silent")
	l.local[0].Mute(false)

	// The tunnel is silent, and more queries wait for it than the forwarder takes.
	restore := l.Internet.DropForwarded(lab.To(lab.Endpoint4))
	var conn net.Conn
	l.w.Must(func() (err error) { conn, err = net.Dial("udp", cluster+":53"); return err })
	defer conn.Close()
	query, err := new(dns.Msg).SetQuestion(outside, dns.TypeA).Pack()
	require.NoError(t, err)
	for range 6 {
		for range 100 {
			_, _ = conn.Write(query)
		}
		assert.Equal(t, cluster, l.answeredBy(inside))
	}
	assert.Equal(t, "SERVFAIL", l.answeredBy(outside))
	restore()

	for name, kill := range map[string]func(){
		"engine": func() { l.KillTunnel(l.w.Host) },
		"forwarder": func() {
			require.NoError(t, syscall.Kill(l.Forwarders()[0], syscall.SIGKILL))
			awaitFlags(l.Lab, l.w, "no-forwarder")
		},
	} {
		kill()
		for _, network := range []string{"udp", "tcp"} {
			assert.NotContains(t, []string{provider4, provider6, cluster}, l.w.AnsweredBy(lab.Call{Network: network, Addr: cluster}, outside), name)
			assert.NotContains(t, []string{provider4, provider6}, l.w.AnsweredBy(lab.Call{Network: network, Addr: provider4}, inside), name)
		}
		l.Ctl(0, "sync")
		l.Eventually("names resolve again", func() bool { return l.answeredBy(inside) == cluster && l.answeredBy(outside) != "SERVFAIL" })
	}

	forwarder := l.Forwarders()
	onlyDNS(provider6)(l.client)
	l.Store("vpn", l.client.File())
	l.Ctl(0, "sync")
	assert.Equal(t, provider6, l.answeredBy(outside), "after a rotation")
	assert.Equal(t, forwarder, l.Forwarders())

	startAgent(l.Lab, "--interval", "1000h")
	defer takeStoreDown(l.Lab)()
	require.NoError(t, syscall.Kill(forwarder[0], syscall.SIGKILL))
	l.Eventually("the agent has revived it", func() bool { return l.answeredBy(inside) == cluster && !slices.Equal(forwarder, l.Forwarders()) })
}

func TestTunnelResolvesBesideASilentZone(t *testing.T) {
	l := newZonesLab(t)
	l.local[0].Mute(true)
	query := new(dns.Msg).SetQuestion(inside, dns.TypeA)
	for range 10 {
		for _, network := range slices.Repeat([]string{"udp", "tcp"}, 20) {
			l.w.Must(func() error {
				conn, err := dns.Dial(network, cluster+":53")
				if err != nil {
					return err
				}
				t.Cleanup(func() { _ = conn.Close() })
				time.AfterFunc(5*time.Second, func() { _ = conn.Close() })
				return conn.WriteMsg(query)
			})
		}
		for _, network := range []string{"udp", "tcp"} {
			assert.Equal(t, provider4, l.w.AnsweredBy(lab.Call{Network: network, Addr: cluster, Timeout: 3 * time.Second}, outside), network)
		}
	}
}

func TestTunnelHasAForwarderOnlyForZones(t *testing.T) {
	l := newZonesLab(t)
	for _, args := range [][]string{{vpn}, {vpn, zones, "KEYBRIDGE_DNS=keep"}} {
		l.w.SetArgs(args...)
		l.Network(allowAll).MustAdd(l.w)
		assert.Empty(t, l.Forwarders())
	}
	l.w.SetArgs(vpn, "KEYBRIDGE_ZONES=consul@"+consul+":8600")
	_, err := l.Network().Add(l.w)
	lab.RequireCode(t, err, 100, "does not allow")
	bounded := l.Network(JSON{"allow": JSON{"secret": true, "zones": []string{"CONSUL.@" + consul + ":8600"}}})
	bounded.MustAdd(l.w)
	assert.Equal(t, consul, l.answeredBy("inside.consul."))
	l.w.SetArgs(vpn, "KEYBRIDGE_ZONES=com@"+consul+":8600")
	_, err = bounded.Add(l.w)
	lab.RequireCode(t, err, 100, "outside allow.zones")
}

func TestTunnelResolvesThroughAMeshsProxy(t *testing.T) {
	const second = "10.77.53.2"
	ask := func(t *testing.T, w *lab.Workload, proxy *lab.AmbientProxy, name, want string) {
		t.Helper()
		for _, network := range []string{"udp", "tcp"} {
			before := proxy.Queries()
			assert.Equal(t, want, w.AnsweredBy(lab.Call{Network: network, Addr: cluster, Timeout: 8 * time.Second}, name), network)
			assert.Equal(t, before+1, proxy.Queries(), "over %s, it passes the proxy once", network)
		}
	}
	t.Run("zones", func(t *testing.T) {
		l := newZonesLab(t)
		proxy := l.w.CaptureDNS(cluster)
		for range 2 {
			ask(t, l.w, proxy, inside, cluster)
			ask(t, l.w, proxy, "inside.service.consul.", consul)
			ask(t, l.w, proxy, outside, provider4)
			// That makes keybridge's chains the newer ones.
			l.w.DeleteKillSwitch()
			l.Ctl(0, "sync")
		}
	})
	for name, servers := range map[string]string{"one server": provider4, "two servers": provider4 + ", " + second} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			l.Gateway.Configure("lo", provider4+"/32", second+"/32")
			l.Gateway.NameServer(provider4, 53)
			l.Secret("vpn", onlyDNS(servers))
			w := l.Network().Attach(vpn)
			w.SeenAs(lab.Inside4)
			ask(t, w, w.CaptureDNS(cluster), outside, provider4)
			assert.Zero(t, l.InClear())
		})
	}
}

// TestTunnelHearsARefusalAtOnce has a server whose port is closed. Without its ICMP error the forwarder would wait for 4.5 s.
func TestTunnelHearsARefusalAtOnce(t *testing.T) {
	for _, server := range []string{"10.77.53.9", "fd77::53:9"} {
		t.Run(server, func(t *testing.T) {
			l := newZonesLab(t, onlyDNS(server))
			l.Gateway.Configure("lo", cidr.Single(netip.MustParseAddr(server)).String())
			l.Eventually("the query fails at once", func() bool {
				return l.w.AnsweredBy(lab.Call{Addr: cluster, Timeout: 3 * time.Second}, outside) == "SERVFAIL"
			})
		})
	}
}
