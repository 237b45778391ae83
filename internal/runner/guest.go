package runner

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"strings"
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

// A guest is a program of the node's that runs in a workload's namespace, confined.
type guest struct {
	ns *netns.NS
	// folder is for its mounts, and files are its own of /etc.
	folder string
	files  map[string][]byte
	// warnings say what the tunnel does not do for it.
	warnings []string

	cmd *exec.Cmd
	// signals are passed on. It may be nil, and so may warn.
	signals <-chan os.Signal
	warn    func(string)
	// refusal is set if cmd has been killed for handing its work to a program outside.
	refusal atomic.Pointer[error]
	// outlasts is set where the other processes of the namespace are waited for, once cmd has ended.
	outlasts bool
	// ended names the processes that it has left behind, and that have been killed.
	ended []string
}

// join returns a guest of an attachment whose kill switch stands. given is for a tunnel without a DNS server. The caller closes ns.
func join(ctx context.Context, dir state.Dir, key state.Key, given types.DNS) (*guest, error) {
	a := &reconcile.Attachment{Node: reconcile.Node{Dir: dir, Log: slog.New(slog.DiscardHandler), LockTimeout: joinTimeout}}
	defer a.Close()
	if err := a.LockAndLoad(ctx, key); err != nil {
		return nil, err
	}
	r := a.Record
	if r == nil || r.Phase != state.Ready || r.Tunnel() == nil {
		return nil, fault.New(fault.Unknown, "%s has no tunnel: keybridgectl list shows the workloads that have one", key)
	}
	if err := a.Enter(r.NetNS.Open()); err != nil {
		return nil, err
	}
	if err := a.CheckKillSwitch(); err != nil {
		return nil, fmt.Errorf("%w: run keybridgectl sync first", err)
	}
	g := &guest{folder: a.Entry.GuestFolder()}
	if err := os.MkdirAll(g.folder, 0o700); err != nil {
		return nil, err
	}
	dns := dnsOf(a, given)
	g.files = resolverFiles(dns)
	g.warnings = warningsOf(r, dns)
	var err error
	g.ns, err = r.NetNS.Open()
	return g, err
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
func (g *guest) uid() uint32 {
	if credential := g.cmd.SysProcAttr.Credential; credential != nil {
		return credential.Uid
	}
	return uint32(os.Geteuid())
}

// run returns the exit code.
func (g *guest) run() (code int, err error) {
	if err := g.checkInstances(); err != nil {
		return ExitFailed, err
	}
	g.cmd.Env = append(slices.Clone(g.cmd.Env), newMozillaInstance)
	code = ExitFailed
	// The program inherits this thread's namespaces and capabilities, and is killed when the thread ends.
	err = g.ns.DoAndDiscard(func() error {
		covers, err := cover(g)
		if err != nil {
			return fmt.Errorf("cannot confine the program: %w", err)
		}
		defer covers.close()
		if err := dropNetworkCapabilities(); err != nil {
			return fmt.Errorf("cannot confine the program: %w", err)
		}
		if err := g.cmd.Start(); err != nil {
			code = exitCannotRun
			return explainStart(err)
		}
		defer g.endLeftovers()
		finished := make(chan struct{})
		go g.wait(finished)
		go covers.decoy.serve(g.refuse)
		if err := covers.keep(finished); err != nil {
			return fmt.Errorf("the program is ended, since it could go around the tunnel: %w", err)
		}
		if refusal := g.refusal.Load(); refusal != nil {
			return *refusal
		}
		code = exitCodeOf(g.cmd.ProcessState)
		return nil
	})
	return code, err
}

// refuse says why a process is about to be killed. A shell that has started it goes on.
func (g *guest) refuse(pid int, why error) {
	if pid == g.cmd.Process.Pid {
		g.refusal.Store(&why)
	} else if g.warn != nil {
		g.warn(why.Error())
	}
}

func exitCodeOf(state *os.ProcessState) int {
	status := state.Sys().(syscall.WaitStatus)
	if status.Signaled() {
		return exitSignal + int(status.Signal())
	}
	return status.ExitStatus()
}

// wait passes signals on, except those that a terminal has sent to the program as well.
func (g *guest) wait(finished chan<- struct{}) {
	defer close(finished)
	exited := make(chan error, 1)
	go func() { exited <- g.cmd.Wait() }()
	for {
		select {
		case s := <-g.signals:
			if s != unix.SIGINT && s != unix.SIGQUIT || !inForeground() {
				_ = g.cmd.Process.Signal(s) // It may have ended.
			}
		case <-exited: // The status tells.
			if g.outlasts {
				g.waitForOthers()
			}
			return
		}
	}
}

// waitForOthers passes every signal on, since a daemon has left the terminal.
func (g *guest) waitForOthers() {
	const pause = 250 * time.Millisecond
	// One look can miss the child of a process that forks and ends meanwhile.
	for emptyLooks := 0; emptyLooks < 2; {
		left := g.ns.Processes()
		emptyLooks++
		for len(left) > 0 && isRunning(left[0]) {
			select {
			case s := <-g.signals:
				signalAll(g.ns.Processes(), s.(syscall.Signal))
			case <-time.After(pause):
			}
		}
		if len(left) > 0 {
			emptyLooks = 0
		}
	}
}

// isRunning is false for a zombie too, which has no namespace.
func isRunning(pid int) bool {
	_, err := os.Stat(fmt.Sprintf("/proc/%d/ns/net", pid))
	return err == nil
}

// endLeftovers kills what shares the calling thread's mounts, since nothing would renew their covers.
func (g *guest) endLeftovers() {
	own, _ := os.Stat("/proc/thread-self/ns/mnt")
	isAnothers := func(pid int) bool {
		its, _ := os.Stat(fmt.Sprintf("/proc/%d/ns/mnt", pid))
		return !os.SameFile(own, its)
	}
	find := func() []int { return slices.DeleteFunc(g.ns.Processes(), isAnothers) }
	for _, pid := range find() {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
		g.ended = append(g.ended, strings.TrimSpace(string(name)))
	}
	slices.Sort(g.ended)
	g.ended = slices.Compact(g.ended)
	if g.ended != nil {
		killAll(find)
	}
}

// killAll looks again, since a process may fork while the others are killed.
func killAll(find func() []int) {
	for deadline := time.Now().Add(5 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		left := find()
		if len(left) == 0 {
			return
		}
		signalAll(left, unix.SIGKILL)
	}
}

func signalAll(pids []int, s syscall.Signal) {
	for _, pid := range pids {
		_ = unix.Kill(pid, s) // It may have ended.
	}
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
