package gateway

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/spelling"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// A registry is the database's tickets and leases, with an index for each question that an enrolment asks.
type registry struct {
	*Config
	db      *database
	tickets map[string]*ticket
	leases  map[string]*lease
	byKey   map[enrol.Key]*lease
	bySlot  map[Slot]*lease
	// peers counts each profile's leases.
	peers map[string]int
	// cursor is the slot that was given last. Slots go round, so that a freed address rests.
	cursor Slot
}

type ticket struct {
	ticket1
	id      string
	limiter *rate.Limiter
}

type lease struct {
	lease1
	key, profile string
	// silent is how long nothing has come from the peer while the gateway has run, and received its last count of bytes.
	silent   time.Duration
	received int64
}

func openRegistry(c *Config, wait time.Duration) (*registry, error) {
	db, err := openDatabase(c.StateDir, wait)
	if err != nil {
		return nil, err
	}
	r := &registry{
		Config: c, db: db, tickets: map[string]*ticket{}, leases: map[string]*lease{}, byKey: map[enrol.Key]*lease{}, bySlot: map[Slot]*lease{}, peers: map[string]int{},
	}
	tickets, ticketsErr := load[ticket1](db, ticketsBucket)
	leases, leasesErr := load[lease1](db, leasesBucket)
	if err := errors.Join(ticketsErr, leasesErr); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	for id, t := range tickets {
		r.addTicket(id, t)
	}
	for key, l := range leases {
		if t := r.tickets[l.Ticket]; t != nil {
			r.index(&lease{lease1: l, key: key, profile: t.Profile})
			r.cursor = max(r.cursor, l.Slot)
		}
	}
	return r, nil
}

func (r *registry) addTicket(id string, t ticket1) {
	r.tickets[id] = &ticket{t, id, rate.NewLimiter(ticketRate, ticketBurst)}
}

func (r *registry) index(l *lease) {
	r.leases[l.key], r.byKey[l.PublicKey], r.bySlot[l.Slot] = l, l, l
	r.peers[l.profile]++
}

func (r *registry) unindex(l *lease) {
	delete(r.leases, l.key)
	delete(r.byKey, l.PublicKey)
	delete(r.bySlot, l.Slot)
	r.peers[l.profile]--
}

// issue stores a new ticket, and returns its token.
func (r *registry) issue(profile string) (secret.Value, error) {
	if _, ok := r.Profiles[profile]; !ok {
		return secret.Value{}, fmt.Errorf("there is no profile %.64q: %s; a running gateway needs SIGHUP to see a new one", profile, spelling.Hint(profile, slices.Sorted(maps.Keys(r.Profiles))))
	}
	token := secret.NewValue(enrol.Key(randomKey()).String())
	hash := enrol.Hash(token)
	t := ticket1{Hash: hash[:], Profile: profile, Issued: time.Now().UTC()}
	if err := put(r.db, ticketsBucket, enrol.TicketID(token), t); err != nil {
		return secret.Value{}, err
	}
	r.addTicket(enrol.TicketID(token), t)
	return token, nil
}

// find returns a token's ticket, or nil. The id is part of a hash, so its look-up tells nothing of a token.
func (r *registry) find(token secret.Value) *ticket {
	hash, t := enrol.Hash(token), r.tickets[enrol.TicketID(token)]
	if t == nil || subtle.ConstantTimeCompare(hash[:], t.Hash) != 1 {
		return nil
	}
	return t
}

// lease stores what a request asks for. former is the lease as it was, or nil.
func (r *registry) lease(t *ticket, request enrol.Request, from netip.Addr) (l, former *lease, err error) {
	// With the profile in the key, a lease cannot change sides, and keeps its address under a new ticket.
	sum := sha256.Sum256([]byte(t.Profile + " " + request.Lease))
	key := hex.EncodeToString(sum[:16])
	former = r.leases[key]
	if holder := r.byKey[request.PublicKey]; holder != nil && holder != former {
		return nil, nil, refusedKey
	} else if holder != nil && former.Ticket == t.id {
		former.silent = 0
		return former, former, nil
	}
	l = &lease{key: key, profile: t.Profile, lease1: lease1{Ticket: t.id, PublicKey: request.PublicKey, From: from, Enrolled: time.Now().UTC()}}
	if former != nil {
		l.Slot = former.Slot
	} else if l.Slot, err = r.freeSlot(r.Profiles[t.Profile]); err != nil {
		return nil, nil, err
	}
	l.Addresses = r.addrs(l.Slot)
	if err := put(r.db, leasesBucket, key, l.lease1); err != nil {
		return nil, nil, err
	}
	if former != nil {
		r.unindex(former)
	}
	r.index(l)
	return l, former, nil
}

func (r *registry) free() int { return int(r.lastSlot()-firstSlot) + 1 - len(r.leases) }

func (r *registry) freeSlot(p Profile) (Slot, error) {
	if p.MaxPeers > 0 && r.peers[p.Name] >= p.MaxPeers {
		return 0, refusedFull
	} else if r.free() <= 0 {
		return 0, refusedExhausted
	}
	for {
		if r.cursor++; r.cursor < firstSlot || r.cursor > r.lastSlot() {
			r.cursor = firstSlot
		}
		if r.bySlot[r.cursor] == nil {
			return r.cursor, nil
		}
	}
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

// misfit is true of a lease whose profile or address the configuration no longer has.
func (r *registry) misfit(l *lease) bool {
	_, known := r.Profiles[l.profile]
	now := r.addrs(l.Slot)
	return !known || l.Slot > r.lastSlot() || slices.ContainsFunc(l.Addresses, func(addr netip.Addr) bool { return !slices.Contains(now, addr) })
}

// remove deletes leases, and tickets with them. If that cannot be stored it changes nothing, because an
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
		delete(r.tickets, id)
	}
	return nil
}
