package state

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

const (
	// MaxName is the longest container id or network name: each is part of a file name.
	MaxName = 200

	helpersFile = "helpers.lock"
	// helperGrace is how long a call waits for what a killed one left running.
	helperGrace = 5 * time.Second
	lockPoll    = time.Millisecond
)

// ErrBusy marks a lock that another call held until the deadline.
var ErrBusy = errors.New("another call is still working on it")

// Dir is a state folder.
type Dir string

// Entry is an attachment's folder, locked. Folders carry the locks because flock needs no
// write access to them, and leaves no file behind.
type Entry struct {
	Key  Key
	Path string
	// Helpers is for child processes to inherit. If this call is killed, the next one waits
	// for them, so that a lease cannot be taken after the DEL that should free it. It is nil
	// in a folder that cannot be written.
	Helpers *os.File
	dir     Dir
	lock    *os.File
}

// Path is the attachment's folder.
func (d Dir) Path(key Key) string { return filepath.Join(string(d), key.String()) }

// Create locks an attachment's folder, and makes it first if need be.
func (d Dir) Create(ctx context.Context, key Key) (*Entry, error) {
	if len(key.ContainerID) > MaxName || len(key.Network) > MaxName {
		return nil, fault.New(fault.BadArgs, "CNI_CONTAINERID and the network's name may have %d characters each: shorten them", MaxName)
	}
	if !utf8.ValidString(key.IfName) {
		return nil, fault.New(fault.BadArgs, "CNI_IFNAME is not UTF-8, so no result or record could name it: choose another")
	}
	for {
		if err := os.MkdirAll(filepath.Join(string(d), key.Network), 0o700); err != nil {
			return nil, unwritable(err)
		}
		err := d.withNetwork(ctx, key.Network, unix.LOCK_SH, func() error { return unwritable(os.MkdirAll(d.Path(key), 0o700)) })
		if err != nil {
			return nil, err
		}
		// A nil entry means that a DEL or GC has just taken the folder away.
		if entry, err := d.Lock(ctx, key); entry != nil || err != nil {
			return entry, err
		}
	}
}

// Lock locks an attachment's folder. It returns nil when there is none. It tries once even
// if ctx has ended.
func (d Dir) Lock(ctx context.Context, key Key) (*Entry, error) {
	for {
		lock, err := os.Open(d.Path(key))
		if absent(err) {
			return nil, nil
		} else if err != nil {
			return nil, fault.New(fault.IO, "cannot open the state folder: %w", err)
		}
		if err := flock(ctx, lock, unix.LOCK_EX); err != nil {
			_ = lock.Close()
			return nil, err
		}
		// The call that held the lock may have removed the folder.
		locked, _ := lock.Stat()
		if now, err := os.Stat(lock.Name()); err == nil && os.SameFile(locked, now) {
			entry := &Entry{Key: key, Path: lock.Name(), dir: d, lock: lock}
			entry.awaitHelpers(ctx)
			return entry, nil
		}
		_ = lock.Close()
	}
}

// Unlocked returns the entry of an attachment whose folder cannot be locked, for a DEL that has to go on.
func (d Dir) Unlocked(key Key) *Entry { return &Entry{Key: key, Path: d.Path(key), dir: d} }

func (e *Entry) awaitHelpers(ctx context.Context) {
	path := filepath.Join(e.Path, helpersFile)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), helperGrace)
	defer cancel()
	if e.Helpers, _ = os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600); e.Helpers != nil {
		// A helper that hangs must not block DEL for good, so a time-out is no error.
		_ = flock(ctx, e.Helpers, unix.LOCK_EX)
	}
}

// Unlock ends the call's hold on the attachment.
func (e *Entry) Unlock() {
	if e.Helpers != nil {
		// Closing is not enough if a delegate has left a daemon with the descriptor.
		_ = unix.Flock(int(e.Helpers.Fd()), unix.LOCK_UN)
		_ = e.Helpers.Close()
	}
	_ = e.lock.Close()
}

// Remove deletes the attachment's folder. Before that it calls before, telling it whether
// this is the network's last attachment, which stays true until Remove returns.
func (e *Entry) Remove(ctx context.Context, before func(last bool) error) error {
	return e.dir.WithNetwork(ctx, e.Key.Network, func() error {
		folder, err := os.Open(filepath.Dir(e.Path))
		if err != nil {
			return err
		}
		defer folder.Close()
		names, _ := folder.Readdirnames(2)
		if err := before(len(names) == 1); err != nil {
			return err
		}
		return unwritable(errors.Join(e.unregisterKey(), os.RemoveAll(e.Path)))
	})
}

