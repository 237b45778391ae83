package state

import (
	"context"
	"errors"
	"hash/fnv"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

const turnsFile = ".turns"

// ErrBusy marks a lock that another call held until the deadline.
var ErrBusy = errors.New("another call is still working on it")

// TakeTurn keeps every other ADD and DEL of an attachment waiting until turn is closed. A DEL that finds no
// folder has none to lock, and an ADD could otherwise begin beside it.
func (d Dir) TakeTurn(ctx context.Context, key Key) (turn io.Closer, err error) {
	return d.lockName(ctx, key.String(), 1)
}

// lockName locks some bytes of an empty file, so it needs no room and leaves nothing behind when its process is killed.
func (d Dir) lockName(ctx context.Context, name string, length int64) (io.Closer, error) {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return nil, unwritable(err)
	}
	f, err := os.OpenFile(filepath.Join(string(d), turnsFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, unwritable(err)
	}
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: offsetOf(name), Len: length}
	err = awaitLock(ctx, filepath.Join(string(d), name), func() error { return unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &lock) })
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// lockLengthAt returns the length of the lock that covers a byte of one of the node's files, or zero if there is none.
func (d Dir) lockLengthAt(file string, offset int64) int64 {
	f, err := os.Open(filepath.Join(string(d), file))
	if err != nil {
		return 0
	}
	defer f.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}
	err = unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &lock)
	if err != nil || lock.Type == unix.F_UNLCK {
		return 0
	}
	return lock.Len
}

// bytesPerKey is how many bytes of a file stand for one attachment, for locks on them.
const bytesPerKey = 16

// offset returns where the attachment's bytes begin. It is never zero, since the agent's own lock is there.
func (k Key) offset() int64 { return offsetOf(k.String()) }

func offsetOf(name string) int64 {
	hash := fnv.New64a()
	_, _ = io.WriteString(hash, name)
	return int64(hash.Sum64()>>6+1) * bytesPerKey
}

// WithNetwork runs f while no attachment of the network can appear or go.
func (d Dir) WithNetwork(ctx context.Context, network string, f func() error) error {
	return d.withNetwork(ctx, network, unix.LOCK_EX, f)
}

func (d Dir) withNetwork(ctx context.Context, network string, how int, f func() error) error {
	path := filepath.Join(string(d), network)
	if err := os.MkdirAll(path, 0o700); err != nil {
		return unwritable(err)
	}
	lock, err := os.Open(path)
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
	// What is there may still be in the making.
	how := unix.LOCK_SH
	if missing() {
		how = unix.LOCK_EX
	}
	err = flock(ctx, lock, how)
	if err == nil && how == unix.LOCK_EX && missing() {
		return func() { _ = lock.Close() }
	}
	_ = lock.Close()
	return func() {}
}

func flock(ctx context.Context, f *os.File, how int) error {
	return awaitLock(ctx, f.Name(), func() error { return unix.Flock(int(f.Fd()), how|unix.LOCK_NB) })
}

// awaitLock polls, because a wait in the kernel cannot be given up at a deadline.
func awaitLock(ctx context.Context, name string, try func() error) error {
	pauses := &backoff.ExponentialBackOff{InitialInterval: time.Millisecond, Multiplier: 2, MaxInterval: 20 * time.Millisecond}
	failure, gaveUp := backoff.Retry(ctx, func() (failure, busy error) {
		err := try()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, err
		}
		return err, nil
	}, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(0))
	if gaveUp != nil {
		return fault.New(fault.TryAgain, "%q is locked: %w; try again", name, ErrBusy)
	}
	return os.NewSyscallError("lock", failure)
}
