// Package firewall keeps keybridge's nftables: the kill switch in a workload's namespace, and
// masquerade on the node.
package firewall

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
)

const (
	// socketBuffer holds a batch with the most rules, which the kernel takes only in one piece.
	socketBuffer = 16 << 20
	// elementsPerMessage keeps a list within netlink's 16-bit attribute length.
	elementsPerMessage = 1024
)

var (
	mainTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge"}
	// standIn protects the namespace while mainTable is being replaced.
	standIn = &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge-next"}
)

// ErrTaken is the answer to a second tunnel in one namespace.
var ErrTaken = fault.New(fault.BadConfig,
	"another attachment has a tunnel in this namespace, and there can be only one: DEL it first, or give this one no secret")

// KillSwitch is the nftables of one workload's namespace.
type KillSwitch struct {
	ns   *netns.NS
	conn *nftables.Conn
	// socket is conn's, for what that cannot ask. It is nil under [OnDemand].
	socket *netlink.Conn
}

// Open connects to a namespace.
func Open(ns *netns.NS) (*KillSwitch, error) {
	k := &KillSwitch{ns: ns}
	keepSocket := nftables.WithSockOptions(func(socket *netlink.Conn) error {
		k.socket = socket
		return setDeadline(socket)
	})
	err := ns.Do(func() (err error) {
		k.conn, err = dial(keepSocket)
		return err
	})
	if err != nil {
		return nil, err
	}
	return k, nil
}

// OnDemand is [Open] for a caller that will hardly use it: each request makes its own connection.
func OnDemand(ns *netns.NS) *KillSwitch {
	conn, _ := nftables.New(nftables.WithNetNSFd(ns.Fd()), nftables.WithSockOptions(setDeadline)) // Only a lasting one can fail.
	return &KillSwitch{ns: ns, conn: conn}
}

func setDeadline(socket *netlink.Conn) error {
	return socket.SetDeadline(time.Now().Add(netns.NetlinkTimeout))
}

