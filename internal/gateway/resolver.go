package gateway

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"
	"go4.org/netipx"
)

// This file asks the gateway's resolvers for a name. Go's own resolver does not say for how long an answer holds.

const queryTimeout = 2 * time.Second

// An answer has a name's addresses in one family, sorted, and how long they hold.
type answer struct {
	addresses []netip.Addr
	ttl       time.Duration
}

// machineResolvers reads the file each time, since it changes with the machine's network.
func machineResolvers() (resolvers []netip.AddrPort) {
	file, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	if err != nil {
		return nil
	}
	for _, server := range file.Servers {
		if addr, err := netip.ParseAddr(server); err == nil {
			resolvers = append(resolvers, netip.AddrPortFrom(addr, 53))
		}
	}
	return resolvers
}

// lookUp asks one resolver after the other, until one says what the name has.
func lookUp(ctx context.Context, resolvers []netip.AddrPort, host string, recordType uint16) (answer, error) {
	err := errors.New("/etc/resolv.conf names no resolver: set resolvers")
	for _, resolver := range resolvers {
		var reply *dns.Msg
		reply, err = exchange(ctx, resolver, new(dns.Msg).SetQuestion(host+".", recordType))
		if err == nil {
			return answerIn(reply), nil
		}
		err = fmt.Errorf("the resolver %s: %w", resolver, err)
	}
	return answer{}, err
}

func exchange(ctx context.Context, resolver netip.AddrPort, query *dns.Msg) (*dns.Msg, error) {
	client := dns.Client{Timeout: queryTimeout}
	reply, _, err := client.ExchangeContext(ctx, query, resolver.String())
	if reply != nil && reply.Truncated {
		client.Net = "tcp"
		reply, _, err = client.ExchangeContext(ctx, query, resolver.String())
	}
	switch {
	case err != nil:
		return nil, errors.New("it does not answer")
	case reply.Rcode != dns.RcodeSuccess && reply.Rcode != dns.RcodeNameError:
		return nil, fmt.Errorf("it answers %s", dns.RcodeToString[reply.Rcode])
	}
	return reply, nil
}

// answerIn takes the shortest TTL, which may be that of a CNAME on the way, or that for which there is no such record.
func answerIn(reply *dns.Msg) answer {
	a := answer{ttl: longestPause}
	shorten := func(seconds uint32) { a.ttl = min(a.ttl, time.Duration(seconds)*time.Second) }
	for _, record := range reply.Answer {
		shorten(record.Header().Ttl)
		switch record := record.(type) {
		case *dns.A:
			addr, _ := netipx.FromStdIP(record.A)
			a.addresses = append(a.addresses, addr)
		case *dns.AAAA:
			addr, _ := netip.AddrFromSlice(record.AAAA)
			a.addresses = append(a.addresses, addr)
		}
	}
	for _, record := range reply.Ns {
		if soa, isSOA := record.(*dns.SOA); isSOA {
			shorten(min(soa.Hdr.Ttl, soa.Minttl))
		}
	}
	slices.SortFunc(a.addresses, netip.Addr.Compare)
	return a
}
