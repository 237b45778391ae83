package integration

import (
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// A ruleLab has one tunnelled workload, and a plain neighbour.
type ruleLab struct {
	*lab.Lab
	client       *lab.Client
	network      *lab.Network
	w, neighbour *lab.Workload
}

// A ruleCase shows what one rule of the kill switch is for: a packet's fate changes without it.
type ruleCase struct {
	// rule is the chain and the comment.
	rule string
	// admits is set for a rule without which the packet does not arrive.
	admits bool
	// secret, inbound and setting change a full tunnel with DNS and no open port.
	secret           func(*lab.Client)
	inbound, setting string
	// arrange returns the count, and a way to send the packet.
	arrange func(*ruleLab) (*lab.Arrivals, func())
}

func attempt(from, at *lab.Host, call lab.Call) (*lab.Arrivals, func()) {
	return at.Arrivals(), func() { from.Attempt(call) }
}

func outward(call lab.Call) func(*ruleLab) (*lab.Arrivals, func()) {
	return func(l *ruleLab) (*lab.Arrivals, func()) { return attempt(l.w.Host, l.Internet, call) }
}

// handshakeProbe admits one endpoint. Neither another port of it nor a packet without the mark gets there in clear.
func handshakeProbe(addr string) func(*ruleLab) (*lab.Arrivals, func()) {
	return func(l *ruleLab) (*lab.Arrivals, func()) {
		ns, err := recordOf(l.Lab, l.w).NetNS.Open()
		require.NoError(l, err)
		defer ns.Close()
		killSwitch, err := firewall.Open(ns)
		require.NoError(l, err)
		defer killSwitch.Close()
		require.NoError(l, killSwitch.AdmitHandshakeProbe(netip.AddrPortFrom(netip.MustParseAddr(addr), lab.GatewayPort)))
		source := map[string]string{lab.Outside4: underlay4, lab.Outside6: underlay6}[addr]
		for _, call := range []lab.Call{{Port: lab.GatewayPort + 1, Mark: datapath.Mark}, {Port: lab.GatewayPort, Source: source}} {
			call.Network, call.Addr = "udp", addr
			l.w.RequireBlocked(call, l.Internet, func() { l.w.SeenAs(lab.Gateway4) })
		}
		return outward(lab.Call{Network: "udp", Addr: addr, Port: lab.GatewayPort, Mark: datapath.Mark})(l)
	}
}

func toGateway(call lab.Call) func(*ruleLab) (*lab.Arrivals, func()) {
	return func(l *ruleLab) (*lab.Arrivals, func()) { return attempt(l.w.Host, l.Gateway.Host, call) }
}

func fromGateway(call lab.Call) func(*ruleLab) (*lab.Arrivals, func()) {
	return func(l *ruleLab) (*lab.Arrivals, func()) { return attempt(l.Gateway.Host, l.w.Host, call) }
}

// pingBack counts the replies to a host's pings.
func pingBack(from func(*ruleLab) *lab.Host, addr string) func(*ruleLab) (*lab.Arrivals, func()) {
	return func(l *ruleLab) (*lab.Arrivals, func()) {
		return attempt(from(l), from(l), lab.Call{Network: "ping", Addr: addr})
	}
}

func node(l *ruleLab) *lab.Host     { return l.Node }
func workload(l *ruleLab) *lab.Host { return l.w.Host }

func fromNeighbour(addr, via string) func(*ruleLab) (*lab.Arrivals, func()) {
	return func(l *ruleLab) (*lab.Arrivals, func()) {
		l.neighbour.Route(netip.PrefixFrom(netip.MustParseAddr(addr), netip.MustParseAddr(addr).BitLen()).String(), via)
		return attempt(l.neighbour.Host, l.w.Host, lab.Call{Network: "udp", Addr: addr})
	}
}

func onlyDNS(servers string, more ...func(*lab.Client)) func(*lab.Client) {
	return func(c *lab.Client) {
		c.Extra = "DNS = " + servers
		for _, change := range more {
			change(c)
		}
	}
}

// formerEndpoint returns both ends of a flow like the tunnel's own, to an endpoint that has since moved.
func formerEndpoint(l *ruleLab) (near, far *net.UDPConn, caller net.Addr) {
	at := &net.UDPAddr{IP: net.ParseIP(lab.Outside4), Port: lab.GatewayPort}
	l.Internet.Must(func() (err error) { far, err = net.ListenUDP("udp", at); return err })
	endpointAt(lab.Outside4)(l.client)
	l.Store("vpn", l.client.File())
	l.Ctl(0, "sync")
	l.w.Must(func() error {
		conn, err := (&net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
			return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, datapath.Mark) })
		}}).Dial("udp", at.String())
		near, _ = conn.(*net.UDPConn)
		return err
	})
	l.Cleanup(func() { _, _ = near.Close(), far.Close() })
	_, err := near.Write([]byte("?"))
	for n := 0; err == nil && n != 1; {
		n, caller, err = far.ReadFrom(make([]byte, 2048))
	}
	require.NoError(l, err)
	endpointAt(lab.Endpoint4)(l.client)
	l.Store("vpn", l.client.File())
	l.Ctl(0, "sync")
	lab.Tag(l, near)
	lab.Tag(l, far)
	return near, far, caller
}

