package daemon

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const nobody = 65534

var capabilityHeader = unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}

// sealThread leaves the calling thread's children no way to gain a capability that they have
// dropped. It happens here, on one thread, because in the daemon each of these 40 calls would
// stop the world. The thread is of no use afterwards.
func sealThread() error {
	var sets [2]unix.CapUserData
	err := unix.Capget(new(capabilityHeader), &sets[0])
	// Root's capabilities survive an exec through either the bounding set or this one.
	sets[0].Inheritable = sets[0].Permitted
	sets[1].Inheritable = sets[1].Permitted
	if err == nil && unix.Capset(new(capabilityHeader), &sets[0]) == nil {
		for capability := uintptr(0); unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0) == nil; capability++ {
			continue
		}
	}
	return errors.Join(err, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
}

// dropPrivileges leaves every thread of the daemon without capabilities.
func dropPrivileges() error {
	_ = syscall.Setgroups(nil) // A user namespace may forbid it.
	err := errors.Join(syscall.Setgid(nobody), syscall.Setuid(nobody))
	if errors.Is(err, unix.EINVAL) {
		err = nil // A user namespace that maps a single user has no other to become.
	}
	var none, left [2]unix.CapUserData
	// Go refuses this in a program that links C. The check below tells whether that mattered.
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&capabilityHeader)), uintptr(unsafe.Pointer(&none)), 0)
	err = errors.Join(err, unix.Capget(&capabilityHeader, &left[0]))
	if err != nil {
		return fmt.Errorf("cannot give up root: %w", err)
	}
	if left[0].Permitted|left[1].Permitted != 0 {
		return errors.New("cannot give up the last capabilities: build with CGO_ENABLED=0, as make does")
	}
	return ForbidDumps()
}

// ForbidDumps keeps the process's memory, and the keys in it, out of core files and away from
// other processes of the same user.
func ForbidDumps() error {
	return errors.Join(unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}), unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}
