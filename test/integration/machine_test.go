package integration

import (
	"errors"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file tests what a gateway does to its machine.

// newGatewayWithLAN returns a gateway that has not been started and does not forward, and a host on its second network.
func newGatewayWithLAN(l *lab.Lab) (*lab.TicketGateway, *lab.Host) {
	g := l.NewTicketGateway(JSON{"requireSource": true})
	g.Sysctl("ipv4/ip_forward", "0")
	lan := g.Attach(l, "lan", "192.168.7.", "fd07::")
	g.Serve("192.168.7.1", lab.Port)
	g.Serve("fd07::1", lab.Port)
	l.Internet.Route("192.168.7.0/24", g.Own4)
	l.Internet.Route("fd07::/64", g.Own6)
	return g, lan
}

var bothFamilies = []string{lab.Inside4, lab.Inside6}

func TestTunnelGatewayLeavesItsMachineAsItFoundIt(t *testing.T) {
	l := newLab(t)
	g, lan := newGatewayWithLAN(l)
	g.Sysctl("ipv4/conf/all/accept_redirects", "0")
	g.Arrivals() // This loads conntrack, which has sysctls of its own.
	before := g.Settings()
	w := byHand(l, g.Start(), "billing", 1)
	requireNoRouter := func() {
		for _, addr := range bothFamilies {
			lan.RequireBlocked(lab.Call{Network: "udp", Addr: addr}, l.Internet, func() {
				lan.SeenAs("192.168.7.1")
				lan.SeenAs("fd07::1")
				g.SeenAs(addr)
			})
		}
	}
	assert.Equal(t, []string{g.Source4, g.Source6}, []string{w.SeenAs(lab.Inside4), w.SeenAs(lab.Inside6)})
	requireNoRouter()
	release := g.HoldTable()
	requireNoRouter()
	release()

	g.Stop(syscall.SIGTERM)
	g.Ctl(0, "down")
	assert.ElementsMatch(t, before, g.Settings())
}

func TestTunnelGatewayLetsItsMachineForwardForOthers(t *testing.T) {
	for _, when := range []string{"before its start", "after its start"} {
		t.Run(when, func(t *testing.T) {
			l := newLab(t)
			g, lan := newGatewayWithLAN(l)
			if when == "after its start" {
				g.Start()
			}
			g.Sysctl("ipv4/ip_forward", "1")
			g.Sysctl("ipv6/conf/all/forwarding", "1")
			if g.Process == nil {
				g.Start()
			}
			requireRouter := func() {
				lan.AwaitSeenAs(lab.Inside4, "192.168.7.2")
				lan.AwaitSeenAs(lab.Inside6, "fd07::2")
			}
			requireRouter()
			assert.Equal(t, g.Source4, byHand(l, g, "billing", 1).SeenAs(lab.Inside4))
			g.Stop(syscall.SIGTERM)
			g.Ctl(0, "down")
			requireRouter()
		})
	}
}

func TestTunnelGatewayKeepsItsServicesClosedWithoutItsTable(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	w := byHand(l, g, "billing", 1)
	w.SeenAs(lab.Inside4)
	var service *net.UDPConn
	g.Must(func() (err error) {
		service, err = net.ListenUDP("udp", &net.UDPAddr{Port: 9})
		return err
	})
	defer service.Close()

	defer g.HoldTable()()
	for _, addr := range []string{g.Own4, g.Own6, "10.78.0.1"} {
		before := g.Received("kbgw0")
		w.Attempt(lab.Call{Network: "udp", Addr: addr, Port: 9})
		l.Eventually("the link has carried it", func() bool { return g.Received("kbgw0") > before })
	}
	// The control is the first datagram that the service gets.
	l.Internet.Attempt(lab.Call{Network: "udp", Addr: g.Own4, Port: 9})
	_, from, err := service.ReadFromUDPAddrPort(make([]byte, 100))
	require.NoError(t, err)
	assert.NotRegexp(t, `10\.78\.|fd78:`, from.String())
}

func TestTunnelGatewayRoutesASourceAsItsMachineDoes(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway()
	// The second uplink leads to the internet too. The first drops the sources, as a provider does that has not given them out.
	peer, err := os.Open(g.Path)
	require.NoError(t, err)
	defer peer.Close()
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = "second", "uplink2", netlink.NsFd(peer.Fd())
	l.Internet.Must(func() error { return netlink.LinkAdd(veth) })
	l.Internet.Configure("second", "198.19.9.1/24", "2001:db8:b::1/64")
	g.Configure("uplink2", "198.19.9.2/24", "2001:db8:b::2/64")
	g.Config["profiles"] = JSON{"open": JSON{}, "billing": JSON{"source": []string{"198.19.9.2", "2001:db8:b::2"}}}
	l.Internet.DropForwarded(lab.From("198.19.9.2"), lab.ComesBy("gateway1"))
	l.Internet.Sysctl("ipv4/conf/gateway1/rp_filter", "1")
	g.Sysctl("ipv4/conf/uplink2/rp_filter", "1")
	billing, open := byHand(l, g.Start(), "billing", 1), byHand(l, g, "open", 2)

	for source, router := range map[string]string{"198.19.9.2": "198.19.9.1", "2001:db8:b::2": "2001:db8:b::1"} {
		rule := netlink.NewRule()
		rule.Src = netlink.NewIPNet(net.ParseIP(source))
		rule.Table = 100
		g.Must(func() error {
			return errors.Join(netlink.RouteAdd(&netlink.Route{Gw: net.ParseIP(router), Table: 100}), netlink.RuleAdd(rule))
		})
	}
	billing.AwaitSeenAs(lab.Inside4, "198.19.9.2")
	before := l.Internet.Received("second")
	for range 20 {
		assert.Equal(t, "2001:db8:b::2", billing.SeenAs(lab.Inside6))
	}
	assert.Greater(t, l.Internet.Received("second"), before+40)
	assert.Equal(t, g.Own4, open.SeenAs(lab.Inside4))

	g.Stop(syscall.SIGTERM)
	g.Ctl(0, "down")
	assert.Len(t, g.Rules(), 2, "only the machine's own are left")
}
