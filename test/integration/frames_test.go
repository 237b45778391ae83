package integration

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// framesBy lists each way in which a packet socket could send to the protected addresses, by a link that is on a bridge of the node.
func framesBy(l *lab.Lab, link, bridge string, sources [2]string) map[string]lab.Frame {
	frames := map[string]lab.Frame{}
	for family, addr := range protected {
		at := func(addr string, port uint16) netip.AddrPort {
			return netip.AddrPortFrom(netip.MustParseAddr(addr), port)
		}
		for name, change := range map[string]func(*lab.Frame){
			"plainly":         func(*lab.Frame) {},
			"past the qdisc":  func(f *lab.Frame) { f.Options = [][3]int{{unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1}} },
			"with the mark":   func(f *lab.Frame) { f.Options = [][3]int{{unix.SOL_SOCKET, unix.SO_MARK, datapath.Mark}} },
			"declared as ARP": func(f *lab.Frame) { f.ClaimsARP = true },
			"on DHCP's ports": func(f *lab.Frame) { f.From, f.To = at(sources[family], 68), at(addr, 67) },
		} {
			f := lab.Frame{Link: link, NextHop: l.Node.Link(bridge).Attrs().HardwareAddr, From: at(sources[family], 4000), To: at(addr, 9)}
			change(&f)
			frames[name+" to "+addr] = f
		}
	}
	return frames
}

func requireFramesStopped(l *lab.Lab, w *lab.Workload, frames map[string]lab.Frame) {
	l.Helper()
	arrivals := l.Internet.Arrivals()
	for name, f := range frames {
		w.SendFrame(f)
		w.SeenAs(f.To.Addr().String())
		require.Zero(l, arrivals.Packets(), name)
	}
	require.Zero(l, l.InClear())
}

// requireFramesLeak is the control.
func requireFramesLeak(l *lab.Lab, w *lab.Workload, frames map[string]lab.Frame) {
	l.Helper()
	for name, f := range frames {
		arrivals := l.Internet.Arrivals()
		l.Eventually("a frame sent "+name+" arrives", func() bool { w.SendFrame(f); return arrivals.Packets() > 0 })
	}
	l.InClear()
}

func TestTunnelStopsPacketSockets(t *testing.T) {
	for shape, allowedIPs := range tunnelShapes {
		t.Run(shape, func(t *testing.T) {
			l := newLab(t)
			l.Secret("vpn", func(c *lab.Client) { c.AllowedIPs = allowedIPs })
			network := l.Network()
			w := network.Attach(vpn)
			frames := framesBy(l, "eth0", "kb0", [2]string{underlay4, underlay6})
			requireFramesStopped(l, w, frames)
			assert.Regexp(t, "packet sockets +the kill switch stops them", l.Ctl(lab.AnyCode, "doctor"))

			// A probe needs ARP and neighbour discovery, and its reply has a route.
			for _, addr := range []string{underlay4, underlay6} {
				w.Serve(addr, lab.Port)
				network.Attach().SeenAs(addr)
			}
			// A DHCP client's broadcast reaches the link, and goes no further.
			discover := frames["on DHCP's ports to "+lab.Inside4]
			discover.NextHop = bytes.Repeat([]byte{0xff}, 6)
			requireFramesStopped(l, w, map[string]lab.Frame{"as a broadcast": discover})
			discover.To = netip.MustParseAddrPort("255.255.255.255:67")
			onLink := l.Node.Arrivals()
			l.Eventually("the broadcast arrives", func() bool { w.SendFrame(discover); return onLink.Packets() > 0 })

			w.DeleteFrameFilter()
			requireFramesLeak(l, w, frames)
			assert.Equal(t, []reconcile.Flag{"no-frame-filter"}, reportOf(l, w).Flags)
			assert.Contains(t, l.Ctl(0, "sync"), "frame filter")
			requireFramesStopped(l, w, frames)
			require.NoError(t, network.Del(w))
			assert.Empty(t, w.Contents())
		})
	}
}

func TestTunnelStopsPacketSocketsOnALaterLink(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	w := l.Network().Attach(vpn)
	second := l.Conflist(lab.Encode(JSON{"cniVersion": "1.1.0", "name": "second", "plugins": []JSON{l.Bridge(JSON{
		"bridge": "kb1", "isDefaultGateway": nil, "isGateway": true,
		"ipam": JSON{"type": "host-local", "dataDir": l.Path("leases"), "ranges": [][]JSON{{{"subnet": "10.89.0.0/16"}}, {{"subnet": "fd89::/64"}}}},
	})}}))
	other := *w
	other.Args = nil
	add := func(name string) map[string]lab.Frame {
		other.IfName = name
		ips := second.MustAdd(&other).IPs
		return framesBy(l, name, "kb1", [2]string{ips[0].Address.IP.String(), ips[1].Address.IP.String()})
	}

	frames := add("net1")
	requireFramesLeak(l, w, frames)
	assert.Equal(t, []reconcile.Flag{"no-frame-filter"}, reportOf(l, w).Flags)
	require.NoError(t, l.Network().Check(w), "Nomad would replace the namespace")
	l.Ctl(0, "sync")
	requireFramesStopped(l, w, frames)

	startAgent(l, "--interval", "1000h")
	require.NoError(t, second.Del(&other))
	frames = add("net2")
	awaitFlags(l, w)
	requireFramesStopped(l, w, frames)
}

func TestMemberStopsPacketSockets(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	w := l.Network().Attach(vpn, share)
	frames := framesBy(l, "eth0", "kb0", [2]string{underlay4, underlay6})
	requireFramesStopped(l, w, frames)
	w.DeleteFrameFilter()
	requireFramesLeak(l, w, frames)
}
