package daemon

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A namespaceWatch tells whether the runtime still holds the workload's namespace. The daemon's own
// sockets keep the namespace alive, so its end cannot be waited for: the path is watched instead.
type namespaceWatch struct {
	// dir is opened as root, which spares the daemon the permissions of the folders above it.
	dir     int
	name    string
	was     unix.Stat_t
	mounted bool
}

func watchNamespace(path string) (l *namespaceWatch, err error) {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target // /proc/138/ns/net has no target, and stays as it is.
	}
	l = &namespaceWatch{name: filepath.Base(path)}
	l.dir, err = unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err == nil {
		err = unix.Fstatat(l.dir, l.name, &l.was, 0)
	}
	var parent unix.Statfs_t
	err = errors.Join(err, unix.Fstatfs(l.dir, &parent))
	if err != nil {
		return nil, fmt.Errorf("cannot watch %q: %w", path, err)
	}
	l.mounted = parent.Type != unix.PROC_SUPER_MAGIC
	return l, nil
}

func (l *namespaceWatch) isHeld() bool {
	var now unix.Stat_t
	err := unix.Fstatat(l.dir, l.name, &now, 0)
	switch {
	case err == nil:
		return now.Dev == l.was.Dev && now.Ino == l.was.Ino
	case errors.Is(err, unix.EACCES) && l.mounted:
		// In a folder that is closed to the daemon, the mount table still shows the namespace.
		mounts, err := os.ReadFile("/proc/self/mountinfo")
		return err != nil || bytes.Contains(mounts, fmt.Appendf(nil, " net:[%d] ", l.was.Ino))
	default:
		// A living process's entry in /proc is closed to the daemon; a dead one's is missing.
		return !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ESRCH)
	}
}