// WithNetwork runs f while no attachment of the network can appear or go.
func (d Dir) WithNetwork(ctx context.Context, network string, f func() error) error {
	if err := os.MkdirAll(filepath.Join(string(d), network), 0o700); err != nil {
		return unwritable(err)
	}
	return d.withNetwork(ctx, network, unix.LOCK_EX, f)
}

func (d Dir) withNetwork(ctx context.Context, network string, how int, f func() error) error {
	lock, err := os.Open(filepath.Join(string(d), network))
	if err != nil {
		return fault.New(fault.IO, "cannot open the state folder: %w", err)
	}
	defer lock.Close()
	if err := flock(ctx, lock, how); err != nil {
		return err
	}
	return f()
}

// First lets one call make what is missing, such as a bridge, and keeps all others waiting until
// that one calls done. It only orders the calls: when ctx ends, or without a folder, each goes on.
func (d Dir) First(ctx context.Context, missing func() bool) (done func()) {
	lock, err := os.Open(string(d))
	if err != nil {
		return func() {}
	}
	done = func() { _ = lock.Close() }
	// What is there may still be in the making.
	if !missing() {
		_ = flock(ctx, lock, unix.LOCK_SH)
	} else if flock(ctx, lock, unix.LOCK_EX) == nil && missing() {
		return done
	}
	done()
	return func() {}
}

// List returns a network's attachments, sorted.
func (d Dir) List(network string) ([]Key, error) {
	entries, err := readDir(filepath.Join(string(d), network))
	var keys []Key
	for _, entry := range entries {
		if id, ifName, ok := strings.Cut(entry.Name(), ":"); ok && entry.IsDir() {
			keys = append(keys, Key{network, id, ifName})
		}
	}
	return keys, err
}

// All returns the attachments of every network, sorted.
func (d Dir) All() (keys []Key, err error) {
	networks, err := readDir(string(d))
	for _, network := range networks {
		if !strings.HasPrefix(network.Name(), ".") {
			some, listErr := d.List(network.Name())
			keys, err = append(keys, some...), errors.Join(err, listErr)
		}
	}
	return keys, err
}

// ListStamp changes when an attachment comes or goes. Its time does not depend on their number.
func (d Dir) ListStamp() (stamp int64) {
	networks, _ := readDir(string(d)) // [Dir.All] says what is wrong.
	for _, network := range networks {
		if info, err := network.Info(); err == nil {
			stamp += info.ModTime().UnixNano()
		}
	}
	return stamp
}

// Clear removes all that keybridge has put into the folder.
func (d Dir) Clear() error {
	keys, err := d.All()
	for _, key := range keys {
		err = errors.Join(err, os.RemoveAll(d.Path(key)))
	}
	entries, readErr := readDir(string(d))
	for _, entry := range entries {
		if path := filepath.Join(string(d), entry.Name()); slices.Contains([]string{keysFolder, outagesFolder, agentFile, seedFile}, entry.Name()) {
			err = errors.Join(err, os.RemoveAll(path))
		} else {
			_ = unix.Rmdir(path) // What is no network's empty folder is somebody else's.
		}
	}
	return errors.Join(err, readErr)
}

// Writable checks that records could be written, without writing one.
func (d Dir) Writable() error {
	path := string(d)
	var fs unix.Statfs_t
	for errors.Is(unix.Statfs(path, &fs), unix.ENOENT) && path != filepath.Dir(path) {
		path = filepath.Dir(path)
	}
	err := unix.Access(path+"/.", unix.W_OK)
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

// flock polls, because a blocked flock cannot be given up at a deadline.
func flock(ctx context.Context, f *os.File, how int) error {
	for pause := lockPoll; ; pause = min(2*pause, 20*lockPoll) {
		if err := unix.Flock(int(f.Fd()), how|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return os.NewSyscallError("flock", err)
		}
		select {
		case <-ctx.Done():
			return fault.New(fault.TryAgain, "%q is locked: %w; try again", f.Name(), ErrBusy)
		case <-time.After(pause):
		}
	}
}
