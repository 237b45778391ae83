package firewall

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/plan"
)

const (
	// Mark is on the tunnel's own datagrams. It spells "kb", and ends at the namespace's border.
	Mark = 0x6b62
	// inboundBit is set on connections that came in by another interface than the tunnel.
	inboundBit = 0x0080_0000
	// endpointBit is set on the tunnel's connections to its endpoints, and outlasts their move.
	endpointBit = 0x0040_0000

	dnsPort     = 53
	counterName = "stopped"
	egressChain = "egress"
	// lastPriority runs the filter after every NAT and mangle chain, where the route is final.
	lastPriority = 300
)

// A ruleset is the content of the kill switch's table.
type ruleset struct {
	table  *nftables.Table
	sets   []set
	chains []*chain
	// endpoints has a set for each family in which there is one.
	endpoints map[family]*nftables.Set
}

type set struct {
	*nftables.Set
	elements []nftables.SetElement
}

type chain struct {
	*nftables.Chain
	rules []*nftables.Rule
}

func newRuleset(table *nftables.Table, owner string, t *plan.Tunnel) *ruleset {
	r := &ruleset{table: table, endpoints: map[family]*nftables.Set{}}
	for _, f := range families {
		r.endpoints[f] = r.endpointSet(f, t.Peers)
	}
	// An empty chain says whose table this is, to a DEL that has no record.
	r.chains = append(r.chains, &chain{Chain: &nftables.Chain{Table: table, Name: owner}})
	r.egress(t)
	r.ingress(t)
	if len(t.DNS) > 0 {
		r.redirectDNS(t)
	}
	// A namespace inherits the node's ip_forward, and would be a router between the two networks.
	forward := r.chain("forward", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	forward.add("nothing is forwarded from the tunnel", from(t.Name), drop)
	forward.add("nothing is forwarded into the tunnel", via(t.Name), drop)
	return r
}

// egress is the kill switch proper.
func (r *ruleset) egress(t *plan.Tunnel) {
	const reply = 1
	stop := clause{&expr.Objref{Type: int(nftables.ObjTypeCounter), Name: counterName}, drop[0]}
	c := r.chain(egressChain, nftables.ChainTypeFilter, nftables.ChainHookPostrouting, nftables.ChainPriorityRef(lastPriority))
	c.add("through the tunnel", via(t.Name), accept)
	c.add("loopback", via("lo"), accept)
	for _, f := range families {
		// The mark alone is not enough: a workload with NET_RAW can set it.
		if set := r.endpoints[f]; set != nil {
			c.add("the tunnel's own datagrams", marked(Mark), protocol(unix.IPPROTO_UDP), f.toEndpoint(set), setBit(endpointBit), accept)
		}
	}
	c.add("to a former endpoint", marked(Mark), hasBit(endpointBit), drop)
	c.add("replies on inbound connections", equal(ct(expr.CtKeyDIRECTION), reply), hasBit(inboundBit), accept)
	c.add("multicast listener and neighbour discovery", icmpTypes(ipv6, 131, 136), accept)
	c.add("multicast listener reports, which snooping bridges need", icmpTypes(ipv6, 143, 143), accept)
	if len(t.DNS) > 0 {
		c.add("DNS in clear", protocol(unix.IPPROTO_UDP), ports(dnsPort, dnsPort), stop)
		c.add("DNS in clear", protocol(unix.IPPROTO_TCP), ports(dnsPort, dnsPort), stop)
	}
	for _, f := range families {
		if slices.Contains(t.Protected, f.all()) {
			c.add("protected destinations", f.is(), stop)
		} else if protected := r.intervals("protected", f, t.Protected); protected != nil {
			c.add("protected destinations", f.toSet(protected), stop)
		}
	}
}

// ingress guards the tunnel's side, and marks the connections that come from the other.
// It runs before any DNAT, so inbound names ports as the caller does.
func (r *ruleset) ingress(t *plan.Tunnel) {
	const syn, flags = 0x02, 0x17 // Of FIN, SYN, RST and ACK, only SYN.
	c := r.chain("ingress", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityMangle)
	if t.Inbound.All {
		c.add("inbound: all", from(t.Name), accept)
	} else {
		c.add("replies from the tunnel", from(t.Name), state(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), accept)
		for _, f := range families {
			c.add("pings from the tunnel", from(t.Name), icmpTypes(f, f.echo, f.echo), accept)
		}
		for _, open := range t.Inbound.Ranges {
			c.add("inbound", from(t.Name), protocol(protocols[open.Protocol]), ports(open.First, open.Last), accept)
		}
		c.add("new connections from the tunnel", from(t.Name), drop)
	}
	c.add("loopback", from("lo"), accept)
	for _, address := range t.Addresses {
		c.add("the tunnel's address, from outside it", to(address.Addr()), drop)
	}
	for _, f := range families {
		if set := r.endpoints[f]; set != nil {
			c.add("from an endpoint", hasBit(endpointBit), protocol(unix.IPPROTO_UDP), f.fromEndpoint(set), accept)
		}
	}
	// WireGuard sends to wherever it has last heard a peer, so one late datagram would undo a move.
	c.add("from a former endpoint", hasBit(endpointBit), protocol(unix.IPPROTO_UDP), drop)
	// conntrack takes the first packet that it sees of an older connection for its start.
	c.add("TCP that did not begin with an inbound SYN",
		protocol(unix.IPPROTO_TCP), masked(transport(13, 1), []byte{flags}, expr.CmpOpNeq, []byte{syn}), accept)
	c.add("mark inbound connections", state(expr.CtStateBitNEW), setBit(inboundBit))
}

func (r *ruleset) redirectDNS(t *plan.Tunnel) {
	c := r.chain("dns", nftables.ChainTypeNAT, nftables.ChainHookOutput, nftables.ChainPriorityNATDest)
	c.add("an endpoint may listen on port 53", marked(Mark), accept)
	c.add("a resolver inside the workload", via("lo"), accept)
	for _, server := range t.DNS {
		c.add("the tunnel's own servers", to(server), accept)
	}
	for _, f := range families {
		if i := slices.IndexFunc(t.DNS, f.all().Contains); i >= 0 {
			c.add("redirect DNS", f.is(), protocol(unix.IPPROTO_UDP), ports(dnsPort, dnsPort), redirect(t.DNS[i]))
			c.add("redirect DNS", f.is(), protocol(unix.IPPROTO_TCP), ports(dnsPort, dnsPort), redirect(t.DNS[i]))
		}
	}
}

func (f family) all() netip.Prefix { return plan.FamilyOf(f.multicast.Addr()) }

func (r *ruleset) chain(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority) *chain {
	c := &chain{Chain: &nftables.Chain{Table: r.table, Name: name, Type: kind, Hooknum: hook, Priority: priority}}
	r.chains = append(r.chains, c)
	return c
}

// add appends a rule. Its comment ends in a digest of its expressions, by which rules are
// compared: the kernel does not hand them back as they were sent.
func (c *chain) add(why string, clauses ...clause) {
	exprs := slices.Concat(clauses...)
	digest := sha256.New()
	for _, e := range exprs {
		data, _ := expr.Marshal(byte(c.Table.Family), e) // Sending the rule reports the same error.
		digest.Write(data)
	}
	comment := fmt.Sprintf("%s #%x", why, digest.Sum(nil)[:6])
	c.rules = append(c.rules, &nftables.Rule{
		Table: c.Table, Chain: c.Chain, Exprs: exprs, UserData: userdata.AppendString(nil, userdata.TypeComment, comment),
	})
}

// addSet returns nil for a set that would be empty.
func (r *ruleset) addSet(s *nftables.Set, elements []nftables.SetElement) *nftables.Set {
	if len(elements) == 0 {
		return nil
	}
	s.Table, s.ID = r.table, uint32(len(r.sets)+1)
	r.sets = append(r.sets, set{s, elements})
	return s
}

func (r *ruleset) endpointSet(f family, peers []plan.Peer) *nftables.Set {
	var elements []nftables.SetElement
	seen := map[netip.AddrPort]bool{}
	for _, peer := range peers {
		if at := peer.CalledAt(); f.all().Contains(at.Addr()) && !seen[at] {
			seen[at] = true
			key := slices.Concat(at.Addr().AsSlice(), be16(at.Port()), []byte{0, 0})
			elements = append(elements, nftables.SetElement{Key: key})
		}
	}
	keyType := nftables.MustConcatSetType(f.addrType, nftables.TypeInetService)
	return r.addSet(&nftables.Set{Name: "endpoints" + f.suffix, KeyType: keyType}, elements)
}

func (r *ruleset) intervals(name string, f family, prefixes []netip.Prefix) *nftables.Set {
	var builder netipx.IPSetBuilder
	for _, prefix := range prefixes {
		if f.all().Contains(prefix.Addr()) {
			builder.AddPrefix(prefix)
		}
	}
	merged, _ := builder.IPSet() // It fails only for invalid prefixes, which Contains has left out.
	var elements []nftables.SetElement
	for _, span := range merged.Ranges() {
		elements = append(elements, nftables.SetElement{Key: span.From().AsSlice()})
		// An interval that reaches the last address stays open.
		if end := span.To().Next(); end.IsValid() {
			elements = append(elements, nftables.SetElement{Key: end.AsSlice(), IntervalEnd: true})
		}
	}
	return r.addSet(&nftables.Set{Name: name + f.suffix, KeyType: f.addrType, Interval: true}, elements)
}
