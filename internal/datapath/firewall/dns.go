package firewall

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	// maxResolvers is as many as resolv.conf takes.
	maxResolvers = 3
	// A server that has not answered within answerTime is passed over until silentTime has gone by.
	// That outlasts the retries of a resolver library.
	answerTime, silentTime = time.Second, 15 * time.Second
	// instant is the timeout of an element that is to go, and moment that of one which a query makes for itself.
	// Older kernels round a timeout down to their tick of up to 10 ms, and take zero for the set's default.
	instant, moment = 10 * time.Millisecond, 50 * time.Millisecond
	// forwarderZone is the conntrack zone of the forwarder's own flows.
	forwarderZone = datapath.Mark
)

// A mesh's proxy in the workload gets a query first, since it has names of its own. What it asks in turn is redirected like any other.
var afterOtherRedirects = nftables.ChainPriorityRef(*nftables.ChainPriorityNATDest + 1)

var beforeOtherRedirects = nftables.ChainPriorityRef(*nftables.ChainPriorityNATDest - 1)

// redirectDNS sends every query to the tunnel's first server of its family that is not silent.
func (r *ruleset) redirectDNS(p Policy) {
	c := r.chain("dns", nftables.ChainTypeNAT, nftables.ChainHookOutput, afterOtherRedirects)
	c.add("an endpoint may listen on port 53", marked(datapath.Mark), accept)
	c.add("a resolver inside the workload", via("lo"), accept)
	for _, server := range p.DNS {
		c.add(familyOf(server).tag("the tunnel's own servers"), to(server), accept)
	}
	for _, f := range families {
		servers := slices.DeleteFunc(slices.Clone(p.DNS), func(server netip.Addr) bool { return familyOf(server) != f })
		if len(servers) > 1 {
			r.failOver(p, f, servers[:min(len(servers), maxResolvers)], c)
		}
		for _, name := range transports {
			if len(servers) > 0 {
				c.add(f.tag("redirect DNS, "+name), f.is(), query(name), redirect(servers[0]))
			}
		}
	}
}

// redirectToForwarder sends every query there, whichever resolver it is meant for.
func (r *ruleset) redirectToForwarder(p Policy) {
	c := r.chain("dns", nftables.ChainTypeNAT, nftables.ChainHookOutput, afterOtherRedirects)
	c.add("an endpoint, or the forwarder's query for a zone", marked(datapath.Mark), accept)
	c.add("the forwarder's query through the tunnel", marked(datapath.ForwardedMark), accept)
	toForwarder := toForwarder()
	if p.ShutsDockerResolver {
		c.Priority = beforeOtherRedirects // Docker's own chain leads that address to its resolver's port.
		for _, name := range transports {
			c.add("in the place of Docker's resolver, "+name, to(spec.DockerZone.Resolver.Addr()), query(name), toForwarder)
		}
	}
	c.add("a resolver inside the workload", via("lo"), accept)
	for _, name := range transports {
		c.add("to the forwarder, "+name, query(name), toForwarder)
		for _, f := range families {
			if set := r.resolvers[f]; set != nil {
				c.add("to the forwarder, "+name, protocol(protocols[name]), f.toEndpoint(set), toForwarder)
			}
		}
	}
}

func toForwarder() clause {
	return clause{
		&expr.Immediate{Register: 1, Data: be16(datapath.ForwarderPort)},
		&expr.Redir{RegisterProtoMin: 1, Flags: unix.NF_NAT_RANGE_PROTO_SPECIFIED},
	}
}

// tellResolver is for a workload that keeps its resolver. The redirect hides which one a query was meant for, and a
// forwarder without privileges cannot ask conntrack. So each query gets that address as its source.
func (r *ruleset) tellResolver(p Policy) {
	if p.ProtectsDNS {
		return
	}
	// Docker's resolver may ask from the node, and would then give a gateway's name its real address.
	docker := r.chain("dns-docker", nftables.ChainTypeNAT, nftables.ChainHookOutput, beforeOtherRedirects)
	docker.add("the forwarder's own query", marked(datapath.ForwardedMark), accept)
	for _, name := range transports {
		docker.add("in the place of Docker's resolver, "+name, to(spec.DockerZone.Resolver.Addr()), query(name), toForwarder())
	}
	c := r.chain("dns-source", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	for _, f := range families {
		fromResolver := clause{
			ct(expr.CtKeyDST), &expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(f.protocol), RegAddrMin: 1},
		}
		for _, name := range transports {
			c.add(f.tag("the resolver that was meant, "+name), via("lo"), f.is(), protocol(protocols[name]),
				ports(datapath.ForwarderPort, datapath.ForwarderPort), isRedirected(), fromResolver)
		}
	}
}

