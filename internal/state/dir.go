package state

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// nodeFiles are the names in a state folder that belong to no network.
var nodeFiles = []string{keysFolder, outagesFolder, agentFile, seedFile, turnsFile}

// Dir is a state folder.
type Dir string

// Path is the attachment's folder.
func (d Dir) Path(key Key) string { return filepath.Join(string(d), key.String()) }

// KeyOf returns the attachment whose folder is at path.
func KeyOf(path string) (_ Key, ok bool) {
	id, ifName, ok := strings.Cut(filepath.Base(path), ":")
	return Key{filepath.Base(filepath.Dir(path)), id, ifName}, ok
}

// Networks returns the names of the networks that have a folder, sorted.
func (d Dir) Networks() (names []string, err error) {
	entries, err := readDir(string(d))
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), ".") {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

// List returns a network's attachments, sorted.
func (d Dir) List(network string) (keys []Key, err error) {
	entries, err := readDir(filepath.Join(string(d), network))
	for _, entry := range entries {
		key, ok := KeyOf(filepath.Join(network, entry.Name()))
		if ok && entry.IsDir() {
			keys = append(keys, key)
		}
	}
	return keys, err
}

// All returns the attachments of every network, sorted.
func (d Dir) All() (keys []Key, err error) {
	networks, err := d.Networks()
	for _, network := range networks {
		some, listErr := d.List(network)
		keys = append(keys, some...)
		err = errors.Join(err, listErr)
	}
	return keys, err
}

// Clear removes all that keybridge has put into the folder.
func (d Dir) Clear() error {
	keys, err := d.All()
	for _, key := range keys {
		err = errors.Join(err, os.RemoveAll(d.Path(key)))
	}
	entries, readErr := readDir(string(d))
	for _, entry := range entries {
		path := filepath.Join(string(d), entry.Name())
		if slices.Contains(nodeFiles, entry.Name()) {
			err = errors.Join(err, os.RemoveAll(path))
		} else {
			_ = unix.Rmdir(path) // This removes a network's empty folder, and leaves other programs' files.
		}
	}
	return errors.Join(err, readErr)
}

// Writable checks that records could be written, without writing one.
func (d Dir) Writable() error {
	var fs unix.Statfs_t
	path := string(d)
	err := unix.Statfs(path, &fs)
	// A folder that is missing would be made in its parent.
	if errors.Is(err, unix.ENOENT) && path != filepath.Dir(path) {
		return Dir(filepath.Dir(path)).Writable()
	}
	err = unix.Access(path+"/.", unix.W_OK)
	if err == nil && fs.Blocks > 0 && fs.Bfree == 0 {
		err = unix.ENOSPC
	}
	if err != nil {
		return unwritable(&os.PathError{Op: "write", Path: path, Err: err})
	}
	return nil
}

func readDir(path string) ([]os.DirEntry, error) {
	entries, err := os.ReadDir(path)
	if err != nil && !absent(err) {
		return nil, fault.New(fault.IO, "cannot read the state folder: %w", err)
	}
	return entries, nil
}
