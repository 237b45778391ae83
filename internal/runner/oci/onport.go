package oci

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file runs the command of keybridge/on-port inside its container.
//
// The agent cannot enter a container as its engine does. So the real runtime starts a shell there, with the container's user and
// limits. That shell reads each port from one named pipe, runs the command, and writes the port and the exit code to another.

const (
	onPortAnnotation, onPortVariable = settings.AnnotationPrefix + "on-port", "KEYBRIDGE_ON_PORT"

	requestPipe, replyPipe = "request", "reply"
	// toldFile has the port with which the command has last succeeded.
	toldFile = "port"

	// onPortShell gets the command as $0, the two pipes as 3 and 4, and the container's standard error as 5.
	// It goes into the background, and lets go of the runtime's own descriptors.
	onPortShell = `exec <&3 >&5 2>&5
while read -r KEYBRIDGE_PORT <&3; do
	export KEYBRIDGE_PORT
	/bin/sh -c "$0" 3<&- 4>&-
	echo "$KEYBRIDGE_PORT $?" >&4
done &`
)

// hookFolder names that of one container in one tunnel. Either part may be * for a search.
func hookFolder(dir state.Dir, owner, id string) string {
	return filepath.Join(string(dir), ".on-port", owner+"@"+id)
}

// withPortHook makes the pipes before the tunnel, so that the agent knows of them by the time there is a port.
// It starts the shell only afterwards, since that is the image's and may send packets.
func (w *wrapper) withPortHook(c *container, owner string, s containerState, getTunnel func() error) error {
	folder := hookFolder(state.Dir(c.config.StateDir), owner, s.ID)
	if err := errors.Join(os.RemoveAll(folder), os.MkdirAll(folder, 0o700)); err != nil {
		return err
	}
	for _, name := range []string{requestPipe, replyPipe} {
		if err := unix.Mkfifo(filepath.Join(folder, name), 0o600); err != nil {
			return err
		}
	}
	if err := getTunnel(); err != nil {
		return err
	}
	return w.startShell(c, folder, s)
}

func (w *wrapper) startShell(c *container, folder string, s containerState) error {
	process := filepath.Join(folder, "process.json")
	defer os.Remove(process)
	if err := c.writeProcess(process, "/bin/sh", "-c", onPortShell, c.onPort); err != nil {
		return err
	}
	cmd := w.real("exec", "--preserve-fds", "3", "--process", process, s.ID)
	for _, name := range []string{requestPipe, replyPipe} {
		pipe, err := os.OpenFile(filepath.Join(folder, name), os.O_RDWR, 0)
		if err != nil {
			return err
		}
		defer pipe.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, pipe)
	}
	log, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/2", s.Pid), os.O_WRONLY|os.O_APPEND|unix.O_NOCTTY, 0)
	if err != nil {
		log, _ = os.OpenFile(os.DevNull, os.O_WRONLY, 0) // A socket cannot be opened again.
	}
	defer log.Close()
	cmd.ExtraFiles = append(cmd.ExtraFiles, log)
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("%s needs /bin/sh in the container, and that has not started (%w): use an image that has a shell",
			onPortAnnotation, err)
	}
	return nil
}

// writeProcess describes one that is like the container's first, but for its arguments and its terminal.
func (b *bundle) writeProcess(path string, args ...string) error {
	var spec struct{ Process map[string]json.RawMessage }
	if err := readJSON(b.file(), &spec); err != nil {
		return err
	}
	spec.Process["args"], _ = json.Marshal(args)
	spec.Process["terminal"] = []byte("false")
	data, _ := json.Marshal(spec.Process) // It has just been decoded.
	return os.WriteFile(path, data, 0o600)
}

func hookFoldersOf(dir state.Dir, id string) []string {
	folders, _ := filepath.Glob(hookFolder(dir, "*", filepath.Base(id)))
	return folders
}

func removePortHooks(dir state.Dir, id string) (err error) {
	for _, folder := range hookFoldersOf(dir, id) {
		err = errors.Join(err, os.RemoveAll(folder))
	}
	return err
}

// RunPortHooks gives an attachment's forwarded port to each container in its tunnel that asks for it, and has not got it yet.
func RunPortHooks(ctx context.Context, dir state.Dir, key state.Key) error {
	folders, _ := filepath.Glob(hookFolder(dir, key.Owner(), "*"))
	if len(folders) == 0 {
		return nil
	}
	r, err := dir.Load(key)
	if r == nil || r.Tunnel() == nil {
		return err
	}
	number, _ := reconcile.PublicPort(dir, r, time.Now())
	for _, folder := range folders {
		tell := func(port string) error { return tellPort(ctx, folder, port) }
		err = errors.Join(err, runner.TellPortOnce(filepath.Join(folder, toldFile), number, tell))
	}
	return err
}

func tellPort(ctx context.Context, folder, port string) error {
	reply, err := os.OpenFile(filepath.Join(folder, replyPipe), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer reply.Close()
	request, err := os.OpenFile(filepath.Join(folder, requestPipe), os.O_WRONLY|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.ENXIO) {
		return errors.New("its shell does not run in the container: if that lasts, restart the container")
	}
	if err != nil {
		return err
	}
	defer request.Close()
	ctx, cancel := context.WithTimeout(ctx, runner.HookTimeout)
	defer cancel()
	context.AfterFunc(ctx, func() { _, _ = request.Close(), reply.Close() })
	if _, err := fmt.Fprintln(request, port); err != nil {
		return err
	}
	// The container writes this, and a command that has taken too long may have left a line for another port.
	for lines := bufio.NewScanner(reply); lines.Scan(); {
		text, isForPort := strings.CutPrefix(lines.Text(), port+" ")
		code, err := strconv.Atoi(text)
		switch {
		case !isForPort || err != nil:
		case code == 0:
			return nil
		default:
			return fmt.Errorf("its exit code is %d, and its output is in the container's log", code)
		}
	}
	return fmt.Errorf("it has not ended within %s", runner.HookTimeout)
}
