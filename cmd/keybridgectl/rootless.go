package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/agent"
	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/rootless"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file is for an ordinary user, whose tunnels each live in a user namespace that a verb has to enter.

// useOwnState takes the user's state folder, unless another has been named.
func (c *cli) useOwnState() (err error) {
	if c.stateDir == config.DefaultStateDir {
		c.stateDir, err = rootless.StateDir()
	}
	return err
}

// preferOwnState takes the user's state folder if it exists. Until then, a verb is about root's, and says that it needs root.
func (c *cli) preferOwnState() {
	if !rootless.Applies() || c.stateDir != config.DefaultStateDir {
		return
	}
	own, _ := rootless.StateDir()
	if _, err := os.Stat(own); err == nil {
		c.stateDir = own
	}
}

var errRootsTunnels = errors.New("root has tunnels on this machine, which only root can see: put sudo before the command")

// hidesRootsTunnels must be asked before [cli.preferOwnState].
func (c *cli) hidesRootsTunnels() bool {
	return rootless.IsOutside() && c.stateDir == config.DefaultStateDir && state.RootHasTunnels()
}

// mustEnter reports whether the attachments are this user's, and so out of this process's reach.
func (c *cli) mustEnter() bool {
	return rootless.IsOutside() && unix.Access(string(c.dir()), unix.W_OK) == nil
}

func (c *cli) wayTo(key state.Key) (rootless.Way, error) {
	r, _ := c.dir().Load(key) // The verb reports one that is damaged.
	if r == nil {
		return rootless.IntoNew()
	}
	return rootless.IntoOwnerOf(r.NetNS.Path)
}

// enterOwnerOf repeats the command where it has the rights over an attachment. It returns if it has them here.
func (c *cli) enterOwnerOf(key state.Key) error {
	if !c.mustEnter() {
		return nil
	}
	way, err := c.wayTo(key)
	if err != nil {
		return err
	}
	return way.Repeat()
}

// gather runs a verb for each attachment where it has the rights over that, and joins the lists that it prints.
func gather[T any](c *cli, keys []state.Key, verb ...string) ([]T, error) {
	all := []T{}
	for _, key := range keys {
		way, err := c.wayTo(key)
		if err != nil {
			return nil, err
		}
		output, runErr := way.Output(slices.Concat(verb, []string{"--json", "--state-dir", string(c.dir()), key.String()})...)
		var some []T
		// A finding is an exit code of 1 too.
		if err := json.Unmarshal(output, &some); err != nil {
			return nil, fmt.Errorf("cannot reach %s: %w", key, errors.Join(runErr, errors.New(string(output))))
		}
		all = append(all, some...)
	}
	return all, nil
}

// runWithoutRoot runs the program, and acts as the agent of its tunnel.
func (c *cli) runWithoutRoot(o runner.Options, program runner.Program) (int, error) {
	if err := c.useOwnState(); err != nil {
		return runner.ExitFailed, err
	}
	if rootless.IsOutside() {
		way, err := rootless.IntoNew()
		if err == nil {
			err = way.Repeat()
		}
		return runner.ExitFailed, err
	}
	// ADD must not warn that no agent runs.
	announcement, err := c.dir().AnnounceAgent()
	if err != nil {
		return runner.ExitFailed, err
	}
	defer announcement.Close()
	program.Agent = c.runOwnAgent
	return runner.Run(c.dir(), o, program)
}

// runOwnAgent says only what is wrong, since it shares the terminal with the program.
func (c *cli) runOwnAgent(ctx context.Context, own state.Key) {
	// This keeps keys out of a core dump. The program has its own setting from its exec on.
	if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
		warn("there is no failover: " + fault.Message(err))
		return
	}
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	a := c.newAgent(&agent.Syncer{Dir: c.dir(), Log: log, Concurrency: defaultConcurrency}, defaultInterval)
	a.Serves = func(key state.Key) bool { return key == own }
	if err := a.Run(ctx, nil); err != nil {
		warn("there is no failover: " + fault.Message(err))
	}
}
