package gateway

import (
	"crypto/subtle"
	"encoding/hex"
	"maps"
	"time"

	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// This file has the registry's tickets: those that the database stores, and those that the file declares.

type ticket struct {
	ticket1
	id string
	// name is empty for a stored ticket. expires is zero for a ticket that never expires.
	name    string
	expires time.Time
	// cluster is set for a ticket that has no Profile.
	cluster string
	limiter *rate.Limiter
}

func (t *ticket) hasExpired() bool { return !t.expires.IsZero() && !time.Now().Before(t.expires) }

func (t *ticket) owner() config.Owner { return config.Owner{Profile: t.Profile, Cluster: t.cluster} }

func (t *ticket) identityOf(w enrol.Workload) config.Identity {
	return config.Identity{Cluster: t.cluster, Namespace: w.Namespace, Workload: w.Account}
}

// indexTickets rebuilds the index after the stored or the declared tickets have changed. Each ticket keeps its rate limiter.
func (r *registry) indexTickets() {
	former := r.tickets
	r.tickets = map[string]*ticket{}
	for id, t := range r.stored {
		r.tickets[id] = &ticket{ticket1: t, id: id}
	}
	for owner, declared := range r.Tickets {
		id := hex.EncodeToString(declared.Hash[:8])
		r.tickets[id] = &ticket{
			ticket1: ticket1{Hash: declared.Hash[:], Profile: owner.Profile}, cluster: owner.Cluster,
			id: id, name: declared.Name, expires: declared.Expires,
		}
	}
	for id, t := range r.tickets {
		t.limiter = rate.NewLimiter(ticketRate, ticketBurst)
		if was := former[id]; was != nil {
			t.limiter = was.limiter
		}
	}
}

// dropDeclared deletes the stored copy of each ticket that is declared, so that removing its entry revokes it.
func (r *registry) dropDeclared() error {
	var ids []string
	for id := range r.stored {
		if r.tickets[id].name != "" {
			ids = append(ids, id)
		}
	}
	if ids == nil {
		return nil
	}
	return r.remove(nil, ids...)
}

// issue stores a new ticket, and returns its token.
func (r *registry) issue(profile string) (secret.Value, error) {
	if err := r.CheckProfile(profile); err != nil {
		return secret.Value{}, err
	}
	token := newToken()
	hash := enrol.Hash(token)
	issued := map[string]ticket1{enrol.TicketID(token): {Hash: hash[:], Profile: profile, Issued: time.Now().UTC()}}
	if err := put(r.db, ticketsBucket, issued); err != nil {
		return secret.Value{}, err
	}
	maps.Copy(r.stored, issued)
	r.indexTickets()
	return token, nil
}

// find returns a token's ticket, or nil. The id is part of a hash, so the time of the lookup reveals nothing of a token.
func find(tickets map[string]*ticket, token secret.Value) *ticket {
	hash := enrol.Hash(token)
	t := tickets[enrol.TicketID(token)]
	if t == nil || subtle.ConstantTimeCompare(hash[:], t.Hash) != 1 {
		return nil
	}
	return t
}
