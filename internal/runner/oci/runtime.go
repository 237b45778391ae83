// Package oci is keybridge-runc: an OCI runtime that passes every call to the real one, and gives a
// container its tunnel on the way. The engine keeps its own networks, and the plugin is chained.
//
//	create   refuses what could not be protected or has NET_ADMIN, and drops NET_RAW
//	start    calls ADD, when the engine has made the interface and the program does not run yet
//	exec     does the same with those capabilities, which the engine grants again
//	delete   calls DEL, once the container is dead
//
// It keeps no state that it depends on. auto.go has what differs when an engine calls it as keybridge-auto.
package oci

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// A commandLine is runc's: its global options, a verb, and the verb's options and arguments.
type commandLine struct {
	global []string
	verb   string
	rest   []string
}

func parseCommandLine(args []string) commandLine {
	// These are runc's and crun's that take a value.
	valued := []string{"root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"}
	for i := 0; i < len(args); i++ {
		if !strings.HasPrefix(args[i], "-") {
			return commandLine{args[:i], args[i], args[i+1:]}
		}
		if slices.Contains(valued, strings.TrimLeft(args[i], "-")) {
			i++
		}
	}
	return commandLine{global: args}
}

// Option returns the value of the first option in a command line that has one of these names, or nothing.
func Option(args []string, names ...string) string {
	for i, arg := range args {
		name, value, joined := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		if !strings.HasPrefix(arg, "-") || !slices.Contains(names, name) {
			continue
		}
		if !joined && i+1 < len(args) {
			return args[i+1]
		}
		return value
	}
	return ""
}

// id returns the container's, which engines put last.
func (c commandLine) id() string {
	if len(c.rest) == 0 {
		return ""
	}
	return c.rest[len(c.rest)-1]
}

// bundleDir is for the verbs that make a container.
func (c commandLine) bundleDir() string { return cmp.Or(Option(c.rest, "bundle", "b"), ".") }

// A wrapper is one call from an engine.
type wrapper struct {
	commandLine
	// policy reads runtime.json at its first call. A broken one starts no tunnel, but must not keep a container from being stopped.
	policy func() *policy
	// runtime is the real one's path, and any arguments that it always gets.
	runtime []string
	// isAuto is set where the engine has called keybridge-auto.
	isAuto bool
}

// Main returns the exit code, unless it has become the real runtime.
func Main(args []string) int {
	former, args := splitFormer(args)
	w := &wrapper{commandLine: parseCommandLine(args), policy: sync.OnceValue(readPolicy), runtime: former, isAuto: former != nil}
	err := w.run(args)
	code, ok := errors.AsType[exitCode](err)
	if ok {
		return int(code)
	}
	if err != nil {
		w.report(err)
		return 1
	}
	return 0
}

func (w *wrapper) run(args []string) (err error) {
	if w.verb == hookVerb {
		return runHook()
	}
	if w.isAuto {
		w.runtime, err = findFormer(w.runtime)
	} else {
		w.runtime, err = w.policy().findRuntime(w.id())
	}
	if err != nil {
		return err
	}
	hasNoContainer := len(w.rest) == 0 || slices.Contains([]string{"-h", "--help"}, w.rest[0])
	if hasNoContainer || w.isAuto && w.isPlain() {
		return w.become(args)
	}
	switch w.verb {
	case "create", "run", "restore":
		err = w.create()
	case "start":
		return w.start()
	case "exec", "checkpoint":
		err = w.enter()
	case "delete":
		return w.delete()
	}
	if err != nil {
		return err
	}
	return w.become(args)
}

// become replaces this process with the real runtime.
func (w *wrapper) become(args []string) error {
	return syscall.Exec(w.runtime[0], slices.Concat(w.runtime, args), os.Environ())
}

func (w *wrapper) real(args ...string) *exec.Cmd {
	return exec.Command(w.runtime[0], slices.Concat(w.runtime[1:], w.global, args)...)
}

// callReal runs the engine's own call, and waits for it.
func (w *wrapper) callReal() error {
	cmd := w.real(append([]string{w.verb}, w.rest...)...)
	cmd.Stdin = os.Stdin
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	err := cmd.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exitCode(max(exit.ExitCode(), 1))
	}
	return err
}

// An exitCode is the real runtime's, which has said itself why it failed.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprint("exit status ", int(c)) }

// containerState is the OCI state of a container.
type containerState struct {
	ID, Status, Bundle string
	Pid                int
}

func (w *wrapper) stateOf(id string) (s containerState, err error) {
	output, err := w.real("state", id).Output()
	if err == nil {
		err = json.Unmarshal(output, &s)
	}
	if err != nil {
		return s, fmt.Errorf("%s does not say what the container's state is: %w", w.runtime[0], err)
	}
	return s, nil
}

// report writes where engines expect a runtime's error: containerd in its log, and podman on stderr.
func (w *wrapper) report(err error) {
	message := "keybridge: " + fault.Message(err)
	fmt.Fprintln(os.Stderr, message)
	if log, err := os.OpenFile(Option(w.global, "log"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600); err == nil {
		defer log.Close()
		_ = json.NewEncoder(log).Encode(map[string]string{"level": "error", "msg": message, "time": time.Now().Format(time.RFC3339)})
	}
}

// printToStderrOf writes a line to another process's standard error.
func printToStderrOf(pid int, message string) {
	stderr, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/2", pid), os.O_WRONLY|os.O_APPEND|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return
	}
	defer stderr.Close()
	fmt.Fprintln(stderr, message)
}
