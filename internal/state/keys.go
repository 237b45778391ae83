package state

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// keysFolder cannot collide with a network, whose name starts with a letter or digit.
const keysFolder = ".keys"

// ClaimKey notes that the attachment now uses publicKey, and returns the others that use it.
// The names in one folder tell, so ADD does not have to read every record on the node.
func (e *Entry) ClaimKey(publicKey string) (others []string, err error) {
	folder := filepath.Join(string(e.dir), keysFolder)
	prefix := digest(publicKey) + "."
	own := prefix + e.Key.Owner()
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return nil, unwritable(err)
	}
	if err := os.Symlink(filepath.Join("..", e.Key.String()), filepath.Join(folder, own)); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, unwritable(err)
	}
	names := e.keyNames()
	for _, name := range names {
		if name != own && strings.HasPrefix(name, prefix) {
			if target, err := os.Readlink(filepath.Join(folder, name)); err == nil {
				others = append(others, strings.TrimPrefix(target, "../"))
			}
		}
	}
	return others, unwritable(e.releaseKeys(names, own))
}

// releaseKeys drops the attachment's claims among names, except keep.
func (e *Entry) releaseKeys(names []string, keep string) error {
	owner := e.Key.Owner()
	for _, name := range names {
		if name != keep && strings.HasSuffix(name, owner) {
			if err := os.Remove(filepath.Join(string(e.dir), keysFolder, name)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (e *Entry) keyNames() []string {
	folder, err := os.Open(filepath.Join(string(e.dir), keysFolder))
	if err != nil {
		return nil // No tunnel has been made yet.
	}
	defer folder.Close()
	names, _ := folder.Readdirnames(0)
	return names
}
