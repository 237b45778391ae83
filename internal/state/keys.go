package state

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

const (
	// keysFolder cannot collide with a network, whose name starts with a letter or digit.
	keysFolder = ".keys"
	// claimLink leads from an attachment's folder to its claim, whatever has become of the record.
	claimLink = "key"
)

// ClaimKey notes that the attachment now uses publicKey, and returns the others that use it.
// Each key has a folder of claims, so ADD takes as long on a full node as on an empty one.
func (e *Entry) ClaimKey(publicKey string) (others []string, err error) {
	folder := filepath.Join(string(e.dir), keysFolder, digest(publicKey))
	if err := e.releaseKey(); err != nil {
		return nil, unwritable(err)
	}
	if err := os.Symlink(digest(publicKey), filepath.Join(e.Path, claimLink)); err != nil {
		return nil, unwritable(err)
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
	claims, err := readDir(folder)
	for _, claim := range claims {
		if target, err := os.Readlink(filepath.Join(folder, claim.Name())); err == nil && claim.Name() != e.Key.Owner() {
			others = append(others, strings.TrimPrefix(target, "../../"))
		}
	}
	return others, err
}

// releaseKey drops the attachment's claim, if it has one.
func (e *Entry) releaseKey() error {
	link := filepath.Join(e.Path, claimLink)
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
