package firewall

import (
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	// inboundBit is set on connections that came in by another interface than the tunnel.
	inboundBit = 0x0080_0000
	// endpointBit is set on the tunnel's connections to its endpoints, and stays when an endpoint is left.
	endpointBit = 0x0040_0000

	dnsPort                                 = 53
	counterName                             = "stopped"
	egressChain, ingressChain, forwardChain = "egress", "ingress", "forward"

	strangeSources = "sources that are not routed into the tunnel"
	// lastPriority runs the filter after every NAT and mangle chain, where the route is final.
	lastPriority = 300
)

// A ruleset is the content of the kill switch's table.
type ruleset struct {
	table  *nftables.Table
	sets   []set
	chains []*chain
	// endpoints and traffic have a set for each family in which there is an endpoint.
	endpoints, traffic map[family]*nftables.Set
	// resolvers has one for each family in which a zone has its resolver.
	resolvers map[family]*nftables.Set
	// protected has a match for each family with protected addresses. It takes the address's offset.
	protected map[family]func(offset uint32) clause
	// served holds the TCP ports that have accepted an inbound connection.
	served *nftables.Set
}

type set struct {
	*nftables.Set
	elements []nftables.SetElement
	// outdated, if set, recognises the elements of a dynamic set that a new table has no use for.
	outdated func(nftables.SetElement) bool
}

type chain struct {
	*nftables.Chain
	rules []*nftables.Rule
}

