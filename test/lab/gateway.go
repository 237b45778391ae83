package lab

import (
	"bytes"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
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
	// Stop ends the gateway's WireGuard, until [Gateway.Start].
	Stop func()
	// Endpoint is its address on the internet.
	Endpoint string
	// Device is the name by which wg knows it.
	Device string

	lab *Lab
	key wgtypes.Key
	mu  sync.Mutex
	// peers holds the accounts, for a restart.
	peers map[wgtypes.Key]wgtypes.PeerConfig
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

func startGateway(l *Lab, host *Host, endpoint string) *Gateway {
	g := &Gateway{Host: host, lab: l, Endpoint: endpoint, Device: fmt.Sprint("gw", gateways.Add(1)), peers: map[wgtypes.Key]wgtypes.PeerConfig{}}
	g.key = g.newKey()
	g.Start()
	for _, addr := range []string{Gateway4, Gateway6} {
		host.Serve(addr, Port)
		host.Serve(addr, 53)
	}
	return g
}

// NewGateway starts another server of the provider's. It translates what it carries, so that a
// server on the internet sees its [Gateway.Endpoint]. Beyond itself it carries only IPv4.
func (l *Lab) NewGateway() *Gateway {
	n := l.extraGateways.Add(1)
	name, subnet := fmt.Sprint("gateway", n), fmt.Sprint("198.18.", n, ".")
	host := NewHost(l, l.Path(name))
	l.Internet.connect(name, host)
	l.Internet.Configure(name, subnet+"1/24")
	host.Configure("uplink", subnet+"2/24")
	host.Route("0.0.0.0/0", subnet+"1")
	host.Sysctl("ipv4/ip_forward", "1")
	host.AddRule(nftables.ChainHookPostrouting, &expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: []byte("uplink\x00")}, &expr.Masq{})
	return startGateway(l, host, subnet+"2")
}

// Start runs the gateway's WireGuard, with its accounts and no session.
func (g *Gateway) Start() {
	l, host := g.lab, g.Host
	cmd := exec.Command(filepath.Join(Tools, "wireguard-go"), "--foreground", g.Device)
	cmd.Env = []string{"LOG_LEVEL=silent", "WG_PROCESS_FOREGROUND=1"}
	g.Stop = host.Start(cmd)
	l.Eventually("wireguard-go listens", func() bool {
		conn, err := net.Dial("unix", "/var/run/wireguard/"+g.Device+".sock")
		return err == nil && conn.Close() == nil
	})
	host.Configure(g.Device, Gateway4+"/16", Gateway6+"/64")
	g.configure(wgtypes.Config{PrivateKey: &g.key, ListenPort: new(GatewayPort), Peers: slices.Collect(maps.Values(g.peers))})
	l.Eventually("the gateway's port is open", func() bool {
		return host.Do(func() error {
			sockets, err := os.ReadFile("/proc/thread-self/net/udp")
			if err == nil && !bytes.Contains(sockets, fmt.Appendf(nil, ":%04X ", GatewayPort)) {
				return os.ErrNotExist
			}
			return err
		}) == nil
	})
}

// mendDestinations makes up for a fault of the stock wireguard-go. After a datagram over IPv4, it sends the next over IPv6
// to an address of which only the first four bytes are right.
func (g *Gateway) mendDestinations() {
	const destination = 24
	node := netip.MustParseAddr(Node6)
	wrong := netip.PrefixFrom(node, 32).Masked().Addr()
	g.addRule(nftables.TableFamilyIPv6, nftables.ChainHookOutput, append(
		field(expr.PayloadBaseNetworkHeader, destination, wrong.AsSlice()),
		&expr.Immediate{Register: 1, Data: node.AsSlice()},
		&expr.Payload{
			OperationType: expr.PayloadWrite, SourceRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: destination, Len: 16,
			CsumFlags: unix.NFT_PAYLOAD_L4CSUM_PSEUDOHDR,
		},
	))
}

func (g *Gateway) newKey() wgtypes.Key {
	key, err := wgtypes.GeneratePrivateKey()
	require.NoError(g.t, err)
	g.lab.Issued(key)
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
	n := int(g.lab.clients.Add(1)) - 1
	c := &Client{
		Addr4: fmt.Sprintf("10.77.%d.%d", n/250, n%250+2), Addr6: fmt.Sprintf("fd77::%x", n+2),
		Endpoint: fmt.Sprint(g.Endpoint, ":", GatewayPort), AllowedIPs: FullTunnel, gateway: g,
	}
	c.Rekey()
	return c
}

// Rekey gives the account new keys, and ends the old ones.
func (c *Client) Rekey() {
	c.Close()
	c.Key, c.Preshared = c.gateway.newKey(), c.gateway.newKey()
	c.admit()
}

// Close ends the account's keys.
func (c *Client) Close() {
	c.gateway.setPeer(wgtypes.PeerConfig{PublicKey: c.Key.PublicKey(), Remove: true})
}

// At opens the same account at another gateway, as the providers do that have one key for all their servers.
func (c Client) At(g *Gateway) *Client {
	c.gateway, c.Endpoint = g, fmt.Sprint(g.Endpoint, ":", GatewayPort)
	c.admit()
	return &c
}

func (c *Client) admit() {
	c.gateway.setPeer(wgtypes.PeerConfig{
		PublicKey: c.Key.PublicKey(), PresharedKey: &c.Preshared,
		AllowedIPs: []net.IPNet{
			{IP: net.ParseIP(c.Addr4).To4(), Mask: net.CIDRMask(32, 32)}, {IP: net.ParseIP(c.Addr6), Mask: net.CIDRMask(128, 128)},
		},
	})
}

func (g *Gateway) setPeer(peer wgtypes.PeerConfig) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.peers[peer.PublicKey] = peer; peer.Remove {
		delete(g.peers, peer.PublicKey)
	}
	if g.Link(g.Device) != nil {
		g.configure(wgtypes.Config{Peers: []wgtypes.PeerConfig{peer}})
	}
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

// StoreServers writes a secret that is a folder, with a file for each account, named from 000.conf on.
func (l *Lab) StoreServers(name string, accounts ...*Client) {
	for i, c := range accounts {
		l.WriteFile(filepath.Join("secrets", "default", name, fmt.Sprintf("%03d.conf", i)), c.File())
	}
}
