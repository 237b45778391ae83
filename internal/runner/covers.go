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

// This file gives a guest its own resolver files, and hides the node's resolver sockets from it.
//
// The kernel drops a mount whose place is replaced or removed on the node, as by an upgrade or a daemon's
// restart. So keybridgectl watches those places, and covers them again.

const resolvedFolder = "/run/systemd/resolve"

// resolverFolders have the sockets of the daemons that would look names up on the node.
var resolverFolders = []string{"/var/run/nscd", "/run/avahi-daemon", resolvedFolder}

// covers belong to one thread, and to the mount namespace that it has made.
type covers struct {
	// files has the source of each file of /etc, and empty is a folder.
	files map[string]string
	// folder has both. It goes with the workload's attachment.
	folder  string
	empty   string
	changes *fsnotify.Watcher
	decoy   *decoy
}

// cover gives the calling thread a mount namespace, with the guest's files in a tmpfs at its folder. The thread must end afterwards.
func cover(g *guest) (c *covers, err error) {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return nil, err
	}
	if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return nil, err
	}
	c = &covers{folder: g.folder, files: map[string]string{}, empty: filepath.Join(g.folder, "empty")}
	err = c.writeSources(g.files)
	if err == nil {
		c.decoy, err = newDecoy(g)
	}
	if errors.Is(err, unix.ENOENT) {
		return nil, errDetached
	}
	if err != nil {
		return nil, err
	}
	c.changes, err = fsnotify.NewWatcher()
	if err != nil {
		return nil, errors.Join(fmt.Errorf("raise the sysctl fs.inotify.max_user_instances: %w", err), c.decoy.listener.Close())
	}
	if err := c.renew(); err != nil {
		return nil, errors.Join(err, c.close())
	}
	return c, nil
}

func (c *covers) writeSources(files map[string][]byte) (err error) {
	if err := unix.Mount("tmpfs", c.folder, "tmpfs", 0, "mode=700,size=1m"); err != nil {
		return err
	}
	for name, content := range files {
		source := filepath.Join(c.folder, name)
		c.files["/etc/"+name] = source
		err = errors.Join(err, writeReadable(source, content))
	}
	return errors.Join(err, os.Mkdir(c.empty, 0o755), os.Chmod(c.empty, 0o755))
}

func (c *covers) close() error { return errors.Join(c.changes.Close(), c.decoy.listener.Close()) }

// keep renews the covers until ended is closed, or that fails.
func (c *covers) keep(ended <-chan struct{}) error {
	ticks := time.Tick(decoyInterval)
	for {
		select {
		case <-ended:
			return nil
		case <-ticks:
		case <-c.changes.Events:
		case <-c.changes.Errors: // Events have been lost.
		}
		if err := c.renew(); err != nil {
			return err
		}
	}
}

var errDetached = errors.New("its workload has ended")

// renew looks for the workload last, since its end may come at any step, and is then the cause of that step's failure.
func (c *covers) renew() error {
	err := errors.Join(c.mountAll(), c.decoy.renew())
	if _, missing := os.Stat(c.empty); missing != nil {
		return errDetached
	}
	return err
}

func (c *covers) mountAll() (err error) {
	if err := c.changes.Add(filepath.Dir(c.folder)); err != nil {
		return fmt.Errorf("cannot watch %s: %w", c.folder, err)
	}
	for place, source := range c.files {
		err = errors.Join(err, c.mount(source, place))
	}
	for _, folder := range resolverFolders {
		err = errors.Join(err, c.mount(c.empty, folder))
	}
	// systemd-resolved answers on the system bus too.
	if _, missing := os.Stat(resolvedFolder); missing == nil {
		err = errors.Join(err, c.mount(c.empty, "/run/dbus"))
	}
	return err
}

// mount covers a place, and has a change there reported.
func (c *covers) mount(source, place string) error {
	err := c.changes.Add(filepath.Dir(place))
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("cannot watch %s: %w", place, err)
	}
	return mountOver(source, place)
}

// mountOver covers a place that exists and is bare. Unlike a bind mount, it covers a symbolic link itself, wherever that leads.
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
