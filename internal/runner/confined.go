package runner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// joinTimeout bounds the wait for another call on the workload.
const joinTimeout = 40 * time.Second

// A confined is a program of the node's that runs in a workload's network namespace. It has a mount namespace of its
// own, with the [masks], and no network capabilities.
type confined struct {
	ns *netns.NS
	// folder is where its masks are kept, and files has the content of those for /etc.
	folder string
	files  map[string][]byte
	// warnings say what the tunnel does not do for it.
	warnings []string

	cmd *exec.Cmd
	// signals are forwarded to it. It may be nil, and so may warn.
	signals <-chan os.Signal
	warn    func(string)
	// refusal is set if cmd has been killed for handing its work to a program outside.
	refusal atomic.Pointer[error]
	// keep is set where the processes that cmd leaves behind are waited for.
	keep bool
	// leftovers names the processes that cmd has left behind, and that have been killed.
	leftovers []string
}

// join prepares to run a program in an attachment, whose kill switch must be in place. The program gets the given
// resolvers if the tunnel has none. The caller closes ns.
func join(ctx context.Context, dir state.Dir, key state.Key, given types.DNS) (*confined, error) {
	a := &reconcile.Attachment{Node: reconcile.Node{Dir: dir, Log: slog.New(slog.DiscardHandler), LockTimeout: joinTimeout}}
	defer a.Close()
	if err := a.LockAndLoad(ctx, key); err != nil {
		return nil, err
	}
	r := a.Record
	if r == nil || r.Phase != state.Ready || r.Tunnel() == nil {
		return nil, fault.New(fault.Unknown, "%s has no tunnel: keybridgectl list shows the workloads that have one", dir.Label(key))
	}
	if err := a.Enter(r.NetNS.Open()); err != nil {
		return nil, err
	}
	if err := a.CheckKillSwitch(); err != nil {
		return nil, fmt.Errorf("%w: run keybridgectl sync first", err)
	}
	c := &confined{folder: a.Entry.ConfinedFolder()}
	if err := os.MkdirAll(c.folder, 0o700); err != nil {
		return nil, err
	}
	dns := dnsOf(a, given)
	c.files = resolverFiles(dns)
	c.warnings = warningsOf(r, dns)
	var err error
	c.ns, err = r.NetNS.Open()
	return c, err
}

func dnsOf(a *reconcile.Attachment, given types.DNS) types.DNS {
	server := a.Record.Tunnel().Server()
	if len(server.DNS) == 0 {
		return given
	}
	dns := types.DNS{Search: server.Search}
	for _, addr := range a.Resolvers() {
		dns.Nameservers = append(dns.Nameservers, addr.String())
	}
	return dns
}

// uid is the one that the program has, as this process sees it.
func (c *confined) uid() uint32 {
	if credential := c.cmd.SysProcAttr.Credential; credential != nil {
		return credential.Uid
	}
	return uint32(os.Geteuid())
}

// run returns the exit code.
func (c *confined) run() (code int, err error) {
	if err := c.checkInstances(); err != nil {
		return ExitFailed, err
	}
	c.cmd.Env = append(slices.Clone(c.cmd.Env), newMozillaInstance)
	code = ExitFailed
	// The program inherits this thread's namespaces and capabilities, and is killed when the thread ends.
	err = c.ns.DoAndDiscard(func() error {
		masks, err := newMasks(c)
		if err != nil {
			return fmt.Errorf("cannot confine the program: %w", err)
		}
		defer masks.close()
		if err := dropNetworkCapabilities(); err != nil {
			return fmt.Errorf("cannot confine the program: %w", err)
		}
		endLeftovers, err := startReaper()
		if err != nil {
			return fmt.Errorf("cannot confine the program: %w", err)
		}
		defer func() { c.leftovers = endLeftovers() }()
		if err := c.cmd.Start(); err != nil {
			code = exitCannotRun
			return explainStart(err)
		}
		finished := make(chan struct{})
		go c.wait(masks, finished)
		go masks.decoy.serve(c.refuse)
		if err := masks.maintain(finished); err != nil {
			return fmt.Errorf("the program is ended, since it could go around the tunnel: %w", err)
		}
		if refusal := c.refusal.Load(); refusal != nil {
			return *refusal
		}
		code = exitCodeOf(c.cmd.ProcessState)
		return nil
	})
	return code, err
}

// refuse says why a process is about to be killed. A shell that has started it goes on.
func (c *confined) refuse(pid int, why error) {
	if pid == c.cmd.Process.Pid {
		c.refusal.Store(&why)
	} else if c.warn != nil {
		c.warn(why.Error())
	}
}

func exitCodeOf(state *os.ProcessState) int {
	status := state.Sys().(syscall.WaitStatus)
	if status.Signaled() {
		return exitSignal + int(status.Signal())
	}
	return status.ExitStatus()
}

// wait forwards signals, except those that a terminal has sent to the program as well.
func (c *confined) wait(m *masks, finished chan<- struct{}) {
	defer close(finished)
	exited := make(chan error, 1)
	go func() { exited <- c.cmd.Wait() }()
	for {
		select {
		case s := <-c.signals:
			if s != unix.SIGINT && s != unix.SIGQUIT || !inForeground() {
				_ = c.cmd.Process.Signal(s) // It may have ended.
			}
		case <-exited: // The exit code is read from cmd.
			if c.keep {
				c.waitForDaemons(m)
			}
			return
		}
	}
}

// waitForDaemons returns once the processes that the program has left have ended. It forwards every signal to them,
// since a daemon has left the terminal. A port hook or a program of exec does not count.
func (c *confined) waitForDaemons(m *masks) {
	const pause = 250 * time.Millisecond
	daemons := func() []int { return slices.DeleteFunc(c.ns.Processes(), m.hasOtherMasks) }
	// One listing can miss the child of a process that forks and ends meanwhile.
	for emptyListings := 0; emptyListings < 2; {
		left := daemons()
		emptyListings++
		for len(left) > 0 && isRunning(left[0]) {
			select {
			case s := <-c.signals:
				signalAll(daemons(), s.(syscall.Signal))
			case <-time.After(pause):
			}
		}
		if len(left) > 0 {
			emptyListings = 0
		}
	}
}

// isRunning is false for a zombie too, which has no namespace.
func isRunning(pid int) bool {
	_, err := os.Stat(fmt.Sprintf("/proc/%d/ns/net", pid))
	return err == nil
}

func explainStart(err error) error {
	if errors.Is(err, unix.EPERM) {
		return fmt.Errorf("%w: a program whose file asks for NET_RAW or NET_ADMIN cannot run here, as with some builds of ping; "+
			"use a copy of the file", err)
	}
	return err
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

// dropNetworkCapabilities keeps the calling thread's children from getting NET_ADMIN and NET_RAW, even through sudo.
func dropNetworkCapabilities() error {
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	err := unix.Capget(&header, &sets[0])
	for _, capability := range []uintptr{unix.CAP_NET_ADMIN, unix.CAP_NET_RAW} {
		sets[0].Inheritable &^= 1 << capability
		err = errors.Join(err, unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0))
	}
	return errors.Join(err, unix.Capset(&header, &sets[0]))
}
