package file

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/resolve/store"
)

const (
	// A change is reported once the folders have been quiet for quietTime, or else at the next tick.
	quietTime = 200 * time.Millisecond
	// tick is also how often a watch polls for what inotify does not report: a mount, a swapped link, a new folder in the store's place.
	tick = time.Second
)

// Scope is the whole store, so that it takes one inotify instance.
func (*Store) Scope(store.Ref) string { return "" }

// Watch follows the folders of each secret whose stamp has been asked for.
func (s *Store) Watch(ctx context.Context, _ store.Ref, seen func(store.State)) error {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return fmt.Errorf("raise the sysctl fs.inotify.max_user_instances: %w", err)
	}
	defer watcher.Close()
	// Go's poller would take the events of an os.File.
	mounts, err := unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("open /proc/self/mountinfo", err)
	}
	defer unix.Close(mounts)

	failed := make(chan error, 1)
	ticks := time.Tick(tick)
	for {
		followed := s.followLinks()
		place := followed.place()
		round := &round{Store: followed, watcher: watcher, added: map[string]bool{}, stamps: map[string]store.Stamp{}, failed: failed}
		seen(round.stamp)
		var quiet <-chan time.Time
		var changed time.Time
		for due := false; !due; {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case err := <-failed:
				return err
			case <-watcher.Events:
				changed = cmp.Or(changed, time.Now())
				quiet = time.After(quietTime)
			case <-watcher.Errors: // Events have been lost.
				due = true
			case <-quiet:
				due = true
			case <-ticks:
				remounted, _ := unix.Poll([]unix.PollFd{{Fd: int32(mounts), Events: unix.POLLPRI}}, 0)
				due = remounted > 0 || s.followLinks().place() != place || !changed.IsZero() && time.Since(changed) > tick
			}
		}
	}
}

// place stands for the store's folder and its only file, and changes when others come to be there.
func (s *Store) place() string {
	var folder unix.Stat_t
	_ = unix.Stat(s.dir, &folder) // It stays zero for one that is not there.
	return fmt.Sprint(folder.Dev, folder.Ino, s.only)
}

// A round is the store's state after one change.
type round struct {
	*Store
	watcher *fsnotify.Watcher
	added   map[string]bool
	stamps  map[string]store.Stamp
	failed  chan<- error
}

// stamp watches each folder before it lists that, so that no later change is missed. Many workloads may share a secret.
func (r *round) stamp(ref store.Ref) store.Stamp {
	single, folder, _ := r.forms(ref) // It has been fetched from there.
	stamp, known := r.stamps[folder]
	if !known {
		r.watchDownTo(filepath.Join(r.dir, folder))
		r.follow(filepath.Join(r.dir, single))
		stamp = r.snapshot(ref)
		r.stamps[folder] = stamp
	}
	return stamp
}

// snapshot gives each cause of a secret's absence a stamp of its own. A deletion revokes a tunnel, and a store that is away does not.
func (r *round) snapshot(ref store.Ref) store.Stamp {
	reader, err := r.open()
	if err != nil {
		return store.Stamp{More: err.Error()}
	}
	defer reader.close()
	l, err := r.list(reader, ref, func(folder string) { r.add(reader.full(folder)) })
	if err != nil {
		return store.Stamp{More: err.Error()}
	}
	for _, f := range l.files {
		r.follow(reader.full(f.path))
	}
	clear(reader.seen) // The links' folders are watched only now.
	return reader.stamp(l)
}

// follow watches the folders on a link's way.
func (r *round) follow(file string) {
	next, err := os.Readlink(file)
	if err != nil {
		return
	}
	r.watchDownTo(filepath.Dir(filepath.Join(filepath.Dir(file), next)))
	if target, err := filepath.EvalSymlinks(file); err == nil {
		r.add(filepath.Dir(target))
	}
}

// watchDownTo watches the store's folder, and each that exists from there to path.
func (r *round) watchDownTo(path string) {
	inside, err := filepath.Rel(r.dir, path)
	if err != nil || !filepath.IsLocal(inside) {
		return
	}
	if inside != "." {
		r.watchDownTo(filepath.Dir(path))
	}
	r.add(path)
}

func (r *round) add(path string) {
	if r.added[path] {
		return
	}
	r.added[path] = true
	// A fetch reports every other failure.
	if err := r.watcher.Add(path); errors.Is(err, unix.ENOSPC) {
		select {
		case r.failed <- fmt.Errorf("raise the sysctl fs.inotify.max_user_watches: %w", err):
		default:
		}
	}
}

// isBeingWritten reports whether a process has a file open for writing, where the kernel knows that.
func isBeingWritten(f *os.File) bool {
	_, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		_, _ = unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK) // Closing it does that too.
	}
	// A network file system refuses every lease with the same error.
	var fs unix.Statfs_t
	return errors.Is(err, unix.EAGAIN) && unix.Fstatfs(int(f.Fd()), &fs) == nil && !slices.Contains(networkFileSystems, uint32(fs.Type))
}

var networkFileSystems = []uint32{unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC}