// countICMPv6 knows the sender by the end of its link-local address, which is that of its MAC.
func countICMPv6(h *lab.Host, sender net.HardwareAddr, kind byte) *lab.Arrivals {
	return h.Count(nftables.ChainHookPrerouting, map[nftables.TableFamily][]expr.Any{nftables.TableFamilyIPv6: {
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, &expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_ICMPV6}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Len: 1}, &expr.Cmp{Register: 1, Data: []byte{kind}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 21, Len: 3}, &expr.Cmp{Register: 1, Data: sender[3:]},
	}})
}

// pingFrom is the provider's ping from a source of its choice.
func pingFrom(source, addr string) func(*ruleLab) (*lab.Arrivals, func()) {
	return func(l *ruleLab) (*lab.Arrivals, func()) {
		l.Gateway.Configure("lo", cidr.Single(netip.MustParseAddr(source)).String())
		return attempt(l.Gateway.Host, l.w.Host, lab.Call{Network: "ping", Addr: addr, Source: source})
	}
}

func inboundConnection(l *ruleLab) net.Conn {
	l.w.Serve(underlay4, lab.Port)
	conn, _, err := l.Node.Dial(lab.Call{Addr: underlay4})
	require.NoError(l, err)
	l.Cleanup(func() { _ = conn.Close() })
	return conn
}

// tcpWith matches the segments over IPv4 that have a flag.
func tcpWith(flag byte) map[nftables.TableFamily][]expr.Any {
	return map[nftables.TableFamily][]expr.Any{nftables.TableFamilyIPv4: {
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}, &expr.Cmp{Register: 1, Data: []byte{unix.IPPROTO_TCP}},
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 13, Len: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{flag}, Xor: []byte{0}}, &expr.Cmp{Register: 1, Data: []byte{flag}},
	}}
}

// testedElsewhere matches the rules that work through what they have seen of earlier packets, so that
// deleting one changes no single packet's fate. Each has a test that fails without it:
// TestTunnelPassesOverADeadResolver, TestTunnelResetsAnInboundConnectionThatWasForgotten and
// TestTunnelIsUnansweredOnlyWhenItIs.
var testedElsewhere = regexp.MustCompile(`: (failover|record |resets from those|inbound connections that it has forgotten)`)

const tunnel4, tunnel6 = "10.77.0.2", "fd77::2"

