package firewall

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// GatewayPolicy is all that a gateway's rules depend on.
type GatewayPolicy struct {
	Link string
	// Addresses are the gateway's own in the tunnel, with the lengths of their subnets.
	Addresses []netip.Prefix
	DNS       []netip.Addr
	Profiles  []Profile
	// Guarded has the links that forward only for the gateway: first IPv4's, then IPv6's.
	Guarded [2][]string
	// Port is where nodes enrol.
	Port uint16
}

// Profile is what some peers may reach, and how the world sees them.
type Profile struct {
	Name string
	// Sources has at most one address of each family. Without any, the peers are masqueraded. With
	// any, a family that has none is not carried.
	Sources      []netip.Addr
	Destinations []Destinations
	Targets      Targets
	Peers        []netip.Addr
	Exit         Exit
	// RouteMark goes into the packets' mark, by which a routing rule finds them. It is zero where they need none.
	RouteMark int
	// RequiresSource is set where the sources move between machines, and the peers with them.
	RequiresSource bool
}

// Destinations are addresses at which the same ports are open. With zero Ports, all traffic is.
type Destinations struct {
	Prefixes []netip.Prefix
	Ports    spec.PortRange
}

// An Exit is a link to a provider's tunnel. It is zero for a profile that leaves by the machine's own routes.
type Exit struct {
	Link string
	// DNS has the provider's servers.
	DNS []netip.Addr
}

// gatewayChains are those to which each profile adds rules.
type gatewayChains struct{ peers, names, marks, input, forward, sources *chain }

// Carries reports whether the profile's peers may send from an address of that family.
func (p Profile) Carries(addr netip.Addr) bool {
	return len(p.Sources) == 0 || p.SourceFor(addr).IsValid()
}

// SourceFor returns the profile's source in the family of addr, or zero.
func (p Profile) SourceFor(addr netip.Addr) netip.Addr {
	for _, source := range p.Sources {
		if source.Is4() == addr.Is4() {
			return source
		}
	}
	return netip.Addr{}
}

// peersSet returns a profile's set for one family, with those of peers that are in that family.
func peersSet(table *nftables.Table, generation, profile string, f family, peers []netip.Addr) set {
	s := set{Set: &nftables.Set{Table: table, Name: fmt.Sprintf("%s-peers%s-%s", profile, f.suffix, generation), KeyType: f.addrType}}
	for _, addr := range peers {
		if familyOf(addr) == f {
			s.elements = append(s.elements, nftables.SetElement{Key: addr.AsSlice()})
		}
	}
	return s
}

