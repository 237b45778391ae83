package runner

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"
	"golang.org/x/sys/unix"
)

// This file gives a confined program its own resolver files, and hides the node's resolver sockets from it.
//
// The kernel drops a mount whose place is replaced or removed on the node, as by an upgrade or a daemon's
// restart. So keybridgectl watches those places, and masks them again.

const resolvedFolder = "/run/systemd/resolve"

// resolverFolders have the sockets of the daemons that would resolve names on the node.
var resolverFolders = []string{"/var/run/nscd", "/run/avahi-daemon", resolvedFolder}

// masks are the mounts that hide the node's files. They belong to one thread, and to the mount namespace that it has made.
type masks struct {
	// folder is a tmpfs with what is mounted: the files for /etc, and an empty folder. It goes with the workload's attachment.
	folder, empty string
	files         map[string][]byte
	// own identifies the empty folder. Each confined program has another at the same path.
	own     os.FileInfo
	changes *fsnotify.Watcher
	decoy   *decoy
}

// newMasks gives the calling thread a mount namespace with the masks. The thread must end afterwards.
func newMasks(c *confined) (m *masks, err error) {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return nil, err
	}
	if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return nil, err
	}
	m = &masks{files: c.files}
	err = m.writeSources(c.folder)
	if err == nil {
		m.decoy, err = newDecoy(c)
	}
	if errors.Is(err, unix.ENOENT) {
		return nil, errDetached
	}
	if err != nil {
		return nil, err
	}
	m.changes, err = fsnotify.NewWatcher()
	if err != nil {
		return nil, errors.Join(fmt.Errorf("raise the sysctl fs.inotify.max_user_instances: %w", err), m.decoy.listener.Close())
	}
	if err := m.renew(); err != nil {
		return nil, errors.Join(err, m.close())
	}
	return m, nil
}

func (m *masks) writeSources(folder string) (err error) {
	m.folder, err = filepath.EvalSymlinks(folder) // A link could not be followed below another process's root.
	if err != nil {
		return err
	}
	if err := unix.Mount("tmpfs", m.folder, "tmpfs", 0, "mode=700,size=1m"); err != nil {
		return err
	}
	m.empty = filepath.Join(m.folder, "empty")
	err = errors.Join(os.Mkdir(m.empty, 0o755), os.Chmod(m.empty, 0o755))
	for name, content := range m.files {
		err = errors.Join(err, writeReadable(filepath.Join(m.folder, name), content))
	}
	m.own, _ = os.Stat(m.empty) // If it is missing, so is the workload.
	return err
}

// hasOtherMasks reports whether a process belongs to another confined program of the same workload.
func (m *masks) hasOtherMasks(pid int) bool {
	its, err := os.Stat(fmt.Sprint("/proc/", pid, "/root", m.empty))
	return err == nil && !os.SameFile(its, m.own)
}

func (m *masks) close() error { return errors.Join(m.changes.Close(), m.decoy.listener.Close()) }

// maintain renews the masks until ended is closed, or a renewal fails.
func (m *masks) maintain(ended <-chan struct{}) error {
	ticks := time.Tick(decoyInterval)
	for {
		select {
		case <-ended:
			return nil
		case <-ticks:
		case <-m.changes.Events:
		case <-m.changes.Errors: // Events have been lost.
		}
		if err := m.renew(); err != nil {
			return err
		}
	}
}

var errDetached = errors.New("its workload has ended")

// renew checks for the workload last. It may end during any step, and is then the cause of that step's failure.
func (m *masks) renew() error {
	err := errors.Join(m.mountAll(), m.decoy.renew())
	if _, missing := os.Stat(m.empty); missing != nil {
		return errDetached
	}
	return err
}

func (m *masks) mountAll() (err error) {
	if err := m.changes.Add(filepath.Dir(m.folder)); err != nil {
		return fmt.Errorf("cannot watch %s: %w", m.folder, err)
	}
	for name := range m.files {
		err = errors.Join(err, m.mount(filepath.Join(m.folder, name), "/etc/"+name))
	}
	for _, folder := range resolverFolders {
		err = errors.Join(err, m.mount(m.empty, folder))
	}
	// systemd-resolved answers on the system bus too.
	if _, missing := os.Stat(resolvedFolder); missing == nil {
		err = errors.Join(err, m.mount(m.empty, "/run/dbus"))
	}
	return err
}

// mount masks a place, and watches it for changes.
func (m *masks) mount(source, place string) error {
	err := m.changes.Add(filepath.Dir(place))
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("cannot watch %s: %w", place, err)
	}
	return mountOver(source, place)
}

// mountOver masks a place that exists and is not masked yet. Unlike a bind mount, it masks a symbolic link itself, and not its target.
func mountOver(source, place string) error {
	own, _ := os.Stat(source)
	present, missing := os.Lstat(place)
	if missing != nil || os.SameFile(own, present) {
		return nil
	}
	tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	defer unix.Close(tree)
	err = unix.MoveMount(tree, "", unix.AT_FDCWD, place, unix.MOVE_MOUNT_F_EMPTY_PATH)
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("%s: %w", place, err)
	}
	return nil
}
