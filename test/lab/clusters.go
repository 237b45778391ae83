package lab

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/require"
)

// ClusterTicket declares a ticket for the cluster prod, which Config gets if it has no clusters. Config keeps the entry.
func (g *TicketGateway) ClusterTicket(name string) string {
	if g.Config["clusters"] == nil {
		g.Config["clusters"] = JSON{"prod": JSON{}}
	}
	path := g.WriteConfig()
	ticket := g.Ticket("--declare", name, "--cluster", "prod")
	text, err := os.ReadFile(path)
	require.NoError(g.t, err)
	var file struct{ Clusters JSON }
	require.NoError(g.t, json.Unmarshal(text, &file))
	g.Config["clusters"] = file.Clusters
	return ticket
}

// NodeTicket stores a ticket as the node's, and returns the key for a network that has it.
func (l *Lab) NodeTicket(text string) JSON {
	return JSON{"nodeTicket": l.WriteFile("servers/node.conf", text)}
}

// AddressOf asks a resolver for a name's first address in the family of like. It returns what has gone wrong in its place.
func (h *Host) AddressOf(resolver Call, name, like string) string {
	recordType := dns.TypeA
	if netip.MustParseAddr(like).Is6() {
		recordType = dns.TypeAAAA
	}
	reply, err := h.Exchange(resolver, new(dns.Msg).SetQuestion(name+".", recordType))
	if err != nil {
		return err.Error()
	}
	for _, record := range reply.Answer {
		if record.Header().Rrtype == recordType {
			return dns.Field(record, 1)
		}
	}
	return fmt.Sprint("no address, and ", dns.RcodeToString[reply.Rcode])
}

// Uplink names the internet's link to the gateway.
func (g *TicketGateway) Uplink() string { return g.name }
