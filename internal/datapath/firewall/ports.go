package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

var loopback4 = netip.MustParsePrefix("127.0.0.0/8")

// privateNetworks are those of LANs, the link-local ones, and the shared range that Tailscale uses.
var privateNetworks = map[family][]string{
	ipv4: {"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16", "100.64.0.0/10"},
	ipv6: {"fc00::/7", "fe80::/10"},
}

// A Port of the node's leads to one of a namespace's.
type Port struct {
	// Protocol is "tcp" or "udp".
	Protocol string
	// From has an IPv4 address of the node's, or 0.0.0.0 for all of them.
	From, To netip.AddrPort
}

// A PrivatePort admits only callers on a private network.
type PrivatePort struct {
	Protocol string
	Number   uint16
}

// Ports is the table for the ports that one namespace publishes.
type Ports struct {
	Name string
	// Bridge is the namespace's own. Without one, portmap or pasta leads the ports there, and Ports is empty.
	Bridge  string
	Ports   []Port
	Private []PrivatePort
	// PastaLink is set where the table is in the namespace and not on the node, since an ordinary user cannot change the node's rules.
	PastaLink string
}

func (p Ports) table() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge-ports-" + p.Name}
}

func (p Ports) ruleset() *ruleset {
	r := &ruleset{table: p.table()}
	if len(p.Private) > 0 {
		p.dropPublicCallers(r)
	}
	if len(p.Ports) > 0 {
		p.leadToBridge(r)
	}
	return r
}

// dropPublicCallers runs before any DNAT, so it holds for portmap's rules too.
func (p Ports) dropPublicCallers(r *ruleset) {
	published := families
	if p.Bridge != "" {
		published = []family{ipv4}
	}
	c := r.chain("private", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityMangle)
	isNoReply := state(expr.CtStateBitNEW | expr.CtStateBitINVALID)
	c.add("the machine's own calls", from("lo"), accept)
	for _, port := range p.Private {
		for _, f := range published {
			call := slices.Concat(f.is(), protocol(protocols[port.Protocol]), ports(port.Number, port.Number), isNoReply)
			if p.PastaLink != "" {
				c.add(f.tag("public callers"), call, from(p.PastaLink), f.isPublic(f.saddr), drop)
				continue
			}
			c.add(f.tag("public callers"), call, toNode(), f.isPublic(f.saddr), drop)
			// A private source that calls a public address is forged, or is another customer of the hosting provider.
			c.add(f.tag("calls to a public address"), call, toNode(), f.isPublic(f.daddr), drop)
		}
	}
}

// isPublic matches the address at offset. The family must have been matched.
func (f family) isPublic(offset uint32) (c clause) {
	for _, network := range privateNetworks[f] {
		c = append(c, inPrefix(offset, expr.CmpOpNeq, netip.MustParsePrefix(network))...)
	}
	return c
}

// toNode matches a packet for any of the node's addresses.
func toNode() clause {
	return equal(&expr.Fib{Register: 1, FlagDADDR: true, ResultADDRTYPE: true}, u32(unix.RTN_LOCAL)...)
}

func (p Ports) leadToBridge(r *ruleset) {
	inbound := r.chain("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	local := r.chain("output", nftables.ChainTypeNAT, nftables.ChainHookOutput, nftables.ChainPriorityNATDest)
	for _, port := range p.Ports {
		local.add("a published port", port.match(), port.translate())
		inbound.add("a published port", port.match(), inPrefix(ipv4.daddr, expr.CmpOpNeq, loopback4), port.translate())
	}
	// The bridge has route_localnet for these callers, which would also open the node's loopback to the namespace.
	source := r.chain("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	source.add("callers on loopback", via(p.Bridge), ipv4.is(), inPrefix(ipv4.saddr, expr.CmpOpEq, loopback4), clause{&expr.Masq{}})
	source.add("the namespace's calls to itself", via(p.Bridge), fromAddress(p.Ports[0].To.Addr()), clause{&expr.Masq{}})
	// A server that is bound to no address can answer only the node outside the tunnel.
	for _, port := range p.Ports {
		if port.Protocol == "udp" {
			source.add("callers by UDP", via(p.Bridge), protocol(unix.IPPROTO_UDP), ports(port.To.Port(), port.To.Port()),
				to(port.To.Addr()), clause{&expr.Masq{}})
		}
	}
	guard := r.chain("loopback", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	guard.add("the node's loopback", from(p.Bridge), ipv4.is(), inPrefix(ipv4.daddr, expr.CmpOpEq, loopback4), drop)
}

func (p Port) match() clause {
	destination := to(p.From.Addr())
	if p.From.Addr().IsUnspecified() {
		destination = append(ipv4.is(), toNode()...)
	}
	return slices.Concat(protocol(protocols[p.Protocol]), ports(p.From.Port(), p.From.Port()), destination)
}

func (p Port) translate() clause {
	return clause{
		&expr.Immediate{Register: 1, Data: p.To.Addr().AsSlice()},
		&expr.Immediate{Register: 2, Data: be16(p.To.Port())},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegAddrMin: 1, RegProtoMin: 2, Specified: true},
	}
}

// IsInstalled reports whether the node has just this table.
func (p Ports) IsInstalled() bool {
	conn, err := dial()
	if err != nil {
		return false
	}
	defer func() { _ = conn.CloseLasting() }()
	present, err := read(conn, p.table(), false)
	return err == nil && present.digest() == p.ruleset().digest()
}

// Install replaces the table in the calling thread's namespace.
func (p Ports) Install() error {
	conn, err := dial()
	if err != nil {
		return err
	}
	defer func() { _ = conn.CloseLasting() }()
	r := p.ruleset()
	conn.AddTable(r.table)
	conn.DelTable(r.table)
	conn.AddTable(r.table)
	r.queueChains(conn)
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("cannot publish the ports: %w", err)
	}
	if !slices.ContainsFunc(p.Ports, func(port Port) bool { return port.Protocol == "udp" }) {
		return nil
	}
	return forget([]netip.Prefix{ipv4.all()}, p)
}

// MatchConntrackFlow picks the UDP flows that have come to one of the ports and lead elsewhere. They would
// do so for as long as their callers keep sending.
func (p Ports) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	destination, _ := netipx.FromStdIP(flow.Forward.DstIP)
	replier, _ := netipx.FromStdIP(flow.Reverse.SrcIP)
	return flow.Forward.Protocol == unix.IPPROTO_UDP && slices.ContainsFunc(p.Ports, func(port Port) bool {
		return port.Protocol == "udp" && flow.Forward.DstPort == port.From.Port() && replier != port.To.Addr() && isLocal(destination)
	})
}

func isLocal(addr netip.Addr) bool {
	routes, _ := netlink.RouteGet(addr.AsSlice())
	return len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// Remove takes the table away.
func (p Ports) Remove() error {
	conn := new(nftables.Conn)
	conn.DelTable(p.table())
	err := conn.Flush()
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("cannot withdraw the published ports: %w", err)
	}
	return nil
}
