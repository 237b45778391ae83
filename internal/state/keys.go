package state

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	// keysFolder cannot collide with a network, whose name starts with a letter or digit.
	keysFolder = ".keys"
	// claimPrefix starts the name of each link from an attachment's folder to a key's, whatever has become of
	// the record. An attachment with a record of format 1 or 2 has one, with just this name.
	claimPrefix = "key"
)

// claimsOf returns the names under which a seat is claimed: its key, and that key at its server.
func claimsOf(seat spec.KeyClaim) []string { return []string{seat.Key, seat.Key + "@" + seat.Peer} }

// ClaimKey adds a seat to the attachment's. Each key has a folder of users, so ADD takes as long on a full node as on an empty one.
func (e *Entry) ClaimKey(seat spec.KeyClaim) error {
	for _, name := range claimNames(seat) {
		err := os.Symlink(name, filepath.Join(e.Path, claimPrefix+"-"+name))
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return unwritable(err)
		}
		if err := e.joinUsers(filepath.Join(string(e.dir), keysFolder, name)); err != nil {
			return unwritable(err)
		}
	}
	return nil
}

func (e *Entry) joinUsers(folder string) error {
	for {
		err := os.MkdirAll(folder, 0o700)
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		err = os.Symlink("../../"+e.Key.String(), filepath.Join(folder, e.Key.Owner()))
		switch {
		case errors.Is(err, fs.ErrNotExist): // The key's last other user has just taken the folder away.
		case errors.Is(err, fs.ErrExist):
			return nil
		default:
			return err
		}
	}
}

// ClaimFreeKey claims one that no other attachment has, and returns its index, or -1. That is the first whose key is
// ownKey or nobody else's, if there is one. Replicas that start or move together each get another. An empty key is yet to be made.
func (e *Entry) ClaimFreeKey(ctx context.Context, seats []spec.KeyClaim, ownKey string) (index int, err error) {
	err = e.dir.WithNetwork(ctx, keysFolder, func() error {
		others := e.dir.Neighbours(e.Key)
		isFree := func(seat spec.KeyClaim) bool { return others.On(seat) == nil }
		index = slices.IndexFunc(seats, func(seat spec.KeyClaim) bool { return !others.Have(seat.Key) || seat.Key == ownKey && isFree(seat) })
		if index < 0 {
			index = slices.IndexFunc(seats, isFree)
		}
		if index < 0 || seats[index].Key == "" {
			return nil
		}
		return e.ClaimKey(seats[index])
	})
	return index, err
}

// WithHandshakeProbes runs f while no other ADD tries servers. One's trial would draw away the traffic of a seat that the other has just taken.
func (d Dir) WithHandshakeProbes(ctx context.Context, f func() error) error {
	return d.WithNetwork(ctx, ".trials", f)
}

// KeepClaims gives up the attachment's other claims.
func (e *Entry) KeepClaims(seats ...spec.KeyClaim) error {
	var kept []string
	for _, seat := range seats {
		kept = append(kept, claimNames(seat)...)
	}
	entries, _ := os.ReadDir(e.Path) // Without a folder there are none.
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), claimPrefix) {
			continue
		}
		claim := filepath.Join(e.Path, entry.Name())
		name, err := os.Readlink(claim)
		if err != nil || slices.Contains(kept, name) {
			continue
		}
		if err := e.giveUp(claim, filepath.Base(name)); err != nil {
			return unwritable(err)
		}
	}
	return nil
}

func (e *Entry) giveUp(claim, name string) error {
	folder := filepath.Join(string(e.dir), keysFolder, name)
	err := os.Remove(filepath.Join(folder, e.Key.Owner()))
	if err != nil && !absent(err) {
		return err
	}
	_ = syscall.Rmdir(folder) // It stays while others use the key.
	return os.Remove(claim)
}

// Neighbours tells which keys and seats the attachments beside one have. It remembers what it has read, and is for one goroutine.
type Neighbours struct {
	dir   Dir
	of    Key
	users map[string][]Key
	// recorded has the seats in each neighbour's record. An earlier release has claimed only the key.
	recorded map[Key][]spec.KeyClaim
}

// Neighbours returns those of an attachment.
func (d Dir) Neighbours(of Key) *Neighbours {
	return &Neighbours{d, of, map[string][]Key{}, map[Key][]spec.KeyClaim{}}
}

// Have reports whether any has a public key.
func (n *Neighbours) Have(publicKey string) bool { return len(n.claiming(publicKey)) > 0 }

// On returns those that have a seat.
func (n *Neighbours) On(seat spec.KeyClaim) []Key {
	if !n.Have(seat.Key) {
		return nil
	}
	if holders := n.claiming(claimsOf(seat)[1]); holders != nil {
		return holders
	}
	var holders []Key
	for _, other := range n.claiming(seat.Key) {
		if slices.Contains(n.seatsOf(other), seat) {
			holders = append(holders, other)
		}
	}
	return holders
}

func (n *Neighbours) seatsOf(other Key) []spec.KeyClaim {
	seats, known := n.recorded[other]
	if known {
		return seats
	}
	// One whose record is damaged or not saved yet goes by its claims.
	if r, _ := n.dir.Load(other); r != nil {
		seats = r.KeyClaims()
	}
	n.recorded[other] = seats
	return seats
}

func (n *Neighbours) claiming(name string) []Key {
	others, known := n.users[name]
	if known {
		return others
	}
	folder := filepath.Join(string(n.dir), keysFolder, digest(name))
	users, _ := os.ReadDir(folder) // A key without users has no folder.
	for _, user := range users {
		target, err := os.Readlink(filepath.Join(folder, user.Name()))
		other, _ := KeyOf(target)
		if err == nil && other != n.of {
			others = append(others, other)
		}
	}
	n.users[name] = others
	return others
}

func claimNames(seat spec.KeyClaim) []string {
	return []string{digest(claimsOf(seat)[0]), digest(claimsOf(seat)[1])}
}
