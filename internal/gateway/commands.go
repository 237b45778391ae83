package gateway

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"go.etcd.io/bbolt"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
)

// Commands is what an operator can ask of a gateway. Its methods have the form that net/rpc serves.
type Commands struct{ g *Gateway }

// Listing is a gateway's tickets and leases, the oldest and the lowest first. It holds no secret.
type Listing struct {
	Tickets []TicketInfo `json:"tickets"`
	Leases  []LeaseInfo  `json:"leases"`
	// IsRunning is false if the listing comes from the database of a stopped gateway.
	IsRunning bool `json:"running"`
	// Standby has the profiles that another replica serves, if any does.
	Standby []string `json:"standby"`
}

// TicketInfo describes a ticket.
type TicketInfo struct {
	ID string `json:"id"`
	// Profile is empty for a cluster's ticket.
	Profile string `json:"profile"`
	Cluster string `json:"cluster,omitempty"`
	// Issued is zero for a declared ticket. Only a declared ticket has a Name, and may expire.
	Issued  time.Time `json:"issued"`
	Leases  int       `json:"leases"`
	Name    string    `json:"name,omitempty"`
	Expires time.Time `json:"expires,omitzero"`
}

// LeaseInfo describes a lease.
type LeaseInfo struct {
	Addresses []netip.Addr `json:"addresses"`
	Profile   string       `json:"profile"`
	Ticket    string       `json:"ticket"`
	PublicKey enrol.Key    `json:"publicKey"`
	// From is the node that has enrolled the key, at the time Enrolled.
	From     netip.Addr `json:"from"`
	Enrolled time.Time  `json:"enrolled"`
	// SilentSeconds is how much of leaseTime has gone.
	SilentSeconds int            `json:"silentSeconds"`
	TicketName    string         `json:"ticketName,omitempty"`
	Workload      enrol.Workload `json:"workload,omitzero"`
}

// Ticket issues a stored ticket for a profile, and gives its text.
func (c Commands) Ticket(profile string, text *string) error {
	g := c.g
	// The profile may have been added just now.
	if g.serving {
		g.readFile()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.IdentityFile != "" {
		return errors.New("a stored ticket would work on this replica only: use keybridge-gateway ticket --declare NAME PROFILE")
	}
	token, err := g.issue(profile)
	if err != nil {
		return err
	}
	g.publishAdmission()
	g.log.Info("issued a ticket", "ticket", enrol.TicketID(token), "profile", profile)
	*text = ticketText(g.Endpoint, g.db.identity.fingerprint(), token, config.Owner{Profile: profile})
	return nil
}

// Identity gives the text of the identity in the database. It takes no argument.
func (c Commands) Identity(_ string, text *string) error {
	*text = c.g.db.identity.text()
	return nil
}

// Stored gives the tickets in the database, by their ids. It takes no argument.
func (c Commands) Stored(_ string, tickets *map[string]ticket1) error {
	c.g.mu.Lock()
	defer c.g.mu.Unlock()
	*tickets = maps.Clone(c.g.stored)
	return nil
}

// Follow drops the stored copies of the tickets that have just been declared. It takes no argument.
func (c Commands) Follow(_ string, _ *string) error {
	if c.g.serving {
		c.g.readFile()
	}
	return c.g.locked(c.g.dropDeclared)
}

// Backup gives a copy of the database as it is at one moment. It takes no argument.
func (c Commands) Backup(_ string, out *[]byte) error {
	return c.g.db.View(func(tx *bbolt.Tx) error {
		var whole bytes.Buffer
		_, err := tx.WriteTo(&whole)
		*out = whole.Bytes()
		return err
	})
}

// List gives the tickets and the leases. It takes no argument.
func (c Commands) List(_ string, out *Listing) error {
	c.g.mu.Lock()
	defer c.g.mu.Unlock()
	counts := map[string]int{}
	*out = Listing{[]TicketInfo{}, []LeaseInfo{}, c.g.serving, []string{}}
	out.Standby = append(out.Standby, slices.Sorted(maps.Keys(c.g.unserved))...)
	for _, l := range c.g.leases {
		counts[l.Ticket]++
		out.Leases = append(out.Leases, LeaseInfo{
			l.Addresses, l.Profile, l.Ticket, l.PublicKey, l.From, l.Enrolled, int(l.silent.Seconds()), l.TicketName,
			enrol.Workload(l.Workload),
		})
	}
	for _, t := range c.g.tickets {
		out.Tickets = append(out.Tickets, TicketInfo{t.id, t.Profile, t.cluster, t.Issued, counts[t.id], t.name, t.expires})
	}
	slices.SortFunc(out.Leases, func(a, b LeaseInfo) int { return slices.CompareFunc(a.Addresses, b.Addresses, netip.Addr.Compare) })
	slices.SortFunc(out.Tickets, func(a, b TicketInfo) int { return cmp.Or(a.Issued.Compare(b.Issued), cmp.Compare(a.ID, b.ID)) })
	return nil
}

// Revoke deletes the ticket with that id, stops its tunnels, and counts them.
func (c Commands) Revoke(id string, leases *int) error {
	c.g.mu.Lock()
	defer c.g.mu.Unlock()
	if c.g.tickets[id] == nil {
		return fmt.Errorf("there is no ticket %.16q: it has been revoked, or is another gateway's; keybridge-gateway list shows the ids",
			id)
	}
	if name := c.g.tickets[id].name; name != "" {
		return fmt.Errorf("the ticket is declared as %s: remove that entry from the configuration, which revokes it on every replica", name)
	}
	*leases = len(c.g.pick(func(l *lease) bool { return l.Ticket == id }))
	err := c.g.revoke(id)
	if errors.Is(err, errUnwritable) {
		return fmt.Errorf("the ticket's tunnels are stopped, but would come back at the gateway's next start: "+
			"make room, and revoke it again: %w", err)
	}
	return err
}

// revoke stops a ticket's tunnels even if the disk is full.
func (g *Gateway) revoke(id string) error {
	g.suspended[id] = true
	g.publishAdmission()
	err := g.end(because("its ticket is revoked"), g.pick(func(l *lease) bool { return l.Ticket == id }), id)
	if g.tickets[id] == nil {
		delete(g.suspended, id)
		g.log.Info("revoked a ticket", "ticket", id)
	}
	return err
}

// Down undoes all that a gateway has changed on its machine. It takes no argument.
func (c Commands) Down(_ string, _ *string) error {
	if c.g.serving {
		return errors.New("the gateway is running, and would restore them: stop it first")
	}
	return c.g.removeDatapath()
}
