package lab

import (
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/net/dns/dnsmessage"
)

// Resolver is the node's DNS server. It knows [GatewayName], and the names below it.
type Resolver struct {
	mu     sync.Mutex
	addrs  []string
	silent bool
	// unanswered holds the names that have been asked while it was silent.
	unanswered map[string]bool
	// Queries counts those that have come.
	Queries atomic.Int32
}

// GatewayName is the name that a [Resolver] knows.
const GatewayName = "gw.example.net"

// Resolver starts the node's DNS server, with these addresses for [GatewayName].
func (l *Lab) Resolver(addrs ...string) *Resolver {
	r := &Resolver{addrs: addrs}
	var conn net.PacketConn
	l.Node.Must(func() (err error) { conn, err = net.ListenPacket("udp", "127.0.0.1:53"); return err })
	l.Cleanup(func() { _ = conn.Close() })
	go func() {
		query := make([]byte, 2048)
		for n, caller, err := conn.ReadFrom(query); err == nil; n, caller, err = conn.ReadFrom(query) {
			if reply := r.answer(query[:n]); reply != nil {
				_, _ = conn.WriteTo(reply, caller)
			}
		}
	}()
	return r
}

// Move gives the name other addresses. With none, the server stops answering.
func (r *Resolver) Move(addrs ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.addrs, r.silent = addrs, len(addrs) == 0
	r.unanswered = map[string]bool{}
}

// Unanswered counts the names that have been asked since the server has stopped answering.
func (r *Resolver) Unanswered() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.unanswered)
}

func (r *Resolver) answer(query []byte) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.Queries.Add(1)
	var m dnsmessage.Message
	if m.Unpack(query) != nil || len(m.Questions) != 1 {
		return nil
	}
	question := m.Questions[0]
	if r.silent {
		r.unanswered[question.Name.String()] = true
		return nil
	}
	m.Response, m.RecursionAvailable, m.Additionals = true, true, nil
	header := dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}
	for _, text := range r.addrs {
		switch addr := netip.MustParseAddr(text); {
		case !strings.HasSuffix(question.Name.String(), GatewayName+"."):
			m.RCode = dnsmessage.RCodeNameError
		case question.Type == dnsmessage.TypeA && addr.Is4():
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: addr.As4()}})
		case question.Type == dnsmessage.TypeAAAA && addr.Is6():
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: addr.As16()}})
		}
	}
	reply, _ := m.Pack()
	return reply
}
