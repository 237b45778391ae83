package firewall

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Masquerade is one network's source NAT on the node: a table with a rule for each subnet,
// however many workloads are in it. The caller keeps changes to one network from overlapping.
type Masquerade struct {
	conn  *nftables.Conn
	chain *nftables.Chain
}

// MasqueradeOf returns a network's, whether or not it exists. Each request makes its own connection.
func MasqueradeOf(network string) *Masquerade {
	return &Masquerade{new(nftables.Conn), &nftables.Chain{
		Table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge-masquerade-" + network},
		Name:  "postrouting", Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	}}
}

// Missing returns those of subnets that have no rule.
func (m *Masquerade) Missing(subnets []netip.Prefix) []netip.Prefix {
	present := m.rules()
	return slices.DeleteFunc(slices.Clone(subnets), func(subnet netip.Prefix) bool { return m.find(present, subnet) != nil })
}

// Add makes the rules that are missing.
func (m *Masquerade) Add(subnets []netip.Prefix) error {
	for _, subnet := range m.Missing(subnets) {
		m.conn.AddTable(m.chain.Table)
		m.conn.AddChain(m.chain)
		m.conn.AddRule(m.rule(subnet))
	}
	return m.flush()
}

// Release removes the rules of those subnets that are a single address, as routed networks
// hand out: no other workload shares them.
func (m *Masquerade) Release(subnets []netip.Prefix) error {
	for _, subnet := range subnets {
		if !subnet.IsSingleIP() {
			continue
		}
		if rule := m.find(m.rules(), subnet); rule != nil {
			if err := m.conn.DelRule(rule); err != nil {
				return err
			}
		}
	}
	return m.flush()
}

// Remove takes the network's table away.
func (m *Masquerade) Remove() error {
	if _, err := m.conn.ListTableOfFamily(m.chain.Table.Name, m.chain.Table.Family); errors.Is(err, unix.ENOENT) {
		return nil
	}
	m.conn.DelTable(m.chain.Table)
	return m.flush()
}

func (m *Masquerade) flush() error {
	if err := m.conn.Flush(); err != nil {
		return fmt.Errorf("cannot change the node's masquerade rules: %w", err)
	}
	return nil
}

func (m *Masquerade) rules() []*nftables.Rule {
	rules, _ := m.conn.GetRules(m.chain.Table, m.chain) // Without the table there are none.
	return rules
}

func (m *Masquerade) find(rules []*nftables.Rule, subnet netip.Prefix) *nftables.Rule {
	want := m.rule(subnet).UserData
	if i := slices.IndexFunc(rules, func(r *nftables.Rule) bool { return bytes.Equal(r.UserData, want) }); i >= 0 {
		return rules[i]
	}
	return nil
}

func (m *Masquerade) rule(subnet netip.Prefix) *nftables.Rule {
	f := familyOf(subnet.Addr())
	c := chain{Chain: m.chain}
	c.add(subnet.String(), f.is(), inPrefix(f.saddr, expr.CmpOpEq, subnet),
		inPrefix(f.daddr, expr.CmpOpNeq, subnet), inPrefix(f.daddr, expr.CmpOpNeq, f.multicast), clause{&expr.Masq{}})
	return c.rules[0]
}
