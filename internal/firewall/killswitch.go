// Package firewall keeps keybridge's nftables: the kill switch in a workload's namespace, and
// masquerade on the node.
package firewall

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/plan"
)

const (
	// socketBuffer holds a batch with the most rules, which the kernel takes only in one piece.
	socketBuffer = 16 << 20
	// elementsPerMessage keeps a list within netlink's 16-bit attribute length.
	elementsPerMessage = 1024
)

var (
	mainTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge"}
	// standIn guards the namespace while mainTable is being replaced.
	standIn = &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge-next"}
)

// ErrTaken is the answer to a second tunnel in one namespace.
var ErrTaken = fault.New(fault.BadConfig,
	"another attachment has a tunnel in this namespace, and there can be only one: DEL it first, or give this one no secret")

// KillSwitch is the nftables of one workload's namespace.
type KillSwitch struct {
	conn *nftables.Conn
}

// Open connects to the namespace with that descriptor.
func Open(netns int) (*KillSwitch, error) {
	conn, err := dial(nftables.WithNetNSFd(netns))
	if err != nil {
		return nil, err
	}
	return &KillSwitch{conn}, nil
}

func dial(options ...nftables.ConnOption) (*nftables.Conn, error) {
	buffers := nftables.WithSockOptions(func(c *netlink.Conn) error {
		return errors.Join(c.SetWriteBuffer(socketBuffer), c.SetReadBuffer(socketBuffer))
	})
	conn, err := nftables.New(append(options, nftables.AsLasting(), buffers)...)
	if err != nil {
		return nil, fmt.Errorf("cannot reach nftables, which the kernel must have: %w", err)
	}
	return conn, nil
}

// Close ends the connection, and leaves the rules.
func (k *KillSwitch) Close() { _ = k.conn.CloseLasting() }

// Owner returns the mark of the attachment whose kill switch stands here, or nothing.
func (k *KillSwitch) Owner() (string, error) {
	chains, err := k.conn.ListChainsOfTableFamily(nftables.TableFamilyINet)
	for _, c := range chains {
		if (c.Table.Name == mainTable.Name || c.Table.Name == standIn.Name) && c.Hooknum == nil {
			return c.Name, nil
		}
	}
	return "", err
}

// Raise puts the kill switch for t in place, and reports whether it had to change anything.
func (k *KillSwitch) Raise(owner string, t *plan.Tunnel) (changed bool, err error) {
	standing, err := k.tables()
	switch {
	case err != nil:
	case len(standing) == 0:
		// The kernel refuses the second of two ADDs that race for one namespace.
		k.conn.CreateTable(mainTable)
		if err = k.send(newRuleset(mainTable, owner, t), 0); errors.Is(err, unix.EEXIST) {
			return false, ErrTaken
		}
	case len(standing) == 1 && k.Verify(owner, t) == nil:
		return false, nil
	default:
		err = k.replace(owner, t)
	}
	if err != nil {
		return false, fmt.Errorf("cannot raise the kill switch: %w", err)
	}
	return true, nil
}

// replace makes before it breaks. A batch is atomic for one chain, but a packet that meets
// the new chain just before the commit and the old one just after it would find both empty.
func (k *KillSwitch) replace(owner string, t *plan.Tunnel) error {
	if standing, err := k.Owner(); err != nil {
		return err
	} else if standing != "" && standing != owner {
		return ErrTaken
	}
	stopped, _ := k.Stopped() // A count that is lost starts again.
	tables := []*nftables.Table{standIn, mainTable}
	if k.guards(standIn) && !k.guards(mainTable) {
		tables = tables[1:] // An earlier call was killed here, and the stand-in is all there is.
	}
	for _, table := range tables {
		k.discard(table)
		k.conn.AddTable(table)
		if err := k.send(newRuleset(table, owner, t), stopped); err != nil {
			return err
		}
	}
	k.discard(standIn)
	return k.conn.Flush()
}

