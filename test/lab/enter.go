package lab

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	stageVariable = "KEYBRIDGE_LAB_STAGE"
	// builtVariable is set by make, which has built the programs already.
	builtVariable = "KEYBRIDGE_BUILT"
	// Scratch is on a tmpfs that only the lab sees.
	Scratch = "/run/lab"
)

// HasCgroups is set where the cgroups that the lab sees are its own.
var HasCgroups = os.Getenv("KEYBRIDGE_LAB_CGROUPS") != ""

// Root is the checkout.
var Root = func() string {
	dir, _ := os.Getwd()
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			break
		}
	}
	return dir
}()

// The folders with keybridge's binaries, and with the reference plugins, cnitool and wireguard-go.
var (
	Bin   = cmp.Or(os.Getenv("KEYBRIDGE_TEST_BIN"), filepath.Join(Root, "bin"))
	Tools = filepath.Join(Root, ".build", "tools")
)

// Enter starts the program again in network, mount and PID namespaces of its own, and returns
// only there. They have no route out, and all that runs in them ends with the program.
func Enter() {
	var err error
	switch os.Getenv(stageVariable) {
	case "":
		err = unshare()
	case "init":
		err = superviseAsInit()
	default:
		return
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		os.Exit(max(exit.ExitCode(), 1))
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func self(stage string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Args[0] = os.Args[0]
	cmd.Env = append(os.Environ(), stageVariable+"="+stage)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	// A terminal's Ctrl-C is for the innermost process. The outer ones wait for it.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	return cmd
}

func unshare() error {
	if os.Getenv(builtVariable) == "" {
		if out, err := exec.Command("make", "-s", "-C", Root, "node", "tools").CombinedOutput(); err != nil {
			return fmt.Errorf("make node tools: %s", out)
		}
	}
	cmd := self("init")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID, Pdeathsig: syscall.SIGKILL}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("cannot make namespaces; run as root, or allow user namespaces: %w", err)
	}
	return cmd.Wait()
}

// superviseAsInit reaps the workers, which are orphans, as a node's init would.
func superviseAsInit() error {
	if err := mountScratch(); err != nil {
		return fmt.Errorf("cannot mount in the lab; run as root, or allow user namespaces: %w", err)
	}
	if err := unix.Access("/dev/net/tun", unix.R_OK|unix.W_OK); err != nil {
		return fmt.Errorf("the lab's gateway needs /dev/net/tun; run as root, or give it its usual mode 666: %w", err)
	}
	cmd := self("run")
	if err := cmd.Start(); err != nil {
		return err
	}
	for {
		var status unix.WaitStatus
		if pid, _ := unix.Wait4(-1, &status, 0, nil); pid == cmd.Process.Pid {
			os.Exit(status.ExitStatus() & 0xff)
		}
	}
}

func mountScratch() error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	err := errors.Join(unix.Mount("proc", "/proc", "proc", 0, ""), unix.Mount("tmpfs", "/run", "tmpfs", 0, "mode=755"), os.MkdirAll(Scratch, 0o755))
	// Workers get cgroups only where scripts/in-cgroup.sh has given the lab a tree of its own.
	if !HasCgroups {
		err = errors.Join(err, hide("/sys/fs/cgroup"))
	}
	return errors.Join(err, hide("/var/lib/keybridge"), isolateEtc(Scratch))
}

func hide(dir string) error {
	if _, missing := os.Stat(dir); missing != nil {
		return nil
	}
	return unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=755")
}

// isolateEtc keeps this machine's policy, namespaces and resolver from the lab's node.
func isolateEtc(scratch string) error {
	resolver := filepath.Join(scratch, "resolv.conf")
	err := errors.Join(hide("/etc/keybridge"), hide("/etc/netns"), os.WriteFile(resolver, []byte("nameserver 127.0.0.1\n"), 0o644))
	// Where the file was a link into /run it is gone now, and Go asks 127.0.0.1 by default.
	if _, missing := os.Stat("/etc/resolv.conf"); missing == nil {
		err = errors.Join(err, unix.Mount(resolver, "/etc/resolv.conf", "", unix.MS_BIND, ""))
	}
	return err
}

// OverlayEtc sends what is written in /etc to a new folder, until /etc is unmounted.
func OverlayEtc(dir string) error {
	err := errors.Join(os.MkdirAll(dir+"/upper", 0o755), os.Mkdir(dir+"/work", 0o755))
	if err == nil {
		err = unix.Mount("overlay", "/etc", "overlay", 0, fmt.Sprintf("lowerdir=/etc,upperdir=%[1]s/upper,workdir=%[1]s/work", dir))
	}
	return cmp.Or(err, isolateEtc(dir))
}