var ruleCases = []ruleCase{
	{rule: "egress: through the tunnel", admits: true, arrange: outward(lab.Call{Addr: lab.Inside4})},
	{rule: "egress: loopback", admits: true, arrange: pingBack(workload, "127.0.0.1")},
	{rule: "egress: the tunnel's own datagrams, IPv4", admits: true, arrange: outward(lab.Call{Addr: lab.Inside4})},
	{rule: "egress: the tunnel's own datagrams, IPv6", admits: true, secret: endpointAt(lab.Endpoint6), arrange: outward(lab.Call{Addr: lab.Inside4})},
	{rule: "egress: a handshake probe, IPv4", admits: true, arrange: handshakeProbe(lab.Outside4)},
	{rule: "egress: a handshake probe, IPv6", admits: true, arrange: handshakeProbe(lab.Outside6)},
	{rule: "egress: to a former endpoint", secret: split, arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		near, _, _ := formerEndpoint(l)
		return l.Internet.Arrivals(), func() { _, _ = near.Write([]byte("?")) }
	}},
	{rule: "egress: replies on inbound connections", admits: true, arrange: pingBack(node, underlay4)},
	{rule: "egress: multicast listener and neighbour discovery", admits: true, arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		bridge := l.Node.Link("kb0").Attrs().Index
		return l.w.Arrivals(), func() {
			l.Node.Must(func() error {
				_ = netlink.NeighDel(&netlink.Neigh{LinkIndex: bridge, IP: net.ParseIP(underlay6)}) // There may be none.
				return nil
			})
			l.Node.Attempt(lab.Call{Network: "udp", Addr: underlay6})
		}
	}},
	{rule: "egress: multicast listener reports, which snooping bridges need", admits: true, arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		group := byte(0)
		return countICMPv6(l.Node, l.w.Link("eth0").Attrs().HardwareAddr, 143), func() {
			group++
			l.w.Configure("eth0", netip.AddrFrom16([16]byte{0xfd, 0x99, 15: group}).String()+"/128")
		}
	}},
	{rule: "egress: DNS in clear, udp", secret: onlyDNS(lab.Gateway4, split), arrange: outward(lab.Call{Network: "udp", Addr: lab.Outside6, Port: 53, Source: underlay6})},
	{rule: "egress: DNS in clear, tcp", secret: onlyDNS(lab.Gateway4, split), arrange: outward(lab.Call{Addr: lab.Outside6, Port: 53, Source: underlay6})},
	{rule: "egress: protected destinations, IPv4", arrange: outward(lab.Call{Addr: lab.Inside4, Source: underlay4})},
	{rule: "egress: protected destinations, IPv6", arrange: outward(lab.Call{Addr: lab.Inside6, Source: underlay6})},
	{rule: "egress: protected destinations, IPv4", secret: split, arrange: outward(lab.Call{Addr: lab.Inside4, Source: underlay4})},
	{rule: "egress: protected destinations, IPv6", secret: split, arrange: outward(lab.Call{Addr: lab.Inside6, Source: underlay6})},

	{rule: "reset: inbound connections that conntrack knows", admits: true, arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		conn := inboundConnection(l)
		return l.Node.Count(nftables.ChainHookPrerouting, tcpWith(0x08)), func() { _, _ = conn.Write([]byte("?")) }
	}},
	{rule: "ingress: sources that are not routed into the tunnel, IPv4", setting: "KEYBRIDGE_BYPASS=" + lab.Outside4 + "/32", arrange: pingFrom(lab.Outside4, tunnel4)},
	{rule: "ingress: sources that are not routed into the tunnel, IPv6", setting: "KEYBRIDGE_BYPASS=::/0", secret: onlyDNS(lab.Gateway4), arrange: pingFrom(lab.Outside6, tunnel6)},
	{rule: "ingress: the status port", inbound: "all", setting: "KEYBRIDGE_STATUS=7", arrange: fromGateway(lab.Call{Addr: tunnel4})},
	{rule: "ingress: inbound: all", admits: true, inbound: "all", arrange: fromGateway(lab.Call{Addr: tunnel4})},
	{rule: "ingress: replies from the tunnel", admits: true, arrange: pingBack(workload, lab.Inside4)},
	{rule: "ingress: pings from the tunnel, IPv4", admits: true, arrange: fromGateway(lab.Call{Network: "ping", Addr: tunnel4})},
	{rule: "ingress: pings from the tunnel, IPv6", admits: true, arrange: fromGateway(lab.Call{Network: "ping", Addr: tunnel6})},
	{rule: "ingress: inbound, tcp", admits: true, inbound: "7/tcp", arrange: fromGateway(lab.Call{Addr: tunnel4})},
	{rule: "ingress: inbound, udp", admits: true, inbound: "7/udp", arrange: fromGateway(lab.Call{Network: "udp", Addr: tunnel6})},
	{rule: "ingress: new connections from the tunnel", arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		l.client.Attract(underlay6 + "/128")
		return fromGateway(lab.Call{Addr: underlay6})(l)
	}},
	{rule: "ingress: loopback", admits: true, arrange: pingBack(workload, tunnel4)},
	{rule: "ingress: the tunnel's address, from outside it, IPv4", arrange: fromNeighbour(tunnel4, underlay4)},
	{rule: "ingress: the tunnel's address, from outside it, IPv6", arrange: fromNeighbour(tunnel6, underlay6)},
	{rule: "ingress: from an endpoint, IPv4", admits: true, arrange: pingBack(workload, lab.Inside4)},
	{rule: "ingress: from an endpoint, IPv6", admits: true, secret: endpointAt(lab.Endpoint6), arrange: pingBack(workload, lab.Inside4)},
	{rule: "ingress: from a former endpoint", arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		_, far, caller := formerEndpoint(l)
		return l.w.Arrivals(), func() { _, _ = far.WriteTo([]byte("?"), caller) }
	}},
	{rule: "ingress: TCP that did not begin with an inbound SYN", secret: split, arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		var listener net.Listener
		var conn net.Conn
		l.Internet.Must(func() (err error) { listener, err = net.Listen("tcp", lab.Outside4+":8000"); return err })
		l.w.Must(func() (err error) { conn, err = net.Dial("tcp", listener.Addr().String()); return err })
		server, err := listener.Accept()
		require.NoError(l, err)
		l.Cleanup(func() { _, _, _ = listener.Close(), conn.Close(), server.Close() })
		l.client.AllowedIPs = lab.FullTunnel
		l.Store("vpn", l.client.File())
		l.Ctl(0, "sync")
		lab.Tag(l, conn.(*net.TCPConn))
		// As for a connection from before ADD, conntrack first sees the server speak.
		return l.Internet.Arrivals(), func() {
			l.w.Must(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) })
			_, _ = server.Write([]byte("?"))
		}
	}},
	{rule: "ingress: mark inbound connections", admits: true, arrange: pingBack(node, underlay4)},

	{rule: "dns: an endpoint may listen on port 53", admits: true, arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		l.Store("vpn", l.client.File()+"[Peer]\nPublicKey = "+l.Gateway.NewClient().Key.PublicKey().String()+"\nEndpoint = "+lab.Outside4+":53\n")
		l.Ctl(0, "sync")
		return outward(lab.Call{Network: "udp", Addr: lab.Outside4, Port: 53, Mark: datapath.Mark})(l)
	}},
	{rule: "dns: a resolver inside the workload", admits: true, arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		return attempt(l.w.Host, l.w.Host, lab.Call{Network: "udp", Addr: "127.0.0.11", Port: 53})
	}},
	{rule: "dns: the tunnel's own servers, IPv4", admits: true, secret: onlyDNS(lab.Gateway4 + "," + lab.Inside4), arrange: outward(lab.Call{Addr: lab.Inside4, Port: 53})},
	{rule: "dns: the tunnel's own servers, IPv6", admits: true, secret: onlyDNS(lab.Gateway6 + "," + lab.Inside6), arrange: outward(lab.Call{Addr: lab.Inside6, Port: 53})},
	{rule: "dns: redirect DNS, udp, IPv4", admits: true, arrange: toGateway(lab.Call{Network: "udp", Addr: lab.Outside4, Port: 53})},
	{rule: "dns: redirect DNS, tcp, IPv4", admits: true, arrange: toGateway(lab.Call{Addr: lab.Outside4, Port: 53})},
	{rule: "dns: redirect DNS, udp, IPv6", admits: true, arrange: toGateway(lab.Call{Network: "udp", Addr: lab.Outside6, Port: 53})},
	{rule: "dns: redirect DNS, tcp, IPv6", admits: true, arrange: toGateway(lab.Call{Addr: lab.Outside6, Port: 53})},

	{rule: "forward: nothing is forwarded from the tunnel", secret: split, inbound: "all", arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		l.w.Sysctl("ipv6/conf/all/forwarding", "1")
		l.client.Attract("fd88::3/128")
		return attempt(l.Gateway.Host, l.neighbour.Host, lab.Call{Network: "udp", Addr: "fd88::3"})
	}},
	{rule: "forward: nothing is forwarded into the tunnel", arrange: func(l *ruleLab) (*lab.Arrivals, func()) {
		l.w.Sysctl("ipv6/conf/all/forwarding", "1")
		l.neighbour.Configure("lo", tunnel6+"/128")
		l.neighbour.Route(lab.Gateway6+"/128", underlay6)
		return attempt(l.neighbour.Host, l.Gateway.Host, lab.Call{Network: "udp", Addr: lab.Gateway6, Source: tunnel6})
	}},
}