// gatewayRuleset names its sets after a generation, so that they can be filled beside those in use.
func gatewayRuleset(table *nftables.Table, generation string, p GatewayPolicy) *ruleset {
	r := &ruleset{table: table}
	// This runs before any DNAT, and so sees the address that the peer has asked for.
	peers := r.chain("peers", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityMangle)
	input := r.chain("input", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter)
	forward := r.chain(forwardChain, nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	// This runs before a general masquerade that the machine may have.
	nat := r.chain("sources", nftables.ChainTypeNAT, nftables.ChainHookPostrouting,
		nftables.ChainPriorityRef(*nftables.ChainPriorityNATSource-10))

	// This runs before the machine's own, so a name never leads to a port that it publishes for a container.
	names := r.chain("names", nftables.ChainTypeNAT, nftables.ChainHookPrerouting,
		nftables.ChainPriorityRef(*nftables.ChainPriorityNATDest-10))
	names.add("not from a peer", notFrom(p.Link), accept)
	block := jump(r.blockChain(generation, p))

	// This runs after the replies have got their peers' addresses back.
	marks := r.chain("marks", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityFilter)
	for _, own := range p.Addresses {
		f := familyOf(own.Addr())
		marks.add(f.tag("replies may be routed"), f.is(), inPrefix(f.daddr, expr.CmpOpEq, own.Masked()), setMark(datapath.GatewayMark))
		peers.add(f.tag("a peer's address from elsewhere"), notFrom(p.Link), notFrom("lo"), f.is(),
			inPrefix(f.saddr, expr.CmpOpEq, own.Masked()), drop)
	}
	keepConnections(input, p)
	guardLinks(forward, p)

	for _, c := range []*chain{peers, input} {
		c.add("not from a peer", notFrom(p.Link), accept)
		c.add("what conntrack cannot place would get no NAT", state(expr.CtStateBitINVALID|expr.CtStateBitUNTRACKED), drop)
		for _, server := range p.DNS {
			for _, name := range transports {
				c.add("DNS", to(server), query(name), accept)
			}
		}
		for _, own := range p.Addresses {
			f := familyOf(own.Addr())
			c.add(f.tag("pings, which find a path's MTU"), to(own.Addr()), icmpTypes(f, f.echo, f.echo), accept)
		}
	}
	input.add("the gateway's own services", block)
	for _, closed := range append(slices.Clone(p.Addresses), netip.MustParsePrefix("169.254.0.0/16"), netip.MustParsePrefix("fe80::/10")) {
		f := familyOf(closed.Addr())
		peers.add(f.tag("other peers, and link-local addresses"), f.is(), inPrefix(f.daddr, expr.CmpOpEq, closed.Masked()), block)
	}
	forward.add("replies to peers", via(p.Link), state(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), accept)
	forward.add("new connections to peers", via(p.Link), drop)
	forward.add("not from a peer", notFrom(p.Link), accept)
	forward.add("to a name", isRedirected(), hasBit(translatedBit), accept)
	for _, profile := range p.Profiles {
		for _, own := range p.Addresses {
			r.admitProfile(gatewayChains{peers, names, marks, input, forward, nat}, generation, profile, p.Link, own.Addr())
		}
	}
	peers.add("outside the profile's destinations", block)
	if slices.ContainsFunc(p.Profiles, func(profile Profile) bool { return profile.Exit.Link != "" }) {
		r.confineReplies(p, input, forward)
	}
	for _, name := range transports {
		forward.add("a resolver in a container", query(name), accept)
	}
	forward.add("the gateway's own services in containers", isRedirected(), block)
	return r
}

// keepConnections is for those that another replica has carried. This machine would reset one whose far side speaks before its peer has.
// A node's waiting request is to be reset, since the node then asks this replica.
func keepConnections(input *chain, policy GatewayPolicy) {
	notEnrolment := negate(equal(transport(2, 2), be16(policy.Port)...))
	for _, p := range policy.Profiles {
		for _, source := range p.Sources {
			if p.RequiresSource {
				input.add(p.Name+"'s connections from before a failover", to(source), tcpFlags(syn, 0), notEnrolment,
					state(expr.CtStateBitNEW|expr.CtStateBitINVALID), drop)
			}
		}
	}
}

// guardLinks keeps the machine from routing between its own networks, where it would not without the gateway.
func guardLinks(forward *chain, p GatewayPolicy) {
	isUnmarked := masked(meta(expr.MetaKeyMARK), u32(datapath.GatewayMark), expr.CmpOpEq, u32(0))
	for i, f := range families {
		for _, link := range p.Guarded[i] {
			// With br_netfilter, this chain also sees what a bridge passes from one of its ports to another.
			forward.add(f.tag("forwarding is on only for the gateway"), f.is(), from(link), notVia(link), isUnmarked, drop)
		}
	}
}

func setMark(bit uint32) clause { return setMarkBits(bit, bit) }

func setMarkBits(bits, value uint32) clause {
	return clause{
		meta(expr.MetaKeyMARK),
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: u32(^bits), Xor: u32(value)},
		&expr.Meta{Key: expr.MetaKeyMARK, Register: 1, SourceRegister: true},
	}
}

