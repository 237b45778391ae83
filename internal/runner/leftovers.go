package runner

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

// This file ends the processes that a confined program leaves behind, since nothing would renew their masks.
// They are the ones that share its mount namespace.

// reaperName is that of a process which waits beside each confined program, and ends the leftovers if keybridgectl is killed.
const reaperName = datapath.OwnerPrefix + "reaper"

// ReapIfAsked never returns in a process that has been started as a reaper.
func ReapIfAsked() {
	if len(os.Args) != 2 || os.Args[0] != reaperName {
		return
	}
	_ = os.WriteFile("/proc/self/comm", []byte(reaperName), 0) // Otherwise ps shows "exe".
	_, _ = io.Copy(io.Discard, os.Stdin)                       // The pipe is closed when keybridgectl dies.
	killAll(func() []int { return processesIn(os.Args[1], os.Getpid()) })
	os.Exit(0)
}

// startReaper must be called on the program's thread. The function that it returns kills the leftovers and then the
// reaper, and gives the leftovers' names.
func startReaper() (endLeftovers func() []string, err error) {
	mountNamespace, err := os.Readlink("/proc/thread-self/ns/mnt")
	if err != nil {
		return nil, err
	}
	reaper := &exec.Cmd{Path: "/proc/self/exe", Args: []string{reaperName, mountNamespace}, Env: []string{}}
	// In a session of its own, it does not get the signal that kills keybridgectl's process group.
	reaper.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if _, err := reaper.StdinPipe(); err != nil {
		return nil, err
	}
	return func() (names []string) {
		leftovers := func() []int { return processesIn(mountNamespace, reaper.Process.Pid) }
		for _, pid := range leftovers() {
			names = append(names, processName(pid))
		}
		killAll(leftovers)
		_ = reaper.Process.Kill()
		_ = reaper.Wait()
		slices.Sort(names)
		return slices.Compact(names)
	}, reaper.Start()
}

// processesIn lists those in a mount namespace, apart from the reaper.
func processesIn(mountNamespace string, reaper int) (pids []int) {
	all, _ := procfs.AllProcs() // Without /proc there would be no namespace.
	for _, p := range all {
		its, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", p.PID))
		if err == nil && its == mountNamespace && p.PID != reaper {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

func processName(pid int) string {
	name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)) // It may have ended.
	return strings.TrimSpace(string(name))
}

// killAll repeats find until that returns nothing, since a process may fork while the others are killed.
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