// shieldForwarder keeps a mesh's capture from leading the forwarder's queries back to it, as that of Istio's ambient mode would.
func (r *ruleset) shieldForwarder() {
	// The first chain that translates a flow is the last to be asked, even if it changes nothing.
	c := r.chain("dns-own", nftables.ChainTypeNAT, nftables.ChainHookOutput, beforeOtherRedirects)
	c.add("a resolver inside the workload", via("lo"), accept)
	for _, f := range families {
		unchanged := clause{f.address(f.daddr), &expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.protocol), RegAddrMin: 1}}
		c.add(f.tag("the forwarder's query through the tunnel"), marked(datapath.ForwardedMark), f.is(), unchanged)
		if set := r.resolvers[f]; set != nil {
			c.add(f.tag("the forwarder's query for a zone"), marked(datapath.Mark), f.toEndpoint(set), unchanged)
		}
	}
}

// separateForwarder tracks the forwarder's flows in a conntrack zone of their own. NAT is decided once for a flow, so in a common zone
// a socket that got a port which the forwarder had just used would inherit its entry, and reach the resolver without the redirect.
func (r *ruleset) separateForwarder(p Policy) {
	// The first zone that a packet is given counts. Istio's would part queries and answers from each other.
	early := nftables.ChainPriorityRef(*nftables.ChainPriorityRaw - 1)
	out := r.chain("dns-zone-out", nftables.ChainTypeFilter, nftables.ChainHookOutput, early)
	back := r.chain("dns-zone-in", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, early)
	own := inZone(forwarderZone)
	fromServer := equal(sourcePort(), be16(dnsPort)...)
	out.add("the forwarder's queries through the tunnel", marked(datapath.ForwardedMark), own)
	fromResolvers := from(p.Link)
	if !p.ProtectsDNS {
		fromResolvers = notFrom("lo")
		for _, f := range families {
			if set := r.endpoints[f]; set != nil {
				back.add(f.tag("an endpoint may listen on port 53"), f.fromEndpoint(set), accept)
			}
		}
	}
	for _, name := range transports {
		back.add("the answers from the tunnel, "+name, protocol(protocols[name]), fromServer, fromResolvers, own)
	}
	for _, f := range families {
		// An error quotes the query after its own header of 8 bytes.
		quotesQuery := equal(transport(8+f.headerSize+2, 2), be16(dnsPort)...)
		back.add(f.tag("the refusals from the tunnel"), icmpTypes(f, f.unreachable, f.unreachable), quotesQuery, fromResolvers, own)
		if set := r.resolvers[f]; set != nil {
			out.add(f.tag("the forwarder's queries for a zone"), marked(datapath.Mark), f.toEndpoint(set), own)
			back.add(f.tag("the answers for a zone"), f.fromEndpoint(set), own)
		}
	}
	if p.ShutsDockerResolver || !p.ProtectsDNS {
		out.add("the answers of Docker's resolver", fromAddress(spec.DockerZone.Resolver.Addr()), own)
	}
	out.add("the workload's queries stay in the default zone", query("udp"), inZone(0))
}

// dropUnredirected is for the start of the egress chain. A query can still meet an older conntrack entry, and so miss the redirect.
func (r *ruleset) dropUnredirected(c *chain) {
	const why = "a query that has missed the forwarder"
	// The forwarder's two marks differ in their last bit.
	ofWorkload := masked(meta(expr.MetaKeyMARK), u32(^uint32(1)), expr.CmpOpNeq, u32(datapath.Mark))
	for _, name := range transports {
		c.add(why+", "+name, ofWorkload, query(name), notVia("lo"), drop)
	}
	for _, f := range families {
		if set := r.resolvers[f]; set != nil {
			c.add(f.tag(why), ofWorkload, f.toEndpoint(set), notVia("lo"), drop)
		}
	}
}

