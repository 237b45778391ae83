package runner

import (
	"context"
	"errors"
	"fmt"
	"os"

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

// makeNamespace makes it, and without root its interface too.
func (n *Namespace) makeNamespace(ctx context.Context) error {
	if n.IsRootless {
		return n.startPasta(ctx)
	}
	err := shareFolder()
	if err == nil {
		err = netns.Scratch(func(ns *netns.NS) error { return mountAt(ns, n.Path()) })
	}
	if err != nil {
		return fmt.Errorf("cannot make the namespace %s: %w", n.Path(), err)
	}
	return nil
}

func withNamespace(path string, f func(*netns.NS) error) error {
	ns, err := netns.Open(path)
	if err != nil {
		return err
	}
	defer ns.Close()
	return f(ns)
}

// mountAt prepares a new namespace for programs, and gives it another path.
func mountAt(ns *netns.NS, path string) error {
	if err := errors.Join(ns.RaiseLoopback(), os.WriteFile(path, nil, 0o444)); err != nil {
		return err
	}
	// Then ping works without NET_RAW. A user namespace has fewer groups, and refuses the second.
	for _, groups := range []string{"0 0", "0 2147483647"} {
		_ = ns.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte(groups), 0) })
	}
	return unix.Mount(ns.Path, path, "", unix.MS_BIND, "")
}

func (n *Namespace) removeNamespace() error {
	if !n.IsRootless {
		return errors.Join(n.removeResolver(), unmountNamespace(n.Path()))
	}
	if n.pasta != nil {
		n.pasta.stop()
	}
	return unmountNamespace(n.PastaNetNS)
}

func unmountNamespace(path string) error {
	_ = unix.Unmount(path, unix.MNT_DETACH) // If it stays mounted, it cannot be removed either.
	return datapath.Ignore(os.Remove(path), unix.ENOENT)
}

// isolate leaves whatever still runs in the namespace no way out, since DEL takes the kill switch away.
func (n *Namespace) isolate(ns *netns.NS) (err error) {
	if link, _ := ns.Link(Key(n.Name).IfName); link != nil {
		err = ns.Netlink.LinkSetDown(link)
	}
	if n.OwnsProcesses {
		killAll(ns.Processes)
	}
	return err
}
