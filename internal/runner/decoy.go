package runner

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// singletonSocket is where Chromium, every browser that is built on it, and Electron's programs wait for a second
// instance to hand its work over. Each has one in a folder of its own below /tmp.
const singletonSocket = "SingletonSocket"

// decoyInterval is how soon the socket of a browser that is opened later is masked.
const decoyInterval = time.Second

// A decoy is a socket of keybridgectl's that is mounted over those of the browsers outside the tunnel. It kills whoever calls it.
// Merely hiding them would do harm: a Chromium that cannot reach the open one takes it for frozen, and kills it.
type decoy struct {
	program  *confined
	listener *net.UnixListener
	path     string
	// owners has the process behind each socket that has been seen.
	owners map[string]int
}

// newDecoy must be called on the thread of the masks, and so must [decoy.renew].
func newDecoy(c *confined) (*decoy, error) {
	folder, err := os.Open(c.folder)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	// The folder's own path can be too long for a socket's address.
	address := &net.UnixAddr{Name: fmt.Sprintf("/proc/thread-self/fd/%d/decoy", folder.Fd())}
	d := &decoy{program: c, path: filepath.Join(c.folder, "decoy"), owners: map[string]int{}}
	d.listener, err = net.ListenUnix("unix", address)
	if err != nil {
		return nil, err
	}
	d.listener.SetUnlinkOnClose(false)
	if err := os.Chmod(d.path, 0o666); err != nil {
		return nil, errors.Join(err, d.listener.Close())
	}
	return d, nil
}

// renew masks the sockets of browsers that have been opened, and unmasks those of browsers that have ended.
func (d *decoy) renew() (err error) {
	for place, owner := range d.owners {
		if errors.Is(unix.Kill(owner, 0), unix.ESRCH) {
			_ = unix.Unmount(place, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // A browser that ends in order removes its socket.
			delete(d.owners, place)
		}
	}
	for _, place := range d.newSockets() {
		conn, dialErr := net.DialUnix("unix", nil, &net.UnixAddr{Name: place})
		if dialErr != nil {
			continue // Its browser has crashed.
		}
		owner := peerOf(conn)
		_ = conn.Close()
		d.owners[place] = owner
		if !slices.Contains(d.program.ns.Processes(), owner) {
			err = errors.Join(err, mountOver(d.path, place))
		}
	}
	return err
}

// newSockets returns those of the program's user that have not been seen yet.
func (d *decoy) newSockets() (places []string) {
	for _, temporary := range slices.Compact([]string{"/tmp", valueOf(d.program.cmd.Env, "TMPDIR")}) {
		entries, _ := os.ReadDir(temporary) // TMPDIR is seldom set.
		for _, entry := range entries {
			place := filepath.Join(temporary, entry.Name(), singletonSocket)
			if _, isSeen := d.owners[place]; isSeen || !entry.IsDir() {
				continue
			}
			info, err := os.Lstat(place)
			if err == nil && info.Mode().Type() == fs.ModeSocket && info.Sys().(*syscall.Stat_t).Uid == d.program.uid() {
				places = append(places, place)
			}
		}
	}
	return places
}

// serve reports each caller and kills it, until the listener is closed. The caller must be dead before its
// connection ends, or it would kill the open browser for not answering.
func (d *decoy) serve(report func(pid int, refusal error)) {
	for {
		conn, err := d.listener.AcceptUnix()
		if err != nil {
			return
		}
		if pid := peerOf(conn); pid > 0 {
			report(pid, errOpenOutside(processName(pid), "--user-data-dir"))
			_ = unix.Kill(pid, unix.SIGKILL) // It may have ended.
		}
		_ = conn.Close()
	}
}

// peerOf returns the process at the other end, or 0 for one that this PID namespace does not have.
func peerOf(conn *net.UnixConn) (pid int) {
	raw, _ := conn.SyscallConn() // It fails only for a nil connection.
	_ = raw.Control(func(fd uintptr) {
		if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			pid = int(peer.Pid)
		}
	})
	return pid
}
