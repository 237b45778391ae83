package runner

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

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
		err = netns.Mount(n.Path())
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

func (n *Namespace) removeNamespace() error {
	if !n.IsRootless {
		return errors.Join(n.removeResolver(), netns.Unmount(n.Path()))
	}
	if n.pasta != nil {
		n.pasta.stop()
	}
	return netns.Unmount(n.PastaNetNS)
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
