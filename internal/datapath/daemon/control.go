// Package daemon runs an attachment's lasting processes: detached copies of this program, in the
// workload's network namespace, without privileges.
//
// A daemon is found through a file in the attachment's folder, and never through a stored process id.
// It holds a lock on that for as long as it lives, so the kernel can name the process.
package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/cgroup"
)

const (
	ready = "ready"
	// protocol is raised by a release that must replace the daemons of the one before. It is the length of a daemon's lock,
	// which needs no room in the state folder.
	protocol = 1
	// timeout bounds the wait for a daemon's start or end.
	timeout = 20 * time.Second
)

// The descriptors that a daemon starts with.
const (
	statusFd = 3 + iota
	helpersFd
	// FileFd is that of [Launch.File].
	FileFd
)

// Kind is a daemon's job.
type Kind string

// name is a daemon's argv[0], by which a program knows that it is to be one.
func (k Kind) name() string { return "keybridge-" + string(k) }

// Daemon is the handle on one of an attachment's daemons, running or not.
type Daemon struct {
	// Dir is the attachment's folder.
	Dir  string
	Kind Kind
}

func (d Daemon) lockFile() string { return filepath.Join(d.Dir, string(d.Kind)+".lock") }

// Launch is what a daemon is told at its start. None of it is secret.
type Launch struct {
	// NetNS is the path whose disappearance ends the daemon.
	NetNS string
	// Label is what [Daemon.Label] says of it.
	Label     string
	Args, Env []string
	// File is for the daemon's own use, and Helpers is kept open until it can be found. Either may be nil.
	File, Helpers *os.File
}

// Start runs the daemon in the network namespace of the calling thread. That thread must end afterwards.
func (d Daemon) Start(l Launch) error {
	status, statusWriter, err := os.Pipe()
	if err != nil {
		return err
	}
	defer status.Close()
	defer statusWriter.Close()
	// A runtime waits for the pipes that it gave this process, whatever their numbers.
	if err := unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return err
	}
	netns, err := filepath.Abs(l.NetNS)
	folder := d.Cgroup().Prepare()
	defer folder.Close()
	err = errors.Join(err, sealThread())
	if err != nil {
		return err
	}
	cmd, err := startIn(exec.Cmd{
		// This path still works after an upgrade has replaced the file.
		Path: "/proc/self/exe",
		Args: append([]string{d.Kind.name(), d.Dir, netns, l.Label}, l.Args...),
		// Huge pages would fill memory that is never used.
		Env:        append([]string{"GODEBUG=disablethp=1"}, l.Env...),
		Dir:        "/",
		ExtraFiles: []*os.File{statusWriter, l.Helpers, l.File},
	}, folder)
	_ = statusWriter.Close()
	if err != nil {
		return fmt.Errorf("cannot start the %s: %w", d.Kind, err)
	}
	// A long-lived parent, such as the agent, must not collect zombies.
	go func() { _ = cmd.Wait() }()

	_ = status.SetReadDeadline(time.Now().Add(timeout))
	said, err := io.ReadAll(status)
	if string(said) != ready {
		_ = cmd.Process.Kill()
		return fmt.Errorf("the %s did not start: %w", d.Kind, cmp.Or(err, errors.New(cmp.Or(string(said), "it was killed"))))
	}
	return nil
}

// Label returns that of the daemon that runs. It is empty where none does.
func (d Daemon) Label() string {
	if _, alive := d.holder(); !alive {
		return ""
	}
	label, _ := os.ReadFile(d.lockFile())
	return string(label)
}

// IsOutdated reports whether a daemon runs that has another protocol than this program's.
func (d Daemon) IsOutdated() bool {
	lock, alive := d.holder()
	return alive && lock.Len != protocol
}

// Cgroup is named after the attachment's folder, however the way to the state folder is spelt.
func (d Daemon) Cgroup() cgroup.Group {
	top := filepath.Dir(filepath.Dir(d.Dir))
	resolved, _ := filepath.EvalSymlinks(top)
	return cgroup.Group(datapath.Digest([]string{cmp.Or(resolved, top), strings.TrimPrefix(d.Dir, top)}))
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

// Died reports whether there has been a daemon, and is none now.
func (d Daemon) Died() bool {
	_, alive := d.holder()
	if alive {
		return false
	}
	_, err := os.Stat(d.lockFile())
	return err == nil
}

// holder returns the daemon's lock. Its process id is zero from another PID namespace.
func (d Daemon) holder() (lock unix.Flock_t, alive bool) {
	fd, err := unix.Open(d.lockFile(), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return lock, false
	}
	defer unix.Close(fd)
	lock.Type = unix.F_WRLCK
	err = unix.FcntlFlock(uintptr(fd), unix.F_GETLK, &lock)
	return lock, err == nil && lock.Type != unix.F_UNLCK
}

// Stop kills the daemon, if there is one in sight, and waits for its end.
func (d Daemon) Stop() error {
	lock, _ := d.holder()
	pid := int(lock.Pid)
	if pid <= 0 {
		return nil
	}
	process, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("cannot stop the %s: %w", d.Kind, err)
	}
	defer unix.Close(process)
	// The descriptor means one process for good. If the lock is still held, that is the daemon.
	if again, _ := d.holder(); again.Pid != lock.Pid {
		return nil
	}
	err = unix.PidfdSendSignal(process, unix.SIGKILL, nil, 0)
	if err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("cannot stop the %s: %w", d.Kind, err)
	}
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}, int(timeout.Milliseconds()))
		if n > 0 {
			return nil
		}
		if !errors.Is(err, unix.EINTR) {
			return fmt.Errorf("the %s, process %d, does not end", d.Kind, pid)
		}
	}
}
