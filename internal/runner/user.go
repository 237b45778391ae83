package runner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/rootless"
)

// An account is whom a program runs as.
type account struct {
	env        []string
	attributes syscall.SysProcAttr
}

// callingUser returns whoever has called sudo or doas, or nothing.
func callingUser() string {
	if uid := os.Getenv("SUDO_UID"); uid != "" {
		return uid + ":" + os.Getenv("SUDO_GID")
	}
	return os.Getenv("DOAS_USER")
}

// findAccount takes USER[:GROUP], or nothing for the calling user.
func findAccount(text string) (account, error) {
	a := account{env: os.Environ(), attributes: syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}}
	if rootless.IsInside() {
		if text != "" {
			return a, errors.New("--user takes root: put sudo before the command, or leave it out")
		}
		a.leaveRoot()
		return a, nil
	}
	name, group, _ := strings.Cut(cmp.Or(text, callingUser()), ":")
	if name == "" {
		return a, nil
	}
	if err := a.become(name, group); err != nil {
		return a, err
	}
	a.env = withCallersEnvironment(a.env, a.attributes.Credential.Uid)
	return a, nil
}

// leaveRoot gives the program a user namespace in which it has the user's ids again, and no rights over the one around it.
func (a *account) leaveRoot() {
	uid, gid := rootless.IDs()
	a.attributes.Cloneflags = unix.CLONE_NEWUSER
	a.attributes.UidMappings = []syscall.SysProcIDMap{{ContainerID: uid, Size: 1}}
	a.attributes.GidMappings = []syscall.SysProcIDMap{{ContainerID: gid, Size: 1}}
}

func (a *account) become(name, group string) error {
	u, err := user.Lookup(name)
	if err != nil {
		u, err = user.LookupId(name)
	}
	// A directory's users are not in /etc/passwd, and go by their numbers.
	if err != nil {
		u = &user.User{Uid: name, Gid: name}
	} else {
		a.env = append(a.env, "HOME="+u.HomeDir, "USER="+u.Username, "LOGNAME="+u.Username)
	}
	if g, err := user.LookupGroup(group); err == nil {
		group = g.Gid
	}
	others, _ := u.GroupIds() // A user without a name has none.
	var ids []uint32
	for _, id := range append([]string{u.Uid, cmp.Or(group, u.Gid)}, others...) {
		number, err := strconv.ParseUint(id, 10, 32)
		if err != nil {
			return fmt.Errorf("there is no user or group %.64q in /etc: give its number", id)
		}
		ids = append(ids, uint32(number))
	}
	a.attributes.Credential = &syscall.Credential{Uid: ids[0], Gid: ids[1], Groups: ids[2:]}
	return nil
}

// withCallersEnvironment undoes what sudo has done to the environment, for a program that runs as its caller.
// Of two values for one variable, the later counts.
func withCallersEnvironment(env []string, uid uint32) []string {
	callers := callersEnvironment(uid)
	if callers == nil {
		return env
	}
	env = slices.DeleteFunc(env, func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		isSudos := strings.HasPrefix(name, "SUDO_") || slices.Contains([]string{"PATH", "HOME", "SHELL", "MAIL", "USER", "LOGNAME"}, name)
		return isSudos && valueOf(callers, name) != ""
	})
	return slices.Concat(callers, env)
}

// callersEnvironment returns that user's, if this process descends from one of that user's. sudo has it as it is now, with all that the
// shell has exported. doas replaces itself, which leaves only what the shell has started with.
func callersEnvironment(uid uint32) []string {
	var env []string
	for pid := os.Getppid(); pid > 1 && uid != 0; {
		p, err := procfs.NewProc(pid)
		if err != nil {
			return nil
		}
		stat, statErr := p.Stat()
		status, statusErr := p.NewStatus()
		if statErr != nil || statusErr != nil {
			return nil
		}
		isCallers := status.UIDs[0] == uint64(uid)
		if stat.Comm == "sudo" || isCallers && env == nil {
			env, _ = p.Environ()
		}
		if isCallers && stat.Comm != "sudo" {
			return env
		}
		pid = stat.PPID
	}
	return nil
}

func valueOf(env []string, name string) (value string) {
	for _, variable := range env {
		if text, ok := strings.CutPrefix(variable, name+"="); ok {
			value = text
		}
	}
	return value
}

// command finds the program by the account's own PATH.
func (a account) command(ctx context.Context, argv ...string) (*exec.Cmd, error) {
	path, err := lookPath(argv[0], valueOf(a.env, "PATH"))
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, path)
	cmd.Args = argv
	cmd.Env = a.env
	cmd.SysProcAttr = &a.attributes
	return cmd, nil
}

func lookPath(name, folders string) (string, error) {
	if strings.Contains(name, "/") {
		return exec.LookPath(name)
	}
	for _, folder := range filepath.SplitList(folders) {
		path, err := exec.LookPath(filepath.Join(folder, name))
		if err == nil && filepath.IsAbs(path) {
			return path, nil
		}
	}
	return "", fmt.Errorf("the program %q is not found in PATH: install it, or give its whole path", name)
}