// admitProfile adds the set and the rules of one profile, in the family of own.
func (r *ruleset) admitProfile(c gatewayChains, generation string, p Profile, link string, own netip.Addr) {
	f := familyOf(own)
	members := peersSet(r.table, generation, p.Name, f, p.Peers)
	r.addSet(members.Set, members.elements)
	member := append(f.is(), in(members.Set, f.address(f.saddr))...)
	if !p.Carries(own) {
		// The rule that lets every peer reach DNS comes too late for this one.
		c.peers.addFirst(f.tag(p.Name+" has no source"), member, drop)
		return
	}
	// One rule sets both, so a packet that meets the table while it is flushed cannot be routed without its exit.
	mark := setMark(datapath.GatewayMark)
	if p.RouteMark != 0 {
		mark = setMarkBits(datapath.GatewayMark|datapath.RouteBits, uint32(datapath.GatewayMark|p.RouteMark))
		c.marks.add(f.tag(p.Name+"'s replies, for the reverse path filter"), f.is(), in(members.Set, f.address(f.daddr)), mark)
	}
	c.marks.add(f.tag(p.Name+" may be routed"), from(link), member, mark)
	if p.Exit.Link != "" {
		confineToExit(c, p, f, append(from(link), member...))
	}
	c.peers.add(f.tag(p.Name), member, jump(r.destinationsChain(generation, p, f)))
	r.translateNames(c, generation, p, f, member)
	translate := clause{&expr.Masq{}}
	if source := p.SourceFor(own); source.IsValid() {
		translate = clause{
			&expr.Immediate{Register: 1, Data: source.AsSlice()}, &expr.NAT{
				Type: expr.NATTypeSourceNAT, Family: uint32(f.protocol), RegAddrMin: 1,
			},
		}
	}
	c.sources.add(f.tag(p.Name), from(link), member, translate)
}

// confineToExit is the kill switch of a profile that leaves through a provider. Its rules come before all that accept.
func confineToExit(c gatewayChains, p Profile, f family, member clause) {
	why := f.tag(p.Name + " leaves only through its tunnel")
	c.forward.addFirst(why, member, notVia(p.Exit.Link), drop)
	for _, name := range transports {
		c.input.addFirst(why, member, query(name), drop)
		for _, server := range p.Exit.DNS {
			if familyOf(server) == f {
				c.peers.add(f.tag(p.Name+", the provider's DNS"), member, to(server), query(name), accept)
			}
		}
	}
}

// confineReplies keeps what comes out of a provider's tunnel, and this machine's errors about that, from the other networks.
func (r *ruleset) confineReplies(p GatewayPolicy, input, forward *chain) {
	fromExit := equal(meta(expr.MetaKeyIIFNAME), []byte(datapath.ExitPrefix)...)
	notViaExit := negate(equal(meta(expr.MetaKeyOIFNAME), []byte(datapath.ExitPrefix)...))
	input.addFirst("from a provider's tunnel", fromExit, drop)
	forward.addFirst("from a provider's tunnel to anybody but a peer", fromExit, notVia(p.Link), drop)
	egress := r.chain(egressChain, nftables.ChainTypeFilter, nftables.ChainHookPostrouting, nftables.ChainPriorityRef(lastPriority))
	for _, own := range spec.AddressesOf(spec.FirstMember) {
		egress.add(familyOf(own).tag("the gateway's address at its hubs"), fromAddress(own), notViaExit, drop)
	}
}

// destinationsChain accepts what goes to a profile's destinations in one family.
func (r *ruleset) destinationsChain(generation string, p Profile, f family) *chain {
	c := r.chain(p.Name+"-destinations"+f.suffix, "", nil, nil)
	for i, group := range p.Destinations {
		var matches clause
		if group.Ports != (spec.PortRange{}) {
			matches = append(protocol(protocols[group.Ports.Protocol]), ports(group.Ports.First, group.Ports.Last)...)
		}
		if slices.Contains(group.Prefixes, f.all()) {
			c.add("every address", matches, accept)
		} else if set := r.intervals(fmt.Sprint(p.Name, "-", generation, "-destinations", i, "-"), f, group.Prefixes); set != nil {
			c.add("listed addresses", matches, f.is(), in(set, f.address(f.daddr)), accept)
		}
	}
	return c
}

func jump(to *chain) clause { return clause{&expr.Verdict{Kind: expr.VerdictJump, Chain: to.Name}} }
