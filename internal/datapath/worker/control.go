// Package worker is the userspace engine: a daemon that runs wireguard-go for one tunnel. It gets its
// keys over a control socket in the attachment's folder, once it has given up root.
package worker

import (
	"fmt"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/daemon"
)

const kind daemon.Kind = "worker"

const socketFile = "worker.sock"

// Worker is the handle on one attachment's worker, running or not. Its link ends with it.
type Worker struct {
	daemon.Daemon
	// Timeout bounds the wait for an answer, since a frozen worker still accepts connections. Zero is five seconds.
	Timeout time.Duration
	// frozen is set once the worker has let that time pass. The handle and its copies do not wait for it again.
	frozen *atomic.Bool
}

// In returns the worker of the attachment with that folder.
func In(dir string) Worker {
	return Worker{Daemon: daemon.Daemon{Dir: dir, Kind: kind}, frozen: new(atomic.Bool)}
}

// Start runs a worker on a TUN device, as [daemon.Daemon.Start] does. netns and helpers are those of [daemon.Launch].
func (w Worker) Start(tun *os.File, listenPort uint16, netns string, helpers *os.File) error {
	w.frozen.Store(false)
	return w.Daemon.Start(daemon.Launch{
		NetNS: netns, Args: []string{strconv.Itoa(int(listenPort))}, File: tun, Helpers: helpers,
		Env: []string{"GOGC=off"}, // Until it serves: its first buffers would set off several collections.
	})
}

// withSocketPath gives f a path to the socket that fits in an address, however long Dir is.
func (w Worker) withSocketPath(f func(path string) error) error {
	dir, err := os.Open(w.Dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return f(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), socketFile))
}
