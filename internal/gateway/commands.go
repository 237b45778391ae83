package gateway

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// Commands is what an operator can ask of a gateway. Its methods have the form that net/rpc serves.
type Commands struct{ g *Gateway }

// Listing is a gateway's tickets and leases, the oldest and the lowest first. It holds no secret.
type Listing struct {
	Tickets []TicketInfo `json:"tickets"`
	Leases  []LeaseInfo  `json:"leases"`
}

// TicketInfo describes a ticket.
type TicketInfo struct {
	ID      string    `json:"id"`
	Profile string    `json:"profile"`
	Issued  time.Time `json:"issued"`
	Leases  int       `json:"leases"`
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
	SilentSeconds int `json:"silentSeconds"`
}

// Ticket issues one for a profile, and gives its text.
func (c Commands) Ticket(profile string, text *string) error {
	c.g.mu.Lock()
	defer c.g.mu.Unlock()
	certificate, err := c.g.db.certificate()
	if err != nil {
		return err
	}
	token, err := c.g.issue(profile)
	if err != nil {
		return err
	}
	c.g.log.Info("issued a ticket", "ticket", enrol.TicketID(token), "profile", profile)
	ticket := wgconf.Ticket{Endpoint: c.g.Endpoint, Fingerprint: enrol.Fingerprint(certificate.Leaf), Token: token}
	*text = ticket.Text().Reveal() + fmt.Sprintf("# keybridge ticket %s, for the profile %s\n", enrol.TicketID(token), profile)
	return nil
}

// List takes no argument.
func (c Commands) List(_ string, out *Listing) error {
	c.g.mu.Lock()
	defer c.g.mu.Unlock()
	counts := map[string]int{}
	*out = Listing{[]TicketInfo{}, []LeaseInfo{}}
	for _, l := range c.g.leases {
		counts[l.Ticket]++
		out.Leases = append(out.Leases, LeaseInfo{l.Addresses, l.profile, l.Ticket, l.PublicKey, l.From, l.Enrolled, int(l.silent.Seconds())})
	}
	for _, t := range c.g.tickets {
		out.Tickets = append(out.Tickets, TicketInfo{t.id, t.Profile, t.Issued, counts[t.id]})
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
		return fmt.Errorf("there is no ticket %.16q: it has been revoked, or is another gateway's; keybridge-gateway list shows the ids", id)
	}
	*leases = len(c.g.pick(func(l *lease) bool { return l.Ticket == id }))
	err := c.g.revoke(id)
	if errors.Is(err, errUnwritable) {
		return fmt.Errorf("the ticket's tunnels are stopped, but would come back at the gateway's next start: make room, and revoke it again: %w", err)
	}
	return err
}

// revoke stops a ticket's tunnels even if the disk is full.
func (g *Gateway) revoke(id string) error {
	g.suspended[id] = true
	err := g.end("its ticket is revoked", g.pick(func(l *lease) bool { return l.Ticket == id }), id)
	if g.tickets[id] == nil {
		delete(g.suspended, id)
		g.log.Info("revoked a ticket", "ticket", id)
	}
	return err
}

// Down removes the link and the table that a gateway has left. It takes no argument.
func (c Commands) Down(_ string, _ *string) error {
	if c.g.serving {
		return errors.New("the gateway is running, and would restore them: stop it first")
	}
	if err := c.g.hub.Remove(); err != nil {
		return err
	}
	return c.g.table.Remove()
}