// renewDeadline comes before the requests of each operation, since the agent keeps a connection for months.
func (k *KillSwitch) renewDeadline() {
	if k.socket != nil {
		_ = setDeadline(k.socket) // It fails on a closed socket, and so does the request.
	}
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

// Owner returns the label of the attachment whose kill switch this is, or nothing.
func (k *KillSwitch) Owner() (string, error) {
	k.renewDeadline()
	chains, err := k.conn.ListChainsOfTableFamily(nftables.TableFamilyINet)
	for _, c := range chains {
		if isOneOf(c.Table, mainTable, standIn) && strings.HasPrefix(c.Name, datapath.OwnerPrefix) {
			return c.Name, nil
		}
	}
	return "", err
}

// Install puts the kill switch for p in place, and returns its digest and whether it had to change anything.
func (k *KillSwitch) Install(owner string, p Policy) (digest string, changed bool, err error) {
	r := newRuleset(mainTable, owner, p)
	digest = r.digest()
	present, err := k.tables()
	switch {
	case err != nil:
	case len(present) == 0:
		// The kernel refuses the second of two ADDs that race for one namespace.
		k.conn.CreateTable(mainTable)
		err = k.send(r, digest, memory{})
		if errors.Is(err, unix.EEXIST) {
			return "", false, ErrTaken
		}
	case len(present) == 1 && k.has(digest):
		return digest, false, nil
	default:
		err = k.replace(owner, p, digest)
	}
	if err != nil {
		return "", false, fmt.Errorf("cannot install the kill switch: %w", err)
	}
	return digest, true, nil
}

// has reports whether the main table has just the rules with that digest, and the chain that names it.
func (k *KillSwitch) has(digest string) bool {
	r, err := k.read(mainTable, true)
	return err == nil && r.digest() == digest && r.chainNamed(digestChain+digest) != nil
}

// replace makes before it breaks. A batch is atomic for one chain, but a packet that meets
// the new chain just before the commit and the old one just after it would find both empty.
func (k *KillSwitch) replace(owner string, p Policy, digest string) error {
	present, err := k.Owner()
	if err != nil {
		return err
	}
	if present != "" && present != owner {
		return ErrTaken
	}
	kept := k.remember()
	tables := []*nftables.Table{standIn, mainTable}
	if k.hasRules(standIn) && !k.hasRules(mainTable) {
		tables = tables[1:] // An earlier call was killed here, and the stand-in is all there is.
	}
	for _, table := range tables {
		discard(k.conn, table)
		k.conn.AddTable(table)
		if err := k.send(newRuleset(table, owner, p), digest, kept); err != nil {
			return err
		}
	}
	discard(k.conn, standIn)
	return k.conn.Flush()
}

// A memory is what packets have left in a table, which outlasts its replacement.
type memory struct {
	stopped  uint64
	elements map[string][]nftables.SetElement
}

// remember passes over errors: what is lost starts again.
func (k *KillSwitch) remember() memory {
	m := memory{elements: map[string][]nftables.SetElement{}}
	m.stopped, _ = k.Stopped()
	sets, _ := k.conn.GetSets(mainTable)
	for _, s := range sets {
		if !s.HasTimeout {
			continue
		}
		elements, _ := k.conn.GetSetElements(s)
		for _, e := range elements {
			// Without a timeout of its own, an element that is about to expire would get the set's.
			if e.Expires > 0 || s.Timeout == 0 {
				m.elements[s.Name] = append(m.elements[s.Name], nftables.SetElement{Key: e.Key, Timeout: e.Expires})
			}
		}
	}
	return m
}

// hasRules reports whether a table has its rules, which arrive together and last.
func (k *KillSwitch) hasRules(table *nftables.Table) bool {
	_, err := k.conn.ListChain(table, egressChain)
	return err == nil
}

// discard queues the removal of a table that may not exist.
func discard(conn *nftables.Conn, table *nftables.Table) {
	conn.AddTable(table)
	conn.DelTable(table)
}

// send uses one batch, unless elements are kept or a set is too large for that: in a user namespace
// the socket's buffer cannot be raised.
func (k *KillSwitch) send(r *ruleset, digest string, kept memory) error {
	k.conn.AddChain(r.chains[0].Chain) // The owner's label.
	k.conn.AddObj(&nftables.CounterObj{Table: r.table, Name: counterName, Packets: kept.stopped})
	for _, s := range r.sets {
		if err := k.conn.AddSet(s.Set, nil); err != nil {
			return err
		}
		all := slices.Concat(s.elements, kept.elements[s.Name])
		if s.outdated != nil {
			all = slices.DeleteFunc(all, s.outdated)
		}
		for elements := range slices.Chunk(all, elementsPerMessage) {
			err := k.conn.SetAddElements(s.Set, elements)
			if err == nil && len(elements) == elementsPerMessage {
				err = k.conn.Flush()
			}
			if err != nil {
				return err
			}
		}
	}
	// A commit starts its rules a moment before it shows its elements. A packet in between would add
	// a kept element a second time, and only one of the two would be renewed from then on.
	if len(kept.elements) > 0 {
		if err := k.conn.Flush(); err != nil {
			return err
		}
	}
	r.queueChains(k.conn)
	k.conn.AddChain(&nftables.Chain{Table: r.table, Name: digestChain + digest})
	return k.conn.Flush()
}

// Stopped counts the packets that would have left in clear.
func (k *KillSwitch) Stopped() (uint64, error) {
	k.renewDeadline()
	object, err := k.conn.GetObject(&nftables.CounterObj{Table: mainTable, Name: counterName})
	if counter, ok := object.(*nftables.CounterObj); ok {
		return counter.Packets, nil
	}
	return 0, errors.Join(errors.New("the kill switch's counter is missing"), err)
}

// Remove takes the kill switch away.
func (k *KillSwitch) Remove() error {
	k.renewDeadline()
	tables, err := k.conn.ListTables()
	for _, table := range tables {
		if isOneOf(table, mainTable, standIn, framesTable) {
			k.conn.DelTable(table)
		}
	}
	err = errors.Join(err, k.conn.Flush())
	if err != nil {
		return fmt.Errorf("cannot remove the kill switch: %w", err)
	}
	return nil
}

func (k *KillSwitch) tables() ([]*nftables.Table, error) {
	k.renewDeadline()
	tables, err := k.conn.ListTablesOfFamily(unix.NFPROTO_INET)
	return slices.DeleteFunc(tables, func(t *nftables.Table) bool { return !isOneOf(t, mainTable, standIn) }), err
}

func isOneOf(table *nftables.Table, ours ...*nftables.Table) bool {
	return slices.ContainsFunc(ours, func(t *nftables.Table) bool { return t.Family == table.Family && t.Name == table.Name })
}
