package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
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
	// From has an address of the node's, or 0.0.0.0 for all of them.
	From netip.AddrPort
	To   uint16
	// IsPrivate admits only callers on a private network.
	IsPrivate bool
}

// Ports is the table for the ports that one namespace publishes.
type Ports struct {
	Name  string
	Ports []Port
	// Bridge is the namespace's own, and Address is what the namespace has there. Without a bridge, portmap or pasta
	// forwards the ports, and the table only keeps public callers out.
	Bridge  string
	Address netip.Addr
	// PastaLink is set where the table is in the namespace and not on the node, since an ordinary user cannot change the node's rules.
	PastaLink string
}

func (p Ports) table() *nftables.Table {
	return &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge-ports-" + p.Name}
}

func (p Ports) ruleset() *ruleset {
	r := &ruleset{table: p.table()}
	if slices.ContainsFunc(p.Ports, func(port Port) bool { return port.IsPrivate }) {
		p.dropPublicCallers(r)
	}
	if p.Bridge != "" {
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
	for _, port := range p.Ports {
		if !port.IsPrivate {
			continue
		}
		for _, f := range published {
			if p.PastaLink != "" {
				c.add(f.tag("public callers"), f.is(), port.is(port.To), isNoReply, from(p.PastaLink), f.isPublic(f.saddr), drop)
				continue
			}
			call := slices.Concat(f.is(), port.is(port.From.Port()), isNoReply)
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
	source := r.chain("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	// The bridge has route_localnet for these callers, which would also open the node's loopback to the namespace.
	source.add("callers on loopback", via(p.Bridge), ipv4.is(), inPrefix(ipv4.saddr, expr.CmpOpEq, loopback4), clause{&expr.Masq{}})
	source.add("the namespace's calls to itself", via(p.Bridge), fromAddress(p.Address), clause{&expr.Masq{}})
	for _, port := range p.Ports {
		if !port.From.Addr().Is4() {
			continue // The bridge has no IPv6.
		}
		local.add("a published port", port.match(), port.translate(p.Address))
		inbound.add("a published port", port.match(), inPrefix(ipv4.daddr, expr.CmpOpNeq, loopback4), port.translate(p.Address))
		// A server that is bound to no address can answer only the node outside the tunnel.
		if port.Protocol == "udp" {
			source.add("callers by UDP", via(p.Bridge), port.is(port.To), to(p.Address), clause{&expr.Masq{}})
		}
	}
	guard := r.chain("loopback", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	guard.add("the node's loopback", from(p.Bridge), ipv4.is(), inPrefix(ipv4.daddr, expr.CmpOpEq, loopback4), drop)
}

// is matches the port's protocol, with that destination port.
func (p Port) is(number uint16) clause {
	return append(protocol(protocols[p.Protocol]), ports(number, number)...)
}

func (p Port) match() clause {
	destination := to(p.From.Addr())
	if p.From.Addr().IsUnspecified() {
		destination = append(ipv4.is(), toNode()...)
	}
	return append(p.is(p.From.Port()), destination...)
}

func (p Port) translate(addr netip.Addr) clause {
	return clause{
		&expr.Immediate{Register: 1, Data: addr.AsSlice()},
		&expr.Immediate{Register: 2, Data: be16(p.To)},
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
	discard(conn, r.table)
	conn.AddTable(r.table)
	r.queueChains(conn)
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("cannot publish the ports: %w", err)
	}
	udp := slices.DeleteFunc(slices.Clone(p.Ports), func(port Port) bool { return port.Protocol != "udp" || !port.From.Addr().Is4() })
	if p.Bridge == "" || len(udp) == 0 {
		return nil
	}
	// A UDP flow that has come to one of the ports earlier would lead elsewhere for as long as its caller keeps sending.
	return ForgetFlows([]netip.Prefix{ipv4.all()}, func(c Connection) bool {
		isPublished := slices.ContainsFunc(udp, func(port Port) bool { return port.From.Port() == c.To.Port() })
		return c.Protocol == unix.IPPROTO_UDP && isPublished && c.LeadsTo.Addr() != p.Address && IsLocal(c.To.Addr())
	})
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
