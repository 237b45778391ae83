package firewall

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file builds the chains, rules and sets of a [ruleset].

func (f family) all() netip.Prefix { return spec.FamilyOf(f.multicast.Addr()) }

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

// addFirst is add for a rule that goes before those that the chain has.
func (c *chain) addFirst(why string, clauses ...clause) {
	c.add(why, clauses...)
	last := len(c.rules) - 1
	c.rules = slices.Concat(c.rules[last:], c.rules[:last])
}

// queueChains adds the chains and their rules to the connection's next batch.
func (r *ruleset) queueChains(conn *nftables.Conn) {
	for _, c := range r.chains {
		conn.AddChain(c.Chain)
	}
	for _, c := range r.chains {
		for _, rule := range c.rules {
			conn.AddRule(rule)
		}
	}
}

func (r *ruleset) addSet(s *nftables.Set, elements []nftables.SetElement) *nftables.Set {
	s.Table = r.table
	s.ID = uint32(len(r.sets) + 1)
	r.sets = append(r.sets, set{Set: s, elements: elements})
	return s
}

// fixedSet adds a set with these elements. Without any, it adds none and returns nil.
func (r *ruleset) fixedSet(s *nftables.Set, elements []nftables.SetElement) *nftables.Set {
	if len(elements) == 0 {
		return nil
	}
	return r.addSet(s, elements)
}

// dynamicSet adds a set that packets fill. Without a timeout its elements stay.
func (r *ruleset) dynamicSet(name string, key nftables.SetDatatype, timeout time.Duration) *nftables.Set {
	return r.addSet(&nftables.Set{Name: name, KeyType: key, Dynamic: true, HasTimeout: true, Timeout: timeout}, nil)
}

func (r *ruleset) endpointSet(name string, f family, endpoints []netip.AddrPort) *nftables.Set {
	var elements []nftables.SetElement
	for _, at := range endpoints {
		if f.all().Contains(at.Addr()) {
			elements = append(elements, endpointElement(at))
		}
	}
	return r.fixedSet(&nftables.Set{Name: name + f.suffix, KeyType: f.endpointType()}, elements)
}

func (f family) endpointType() nftables.SetDatatype {
	return nftables.MustConcatSetType(f.addrType, nftables.TypeInetService)
}

func endpointElement(at netip.AddrPort) nftables.SetElement {
	return nftables.SetElement{Key: slices.Concat(at.Addr().AsSlice(), be16(at.Port()), []byte{0, 0})}
}

func (r *ruleset) intervals(name string, f family, prefixes []netip.Prefix) *nftables.Set {
	var elements []nftables.SetElement
	for _, span := range cidr.Set(prefixes).Ranges() {
		if !f.all().Contains(span.From()) {
			continue
		}
		elements = append(elements, nftables.SetElement{Key: span.From().AsSlice()})
		// An interval that reaches the last address stays open.
		if end := span.To().Next(); end.IsValid() {
			elements = append(elements, nftables.SetElement{Key: end.AsSlice(), IntervalEnd: true})
		}
	}
	return r.fixedSet(&nftables.Set{Name: name + f.suffix, KeyType: f.addrType, Interval: true}, elements)
}
