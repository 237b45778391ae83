package forwarder

import (
	"bytes"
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
	serversFile      *os.File
}

func newRouter(zones []string, serversFile *os.File) (r *router, err error) {
	r = &router{zones: map[string][]netip.AddrPort{}, serversFile: serversFile}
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

func (r *router) tunnelServers() (servers []netip.AddrPort) {
	var text [serversSize]byte
	n, _ := r.serversFile.ReadAt(text[:], 0) // Before it is written there are none.
	for field := range bytes.FieldsSeq(bytes.TrimRight(text[:n], " ")) {
		if addr, err := netip.ParseAddr(string(field)); err == nil {
			servers = append(servers, netip.AddrPortFrom(addr, 53))
		}
	}
	return servers
}

// answer returns nil for what is no query.
func (r *router) answer(data []byte, overTCP bool) []byte {
	const headerSize = 12
	var query dns.Msg
	err := query.Unpack(data)
	if len(data) < headerSize || query.Response {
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
		reply = r.route(&query, overTCP)
	}
	if reply == nil {
		reply = new(dns.Msg).SetRcode(&query, code)
		reply.RecursionAvailable = true
		if query.IsEdns0() != nil {
			reply.SetEdns0(udpSize, false)
		}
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
func (r *router) route(query *dns.Msg, overTCP bool) *dns.Msg {
	if resolvers := r.zoneOf(query.Question[0].Name); resolvers != nil {
		return r.underlay.ask(bare(query), resolvers, overTCP)
	}
	if reply := r.askDocker(query); reply != nil {
		return reply
	}
	return r.tunnel.ask(bare(query), r.tunnelServers(), overTCP)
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
