package runner

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

const netnsFolder = "/run/netns"

// shareFolder makes the folder a shared mount, as ip netns does. A namespace that was mounted before
// that could never be removed again.
func shareFolder() error {
	if err := os.MkdirAll(netnsFolder, 0o755); err != nil {
		return err
	}
	folder, err := lock(netnsFolder, unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer folder.Close()
	share := func() error { return unix.Mount("", netnsFolder, "", unix.MS_SHARED|unix.MS_REC, "") }
	if err := share(); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return errors.Join(unix.Mount(netnsFolder, netnsFolder, "", unix.MS_BIND|unix.MS_REC, ""), share())
}

// mountNamespace makes one with its loopback up.
func mountNamespace(path string) error {
	err := shareFolder()
	if err == nil {
		err = netns.Scratch(func(ns *netns.NS) error {
			if err := errors.Join(ns.RaiseLoopback(), os.WriteFile(path, nil, 0o444)); err != nil {
				return err
			}
			// Then ping works without NET_RAW. A user namespace with fewer groups refuses it.
			_ = ns.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte("0 2147483647"), 0) })
			return unix.Mount(ns.Path, path, "", unix.MS_BIND, "")
		})
	}
	if err != nil {
		return fmt.Errorf("cannot make the namespace %s: %w", path, err)
	}
	return nil
}

func unmountNamespace(path string) error {
	_ = unix.Unmount(path, unix.MNT_DETACH) // If it stays mounted, it cannot be removed either.
	return datapath.Ignore(os.Remove(path), unix.ENOENT)
}

// isolate leaves whatever still runs in the namespace no way out, since DEL takes the kill switch away.
func (n *Namespace) isolate() error {
	ns, err := netns.Open(n.Path())
	if errors.Is(err, netns.ErrGone) {
		return nil
	} else if err != nil {
		return err
	}
	defer ns.Close()
	if link, _ := ns.Link(Key(n.Name).IfName); link != nil {
		err = ns.Netlink.LinkSetDown(link)
	}
	// A process may fork while the others are killed.
	for deadline := time.Now().Add(5 * time.Second); n.OwnsProcesses && time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		left := ns.Processes()
		for _, pid := range left {
			_ = unix.Kill(pid, unix.SIGKILL) // It may have ended.
		}
		if len(left) == 0 {
			break
		}
	}
	return err
}
