package lab

import (
	"cmp"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/miekg/dns"
)

// NameServer answers every name, and logs all that it is sent. A TXT answer is its own address. Names
// that begin with "big." get more than a datagram holds.
type NameServer struct {
	mu     sync.Mutex
	log    []string
	silent bool
	// addresses has the IPv4 addresses of some names.
	addresses map[string]string
	ttl       atomic.Uint32
}

// NameServer starts one at an address, over UDP and TCP.
func (h *Host) NameServer(addr string, port uint16) *NameServer {
	n := &NameServer{addresses: map[string]string{}}
	at := netip.AddrPortFrom(netip.MustParseAddr(addr), port).String()
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) { n.answer(w, query, addr) })
	all := func(dns.Header) dns.MsgAcceptAction { return dns.MsgAccept }
	udp, tcp := &dns.Server{Handler: handler, MsgAcceptFunc: all}, &dns.Server{Handler: handler, MsgAcceptFunc: all}
	h.Must(func() (err error) {
		if udp.PacketConn, err = net.ListenPacket("udp", at); err == nil {
			tcp.Listener, err = net.Listen("tcp", at)
		}
		return err
	})
	for _, server := range []*dns.Server{udp, tcp} {
		server.MsgInvalidFunc = func(data []byte, _ error) { n.record(string(data)) }
		go func() { _ = server.ActivateAndServe() }()
	}
	h.t.Cleanup(func() { _, _ = udp.PacketConn.Close(), tcp.Listener.Close() })
	return n
}

func (n *NameServer) record(text string) (silent bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.log = append(n.log, strings.ToLower(text))
	return n.silent
}

func (n *NameServer) answer(w dns.ResponseWriter, query *dns.Msg, addr string) {
	if n.record(query.String()) || len(query.Question) == 0 {
		return
	}
	name, reply, records := query.Question[0].Name, new(dns.Msg).SetReply(query), 1
	if strings.HasPrefix(name, "big.") {
		records = 60
	}
	reply.RecursionAvailable = true
	if known := n.addressOf(name); known != nil {
		records = 0
		if query.Question[0].Qtype == dns.TypeA {
			reply.Answer = []dns.RR{&dns.A{Hdr: dns.RR_Header{Name: name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: n.ttl.Load()}, A: known}}
		}
	}
	for range records {
		reply.Answer = append(reply.Answer, &dns.TXT{Hdr: dns.RR_Header{Name: name, Rrtype: dns.TypeTXT, Class: dns.ClassINET}, Txt: []string{addr}})
	}
	size := dns.MinMsgSize
	if edns := query.IsEdns0(); edns != nil {
		size = int(edns.UDPSize())
		reply.SetEdns0(edns.UDPSize(), edns.Do())
	}
	if w.RemoteAddr().Network() == "udp" {
		reply.Truncate(size)
	}
	_ = w.WriteMsg(reply)
}

// Know gives a domain, and the names below it, an IPv4 address and nothing else.
func (n *NameServer) Know(domain, addr string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.addresses[dns.Fqdn(domain)] = addr
}

// KnowFor is [NameServer.Know], and gives all addresses a TTL in seconds.
func (n *NameServer) KnowFor(domain, addr string, ttl uint32) {
	n.ttl.Store(ttl)
	n.Know(domain, addr)
}

func (n *NameServer) addressOf(name string) net.IP {
	n.mu.Lock()
	defer n.mu.Unlock()
	for domain, addr := range n.addresses {
		if dns.IsSubDomain(domain, name) {
			return net.ParseIP(addr)
		}
	}
	return nil
}

// Log returns every message so far, as text in lower case.
func (n *NameServer) Log() string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return strings.Join(n.log, "\n")
}

// Mute makes it go on logging, and answer or not.
func (n *NameServer) Mute(silent bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.silent = silent
}

// Exchange sends one DNS message from this host. Port 53 is the default.
func (h *Host) Exchange(c Call, query *dns.Msg) (reply *dns.Msg, err error) {
	client := &dns.Client{Net: cmp.Or(c.Network, "udp"), Timeout: cmp.Or(c.Timeout, Timeout)}
	var conn *dns.Conn
	at := netip.AddrPortFrom(netip.MustParseAddr(c.Addr), cmp.Or(c.Port, 53))
	if err = h.Do(func() (err error) { conn, err = client.Dial(at.String()); return err }); err != nil {
		return nil, err
	}
	defer conn.Close()
	reply, _, err = client.ExchangeWithConn(query, conn)
	return reply, err
}

// AnsweredBy returns the address of the [NameServer] that answers for a name, or else what has gone wrong.
func (h *Host) AnsweredBy(c Call, name string) string {
	reply, err := h.Exchange(c, new(dns.Msg).SetQuestion(name, dns.TypeTXT))
	if err != nil {
		return err.Error()
	} else if len(reply.Answer) == 0 {
		return dns.RcodeToString[reply.Rcode]
	}
	return reply.Answer[0].(*dns.TXT).Txt[0]
}
