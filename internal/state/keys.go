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
)

const (
	// keysFolder cannot collide with a network, whose name starts with a letter or digit.
	keysFolder = ".keys"
	// claimPrefix starts the name of each link from an attachment's folder to a key's, whatever has become of
	// the record. An attachment with a record of format 1 or 2 has one, with just this name.
	claimPrefix = "key"
)

// ClaimKey adds publicKey to the attachment's, and returns the other attachments that have it.
// Each key has a folder of users, so ADD takes as long on a full node as on an empty one.
func (e *Entry) ClaimKey(publicKey string) (others []Key, err error) {
	name := digest(publicKey)
	err = os.Symlink(name, filepath.Join(e.Path, claimPrefix+"-"+name))
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, unwritable(err)
	}
	folder := filepath.Join(string(e.dir), keysFolder, name)
	if err := e.joinUsers(folder); err != nil {
		return nil, unwritable(err)
	}
	return e.dir.OtherUsers(e.Key, publicKey), nil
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

// ClaimFreeKey claims the first of publicKeys that is own or that no other attachment has, and returns
// its index, or -1. Replicas that start or move together each get another. An empty key is yet to be made.
func (e *Entry) ClaimFreeKey(ctx context.Context, publicKeys []string, own string) (index int, err error) {
	err = e.dir.WithNetwork(ctx, keysFolder, func() error {
		index = slices.IndexFunc(publicKeys, func(key string) bool { return key == own || !e.dir.SharesKey(e.Key, key) })
		if index < 0 || publicKeys[index] == "" {
			return nil
		}
		_, err := e.ClaimKey(publicKeys[index])
		return err
	})
	return index, err
}

// KeepKeys gives up the attachment's claims, except those to publicKeys.
func (e *Entry) KeepKeys(publicKeys ...string) error {
	kept := each(publicKeys, digest)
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

// OtherUsers returns the attachments beside this one that have publicKey.
func (d Dir) OtherUsers(key Key, publicKey string) (others []Key) {
	folder := filepath.Join(string(d), keysFolder, digest(publicKey))
	users, _ := os.ReadDir(folder) // A key without users has no folder.
	for _, user := range users {
		target, err := os.Readlink(filepath.Join(folder, user.Name()))
		other, _ := KeyOf(target)
		if err == nil && other != key {
			others = append(others, other)
		}
	}
	return others
}

// SharesKey reports whether there is any.
func (d Dir) SharesKey(key Key, publicKey string) bool { return len(d.OtherUsers(key, publicKey)) > 0 }
