package state

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

// A server sends a key's traffic to wherever it has last heard that key, so only one workload may use a key at a server.
// Whoever wants to use one first locks its claim, and then checks that no neighbour holds it. A handshake probe only
// keeps the lock, which ends with its process. A tunnel outlives the process, so it records the claim before it unlocks.

const (
	// keysFolder cannot collide with a network, whose name starts with a letter or digit.
	keysFolder = ".keys"
	// claimPrefix starts the name of each link from an attachment's folder to a key's, whatever has become of
	// the record. An attachment with a record of format 1 or 2 has one, with just this name.
	claimPrefix = "key"
)

// namesOf returns the folders in which a claim is recorded: that of its key, and that of the key at its server.
func namesOf(claim spec.KeyClaim) []string {
	return []string{digest(claim.Key), digest(claim.String())}
}

// LockClaim keeps everyone else from taking a claim until lock is closed. It tries once even if ctx has ended.
func (d Dir) LockClaim(ctx context.Context, claim spec.KeyClaim, holder Key) (lock io.Closer, err error) {
	return d.lockName(ctx, claim.String(), holder.lockLength())
}

// HasLockedClaim reports whether some call has locked a claim for that attachment.
func (d Dir) HasLockedClaim(claim spec.KeyClaim, holder Key) bool {
	return d.lockLengthAt(turnsFile, offsetOf(claim.String())) == holder.lockLength()
}

// lockLength is the number of bytes that an attachment locks for a claim. Others can read that, and so tell whose the lock is.
func (k Key) lockLength() int64 { return 1 + k.offset()/bytesPerKey%(1<<24) }

// ClaimKey records a claim of the attachment's. Each has a folder of holders, so ADD takes as long on a full node as on an empty one.
func (e *Entry) ClaimKey(claim spec.KeyClaim) error {
	for _, name := range namesOf(claim) {
		if err := symlink(name, filepath.Join(e.Path, claimPrefix+"-"+name)); err != nil {
			return unwritable(err)
		}
		if err := e.joinHolders(filepath.Join(string(e.dir), keysFolder, name)); err != nil {
			return unwritable(err)
		}
	}
	e.dir.showClaims()
	return nil
}

// joinHolders tries again if the last other holder takes the folder away just then.
func (e *Entry) joinHolders(folder string) (err error) {
	const tries = 100
	for range tries {
		err = os.MkdirAll(folder, 0o700)
		if err == nil || errors.Is(err, fs.ErrExist) {
			err = symlink("../../"+e.Key.String(), filepath.Join(folder, e.Key.Owner()))
		}
		if !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return err
}

// symlink accepts a link that is there already.
func symlink(target, path string) error {
	err := os.Symlink(target, path)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	return err
}

// KeepClaims gives up the attachment's other claims.
func (e *Entry) KeepClaims(claims ...spec.KeyClaim) error {
	var kept []string
	for _, claim := range claims {
		kept = append(kept, namesOf(claim)...)
	}
	entries, _ := os.ReadDir(e.Path) // Without a folder there are none.
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), claimPrefix) {
			continue
		}
		link := filepath.Join(e.Path, entry.Name())
		name, err := os.Readlink(link)
		if err != nil || slices.Contains(kept, name) {
			continue
		}
		if err := e.giveUp(link, filepath.Base(name)); err != nil {
			return unwritable(err)
		}
	}
	return nil
}

func (e *Entry) giveUp(link, name string) error {
	folder := filepath.Join(string(e.dir), keysFolder, name)
	err := os.Remove(filepath.Join(folder, e.Key.Owner()))
	if err != nil && !absent(err) {
		return err
	}
	_ = syscall.Rmdir(folder) // It stays while it has other holders.
	return os.Remove(link)
}

// Neighbours tells which claims the node's other attachments have recorded.
type Neighbours struct {
	dir Dir
	of  Key
}

// Neighbours returns the view of all attachments but one.
func (d Dir) Neighbours(of Key) Neighbours { return Neighbours{d, of} }

// Have reports whether a neighbour uses a public key, at any server.
func (n Neighbours) Have(publicKey string) bool { return n.holding(publicKey) != nil }

// On returns the neighbours that hold a claim.
func (n Neighbours) On(claim spec.KeyClaim) []Key { return n.holding(claim.String()) }

func (n Neighbours) holding(name string) (others []Key) {
	folder := filepath.Join(string(n.dir), keysFolder, digest(name))
	holders, _ := os.ReadDir(folder) // A claim without holders has no folder.
	for _, holder := range holders {
		target, err := os.Readlink(filepath.Join(folder, holder.Name()))
		other, _ := KeyOf(target)
		if err == nil && other != n.of {
			others = append(others, other)
		}
	}
	return others
}
