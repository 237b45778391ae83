package gateway

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
)

// A registry is the tickets and the leases, with an index for each question that an enrolment asks.
type registry struct {
	*config.Config
	db *database
	// stored has the database's tickets, and tickets those with the declared ones.
	stored  map[string]ticket1
	tickets map[string]*ticket
	leases  map[string]*lease
	byKey   map[enrol.Key]*lease
	bySlot  map[config.Slot]*lease
	// peers counts each profile's leases.
	peers map[string]int
}

type lease struct {
	storedLease
	key string
	// silent is how long nothing has come from the peer while the gateway has run. received is the peer's last count of bytes.
	silent   time.Duration
	received int64
}

func (l *lease) identity() config.Identity {
	return config.Identity{Cluster: l.Cluster, Namespace: l.Workload.Namespace, Workload: l.Workload.Account}
}

// holder says whose a lease is, for the log.
func (l *lease) holder() slog.Attr {
	w := l.Workload
	return slog.Group("", "profile", l.Profile, "ticket", l.Ticket, "ticketName", l.TicketName,
		"namespace", w.Namespace, "workload", w.Name, "id", w.ID, "node", w.Node, "identity", l.identity().String())
}

func openRegistry(c *config.Config, wait time.Duration) (*registry, error) {
	db, err := openDatabase(c.StateDir, wait)
	if err != nil {
		return nil, err
	}
	r := &registry{
		Config: c, db: db, leases: map[string]*lease{}, byKey: map[enrol.Key]*lease{}, bySlot: map[config.Slot]*lease{},
		peers: map[string]int{},
	}
	stored, ticketsErr := load[ticket1](db, ticketsBucket)
	leases, leasesErr := load[storedLease](db, leasesBucket)
	if err := errors.Join(ticketsErr, leasesErr); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	r.stored = stored
	r.indexTickets()
	for key, l := range leases {
		if t := r.tickets[l.Ticket]; t != nil && l.Profile == "" {
			l.Profile = t.Profile
		}
		r.index(&lease{storedLease: l, key: key})
	}
	return r, nil
}

func (r *registry) index(l *lease) {
	r.leases[l.key] = l
	r.byKey[l.PublicKey] = l
	r.bySlot[l.Slot] = l
	r.peers[l.Profile]++
}

func (r *registry) unindex(l *lease) {
	delete(r.leases, l.key)
	delete(r.byKey, l.PublicKey)
	delete(r.bySlot, l.Slot)
	r.peers[l.Profile]--
}

// A change is a lease before and after an enrolment. former is nil for a new lease, and equals now if nothing has changed.
type change struct{ now, former *lease }

func (c change) isNone() bool { return c.now == c.former }

// hasNewSlot is also true of a new lease.
func (c change) hasNewSlot() bool { return c.former == nil || c.former.Slot != c.now.Slot }

// lease makes or updates a lease in memory. The caller must then call [registry.save].
func (r *registry) lease(t *ticket, profile string, request enrol.Request, from netip.Addr) (change, error) {
	// With the profile in the key, a lease cannot change its profile, and keeps its address under a new ticket.
	sum := sha256.Sum256([]byte(profile + " " + request.Lease))
	key := hex.EncodeToString(sum[:16])
	former := r.leases[key]
	if former != nil {
		if err := former.Counter.Advance(request.Counter); err != nil {
			return change{}, err
		}
	}
	if holder := r.byKey[request.PublicKey]; holder != nil && holder != former {
		return change{}, refusedKey
	}
	maxPeers := r.Profiles[profile].MaxPeers
	if former == nil && maxPeers > 0 && r.peers[profile] >= maxPeers {
		return change{}, refusedFull
	}
	if former == nil && r.free() <= 0 {
		return change{}, refusedExhausted
	}
	l := &lease{key: key, storedLease: storedLease{Profile: profile, Cluster: t.cluster, TicketName: t.name}}
	l.Workload = workload1(request.Workload)
	l.lease1 = lease1{Ticket: t.id, PublicKey: request.PublicKey, From: from, Enrolled: time.Now().UTC()}
	l.Counter = request.Counter
	l.Slot = r.slotFor(former, request.Addresses, binary.BigEndian.Uint32(sum[16:]))
	l.Addresses = r.Addrs(l.Slot)
	if former != nil && former.isLike(l) {
		former.silent = 0
		return change{former, former}, nil
	}
	if former != nil {
		r.unindex(former)
	}
	r.index(l)
	return change{l, former}, nil
}