// guards reports whether a table has its rules, which arrive together and last.
func (k *KillSwitch) guards(table *nftables.Table) bool {
	_, err := k.conn.ListChain(table, egressChain)
	return err == nil
}

// discard queues the removal of a table that may not exist.
func (k *KillSwitch) discard(table *nftables.Table) {
	k.conn.AddTable(table)
	k.conn.DelTable(table)
}

// send uses one batch, unless a set is too large for that: in a user namespace the socket's
// buffer cannot be raised.
func (k *KillSwitch) send(r *ruleset, stopped uint64) error {
	k.conn.AddChain(r.chains[0].Chain) // The owner's mark.
	k.conn.AddObj(&nftables.CounterObj{Table: r.table, Name: counterName, Packets: stopped})
	for _, s := range r.sets {
		if err := k.conn.AddSet(s.Set, nil); err != nil {
			return err
		}
		for elements := range slices.Chunk(s.elements, elementsPerMessage) {
			err := k.conn.SetAddElements(s.Set, elements)
			if err == nil && len(elements) == elementsPerMessage {
				err = k.conn.Flush()
			}
			if err != nil {
				return err
			}
		}
	}
	for _, c := range r.chains[1:] {
		k.conn.AddChain(c.Chain)
		for _, rule := range c.rules {
			k.conn.AddRule(rule)
		}
	}
	return k.conn.Flush()
}

// Verify says how the kill switch differs from the one for t.
func (k *KillSwitch) Verify(owner string, t *plan.Tunnel) error {
	if table, err := k.conn.ListTableOfFamily(mainTable.Name, mainTable.Family); err != nil {
		return errors.New("the kill switch is missing")
	} else if table.Flags != 0 {
		return errors.New("the kill switch's table is dormant")
	}
	want := newRuleset(mainTable, owner, t)
	for _, c := range want.chains {
		if _, err := k.conn.ListChain(mainTable, c.Name); err != nil {
			return fmt.Errorf("the kill switch lacks its chain %s", c.Name)
		}
		rules, err := k.conn.GetRules(mainTable, c.Chain)
		if err != nil || !slices.EqualFunc(rules, c.rules, func(a, b *nftables.Rule) bool { return bytes.Equal(a.UserData, b.UserData) }) {
			return errors.Join(fmt.Errorf("the kill switch's chain %s has been changed", c.Name), err)
		}
	}
	for _, s := range want.sets {
		elements, err := k.conn.GetSetElements(s.Set)
		if err != nil || !slices.Equal(keysOf(elements), keysOf(s.elements)) {
			return errors.Join(fmt.Errorf("the kill switch's set %s has been changed", s.Name), err)
		}
	}
	return nil
}

func keysOf(elements []nftables.SetElement) []string {
	keys := make([]string, len(elements))
	for i, e := range elements {
		keys[i] = fmt.Sprintf("%x %t", e.Key, e.IntervalEnd)
	}
	slices.Sort(keys)
	return keys
}

// Stopped counts the packets that would have left in clear.
func (k *KillSwitch) Stopped() (uint64, error) {
	object, err := k.conn.GetObject(&nftables.CounterObj{Table: mainTable, Name: counterName})
	if counter, ok := object.(*nftables.CounterObj); ok {
		return counter.Packets, nil
	}
	return 0, errors.Join(errors.New("the kill switch's counter is missing"), err)
}

// Remove takes the kill switch away.
func (k *KillSwitch) Remove() error {
	standing, err := k.tables()
	for _, table := range standing {
		k.conn.DelTable(table)
	}
	if err = errors.Join(err, k.conn.Flush()); err != nil {
		return fmt.Errorf("cannot remove the kill switch: %w", err)
	}
	return nil
}

func (k *KillSwitch) tables() ([]*nftables.Table, error) {
	tables, err := k.conn.ListTablesOfFamily(unix.NFPROTO_INET)
	return slices.DeleteFunc(tables, func(t *nftables.Table) bool { return t.Name != mainTable.Name && t.Name != standIn.Name }), err
}
