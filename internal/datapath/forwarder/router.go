package forwarder

import (
	"net/netip"
	"os"
	"strings"

	"github.com/miekg/dns"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// A router decides by its name where a query goes.
type router struct {
	// zones holds the resolvers of each domain.
	zones            map[string][]netip.AddrPort
	underlay, tunnel *way
	table            tableReader
}

func newRouter(zones []string, table *os.File) (r *router, err error) {
	r = &router{zones: map[string][]netip.AddrPort{}, table: tableReader{file: table}}
	for _, zone := range zones {
		domain, resolver, _ := strings.Cut(zone, "@")
		r.zones[domain] = append(r.zones[domain], netip.MustParseAddrPort(resolver))
	}
	r.underlay, err = newWay(datapath.Mark)
	if err == nil {
		r.tunnel, err = newWay(datapath.ForwardedMark)
	}
	return r, err
}

// zoneOf returns the resolvers of the longest zone that holds name, by whole labels, or nil.
func (r *router) zoneOf(name string) []netip.AddrPort {
	name = dns.CanonicalName(name)
	for _, start := range dns.Split(name) {
		if resolvers := r.zones[name[start:]]; resolvers != nil && name[start:] != spec.DockerZone.Domain {
			return resolvers
		}
	}
	return nil
}

// answer returns nil for what is no query. Where the workload keeps its resolver, the kill switch gives each query that
// resolver's address as its source.
func (r *router) answer(data []byte, source netip.Addr, overTCP bool) []byte {
	const shortestMessage = 12
	var query dns.Msg
	err := query.Unpack(data)
	if len(data) < shortestMessage || query.Response {
		return nil
	}
	var reply *dns.Msg
	code := dns.RcodeServerFailure
	switch {
	case err != nil || len(query.Question) != 1:
		code = dns.RcodeFormatError
		query.Question = nil
	case query.Opcode != dns.OpcodeQuery || query.Question[0].Qtype == dns.TypeAXFR || query.Question[0].Qtype == dns.TypeIXFR:
		code = dns.RcodeNotImplemented
	default:
		reply = r.route(&query, source, overTCP)
	}
	if reply == nil {
		reply = newReply(&query, code)
	}
	size := dns.MaxMsgSize
	if !overTCP {
		size = sizeOf(&query)
	}
	reply.Id = query.Id
	reply.Truncate(size)
	reply.Compress = true
	data, _ = reply.Pack() // What cannot be packed is not answered.
	return data
}

// route returns nil where nobody has answered.
func (r *router) route(query *dns.Msg, source netip.Addr, overTCP bool) *dns.Msg {
	table := r.table.read()
	if table.names == nil {
		return nil // A gateway's name would go to a resolver, and its traffic around the tunnel.
	}
	if addresses, isListed := table.names.addresses[dns.CanonicalName(query.Question[0].Name)]; isListed {
		return answerWith(query, addresses)
	}
	if table.keepsResolver {
		return r.tunnel.ask(bare(query), []netip.AddrPort{netip.AddrPortFrom(source, 53)}, overTCP)
	}
	if resolvers := r.zoneOf(query.Question[0].Name); resolvers != nil {
		return r.underlay.ask(bare(query), resolvers, overTCP)
	}
	if reply := r.askDocker(query); reply != nil {
		return reply
	}
	return r.tunnel.ask(bare(query), table.servers, overTCP)
}

// answerWith gives a name no other records than its addresses. One of type HTTPS could lead a client to the real ones.
func answerWith(query *dns.Msg, addresses []netip.Addr) *dns.Msg {
	const ttl = 60
	question := query.Question[0]
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: ttl}
	reply := newReply(query, dns.RcodeSuccess)
	for _, addr := range addresses {
		switch {
		case question.Qtype == dns.TypeA && addr.Is4():
			reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
		case question.Qtype == dns.TypeAAAA && addr.Is6():
			reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: addr.AsSlice()})
		}
	}
	return reply
}

func newReply(query *dns.Msg, code int) *dns.Msg {
	reply := new(dns.Msg).SetRcode(query, code)
	reply.RecursionAvailable = true
	if query.IsEdns0() != nil {
		reply.SetEdns0(udpSize, false)
	}
	return reply
}

// askDocker returns nil unless Docker's resolver knows the name as a neighbour's.
//
// That resolver passes every other query on, from the node. It cannot pass on one with a transaction
// signature, since it lacks the key to sign it again. So it answers this one from its own table, or fails.
func (r *router) askDocker(query *dns.Msg) *dns.Msg {
	resolvers, question := r.zones[spec.DockerZone.Domain], query.Question[0]
	isAddress := question.Qtype == dns.TypeA || question.Qtype == dns.TypeAAAA
	if resolvers == nil || !isAddress || dns.CountLabel(question.Name) != 1 {
		return nil
	}
	signed := new(dns.Msg).SetQuestion(question.Name, question.Qtype)
	signed.SetEdns0(udpSize, false)
	signed.SetTsig("keybridge.", dns.HmacSHA256, 0, 0)
	reply := r.underlay.ask(signed, resolvers, false)
	if reply == nil || reply.Rcode != dns.RcodeSuccess || len(reply.Answer) == 0 && question.Qtype == dns.TypeA {
		return nil
	}
	return reply
}

// bare returns a query with only the question and the flags of another. Its other records and options
// could carry any name past the zones.
func bare(query *dns.Msg) *dns.Msg {
	out := &dns.Msg{Question: query.Question}
	out.Id = dns.Id()
	out.RecursionDesired = query.RecursionDesired
	out.CheckingDisabled = query.CheckingDisabled
	out.AuthenticatedData = query.AuthenticatedData
	if edns := query.IsEdns0(); edns != nil {
		out.SetEdns0(uint16(sizeOf(query)), edns.Do())
	}
	return out
}

// sizeOf returns the largest datagram that a query's sender takes.
func sizeOf(query *dns.Msg) int {
	if edns := query.IsEdns0(); edns != nil {
		return min(max(int(edns.UDPSize()), dns.MinMsgSize), udpSize)
	}
	return dns.MinMsgSize
}
