package netns

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Mount makes a namespace that lasts until [Unmount], with its loopback up.
func Mount(path string) error {
	return Scratch(func(ns *NS) error { return ns.MountAt(path) })
}

// MountAt prepares a new namespace for programs, and gives it another path.
func (n *NS) MountAt(path string) error {
	if err := errors.Join(n.RaiseLoopback(), os.WriteFile(path, nil, 0o444)); err != nil {
		return err
	}
	// Then ping works without NET_RAW. A user namespace has fewer groups, and refuses the second.
	for _, groups := range []string{"0 0", "0 2147483647"} {
		_ = n.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte(groups), 0) })
	}
	return unix.Mount(n.Path, path, "", unix.MS_BIND, "")
}

// Unmount removes a namespace's path, if that is there.
func Unmount(path string) error {
	_ = unix.Unmount(path, unix.MNT_DETACH) // If it stays mounted, it cannot be removed either.
	err := os.Remove(path)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// InNodesMounts runs f on a thread that has the mounts of process 1, and that ends afterwards. In a privileged pod that
// shares the node's processes, those are the node's. A process that f starts inherits them.
func InNodesMounts(f func() error) error {
	return onSpareThread(func() error {
		mounts, err := os.Open("/proc/1/ns/mnt")
		if err != nil {
			return err
		}
		defer mounts.Close()
		// A thread that shares its root folder with others cannot change it.
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return err
		}
		if err := unix.Setns(int(mounts.Fd()), unix.CLONE_NEWNS); err != nil {
			return err
		}
		return f()
	})
}