// eachRule calls f with the name of each rule of the workload's kill switch, and then sends what f has queued.
func eachRule(w *lab.Workload, f func(c *nftables.Conn, name string, rule *nftables.Rule)) {
	w.Must(func() error {
		c := new(nftables.Conn)
		chains, err := c.ListChainsOfTableFamily(nftables.TableFamilyINet)
		for _, chain := range chains {
			rules, err := c.GetRules(chain.Table, chain)
			if err != nil {
				return err
			}
			for _, rule := range rules {
				comment, _ := userdata.GetString(rule.UserData, userdata.TypeComment)
				why, _, _ := strings.Cut(comment, " #")
				f(c, chain.Name+": "+why, rule)
			}
		}
		if err != nil {
			return err
		}
		return c.Flush()
	})
}

// TestTunnelNeedsEachRule deletes each rule of the kill switch in turn. A new rule fails it until it has a case.
func TestTunnelNeedsEachRule(t *testing.T) {
	for _, tt := range ruleCases {
		t.Run(tt.rule, func(t *testing.T) {
			l := &ruleLab{Lab: newLab(t)}
			l.client, l.network, l.w = l.Secret("vpn", withDNS, func(c *lab.Client) {
				if tt.secret != nil {
					tt.secret(c)
				}
			}), l.Network(allowAll), l.Workload(vpn)
			if tt.inbound != "" {
				l.w.SetArgs(vpn, "KEYBRIDGE_INBOUND="+tt.inbound)
			}
			if key, value, ok := strings.Cut(tt.setting, "="); ok {
				l.w.Args = append(l.w.Args, [2]string{key, value})
			}
			l.w.Sysctl("ipv4/conf/all/rp_filter", "2")
			l.network.MustAdd(l.w)
			l.neighbour = l.network.Attach()
			l.w.SeenAs(lab.Gateway4)

			arrivals, send := tt.arrange(l)
			arrives := func() { l.Eventually("the packet arrives", func() bool { send(); return arrivals.Packets() > 0 }) }
			// A round trip through the tunnel comes after whatever went the same way before it.
			drain := func() { l.w.SeenAs(lab.Gateway4) }
			if tt.admits {
				arrives()
			} else {
				send()
				drain()
				require.Zero(t, arrivals.Packets())
			}
			drain()

			eachRule(l.w, func(c *nftables.Conn, name string, rule *nftables.Rule) {
				assert.True(t, testedElsewhere.MatchString(name) || slices.ContainsFunc(ruleCases, func(c ruleCase) bool { return c.rule == name }), "the rule %q has no case", name)
				if name == tt.rule {
					require.NoError(t, c.DelRule(rule))
				}
			})
			require.ErrorContains(t, l.network.Check(l.w), "kill switch has been changed")
			if !tt.admits {
				arrives()
				return
			}
			before := arrivals.Packets()
			send()
			list(l.Lab, 1) // The tunnel may be broken now, so this is the only pause there is.
			assert.Equal(t, before, arrivals.Packets())
		})
	}
}
