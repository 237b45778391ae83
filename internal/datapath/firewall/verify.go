package firewall

import (
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

var errMissing = errors.New("the kill switch is missing")

// Digest stands for the kill switch that this program makes of a policy.
func Digest(owner string, p Policy) string { return newRuleset(mainTable, owner, p).digest() }

// digest goes into records, so a later release must get the same from the same table.
func (r *ruleset) digest() string {
	var lines []string
	for _, c := range r.chains {
		lines = append(lines, c.summary())
	}
	for _, s := range r.sets {
		for _, e := range s.elements {
			lines = append(lines, fmt.Sprintf("set %s %x %t", s.Name, e.Key, e.IntervalEnd))
		}
	}
	slices.Sort(lines)
	return datapath.Digest(lines)
}

// summary is equal for chains with the same hook and the same rules.
func (c *chain) summary() string {
	line := "chain " + c.Name
	if c.Hooknum != nil {
		line += fmt.Sprint(" ", c.Type, " ", *c.Hooknum, " ", *c.Priority, " ",
			c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop)
	}
	words := []string{line}
	for _, rule := range c.rules {
		words = append(words, hex.EncodeToString(rule.UserData))
	}
	return strings.Join(words, " ")
}

func (k *KillSwitch) read(table *nftables.Table) (*ruleset, error) { return read(k.conn, table, true) }

// read returns a table as the kernel has it, with or without its sets, and never with those that packets fill.
func read(conn *nftables.Conn, table *nftables.Table, withSets bool) (*ruleset, error) {
	return readWith(conn, table, withSets, conn.GetRules)
}

// A ruleReader returns the rules of one chain.
type ruleReader func(*nftables.Table, *nftables.Chain) ([]*nftables.Rule, error)

func readWith(conn *nftables.Conn, table *nftables.Table, withSets bool, rulesOf ruleReader) (*ruleset, error) {
	found, err := conn.ListTableOfFamily(table.Name, table.Family)
	if err != nil {
		return nil, errMissing
	}
	if found.Flags != 0 {
		return nil, errors.New("the kill switch's table is dormant")
	}
	r := &ruleset{table: table}
	chains, chainsErr := conn.ListChainsOfTableFamily(table.Family)
	sets, setsErr := conn.GetSets(table)
	problems := []error{chainsErr, setsErr}
	for _, c := range chains {
		if c.Table.Name == table.Name {
			rules, err := rulesOf(table, c)
			r.chains = append(r.chains, &chain{c, rules})
			problems = append(problems, err)
		}
	}
	for _, s := range sets {
		if withSets && !s.HasTimeout {
			elements, err := conn.GetSetElements(s)
			r.sets = append(r.sets, set{Set: s, elements: elements})
			problems = append(problems, err)
		}
	}
	if err := errors.Join(problems...); err != nil {
		return nil, fmt.Errorf("cannot read the kill switch: %w", err)
	}
	return r, nil
}

// Verify says how the kill switch differs from the one that was installed with that digest.
func (k *KillSwitch) Verify(digest string) error {
	k.renewDeadline()
	r, err := readWith(k.conn, mainTable, true, k.comments)
	if err == nil && r.digest() != digest {
		return errors.New("the kill switch has been changed")
	}
	return err
}

// comments returns a chain's rules without their expressions, which take longest to decode and are in no digest.
func (k *KillSwitch) comments(table *nftables.Table, c *nftables.Chain) ([]*nftables.Rule, error) {
	if k.socket == nil {
		return k.conn.GetRules(table, c)
	}
	place := netlink.NewAttributeEncoder()
	place.String(unix.NFTA_RULE_TABLE, table.Name)
	place.String(unix.NFTA_RULE_CHAIN, c.Name)
	attributes, _ := place.Encode() // Two names always fit.
	header := []byte{byte(table.Family), unix.NFNETLINK_V0, 0, 0}
	replies, err := k.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETRULE, Flags: netlink.Request | netlink.Dump},
		Data:   slices.Concat(header, attributes),
	})
	if err != nil {
		return nil, err
	}
	rules := make([]*nftables.Rule, len(replies))
	for i, reply := range replies {
		rules[i] = new(nftables.Rule)
		fields, err := netlink.NewAttributeDecoder(reply.Data[len(header):])
		if err != nil {
			return nil, err
		}
		for fields.Next() {
			if fields.Type() == unix.NFTA_RULE_USERDATA {
				rules[i].UserData = fields.Bytes()
			}
		}
	}
	return rules, nil
}

