package runner

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// The exit codes of [Run] that are not the program's, as env and docker have them.
const (
	ExitFailed, exitCannotRun, exitNotFound = 125, 126, 127
	exitSignal                              = 128
)

var forwarded = []os.Signal{unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGHUP, unix.SIGUSR1, unix.SIGUSR2}

// Program is what [Run] runs.
type Program struct {
	Argv []string
	// User is a name or an id, with :GROUP if need be. If it is empty, that is whoever has called sudo.
	User string
	Warn func(string)
}

// Run runs a program behind a tunnel, removes everything when it ends, and returns the exit code.
func Run(dir state.Dir, o Options, p Program) (code int, err error) {
	cmd := exec.Command(p.Argv[0], p.Argv[1:]...)
	if _, err := exec.LookPath(p.Argv[0]); errors.Is(err, os.ErrPermission) {
		return exitCannotRun, err
	} else if err != nil {
		return exitNotFound, fmt.Errorf("%w; sudo has a PATH of its own, so give the program's whole path", err)
	}
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	if err := setUser(cmd, p.User); err != nil {
		return ExitFailed, err
	}

	signals, caught := make(chan os.Signal, 8), slices.DeleteFunc(slices.Clone(forwarded), signal.Ignored) // As under nohup.
	signal.Notify(signals, caught...)
	ctx, stop := signal.NotifyContext(context.Background(), caught...)
	defer stop()
	n, err := create(ctx, dir, "run-"+strings.ToLower(rand.Text()[:8]), o, true)
	switch {
	case ctx.Err() != nil:
		if code = exitSignal + int((<-signals).(syscall.Signal)); err != nil {
			return code, nil
		}
	case err != nil:
		return ExitFailed, err
	default:
		code, err = n.run(cmd, signals, p.Warn)
	}
	// The plugins inherit this, so that a second Ctrl-C does not stop their DEL.
	signal.Ignore(forwarded...)
	return code, errors.Join(err, n.remove(ctx))
}

func (n *Namespace) run(cmd *exec.Cmd, signals <-chan os.Signal, warn func(string)) (code int, _ error) {
	ns, err := netns.Open(n.Path())
	if err != nil {
		return ExitFailed, err
	}
	defer ns.Close()
	files, warnings := n.resolverFiles()
	for _, warning := range warnings {
		warn(warning)
	}
	code = ExitFailed
	// The program inherits this thread's namespaces and capabilities, and is killed when the thread ends.
	err = ns.DoAndDiscard(func() error {
		covers, err := n.cover(files)
		if err != nil {
			return fmt.Errorf("cannot confine the program: %w", err)
		}
		defer covers.changes.Close()
		if err := dropNetworkCapabilities(); err != nil {
			return fmt.Errorf("cannot confine the program: %w", err)
		}
		if err := cmd.Start(); err != nil {
			code = exitCannotRun
			return explainStart(err)
		}
		go forward(signals, cmd.Process)
		ended := make(chan struct{})
		go func() {
			_ = cmd.Wait() // The status tells.
			close(ended)
		}()
		if err := covers.keep(ended); err != nil {
			return fmt.Errorf("the program is ended, since its names could go around the tunnel: %w", err)
		}
		status := cmd.ProcessState.Sys().(syscall.WaitStatus)
		if code = status.ExitStatus(); status.Signaled() {
			code = exitSignal + int(status.Signal())
		}
		return nil
	})
	return code, err
}

func explainStart(err error) error {
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w: a program whose file asks for NET_RAW or NET_ADMIN cannot run here, as with some builds of ping; use a copy of the file", err)
	}
	return err
}

// forward passes signals on, except those that a terminal has sent to the program as well.
func forward(signals <-chan os.Signal, to *os.Process) {
	for s := range signals {
		if s != unix.SIGINT && s != unix.SIGQUIT || !inForeground() {
			_ = to.Signal(s) // It may have ended.
		}
	}
}

func inForeground() bool {
	terminal, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer terminal.Close()
	group, err := unix.IoctlGetUint32(int(terminal.Fd()), unix.TIOCGPGRP)
	return err == nil && int(group) == unix.Getpgrp()
}

// dropNetworkCapabilities leaves the calling thread's children no way to them, not even through sudo.
func dropNetworkCapabilities() error {
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	err := unix.Capget(&header, &sets[0])
	for _, capability := range []uintptr{unix.CAP_NET_ADMIN, unix.CAP_NET_RAW} {
		sets[0].Inheritable &^= 1 << capability
		err = errors.Join(err, unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0))
	}
	return errors.Join(err, unix.Capset(&header, &sets[0]))
}