// inZone puts a packet into a zone of conntrack's, and ends the chain.
func inZone(zone int) clause {
	return clause{
		&expr.Immediate{Register: 1, Data: binaryutil.NativeEndian.PutUint16(uint16(zone))},
		&expr.Ct{Key: expr.CtKeyZONE, Register: 1, SourceRegister: true}, accept[0],
	}
}

func query(transport string) clause {
	return append(protocol(protocols[transport]), ports(dnsPort, dnsPort)...)
}

// failOver adds the rules that redirect to a later server while all before it are silent.
//
// A library repeats a query from the same socket, and conntrack would hold that flow to its first
// server. So the UDP flows of each server are tracked in a zone of their own.
func (r *ruleset) failOver(p Policy, f family, servers []netip.Addr, nat *chain) {
	const why = "failover"
	filter := func(name string, hook *nftables.ChainHook, priority *nftables.ChainPriority) *chain {
		return r.chain("dns"+f.suffix+"-"+name, nftables.ChainTypeFilter, hook, priority)
	}
	zonesOut := filter("zones-out", nftables.ChainHookOutput, nftables.ChainPriorityRaw)
	zonesIn := filter("zones-in", nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	queries := filter("queries", nftables.ChainHookPostrouting, nftables.ChainPriorityFilter)
	answers := filter("answers", nftables.ChainHookPrerouting, nftables.ChainPriorityFilter)

	// silent[i] matches while the servers up to i are all silent. Each set has one element at most.
	key := meta(expr.MetaKeyNFPROTO)
	fromServer := equal(sourcePort(), be16(dnsPort)...)
	firstPackets := []clause{protocol(unix.IPPROTO_UDP), tcpFlags(syn, syn)}
	silent := make([]clause, len(servers))
	for i, server := range servers {
		name := fmt.Sprint("dns", f.suffix, "-", i+1)
		waiting := r.dynamicSet(name+"-waiting", nftables.TypeNFProto, silentTime)
		fresh := r.dynamicSet(name+"-fresh", nftables.TypeNFProto, answerTime)
		failed := r.dynamicSet(name+"-failed", nftables.TypeNFProto, silentTime)
		silent[i] = slices.Concat(silent[max(i-1, 0)], in(failed, key))
		sentBy := slices.Concat(from(p.Link), fromAddress(server))
		for _, first := range firstPackets {
			// Only one query a second is followed, since the kernel frees an element no sooner.
			queries.add(why, to(server), first, ports(dnsPort, dnsPort), negate(in(waiting, key)), negate(in(fresh, key)),
				addTo(fresh, key), addTo(waiting, key))
			answers.add(why, sentBy, first, fromServer, in(waiting, key), renew(fresh, 0, key), renew(waiting, instant, key),
				in(failed, key), renew(failed, instant, key))
			zonesOut.add(why, f.is(), via(p.Link), first, ports(dnsPort, dnsPort), in(waiting, key), negate(in(fresh, key)),
				change(unix.NFT_DYNSET_OP_ADD, failed, moment, clause{key}))
		}
		for _, refusal := range []clause{icmpTypes(f, f.unreachable, f.unreachable), append(tcpFlags(rst, rst), fromServer...)} {
			answers.add(why, sentBy, refusal, in(waiting, key), addTo(failed, key))
		}
	}
	for i, server := range servers {
		zonesOut.add(why, to(server), query("udp"), inZone(i))
		zonesIn.add(why, from(p.Link), fromAddress(server), protocol(unix.IPPROTO_UDP), fromServer, inZone(i))
	}
	// When all are silent, the tunnel itself is, and the first server is the one to come back to.
	for i := range slices.Backward(servers) {
		next := (i + 1) % len(servers)
		zonesOut.add(why, f.is(), via(p.Link), query("udp"), silent[i], inZone(next))
		for _, name := range transports {
			nat.add(why, f.is(), query(name), silent[i], redirect(servers[next]))
		}
	}
}
