// Package lab builds a small internet from network namespaces, for the tests and the demo.
//
//	 workload         node                  internet                    gateway
//	┌─────────┐   ┌────────────────────┐   ┌───────────────────────┐   ┌─────────────────┐
//	│ eth0    ├───┤ kb0         uplink ├───┤ node          gateway ├───┤ uplink          │
//	│ wg0     │   │ 10.88.0.1          │   │ 192.0.2.1             │   │ 198.51.100.2    │
//	└─────────┘   │          192.0.2.2 │ ▲ │ servers 203.0.113.x   │   │ tunnel 10.77.0.1│
//	              └────────────────────┘ │ └───────────────────────┘   └─────────────────┘
//	                                     └ packets in clear are counted here
//
// Every link has IPv6 too. The gateway is a stock wireguard-go and translates nothing, so a
// server sees a workload's tunnel address, and can tell one key from another.
package lab

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
)

// The lab's addresses.
const (
	Node4     = "192.0.2.2"
	Node6     = "2001:db8:1::2"
	Endpoint4 = "198.51.100.2"
	Endpoint6 = "2001:db8:2::2"
	// Inside is in a split tunnel's AllowedIPs, and Outside is not.
	Inside4  = "203.0.113.10"
	Inside6  = "2001:db8:5::10"
	Outside4 = "203.0.113.200"
	Outside6 = "2001:db8:6::10"
	// Gateway is the gateway's address in the tunnel, where it answers on port 53 too.
	Gateway4 = "10.77.0.1"
	Gateway6 = "fd77::1"

	FullTunnel  = "0.0.0.0/0, ::/0"
	SplitTunnel = "203.0.113.0/25, 10.77.0.0/16, 2001:db8:5::/64, fd77::/64"

	// Timeout bounds the wait for what should happen, even in an emulated machine.
	Timeout = 30 * time.Second
)

// Engine is the engine under test.
var Engine = cmp.Or(os.Getenv("KEYBRIDGE_TEST_ENGINE"), "userspace")

// T is the part of [testing.T] that the lab needs, so that the demo can use it too.
type T interface {
	require.TestingT
	Helper()
	Cleanup(func())
}

// Lab is one such network, with a folder for the node's files.
type Lab struct {
	T
	Dir            string
	Node, Internet *Host
	Gateway        *Gateway
	// Bin is where keybridge is installed.
	Bin string

	mu sync.Mutex
	// printed is all that keybridge has written to stdout and stderr.
	printed []byte
	// inClear describes the packets that [Lab.InClear] has counted.
	inClear   []string
	workloads int
	private   []string
	// issued holds a part of every private and preshared key of a gateway or a client.
	issued                 map[string]bool
	clients, extraGateways atomic.Int32
}

// New builds a lab. When the test ends, it is searched for the keys that it has handed out.
func New(t T) *Lab {
	dir, err := os.MkdirTemp(Scratch, "")
	require.NoError(t, err)
	require.NoError(t, os.Chmod(dir, 0o755))
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	l := &Lab{T: t, Dir: dir, Bin: Bin, issued: map[string]bool{}, private: []string{"secrets", "servers"}}
	l.Node, l.Internet = NewHost(t, l.Path("node")), NewHost(t, l.Path("internet"))
	gateway := NewHost(t, l.Path("gateway"))

	l.Internet.connect("node", l.Node)
	l.Internet.connect("gateway", gateway)
	l.Internet.Configure("node", "192.0.2.1/24", "2001:db8:1::1/64")
	l.Internet.Configure("gateway", "198.51.100.1/24", "2001:db8:2::1/64")
	l.Node.Configure("uplink", Node4+"/24", Node6+"/64")
	gateway.Configure("uplink", Endpoint4+"/24", Endpoint6+"/64")
	l.Node.Route("0.0.0.0/0", "192.0.2.1")
	l.Node.Route("::/0", "2001:db8:1::1")
	gateway.Route("0.0.0.0/0", "198.51.100.1")
	gateway.Route("::/0", "2001:db8:2::1")
	l.Internet.Route("10.77.0.0/16", Endpoint4)
	l.Internet.Route("fd77::/64", Endpoint6)
	for _, router := range []*Host{l.Internet, gateway} {
		router.Sysctl("ipv4/ip_forward", "1")
		router.Sysctl("ipv6/conf/all/forwarding", "1")
	}
	l.Internet.Sysctl("ipv4/conf/all/rp_filter", "0")
	l.Internet.Sysctl("ipv4/conf/node/rp_filter", "0")
	l.Internet.Configure("lo", Inside4+"/32", Outside4+"/32", Inside6+"/128", Outside6+"/128")
	for _, addr := range []string{Inside4, Outside4, Inside6, Outside6} {
		l.Internet.Serve(addr, Port)
		l.Internet.Serve(addr, 53)
	}
	l.countClearPackets()
	l.Gateway = startGateway(l, gateway, Endpoint4)
	l.Gateway.mendDestinations()
	t.Cleanup(l.describeClearPackets)
	t.Cleanup(l.destroyHubs)
	t.Cleanup(l.assertNoKeyLeaked)
	t.Cleanup(l.assertNoRace)
	return l
}

// Path names a file in the lab's folder.
func (l *Lab) Path(parts ...string) string { return filepath.Join(l.Dir, filepath.Join(parts...)) }

// WriteFile writes a file in the lab's folder that only its owner can read, and returns its path.
func (l *Lab) WriteFile(name, content string) string {
	l.Helper()
	path := l.Path(name)
	require.NoError(l, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(l, os.WriteFile(path+".new", []byte(content), 0o600))
	require.NoError(l, os.Rename(path+".new", path))
	return path
}

// Eventually waits for a condition.
func (l *Lab) Eventually(what string, condition func() bool) {
	l.Helper()
	for deadline := time.Now().Add(2 * Timeout); !condition(); time.Sleep(20 * time.Millisecond) {
		require.True(l, time.Now().Before(deadline), "waited in vain until %s", what)
	}
}

// Nodes adds hosts to the internet, each with an address of its own.
func (l *Lab) Nodes(count int) (hosts []*Host) {
	for i := range count {
		name, subnet := fmt.Sprint("node", i), fmt.Sprint("198.19.", 100+i, ".")
		h := NewHost(l, l.Path(name))
		l.Internet.connect(name, h)
		l.Internet.Configure(name, subnet+"1/24")
		h.Configure("uplink", subnet+"2/24")
		h.Route("0.0.0.0/0", subnet+"1")
		hosts = append(hosts, h)
	}
	return hosts
}