// VerifyProtection is for a kill switch without a digest: one from a record of format 1, or one
// that a change was about to replace. It checks that the rules which stop traffic are there.
func (k *KillSwitch) VerifyProtection(owner string, wanted spec.Protection) error {
	r, err := k.readInForce()
	if err != nil {
		return err
	}
	for _, name := range []string{owner, egressChain, ingressChain, forwardChain} {
		c := r.chainNamed(name)
		if c == nil || name != owner && len(c.rules) == 0 {
			return fmt.Errorf("the kill switch lacks its chain %s", name)
		}
	}
	lost := cidr.Without(wanted, r.protection())
	if !lost.IsEmpty() {
		return errors.New("the kill switch has been changed, and protects less than it did")
	}
	return nil
}

// Protection reads back what the kill switch protects, for an attachment that has lost its record.
func (k *KillSwitch) Protection() spec.Protection {
	r, err := k.readInForce()
	if err != nil || r.chainNamed(egressChain) == nil {
		return spec.Protection{}
	}
	return r.protection()
}

// readInForce reads the stand-in where a killed call has left nothing else.
func (k *KillSwitch) readInForce() (*ruleset, error) {
	k.renewDeadline()
	if !k.hasRules(mainTable) && k.hasRules(standIn) {
		return k.read(standIn)
	}
	return k.read(mainTable)
}

func (r *ruleset) chainNamed(name string) *chain {
	if i := slices.IndexFunc(r.chains, func(c *chain) bool { return c.Name == name }); i >= 0 {
		return r.chains[i]
	}
	return nil
}

// protection reads back what a table protects. The rules are known by their comments.
func (r *ruleset) protection() (p spec.Protection) {
	for _, rule := range r.chainNamed(egressChain).rules {
		p.ProtectsDNS = p.ProtectsDNS || strings.Contains(string(rule.UserData), stopsDNS)
		if strings.Contains(string(rule.UserData), stopsProtected) {
			p.Protected = append(p.Protected, r.destinations(rule)...)
		}
	}
	return p
}

// destinations returns the set that a rule looks up, or else the family that it matches.
func (r *ruleset) destinations(rule *nftables.Rule) (prefixes []netip.Prefix) {
	for _, e := range rule.Exprs {
		switch e := e.(type) {
		case *expr.Cmp:
			for _, f := range families {
				if slices.Equal(e.Data, []byte{f.protocol}) {
					prefixes = []netip.Prefix{f.all()}
				}
			}
		case *expr.Lookup:
			prefixes = nil
			for _, s := range r.sets {
				if s.Name == e.SetName {
					prefixes = prefixesOf(s.elements)
				}
			}
		}
	}
	return prefixes
}

// prefixesOf undoes [ruleset.intervals].
func prefixesOf(elements []nftables.SetElement) (prefixes []netip.Prefix) {
	elements = slices.SortedFunc(slices.Values(elements), func(a, b nftables.SetElement) int { return slices.Compare(a.Key, b.Key) })
	for i, e := range elements {
		first, ok := netip.AddrFromSlice(e.Key)
		if !ok || e.IntervalEnd {
			continue
		}
		last := netipx.PrefixLastIP(spec.FamilyOf(first))
		if i+1 < len(elements) {
			end, _ := netip.AddrFromSlice(elements[i+1].Key)
			last = end.Prev()
		}
		prefixes = netipx.IPRangeFrom(first, last).AppendPrefixes(prefixes)
	}
	return prefixes
}
