package firewall

import (
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nlenc"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

var errMissing = errors.New("the kill switch is missing")

// ErrChanged marks a kill switch that somebody has added to or taken from.
var ErrChanged = errors.New("the kill switch has been changed")

// digestChain starts the name of an empty chain, which ends in the digest of the rest of the table.
const digestChain = "digest-"

func (c *chain) isDigest() bool { return strings.HasPrefix(c.Name, digestChain) && c.Hooknum == nil }

// Digest stands for the kill switch that this program makes of a policy.
func Digest(owner string, p Policy) string { return newRuleset(mainTable, owner, p).digest() }

// digest goes into tables and records, so a later release must get the same from the same table.
func (r *ruleset) digest() string {
	var lines []string
	for _, c := range r.chains {
		if !c.isDigest() {
			lines = append(lines, c.summary())
		}
	}
	for _, s := range r.sets {
		for _, e := range s.elements {
			lines = append(lines, fmt.Sprintf("set %s %x %t%x", s.Name, e.Key, e.IntervalEnd, e.Val))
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

// read returns a table as the kernel has it, with or without its sets, and never with those that packets fill.
func read(conn *nftables.Conn, table *nftables.Table, withSets bool) (*ruleset, error) {
	return (&KillSwitch{conn: conn}).read(table, withSets)
}

func (k *KillSwitch) read(table *nftables.Table, withSets bool) (*ruleset, error) {
	k.renewDeadline()
	found, err := k.conn.ListTableOfFamily(table.Name, table.Family)
	if err != nil {
		return nil, errMissing
	}
	if found.Flags != 0 {
		return nil, errors.New("the kill switch's table is dormant")
	}
	r := &ruleset{table: table}
	chains, err := k.conn.ListChainsOfTableFamily(table.Family)
	for _, c := range chains {
		if c.Table.Name == table.Name {
			r.chains = append(r.chains, &chain{Chain: c})
		}
	}
	err = errors.Join(err, k.readRules(r))
	if withSets {
		err = errors.Join(err, k.readSets(r))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot read the kill switch: %w", err)
	}
	return r, nil
}

func (k *KillSwitch) readSets(r *ruleset) error {
	sets, err := k.conn.GetSets(r.table)
	for _, s := range sets {
		if !s.HasTimeout {
			elements, elementsErr := k.conn.GetSetElements(s)
			r.sets = append(r.sets, set{Set: s, elements: elements})
			err = errors.Join(err, elementsErr)
		}
	}
	return err
}

// readRules gets those of all chains in one request, and decodes only their comments. The library, which takes
// over where there is no lasting socket, asks for each chain and decodes every expression.
func (k *KillSwitch) readRules(r *ruleset) (err error) {
	if k.socket == nil {
		for _, c := range r.chains {
			c.rules, err = k.conn.GetRules(r.table, c.Chain)
			if err != nil {
				return err
			}
		}
		return nil
	}
	header := []byte{byte(r.table.Family), unix.NFNETLINK_V0, 0, 0}
	name := netlink.Attribute{Type: unix.NFTA_RULE_TABLE, Data: nlenc.Bytes(r.table.Name)}
	table, _ := netlink.MarshalAttributes([]netlink.Attribute{name}) // A name always fits.
	replies, err := k.socket.Execute(netlink.Message{
		Header: netlink.Header{Type: unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_GETRULE, Flags: netlink.Request | netlink.Dump},
		Data:   slices.Concat(header, table),
	})
	for _, reply := range replies {
		fields, err := netlink.NewAttributeDecoder(reply.Data[len(header):])
		if err != nil {
			return err
		}
		rule := new(nftables.Rule)
		for fields.Next() {
			switch fields.Type() {
			case unix.NFTA_RULE_CHAIN:
				if c := r.chainNamed(fields.String()); c != nil {
					c.rules = append(c.rules, rule)
				}
			case unix.NFTA_RULE_USERDATA:
				rule.UserData = fields.Bytes()
			}
		}
	}
	return err
}

// Verify returns the digest of the kill switch that is in force. It fails if that is missing, or differs from the digest that
// it carries. One of the first three releases carries none, so its caller must compare.
func (k *KillSwitch) Verify(owner string) (digest string, err error) {
	// Reading takes several requests, between which another call may replace the table.
	const tries = 3
	for range tries {
		digest, err = k.verify(owner)
		if err == nil {
			break
		}
	}
	return digest, err
}

func (k *KillSwitch) verify(owner string) (digest string, err error) {
	r, err := k.read(mainTable, true)
	// A call that was killed while it replaced the table may have left only the stand-in.
	if (err != nil || r.chainNamed(egressChain) == nil) && k.hasRules(standIn) {
		r, err = k.read(standIn, true)
	}
	if err != nil {
		return "", err
	}
	for _, name := range []string{owner, egressChain, ingressChain, forwardChain} {
		c := r.chainNamed(name)
		if c == nil || name != owner && len(c.rules) == 0 {
			return "", fmt.Errorf("%w: its chain %s is missing or empty", ErrChanged, name)
		}
	}
	digest = r.digest()
	if slices.ContainsFunc(r.chains, (*chain).isDigest) && r.chainNamed(digestChain+digest) == nil {
		return "", ErrChanged
	}
	return digest, nil
}

func (r *ruleset) chainNamed(name string) *chain {
	if i := slices.IndexFunc(r.chains, func(c *chain) bool { return c.Name == name }); i >= 0 {
		return r.chains[i]
	}
	return nil
}
