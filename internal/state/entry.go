package state

import (
	"context"
	"errors"
	"os"
	"path/filepath"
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
)

// Entry is an attachment's folder, locked. Folders carry the locks because flock needs no
// write access to them, and leaves no file behind.
type Entry struct {
	Key  Key
	Path string
	// Helpers is for child processes to inherit. If this call is killed, the next one waits
	// for them, so that a lease cannot be taken after the DEL that should free it. It is nil
	// in a folder that cannot be written.
	Helpers *os.File

	dir  Dir
	lock *os.File
	// saved is the record's file as it was last read or written.
	saved []byte
}

// Create locks an attachment's folder, and makes it first if need be.
func (d Dir) Create(ctx context.Context, key Key) (*Entry, error) {
	if len(key.ContainerID) > MaxName || len(key.Network) > MaxName {
		return nil, fault.New(fault.BadArgs, "CNI_CONTAINERID and the network's name may have %d characters each: shorten them", MaxName)
	}
	if !utf8.ValidString(key.IfName) {
		return nil, fault.New(fault.BadArgs, "CNI_IFNAME is not UTF-8, so no result or record could name it: choose another")
	}
	for {
		err := d.withNetwork(ctx, key.Network, unix.LOCK_SH, func() error { return unwritable(os.MkdirAll(d.Path(key), 0o700)) })
		if err != nil {
			return nil, err
		}
		entry, err := d.Lock(ctx, key)
		// With neither an entry nor an error, a GC or a sync has just taken the folder away.
		if entry != nil || err != nil {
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
		}
		if err != nil {
			return nil, fault.New(fault.IO, "cannot open the state folder: %w", err)
		}
		if err := flock(ctx, lock, unix.LOCK_EX); err != nil {
			_ = lock.Close()
			return nil, err
		}
		if isStillThere(lock) {
			entry := &Entry{Key: key, Path: lock.Name(), dir: d, lock: lock}
			entry.awaitHelpers(ctx)
			return entry, nil
		}
		_ = lock.Close()
	}
}

// isStillThere is false if the call that held a folder's lock has removed the folder.
func isStillThere(folder *os.File) bool {
	opened, _ := folder.Stat()
	now, err := os.Stat(folder.Name())
	return err == nil && os.SameFile(opened, now)
}

// Unlocked returns the entry of an attachment whose folder cannot be locked, for a DEL that has to go on.
func (d Dir) Unlocked(key Key) *Entry { return &Entry{Key: key, Path: d.Path(key), dir: d} }

func (e *Entry) awaitHelpers(ctx context.Context) {
	helpers, err := os.OpenFile(filepath.Join(e.Path, helpersFile), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return
	}
	e.Helpers = helpers
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), helperGrace)
	defer cancel()
	_ = flock(ctx, helpers, unix.LOCK_EX) // A helper that hangs must not block DEL for good.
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

// ConfinedFolder holds the mounts of the confined processes that join the workload. DEL takes it as a sign that one may be running.
func (e *Entry) ConfinedFolder() string { return filepath.Join(e.Path, "guests") }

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
		keysErr := e.KeepClaims()
		return errors.Join(keysErr, unwritable(os.RemoveAll(e.Path)))
	})
}
