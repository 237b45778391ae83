// Package worker is the userspace engine: a detached copy of this program that runs
// wireguard-go for one tunnel, inside the workload's network namespace.
//
// The worker is found through two files in the attachment's folder, and never through a stored
// process id. It holds a lock on one for as long as it lives, so the kernel can name the process.
// The other is its control socket, over which it gets its keys once it has given up root.
package worker

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/cgroup"
)

const (
	// Name is the worker's argv[0], by which a program knows that it is to be one.
	Name = "keybridge-worker"

	lockFile   = "worker.lock"
	socketFile = "worker.sock"
	ready      = "ready"
	// version is what a worker writes into its lock file. The first release wrote nothing.
	version = "2"
	// timeout bounds every wait for a worker.
	timeout = 20 * time.Second
)

// The descriptors that a worker starts with.
const (
	tunFd = 3 + iota
	statusFd
	helpersFd
)

// Worker is the handle on one attachment's worker, running or not.
type Worker struct {
	// Dir is the attachment's folder.
	Dir string
	// Timeout bounds the wait for an answer, since a frozen worker still accepts connections. Zero is five seconds.
	Timeout time.Duration
}

// Cgroup is named after the attachment's folder, however the way to the state folder is spelt.
func (w Worker) Cgroup() cgroup.Group {
	top := filepath.Dir(filepath.Dir(w.Dir))
	resolved, _ := filepath.EvalSymlinks(top)
	return cgroup.Group(datapath.Digest([]string{cmp.Or(resolved, top), strings.TrimPrefix(w.Dir, top)}))
}

// Options is what a worker is told at its start. None of it is secret.
type Options struct {
	// NetNS is the path whose disappearance ends the worker.
	NetNS      string
	ListenPort uint16
	Mark       int
	// Helpers is kept open until the worker can be found. It may be nil.
	Helpers *os.File
}

// Start runs a worker on a TUN device, in the network namespace of the calling thread. That
// thread must end afterwards.
func (w Worker) Start(tun *os.File, o Options) error {
	status, statusWriter, err := os.Pipe()
	if err != nil {
		return err
	}
	defer status.Close()
	// A runtime waits for the pipes that it gave this process, whatever their numbers.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return err
	}
	netns, err := filepath.Abs(o.NetNS)
	folder := w.Cgroup().Prepare()
	defer folder.Close()
	if err = errors.Join(err, sealThread()); err != nil {
		return err
	}
	template := exec.Cmd{
		// This path still works after an upgrade has replaced the file.
		Path: "/proc/self/exe",
		Args: []string{Name, w.Dir, netns, strconv.Itoa(int(o.ListenPort)), strconv.Itoa(o.Mark)},
		// Its first buffers would set off several collections, and huge pages would fill the unused ones.
		Env:        []string{"GOGC=off", "GODEBUG=disablethp=1"},
		Dir:        "/",
		ExtraFiles: []*os.File{tun, statusWriter, o.Helpers},
	}
	cmd, err := startIn(template, folder)
	_ = statusWriter.Close()
	if err != nil {
		return fmt.Errorf("cannot start the worker: %w", err)
	}
	// A long-lived parent, such as the agent, must not collect zombies.
	go func() { _ = cmd.Wait() }()

	_ = status.SetReadDeadline(time.Now().Add(timeout))
	said, err := io.ReadAll(status)
	if string(said) != ready {
		_ = cmd.Process.Kill()
		return fmt.Errorf("the worker did not start: %w", cmp.Or(err, errors.New(cmp.Or(string(said), "it was killed"))))
	}
	return nil
}

// startIn starts a detached process in a cgroup's folder, or where it is if that is nil or refused.
func startIn(template exec.Cmd, folder *os.File) (*exec.Cmd, error) {
	cmd := template
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, UseCgroupFD: folder != nil, CgroupFD: int(folder.Fd())}
	err := cmd.Start()
	if err != nil && folder != nil {
		return startIn(template, nil)
	}
	return &cmd, err
}

// Died reports whether there has been a worker, and is none now.
func (w Worker) Died() bool {
	_, alive := w.holder()
	if alive {
		return false
	}
	_, err := os.Stat(filepath.Join(w.Dir, lockFile))
	return err == nil
}

// holder returns the process that holds the lock. Its id is zero from another PID namespace.
func (w Worker) holder() (pid int, alive bool) {
	fd, err := unix.Open(filepath.Join(w.Dir, lockFile), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, false
	}
	defer unix.Close(fd)
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	err = unix.FcntlFlock(uintptr(fd), unix.F_GETLK, &lock)
	return int(lock.Pid), err == nil && lock.Type != unix.F_UNLCK
}

// Stop kills the worker, if there is one in sight, and waits for its end. Its link goes with it.
func (w Worker) Stop() error {
	pid, _ := w.holder()
	if pid <= 0 {
		return nil
	}
	process, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil
	} else if err != nil {
		return fmt.Errorf("cannot stop the worker: %w", err)
	}
	defer unix.Close(process)
	// The descriptor means one process for good. If the lock is still held, that is the worker.
	if again, _ := w.holder(); again != pid {
		return nil
	}
	if err := unix.PidfdSendSignal(process, unix.SIGKILL, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("cannot stop the worker: %w", err)
	}
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, int(timeout.Milliseconds()))
		if n > 0 {
			return nil
		} else if !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("the worker, process %d, does not end", pid)
		}
	}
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
