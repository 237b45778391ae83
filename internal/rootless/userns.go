package rootless

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Go program has threads, and so can neither make a user namespace for itself nor join one. util-linux does that here.

// A Way is the start of a command line that runs a program as root of a user namespace.
type Way struct {
	argv []string
	// namespace is the one that is joined, or nil.
	namespace *os.File
}

// IntoNew leads into a new one, with mounts of its own.
func IntoNew() (Way, error) {
	path, err := find("unshare")
	if err != nil {
		return Way{}, err
	}
	output, err := exec.Command(path, "-Urmn", "true").CombinedOutput()
	if err != nil {
		return Way{}, fmt.Errorf("this user may not make a user namespace (%s): put sudo before the command, or %s",
			bytes.TrimSpace(output), howToAllow())
	}
	return Way{argv: []string{path, "-Urm", "--propagation", "slave"}}, nil
}

// howToAllow names what stands between this user and a user namespace.
func howToAllow() string {
	is := func(sysctl, value string) bool {
		text, _ := os.ReadFile("/proc/sys/" + sysctl) // Only some kernels have it.
		return string(text) == value+"\n"
	}
	switch {
	case is("kernel/unprivileged_userns_clone", "0"):
		return "set the sysctl kernel.unprivileged_userns_clone to 1"
	case is("kernel/apparmor_restrict_unprivileged_userns", "1") && !is("user/max_user_namespaces", "0"):
		self, _ := os.Executable() // The sysctl shows that /proc is there.
		examples := filepath.Join(filepath.Dir(self), "..", "share", "keybridge", "examples")
		return fmt.Sprintf("give %s its AppArmor profile: sudo install -m 644 %s/keybridgectl /etc/apparmor.d/ && "+
			"sudo apparmor_parser --replace /etc/apparmor.d/keybridgectl", self, examples)
	}
	return "raise the sysctl user.max_user_namespaces, and leave any container or sandbox that forbids them"
}

// IntoOwnerOf leads into the one that has the rights over a network namespace. For a namespace that has ended, any will do.
func IntoOwnerOf(netnsPath string) (Way, error) {
	network, err := os.Open(netnsPath)
	if err != nil {
		return IntoNew()
	}
	defer network.Close()
	owner := related(network, unix.NS_GET_USERNS)
	if owner == nil || isOwn(owner) {
		return IntoNew()
	}
	// podman's --userns puts a container's inside its own.
	for parent := related(owner, unix.NS_GET_PARENT); parent != nil && !isOwn(parent); parent = related(owner, unix.NS_GET_PARENT) {
		owner = parent
	}
	path, err := find("nsenter")
	if err != nil {
		return Way{}, err
	}
	// The program that is run inherits the descriptor.
	_, err = unix.FcntlInt(owner.Fd(), unix.F_SETFD, 0)
	return Way{[]string{path, fmt.Sprint("--user=/proc/self/fd/", owner.Fd()), "--preserve-credentials"}, owner}, err
}

// related returns nil where there is none within this user's reach.
func related(namespace *os.File, request uint) *os.File {
	fd, err := unix.IoctlRetInt(int(namespace.Fd()), request)
	if err != nil {
		return nil
	}
	return os.NewFile(uintptr(fd), "user namespace")
}

func isOwn(namespace *os.File) bool {
	its, _ := namespace.Stat()
	own, _ := os.Stat("/proc/self/ns/user")
	return os.SameFile(its, own)
}

func find(name string) (string, error) {
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("without root, keybridge needs %s: install the package util-linux", name)
	}
	return path, nil
}

func (w Way) commandLine(args []string) []string {
	self, _ := os.Executable() // Without /proc there is no namespace either.
	return slices.Concat(w.argv, []string{"--", self}, args)
}

// Repeat replaces this process by the same command, there.
func (w Way) Repeat() error {
	defer w.namespace.Close()
	return syscall.Exec(w.argv[0], w.commandLine(os.Args[1:]), os.Environ())
}

// Output runs this program there with other arguments, and returns what it has printed.
func (w Way) Output(args ...string) ([]byte, error) {
	defer w.namespace.Close()
	cmd := exec.Command(w.argv[0], w.commandLine(args)[1:]...)
	cmd.Stderr = os.Stderr
	return cmd.Output()
}