func (l *lease) isLike(other *lease) bool {
	sameTicket := l.Ticket == other.Ticket && l.TicketName == other.TicketName && l.Cluster == other.Cluster
	return sameTicket && l.PublicKey == other.PublicKey && l.Slot == other.Slot && l.From == other.From && l.Workload == other.Workload
}

func (r *registry) free() int { return r.Room() - len(r.leases) }

// slotFor returns the slot that is asked for if it is free, or else the former lease's slot. A new lease's slot follows
// from its hash, so that another replica would mostly give the same.
func (r *registry) slotFor(former *lease, asked []netip.Addr, hash uint32) config.Slot {
	for _, addr := range asked {
		slot, ok := r.SlotOf(addr)
		if ok && r.bySlot[slot] == nil {
			return slot
		}
	}
	if former != nil {
		return former.Slot
	}
	room := config.Slot(r.Room())
	offset := config.Slot(hash) % room
	for r.bySlot[config.FirstSlot+offset] != nil {
		offset = (offset + 1) % room
	}
	return config.FirstSlot + offset
}

// save stores changes with one write. If that fails, it takes them all back.
func (r *registry) save(changes []change) error {
	values := map[string]storedLease{}
	for _, c := range changes {
		if !c.isNone() {
			values[c.now.key] = c.now.storedLease
		}
	}
	if len(values) == 0 {
		return nil
	}
	err := put(r.db, leasesBucket, values)
	if err == nil {
		return nil
	}
	for _, c := range slices.Backward(changes) {
		r.unindex(c.now)
		if c.former != nil {
			r.index(c.former)
		}
	}
	return err
}

// pick lists the leases for which f is true.
func (r *registry) pick(f func(*lease) bool) (picked []*lease) {
	for _, l := range r.leases {
		if f(l) {
			picked = append(picked, l)
		}
	}
	return picked
}

// misfit says why the configuration no longer permits a lease. It returns an empty string for a lease that is permitted.
func (r *registry) misfit(l *lease) string {
	t := r.tickets[l.Ticket]
	p, hasProfile := r.Profiles[l.Profile]
	isInSubnets := func(addr netip.Addr) bool {
		slot, ok := r.SlotOf(addr)
		return ok && slot == l.Slot
	}
	switch {
	case !hasProfile:
		return "its profile is gone"
	case t == nil || t.cluster == "" && t.Profile != l.Profile:
		return "its ticket is no longer declared"
	case t.hasExpired():
		return "its ticket has expired"
	case !p.From.Has(l.From):
		return "its node is outside the profile's from"
	case !r.Clusters[t.cluster].From.Has(l.From):
		return "its node is outside the cluster's from"
	case !p.Admits(t.identityOf(enrol.Workload(l.Workload))):
		return "its profile no longer admits it"
	case slices.ContainsFunc(l.Addresses, func(addr netip.Addr) bool { return !isInSubnets(addr) }):
		return "its subnet is gone"
	}
	return ""
}

// remove deletes leases, and stored tickets with them. If that cannot be stored it changes nothing, because an
// address that the disk still gives to one lease must not go to another.
func (r *registry) remove(leases []*lease, tickets ...string) error {
	keys := make([]string, len(leases))
	for i, l := range leases {
		keys[i] = l.key
	}
	if err := r.db.remove(map[string][]string{leasesBucket: keys, ticketsBucket: tickets}); err != nil {
		return err
	}
	for _, l := range leases {
		r.unindex(l)
	}
	for _, id := range tickets {
		delete(r.stored, id)
	}
	if len(tickets) > 0 {
		r.indexTickets()
	}
	return nil
}