func newRuleset(table *nftables.Table, owner string, p Policy) *ruleset {
	r := &ruleset{table: table, protected: map[family]func(uint32) clause{}}
	r.endpoints = map[family]*nftables.Set{}
	r.traffic = map[family]*nftables.Set{}
	r.resolvers = map[family]*nftables.Set{}
	for _, f := range families {
		r.resolvers[f] = r.endpointSet("resolvers", f, p.Resolvers)
		r.endpoints[f] = r.endpointSet("endpoints", f, p.Endpoints)
		if r.endpoints[f] != nil {
			r.traffic[f] = r.dynamicSet(trafficSet+f.suffix, f.trafficKey(), timestampLasts)
			r.sets[len(r.sets)-1].outdated = func(e nftables.SetElement) bool {
				return len(e.Key) != int(f.size)+8 || !slices.Contains(p.Endpoints, f.endpointOf(e.Key))
			}
		}
		if slices.Contains(p.Protected, f.all()) {
			r.protected[f] = func(uint32) clause { return f.is() }
		} else if set := r.intervals("protected", f, p.Protected); set != nil {
			r.protected[f] = func(offset uint32) clause { return append(f.is(), f.address(offset), lookup(set)) }
		}
	}
	r.served = r.dynamicSet("served", nftables.TypeInetService, 0)
	// An empty chain says whose table this is, to a DEL that has no record.
	r.chains = append(r.chains, &chain{Chain: &nftables.Chain{Table: table, Name: owner}})
	r.egress(p)
	r.ingress(p)
	r.reset(p)
	if p.HasForwarder {
		r.redirectToForwarder(p)
		r.tellResolver(p)
		r.shieldForwarder()
		r.separateForwarder(p)
	} else if len(p.DNS) > 0 {
		r.redirectDNS(p)
	}
	if p.Hub != nil {
		r.deliverToMembers(p)
		r.forwardForMembers(p)
		return r
	}
	r.deliverForwarded(p)
	// A namespace inherits the node's ip_forward, and would be a router between the two networks.
	forward := r.chain(forwardChain, nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	forward.add("nothing is forwarded from the tunnel", from(p.Link), drop)
	forward.add("nothing is forwarded into the tunnel", via(p.Link), drop)
	return r
}

// egress is the kill switch proper.
func (r *ruleset) egress(p Policy) {
	const reply = 1
	stop := clause{&expr.Objref{Type: int(nftables.ObjTypeCounter), Name: counterName}, drop[0]}
	c := r.chain(egressChain, nftables.ChainTypeFilter, nftables.ChainHookPostrouting, nftables.ChainPriorityRef(lastPriority))
	if p.HasForwarder {
		r.dropUnredirected(c)
	}
	c.add("through the tunnel", via(p.Link), accept)
	if p.Hub != nil {
		c.add("to a member", viaMember(), accept)
	}
	if p.ShutsDockerResolver {
		resolver := to(spec.DockerZone.Resolver.Addr())
		c.add("the forwarder's queries to Docker's resolver", resolver, marked(datapath.Mark), accept)
		c.add("Docker's resolver, which asks from the node", resolver, stop)
	}
	c.add("loopback", via("lo"), accept)
	for _, f := range families {
		if r.endpoints[f] != nil {
			r.admitSending(c, f)
		}
	}
	for _, f := range families {
		if set := r.resolvers[f]; set != nil {
			c.add(f.tag("the forwarder's queries for a zone"), marked(datapath.Mark), f.toEndpoint(set), accept)
		}
	}
	for _, f := range families {
		r.admitProbes(c, f)
	}
	c.add("to a former endpoint", marked(datapath.Mark), hasBit(endpointBit), drop)
	inbound := slices.Concat(equal(ct(expr.CtKeyDIRECTION), reply), hasBit(inboundBit))
	c.add("record the ports that accept inbound connections", tcpFlags(syn|ack, syn|ack), inbound, addTo(r.served, sourcePort()))
	c.add("replies on inbound connections", inbound, accept)
	c.add("resets from those ports", tcpFlags(rst, rst), in(r.served, sourcePort()), accept)
	c.add("multicast listener and neighbour discovery", icmpTypes(ipv6, 131, 136), accept)
	c.add("multicast listener reports, which snooping bridges need", icmpTypes(ipv6, 143, 143), accept)
	if p.ProtectsDNS {
		for _, name := range transports {
			c.add("DNS in clear, "+name, query(name), stop)
		}
	}
	for _, f := range families {
		if protected := r.protected[f]; protected != nil {
			c.add(f.tag("protected destinations"), protected(f.daddr), stop)
		}
	}
}

// reset ends the inbound connections that conntrack has forgotten, which egress would leave hanging.
// They cannot go on, since nothing tells them from outbound ones that began at the same port.
func (r *ruleset) reset(p Policy) {
	c := r.chain("reset", nftables.ChainTypeFilter, nftables.ChainHookOutput, nftables.ChainPriorityFilter)
	c.add("inbound connections that conntrack knows", hasBit(inboundBit), accept)
	for _, f := range families {
		if protected := r.protected[f]; protected != nil {
			c.add(f.tag("inbound connections that it has forgotten"), notVia(p.Link), notVia("lo"), tcpFlags(syn|rst, 0),
				in(r.served, sourcePort()),
				protected(f.daddr), clause{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
		}
	}
}

// ingress filters the tunnel's side, and marks the connections that come from the other.
// It runs before any DNAT, so inbound names ports as the caller does.
func (r *ruleset) ingress(p Policy) {
	c := r.chain(ingressChain, nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityMangle)
	if p.Hub != nil {
		r.admitMembers(p, c)
	}
	for _, f := range families {
		if r.endpoints[f] != nil {
			r.admitData(c, f, p.Link)
		}
	}
	// The answer to any other source would go around the tunnel, to wherever the provider likes.
	for _, f := range families {
		if protected := r.protected[f]; protected == nil {
			c.add(f.tag(strangeSources), from(p.Link), f.is(), drop)
		} else if !slices.Contains(p.Protected, f.all()) {
			c.add(f.tag(strangeSources), from(p.Link), negate(protected(f.saddr)), drop)
		}
	}
	if p.Status != 0 {
		c.add("the status port", from(p.Link), protocol(unix.IPPROTO_TCP), ports(p.Status, p.Status), drop)
	}
	if p.Inbound.All {
		c.add("inbound: all", from(p.Link), accept)
	} else {
		c.add("replies from the tunnel", from(p.Link), state(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), accept)
		for _, f := range families {
			c.add(f.tag("pings from the tunnel"), from(p.Link), icmpTypes(f, f.echo, f.echo), accept)
		}
		for _, open := range p.Inbound.Ranges {
			c.add("inbound, "+open.Protocol, from(p.Link), protocol(protocols[open.Protocol]), ports(open.First, open.Last), accept)
		}
		for _, port := range p.forwardedPorts() {
			for _, name := range transports {
				c.add("the forwarded port, "+name, from(p.Link), ipv4.is(), protocol(protocols[name]), ports(port, port), accept)
			}
		}
		c.add("new connections from the tunnel", from(p.Link), drop)
	}
	c.add("loopback", from("lo"), accept)
	for _, address := range p.Addresses {
		c.add(familyOf(address.Addr()).tag("the tunnel's address, from outside it"), to(address.Addr()), drop)
	}
	for _, f := range families {
		if r.endpoints[f] != nil {
			r.admitReceiving(c, f)
		}
	}
	// WireGuard sends to wherever it has last heard a peer, so one late datagram would undo a failover.
	c.add("from a former endpoint", hasBit(endpointBit), protocol(unix.IPPROTO_UDP), drop)
	// conntrack takes the first packet that it sees of an older connection for its start.
	c.add("TCP that did not begin with an inbound SYN",
		protocol(unix.IPPROTO_TCP), masked(transport(13, 1), []byte{fin | syn | rst | ack}, expr.CmpOpNeq, []byte{syn}), accept)
	c.add("mark inbound connections", state(expr.CtStateBitNEW), setBit(inboundBit))
}

// forwardedPorts lists where the gateway may send the forwarded port.
func (p Policy) forwardedPorts() []uint16 {
	if p.Forwarded.Public == 0 {
		return nil
	}
	return slices.Compact([]uint16{p.Forwarded.Public, p.Forwarded.Internal})
}

func (r *ruleset) deliverForwarded(p Policy) {
	others := slices.DeleteFunc(p.forwardedPorts(), func(port uint16) bool { return port == p.ForwardTo })
	if len(others) == 0 {
		return
	}
	c := r.chain("forwarded", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	for _, port := range others {
		for _, name := range transports {
			c.add("to the workload's port, "+name, from(p.Link), ipv4.is(), protocol(protocols[name]), ports(port, port), clause{
				&expr.Immediate{Register: 1, Data: be16(p.ForwardTo)},
				&expr.NAT{Type: expr.NATTypeDestNAT, Family: unix.NFPROTO_IPV4, RegProtoMin: 1, Specified: true},
			})
		}
	}
}
