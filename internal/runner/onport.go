package runner

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file runs the port hook, which is the command of --on-port. keybridgectl run does that itself, with its user's
// environment. For a namespace of up, the agent does it.

const (
	// portFile has the port with which the command has last succeeded.
	portFile = "port"
	// HookTimeout is how long the command may take.
	HookTimeout = time.Minute
)

// OnPort is a shell command that gives a program its forwarded port.
type OnPort struct {
	Command string `json:"command"`
	// User is [Program.User].
	User string `json:"user,omitempty"`
}

// RunPortHook runs the hook of a namespace of [Up], unless it has succeeded with the current port. Other attachments have no hook.
func RunPortHook(ctx context.Context, dir state.Dir, key state.Key) error {
	n, _ := load(dir, key.ContainerID) // Collect reports one that is damaged.
	if n.OnPort == nil || n.OwnsProcesses || n.Key() != key {
		return nil
	}
	who, err := findAccount(n.OnPort.User)
	if err != nil {
		return err
	}
	// The agent's environment may have a store's credentials.
	who.env = slices.DeleteFunc(who.env, func(variable string) bool {
		name, _, _ := strings.Cut(variable, "=")
		return !slices.Contains([]string{"PATH", "HOME", "USER", "LOGNAME", "LANG"}, name)
	})
	return n.runHookIfDue(ctx, dir, who)
}

// followPort runs the hook for each new port until ctx ends.
func (n *Namespace) followPort(ctx context.Context, dir state.Dir, warn func(string)) {
	const pollInterval = 500 * time.Millisecond
	who, _ := findAccount(n.OnPort.User) // The program has the same.
	retries := &backoff.ExponentialBackOff{InitialInterval: time.Second, Multiplier: 2, MaxInterval: 30 * time.Second}
	for pause, failures := pollInterval, 0; ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		err := n.runHookIfDue(ctx, dir, who)
		if err == nil || ctx.Err() != nil {
			pause = pollInterval
			failures = 0
			retries.Reset()
			continue
		}
		pause = retries.NextBackOff()
		failures++
		// The first ones are usual while the program starts.
		if failures == 3 {
			warn(fault.Message(err))
		}
	}
}

func (n *Namespace) runHookIfDue(ctx context.Context, dir state.Dir, who account) error {
	key := n.Key()
	r, err := dir.Load(key)
	if r == nil || r.Tunnel() == nil {
		return err
	}
	number, _ := reconcile.PublicPort(dir, r, time.Now())
	return TellPortOnce(n.file(portFile), number, func(port string) error { return n.runHook(ctx, dir, who, port) })
}

// TellPortOnce calls tell with a port that is not zero, unless the file at path says that it has succeeded with that one.
func TellPortOnce(path string, number uint16, tell func(port string) error) error {
	port := strconv.Itoa(int(number))
	last, _ := os.ReadFile(path)
	if number == 0 || string(last) == port {
		return nil
	}
	// A command that fails may have done a part of its work.
	_ = os.Remove(path)
	if err := tell(port); err != nil {
		return fmt.Errorf("the command of on-port has failed for the port %s, and is tried again: %w", port, err)
	}
	return os.WriteFile(path, []byte(port), 0o600)
}

func (n *Namespace) runHook(ctx context.Context, dir state.Dir, who account, port string) error {
	ctx, cancel := context.WithTimeout(ctx, HookTimeout)
	defer cancel()
	c, err := join(ctx, dir, n.Key(), types.DNS{})
	if err != nil {
		return err
	}
	defer c.ns.Close()
	c.cmd, err = who.command(ctx, "/bin/sh", "-c", n.OnPort.Command)
	if err != nil {
		return err
	}
	c.cmd.Env = append(slices.Clone(c.cmd.Env), "KEYBRIDGE_PORT="+port)
	c.cmd.Stdout = os.Stderr // The program's output stays its own.
	c.cmd.Stderr = os.Stderr
	code, err := c.run()
	switch {
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return fmt.Errorf("it has taken over %s", HookTimeout)
	case err == nil && code != 0:
		return fmt.Errorf("its exit code is %d", code)
	}
	return err
}
