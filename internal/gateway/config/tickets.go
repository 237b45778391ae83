package config

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/keybridge-cni/keybridge/internal/spelling"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// A Ticket is a ticket that the file declares.
type Ticket struct {
	Name string
	// Hash is the hash of the ticket's token.
	Hash [sha256.Size]byte
	// Expires is zero for a ticket that never expires.
	Expires time.Time
}

var errTicketName = errors.New("a ticket's name " + nameRule)

// An Owner is the profile or the cluster that a ticket belongs to. Only one of the two is set.
type Owner struct{ Profile, Cluster string }

// String is a profile's name, or cluster:NAME.
func (o Owner) String() string {
	if o.Cluster != "" {
		return "cluster:" + o.Cluster
	}
	return o.Profile
}

// Words names the owner in a sentence.
func (o Owner) Words() string {
	if o.Cluster != "" {
		return "the cluster " + o.Cluster
	}
	return "the profile " + o.Profile
}

// place is where the owner stands in the file.
func (o Owner) place() []string {
	if o.Cluster != "" {
		return []string{"clusters", o.Cluster}
	}
	return []string{"profiles", o.Profile}
}

func (o Owner) dottedPlace() string { return strings.Join(o.place(), ".") }

// Tickets yields the declared ones, in the order of their owners.
func (c *Config) Tickets(yield func(Owner, Ticket) bool) {
	var owners []Owner
	for _, name := range slices.Sorted(maps.Keys(c.Profiles)) {
		owners = append(owners, Owner{Profile: name})
	}
	for _, name := range slices.Sorted(maps.Keys(c.Clusters)) {
		owners = append(owners, Owner{Cluster: name})
	}
	for _, owner := range owners {
		for _, t := range c.ticketsOf(owner) {
			if !yield(owner, t) {
				return
			}
		}
	}
}

func (c *Config) ticketsOf(o Owner) []Ticket {
	return slices.Concat(c.Profiles[o.Profile].Tickets, c.Clusters[o.Cluster].Tickets)
}

func readTickets(all *strictjson.Object) (tickets []Ticket) {
	for _, name := range all.Keys() {
		if !isShortName(name) {
			all.Invalid(name, "%v", errTicketName)
		}
		o := all.Object(name)
		t := Ticket{Name: name}
		hash, err := hex.DecodeString(o.String("sha256", ""))
		if err != nil || len(hash) != len(t.Hash) {
			o.Invalid("sha256",
				"must be 64 hexadecimal digits, as keybridge-gateway ticket --declare writes them; a token must never stand here")
		}
		copy(t.Hash[:], hash)
		if o.Has("expires") {
			t.Expires, err = ParseExpiry(o.String("expires", ""))
		}
		if o.Has("expires") && err != nil {
			o.Invalid("expires", "%v", err)
		}
		o.RefuseUnknown()
		tickets = append(tickets, t)
	}
	return tickets
}

// ParseExpiry reads a time or a day. A day stands for its start in UTC.
func ParseExpiry(text string) (time.Time, error) {
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		at, err := time.Parse(layout, text)
		if err == nil && at.Unix() > 0 {
			return at, nil
		}
	}
	return time.Time{}, errors.New("must be a day such as 2028-01-01, or a time with its zone such as 2028-01-01T00:00:00Z")
}

// refuseTwins refuses a ticket that is declared twice, since removing one of its entries would not revoke it.
func (c *Config) refuseTwins(o *strictjson.Object) {
	seen := map[[sha256.Size]byte]string{}
	for owner, t := range c.Tickets {
		if first := seen[t.Hash]; first != "" && t.Hash != [sha256.Size]byte{} {
			o.Invalid(owner.dottedPlace(), "the ticket %s has the sha256 of %s: keep one", t.Name, first)
		}
		seen[t.Hash] = owner.String() + "'s " + t.Name
	}
}

func (c *Config) checkOwner(o Owner) error {
	if o.Cluster == "" {
		return c.CheckProfile(o.Profile)
	}
	if _, isKnown := c.Clusters[o.Cluster]; !isKnown {
		return c.noSuchCluster(o.Cluster)
	}
	return nil
}

// CheckProfile returns an error if no profile has that name.
func (c *Config) CheckProfile(name string) error {
	if _, ok := c.Profiles[name]; !ok {
		return fmt.Errorf("there is no profile %.64q: %s", name, spelling.Hint(name, slices.Sorted(maps.Keys(c.Profiles))))
	}
	return nil
}

// Declare adds tickets to a file, and leaves the rest of its text as it is. It skips those that are there.
func Declare(path string, byOwner map[Owner][]Ticket) error {
	return edit(path, func(d Document) (_ Document, err error) {
		for owner, tickets := range byOwner {
			for _, t := range tickets {
				d.Text, err = d.WithTicket(owner, t)
				if err != nil {
					return d, err
				}
			}
		}
		return d, nil
	})
}

// WithTicket returns the text of a valid document with one more ticket.
func (d Document) WithTicket(owner Owner, t Ticket) ([]byte, error) {
	c, err := d.Parse()
	if err != nil {
		return nil, err
	}
	if err := c.checkOwner(owner); err != nil {
		return nil, err
	}
	present := c.ticketsOf(owner)
	switch {
	case !isShortName(t.Name):
		return nil, errTicketName
	case slices.ContainsFunc(present, func(other Ticket) bool { return other.Hash == t.Hash }):
		return d.Text, nil
	case slices.ContainsFunc(present, func(other Ticket) bool { return other.Name == t.Name }):
		return nil, fmt.Errorf("%s has a ticket %s already: choose another name, or remove that entry", owner.Words(), t.Name)
	}
	entry := fmt.Sprintf(`%q: { "sha256": "%x"`, t.Name, t.Hash)
	if !t.Expires.IsZero() {
		entry += fmt.Sprintf(`, "expires": %q`, t.Expires.Format(time.RFC3339))
	}
	entry += " }"
	changed, isFound := d.with(append(owner.place(), "tickets"), entry)
	if !isFound {
		changed, isFound = d.with(owner.place(), `"tickets": { `+entry+" }")
	}
	if !isFound {
		return nil, fmt.Errorf("%s is written as an alias, so a ticket cannot be added to it alone: write it out", owner.Words())
	}
	_, err = changed.Parse() // It may have grown over the limit.
	return changed.Text, err
}
