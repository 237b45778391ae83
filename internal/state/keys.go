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
	// keyLink leads from an attachment's folder to its key's, whatever has become of the record.
	keyLink = "key"
)

// RegisterKey notes that the attachment now uses publicKey, and returns the others that use it.
// Each key has a folder of users, so ADD takes as long on a full node as on an empty one.
func (e *Entry) RegisterKey(publicKey string) (others []string, err error) {
	folder := filepath.Join(string(e.dir), keysFolder, digest(publicKey))
	if name, _ := os.Readlink(filepath.Join(e.Path, keyLink)); name != digest(publicKey) {
		if err := e.unregisterKey(); err != nil {
			return nil, unwritable(err)
		}
		if err := os.Symlink(digest(publicKey), filepath.Join(e.Path, keyLink)); err != nil {
			return nil, unwritable(err)
		}
	}
	// The key's last other user may take the folder away in between.
	for err = fs.ErrNotExist; errors.Is(err, fs.ErrNotExist); {
		if err := os.MkdirAll(folder, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
			return nil, unwritable(err)
		}
		err = os.Symlink("../../"+e.Key.String(), filepath.Join(folder, e.Key.Owner()))
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, unwritable(err)
	}
	users, err := readDir(folder)
	for _, user := range users {
		if target, err := os.Readlink(filepath.Join(folder, user.Name())); err == nil && user.Name() != e.Key.Owner() {
			others = append(others, strings.TrimPrefix(target, "../../"))
		}
	}
	return others, err
}

// unregisterKey takes the attachment off its key's users, if it is among them.
func (e *Entry) unregisterKey() error {
	link := filepath.Join(e.Path, keyLink)
	name, err := os.Readlink(link)
	if err != nil {
		return nil
	}
	folder := filepath.Join(string(e.dir), keysFolder, filepath.Base(name))
	if err := os.Remove(filepath.Join(folder, e.Key.Owner())); err != nil && !absent(err) {
		return err
	}
	_ = syscall.Rmdir(folder) // It stays while others use the key.
	return os.Remove(link)
}

// SharesKey reports whether another attachment than this one uses publicKey.
func (d Dir) SharesKey(key Key, publicKey string) bool {
	users, _ := os.ReadDir(filepath.Join(string(d), keysFolder, digest(publicKey))) // A key without users has no folder.
	return slices.ContainsFunc(users, func(user fs.DirEntry) bool { return user.Name() != key.Owner() })
}

// ClaimKey registers the first of publicKeys that is own or that no other attachment uses, and returns
// its index, or -1. Replicas that start or move together each get another. An empty key is yet to be made.
func (e *Entry) ClaimKey(ctx context.Context, publicKeys []string, own string) (index int, err error) {
	err = e.dir.WithNetwork(ctx, keysFolder, func() error {
		index = slices.IndexFunc(publicKeys, func(key string) bool {
			return key == own || !e.dir.SharesKey(e.Key, key)
		})
		if index < 0 || publicKeys[index] == "" {
			return nil
		}
		_, err := e.RegisterKey(publicKeys[index])
		return err
	})
	return index, err
}
