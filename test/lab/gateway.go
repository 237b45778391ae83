package lab

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// GatewayPort is where the gateway listens.
const GatewayPort = 51820

// gateways numbers the links, whose control sockets share one folder.
var gateways atomic.Int32

// Gateway plays the VPN provider.
type Gateway struct {
	*Host
	// Stop takes the gateway down for good.
	Stop func()
	// Device is the name by which wg knows it.
	Device string

	key wgtypes.Key
	mu  sync.Mutex
	// issued holds every private and preshared key of a client.
	issued  []wgtypes.Key
	clients int
}

// Client is an account at the gateway.
type Client struct {
	Key, Preshared wgtypes.Key
	// Addr4 and Addr6 are its addresses in the tunnel.
	Addr4, Addr6 string
	// These may be changed before [Client.File] is called. Extra holds lines for [Interface].
	Endpoint, AllowedIPs, Extra string

	gateway *Gateway
}

func startGateway(l *Lab, host *Host) *Gateway {
	g := &Gateway{Host: host, Device: fmt.Sprint("gw", gateways.Add(1))}
	g.key = g.newKey()
	cmd := exec.Command(filepath.Join(Tools, "wireguard-go"), "--foreground", g.Device)
	cmd.Env = []string{"LOG_LEVEL=silent", "WG_PROCESS_FOREGROUND=1"}
	g.Stop = host.Start(cmd)
	l.Eventually("wireguard-go listens", func() bool {
		conn, err := net.Dial("unix", "/var/run/wireguard/"+g.Device+".sock")
		return err == nil && conn.Close() == nil
	})
	host.Configure(g.Device, Gateway4+"/16", Gateway6+"/64")
	g.configure(wgtypes.Config{PrivateKey: &g.key, ListenPort: new(GatewayPort)})
	for _, addr := range []string{Gateway4, Gateway6} {
		host.Serve(addr, Port)
		host.Serve(addr, 53)
	}
	l.Eventually("the gateway's port is open", func() bool {
		return host.Do(func() error {
			sockets, err := os.ReadFile("/proc/thread-self/net/udp")
			if err == nil && !bytes.Contains(sockets, fmt.Appendf(nil, ":%04X ", GatewayPort)) {
				return os.ErrNotExist
			}
			return err
		}) == nil
	})
	return g
}

func (g *Gateway) newKey() wgtypes.Key {
	key, err := wgtypes.GeneratePrivateKey()
	require.NoError(g.t, err)
	g.mu.Lock()
	defer g.mu.Unlock()
	g.issued = append(g.issued, key)
	return key
}

func (g *Gateway) configure(config wgtypes.Config) {
	client, err := wgctrl.New()
	require.NoError(g.t, err)
	defer client.Close()
	require.NoError(g.t, client.ConfigureDevice(g.Device, config))
}

// NewClient opens an account with a full tunnel and a preshared key.
func (g *Gateway) NewClient() *Client {
	g.mu.Lock()
	n := g.clients
	g.clients++
	g.mu.Unlock()
	c := &Client{
		Addr4: fmt.Sprintf("10.77.%d.%d", n/250, n%250+2), Addr6: fmt.Sprintf("fd77::%x", n+2),
		Endpoint: fmt.Sprint(Endpoint4, ":", GatewayPort), AllowedIPs: FullTunnel, gateway: g,
	}
	c.Rekey()
	return c
}

// Rekey gives the account new keys, and ends the old ones.
func (c *Client) Rekey() {
	old := c.Key.PublicKey()
	c.Key, c.Preshared = c.gateway.newKey(), c.gateway.newKey()
	c.gateway.configure(wgtypes.Config{Peers: []wgtypes.PeerConfig{{PublicKey: old, Remove: true}, {
		PublicKey: c.Key.PublicKey(), PresharedKey: &c.Preshared,
		AllowedIPs: []net.IPNet{
			{IP: net.ParseIP(c.Addr4).To4(), Mask: net.CIDRMask(32, 32)}, {IP: net.ParseIP(c.Addr6), Mask: net.CIDRMask(128, 128)},
		},
	}}})
}

// Attract makes the gateway send a range to this client too, as a provider could.
func (c *Client) Attract(prefix string) {
	_, network, err := net.ParseCIDR(prefix)
	require.NoError(c.gateway.t, err)
	c.gateway.configure(wgtypes.Config{Peers: []wgtypes.PeerConfig{{PublicKey: c.Key.PublicKey(), AllowedIPs: []net.IPNet{*network}}}})
	link := c.gateway.Link(c.gateway.Device)
	c.gateway.Must(func() error { return netlink.RouteReplace(&netlink.Route{Dst: network, LinkIndex: link.Attrs().Index}) })
}

// File is the account's WireGuard file.
func (c *Client) File() string {
	return fmt.Sprintf(`[Interface]
PrivateKey = %s
Address = %s/32, %s/128
%s

[Peer]
PublicKey = %s
PresharedKey = %s
AllowedIPs = %s
Endpoint = %s
`, c.Key, c.Addr4, c.Addr6, c.Extra, c.gateway.key.PublicKey(), c.Preshared, c.AllowedIPs, c.Endpoint)
}

// Secret opens an account, lets change adjust it, and puts its file into the node's file store.
func (l *Lab) Secret(name string, change ...func(*Client)) *Client {
	c := l.Gateway.NewClient()
	for _, f := range change {
		f(c)
	}
	l.Store(name, c.File())
	return c
}

// Store writes a secret of the default namespace, and returns its path.
func (l *Lab) Store(name, content string) string {
	return l.WriteFile(filepath.Join("secrets", "default", name+".conf"), content)
}
