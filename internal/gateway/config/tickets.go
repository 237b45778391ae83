package config

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/renameio/v2"
	"github.com/tailscale/hujson"
	"golang.org/x/sys/unix"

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
func (o Owner) place(separator string) string {
	if o.Cluster != "" {
		return "clusters" + separator + o.Cluster
	}
	return "profiles" + separator + o.Profile
}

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
			o.Invalid(owner.place("."), "the ticket %s has the sha256 of %s: keep one", t.Name, first)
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
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer folder.Close()
	_ = unix.Flock(int(folder.Fd()), unix.LOCK_EX) // It only orders two commands, and a network file system may refuse it.
	text, err := Read(path)
	if err != nil {
		return err
	}
	for owner, tickets := range byOwner {
		for _, t := range tickets {
			text, err = WithTicket(text, owner, t)
			if err != nil {
				return fmt.Errorf("%s: %w", path, err)
			}
		}
	}
	return replace(path, text)
}

// replace keeps the file's owner and mode.
func replace(path string, text []byte) error {
	var was unix.Stat_t
	if err := unix.Stat(path, &was); err != nil {
		return &os.PathError{Op: "stat", Path: path, Err: err}
	}
	f, err := renameio.NewPendingFile(path, renameio.WithExistingPermissions(), renameio.WithTempDir(filepath.Dir(path)))
	if err != nil {
		return fmt.Errorf("cannot write beside %s: name the file's original, as in a checkout: %w", path, err)
	}
	defer func() { _ = f.Cleanup() }()
	_ = f.Chown(int(was.Uid), int(was.Gid)) // Only root can, and anybody else owns it already or becomes its owner as with an editor.
	if _, err := f.Write(text); err != nil {
		return err
	}
	return f.CloseAtomicallyReplace()
}

// WithTicket returns the text of a valid file with one more ticket.
func WithTicket(text []byte, owner Owner, t Ticket) ([]byte, error) {
	c, err := Parse(text)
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
		return text, nil
	case slices.ContainsFunc(present, func(other Ticket) bool { return other.Name == t.Name }):
		return nil, fmt.Errorf("%s has a ticket %s already: choose another name, or remove that entry", owner.Words(), t.Name)
	}
	entry := fmt.Sprintf(`%q: { "sha256": "%x"`, t.Name, t.Hash)
	if !t.Expires.IsZero() {
		entry += fmt.Sprintf(`, "expires": %q`, t.Expires.Format(time.RFC3339))
	}
	entry += " }"
	document, err := hujson.Parse(text)
	if err != nil {
		return nil, err
	}
	// Parse has made sure that these are objects, and that no key stands twice or is null.
	object := document.Find("/" + owner.place("/") + "/tickets")
	if object == nil {
		object = document.Find("/" + owner.place("/"))
		entry = `"tickets": { ` + entry + " }"
	}
	changed := insertFirst(text, object, entry)
	_, err = Parse(changed) // It may have grown over the limit.
	return changed, err
}

// insertFirst gives the entry the line break and the indent of the object's first member.
func insertFirst(text []byte, object *hujson.Value, entry string) []byte {
	inside := object.StartOffset + len("{")
	members := object.Value.(*hujson.Object).Members
	if len(members) == 0 {
		return slices.Concat(text[:inside], []byte(" "+entry+" "), text[inside:])
	}
	return slices.Concat(text[:inside], members[0].Name.BeforeExtra, []byte(entry+","), text[inside:])
}

// Warnings lists what is valid, and likely not what is meant.
func (c *Config) Warnings(now time.Time) (warnings []string) {
	for owner, t := range c.Tickets {
		if !t.Expires.IsZero() && t.Expires.Before(now) {
			warnings = append(warnings, fmt.Sprintf("%s: the ticket %s has expired: remove it", owner.place("."), t.Name))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(c.Profiles)) {
		if p := c.Profiles[name]; c.IdentityFile != "" && len(p.Sources) == 0 && p.Via == "" {
			warnings = append(warnings,
				fmt.Sprintf("profiles.%s: without a source, the address that the world sees changes with the replica", name))
		}
	}
	return warnings
}
