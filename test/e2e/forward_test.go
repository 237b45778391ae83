//go:build e2e

package e2e

import (
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// startMiniupnpd has a gateway forward ports by NAT-PMP.
func startMiniupnpd(t *testing.T, l *lab.Lab, g *lab.Gateway, rules ...string) *exec.Cmd {
	t.Helper()
	run(t, g.Host, "nft", `table inet ports { chain accepted {}; chain mapped {}; chain unused {}; chain in { type nat hook prerouting priority -100; jump mapped; }; }`)
	// It refuses to work for an address that is set aside for tests. This one is only what it says it has.
	return startOn(t, l, g.Host, "miniupnpd", "-d", "-P", l.Path(g.Device+".pid"), "-f", l.WriteFile("servers/"+g.Device+".conf", `ext_ifname=uplink
ext_ip=192.0.3.1
listening_ip=`+g.Device+`
enable_natpmp=yes
enable_upnp=no
min_lifetime=10
upnp_table_name=ports
upnp_nat_table_name=ports
upnp_forward_chain=accepted
upnp_nat_chain=mapped
upnp_nat_postrouting_chain=unused
`+strings.Join(rules, "\n")+`
allow 1024-65535 10.77.0.0/16 1024-65535
`))
}

func awaitPort(l *lab.Lab, w *lab.Workload) (port uint16) {
	l.Helper()
	l.Eventually("there is a forwarded port", func() bool {
		var reply struct{ Port uint16 }
		time.Sleep(100 * time.Millisecond)
		_ = json.Unmarshal([]byte(w.Get("http://127.0.0.1:9763/v1/portforward")), &reply)
		port = reply.Port
		return port != 0
	})
	return port
}

func TestForwardedPortWithMiniupnpd(t *testing.T) {
	l := lab.New(t)
	g := l.NewGateway()
	server, agent, client := startMiniupnpd(t, l, g), startAgent(t, l), g.NewClient()
	client.Extra = "DNS = " + lab.Gateway4
	l.Store("vpn", client.File())
	w := l.Network().Attach(vpn, "KEYBRIDGE_FORWARD=natpmp:7", "KEYBRIDGE_STATUS=9763")
	w.Serve(client.Addr4, lab.Port)
	port := awaitPort(l, w)
	reached := func() {
		for _, network := range []string{"tcp", "udp"} {
			assert.Equal(t, lab.Outside4, l.Internet.AwaitAnswer(lab.Call{Network: network, Source: lab.Outside4, Addr: g.Endpoint, Port: port}).Caller)
		}
	}
	reached()

	// The gateway forgets its mappings, and the next agent asks for the same port.
	require.NoError(t, errors.Join(agent.Process.Kill(), server.Process.Kill()))
	_, _ = agent.Wait(), server.Wait()
	run(t, g.Host, "nft", "delete table inet ports")
	startMiniupnpd(t, l, g)
	startAgent(t, l)
	reached()
	assert.Equal(t, port, awaitPort(l, w))
	assert.Zero(t, l.InClear())
}

// startTransmission returns a way to command it. It finds peers only through the lab's tracker.
func startTransmission(t *testing.T, l *lab.Lab, h *lab.Host, name string) func(args ...string) string {
	t.Helper()
	l.WriteFile("servers/"+name+"/settings.json", lab.Encode(JSON{
		"dht-enabled": false, "pex-enabled": false, "lpd-enabled": false, "utp-enabled": false, "port-forwarding-enabled": false,
		"rpc-whitelist-enabled": false, "rpc-host-whitelist-enabled": false, "download-dir": l.Path("servers", name),
	}))
	startOn(t, l, h, "env", "TRANSMISSION_WEB_HOME="+debian+"/usr/share/transmission/web", "transmission-daemon", "--foreground", "--config-dir", l.Path("servers", name))
	l.Eventually("Transmission runs", func() bool { return h.Get("http://127.0.0.1:9091/transmission/rpc") != "" })
	return func(args ...string) string {
		return run(t, h, "transmission-remote", append([]string{"127.0.0.1"}, args...)...)
	}
}

func TestTransmissionSeedsThroughAForwardedPort(t *testing.T) {
	l := lab.New(t)
	g := l.NewGateway()
	startMiniupnpd(t, l, g)
	startAgent(t, l)
	client := g.NewClient()
	client.Extra = "DNS = " + lab.Gateway4
	l.Store("vpn", client.File())
	w := l.Workload(vpn, "KEYBRIDGE_FORWARD=natpmp", "KEYBRIDGE_STATUS=9763")
	w.CapabilityArgs = JSON{"portMappings": []JSON{{"hostPort": 9091, "containerPort": 9091, "protocol": "tcp"}}}
	l.Conflist(l.Shipped("conflist/portmap.conflist")).MustAdd(w)

	// The tracker tells only the peer outside of the other, so that one has to connect in.
	var seeder atomic.Pointer[netip.AddrPort]
	var listener net.Listener
	l.Internet.Must(func() (err error) { listener, err = net.Listen("tcp", lab.Inside4+":6969"); return err })
	defer listener.Close()
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			var peers []byte
			if from := netip.MustParseAddrPort(r.RemoteAddr).Addr(); from.String() == g.Endpoint && r.FormValue("port") != "" {
				seeder.Store(new(netip.MustParseAddrPort(g.Endpoint + ":" + r.FormValue("port"))))
			} else if at := seeder.Load(); at != nil {
				peers = binary.BigEndian.AppendUint16(at.Addr().AsSlice(), at.Port())
			}
			fmt.Fprintf(w, "d8:intervali60e5:peers%d:%se", len(peers), peers)
		}))
	}()

	inside, outside := startTransmission(t, l, w.Host, "inside"), startTransmission(t, l, l.Internet, "outside")
	content, torrent := strings.Repeat(rand.Text(), 40_000), l.Path("servers", "file.torrent")
	run(t, l.Node, "transmission-create", "-o", torrent, "-t", "http://"+lab.Inside4+":6969/announce", l.WriteFile("servers/inside/file", content))
	inside("--port", fmt.Sprint(awaitPort(l, w)))
	inside("--add", torrent)
	l.Eventually("the seeder has announced itself", func() bool { return seeder.Load() != nil })
	outside("--add", torrent)
	l.Eventually("the peer outside has the file", func() bool {
		got, _ := os.ReadFile(l.Path("servers", "outside", "file"))
		return string(got) == content
	})
	assert.Zero(t, l.InClear())

	assert.Contains(t, l.Internet.Get("http://"+lab.Node4+":9091/transmission/web/"), "Transmission Web Interface", "from the LAN")
	g.RequireBlocked(lab.Call{Addr: client.Addr4, Port: 9091}, w.Host, func() { w.SeenAs(lab.Inside4) })
}
