package worker

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const nobody = 65534

// dropPrivileges leaves every thread without capabilities and without a way back to them.
func dropPrivileges() error {
	// These two only harden what follows, and Go refuses them in a program that links C.
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1, 0)
	for capability := range uintptr(unix.CAP_LAST_CAP + 1) {
		_, _, _ = syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability, 0)
	}

	_ = syscall.Setgroups(nil) // A user namespace may forbid it.
	err := errors.Join(syscall.Setgid(nobody), syscall.Setuid(nobody))
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var none, left [2]unix.CapUserData
	if errors.Is(err, unix.EINVAL) {
		// A user namespace that maps a single user has no other to become.
		err = nil
		_, _, _ = syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&none)), 0)
	}
	if err = errors.Join(err, unix.Capget(&header, &left[0])); err != nil {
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
