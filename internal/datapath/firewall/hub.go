package firewall

import (
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file has the rules that make a kill switch a hub's. They name only the members that take inbound connections, so
// the others come and go without a change of the table.

// heardLasts is longer than the ten seconds within which a server confirms data.
const heardLasts = 12 * time.Second

// A name without its final NUL matches every name that starts with it.
func fromMember() clause { return equal(meta(expr.MetaKeyIIFNAME), []byte(datapath.MemberPrefix)...) }
func viaMember() clause  { return equal(meta(expr.MetaKeyOIFNAME), []byte(datapath.MemberPrefix)...) }

// admitMembers is for the start of the ingress chain. It also keeps members from the hub itself, but for one question: a
// datagram to the guard's port is refused while the server is heard, and dropped otherwise.
func (r *ruleset) admitMembers(p Policy, ingress *chain) {
	ingress.add("from a member", fromMember(), accept)
	heard := r.dynamicSet("heard", nftables.TypeInetProto, heardLasts)
	udp := meta(expr.MetaKeyL4PROTO)
	for _, f := range families {
		if r.endpoints[f] != nil {
			ingress.add(f.tag("record that the server is heard"), r.fromEndpoint(f), messageType(transportData), renew(heard, 0, udp))
		}
	}
	refuse := clause{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}}
	input := r.chain("input", nftables.ChainTypeFilter, nftables.ChainHookInput, nftables.ChainPriorityFilter)
	input.add("a member's guard", fromMember(), in(heard, udp), ports(datapath.GuardPort, datapath.GuardPort), refuse)
	input.add("members do not reach the hub", fromMember(), drop)
	// conntrack would hold such a flow to the hub, also after a member has taken the port.
	for _, name := range transports {
		input.add("a port without a member, "+name, from(p.Link), protocol(protocols[name]), state(expr.CtStateBitNEW), drop)
	}
}

// forwardForMembers passes packets between a member and the tunnel, and nowhere else.
func (r *ruleset) forwardForMembers(p Policy) {
	// This comes before conntrack, which a forged packet could make forget another member's connection.
	sources := r.chain("members", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw)
	hasNoRouteBack := equal(&expr.Fib{Register: 1, FlagSADDR: true, FlagIIF: true, ResultOIF: true}, u32(0)...)
	sources.add("a source that is not the member's own", fromMember(), hasNoRouteBack, drop)

	known := state(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED)
	forward := r.chain(forwardChain, nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)
	// An invalid packet gets no NAT, and would show the member's address to the server.
	forward.add("from a member into the tunnel", fromMember(), via(p.Link), negate(isInvalid()), accept)
	forward.add("replies to a member", from(p.Link), viaMember(), known, accept)
	forward.add("a member's inbound ports", from(p.Link), viaMember(), isRedirected(), accept)
	forward.add("nothing else is forwarded", drop)

	source := r.chain("translate", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)
	source.add("the server sees one address", via(p.Link), clause{&expr.Masq{}})
}

func isInvalid() clause { return equal(ct(expr.CtKeySTATE), u32(expr.CtStateBitINVALID)...) }

// deliverToMembers leads the forwarded port and the inbound ports to the members that own them.
func (r *ruleset) deliverToMembers(p Policy) {
	c := r.chain("deliver", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, nftables.ChainPriorityNATDest)
	for _, port := range p.forwardedPorts() {
		for _, name := range transports {
			if p.Hub.Forward != 0 {
				toOwner := Port{To: p.ForwardTo}.translate(spec.AddressesOf(p.Hub.Forward)[0])
				c.add("the forwarded port, "+name, from(p.Link), ipv4.is(), protocol(protocols[name]), ports(port, port), toOwner)
			}
		}
	}
	for _, delivery := range p.Hub.Inbound {
		for _, owner := range spec.AddressesOf(delivery.Member) {
			f := familyOf(owner)
			if delivery.Ports.All {
				c.add(f.tag("inbound: all"), from(p.Link), f.is(), redirect(owner))
			}
			for _, open := range delivery.Ports.Ranges {
				c.add(f.tag("inbound, "+open.Protocol), from(p.Link), f.is(), protocol(protocols[open.Protocol]),
					ports(open.First, open.Last), redirect(owner))
			}
		}
	}
}

// ForgetMember removes a member's flows from conntrack, in the calling thread's namespace. A caller that keeps sending
// to one of its ports would otherwise never reach the port's next owner.
func ForgetMember(number int) error {
	addresses := spec.AddressesOf(number)
	return ForgetFlows([]netip.Prefix{spec.AllIPv4, spec.AllIPv6}, func(c Connection) bool {
		return slices.Contains(addresses[:], c.From.Addr()) || slices.Contains(addresses[:], c.LeadsTo.Addr())
	})
}
