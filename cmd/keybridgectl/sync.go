package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/agent"
	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A sync keeps little and ends soon, so it collects its garbage rarely. The agent runs for months, and is mostly idle.
const syncGCPercent, agentGCPercent = 400, 50

const defaultConcurrency, defaultInterval = 8, 5 * time.Minute

// syncFlags gives cmd the flags that sync and agent share, and returns what they make.
func (c *cli) syncFlags(cmd *cobra.Command) func() *agent.Syncer {
	concurrency := cmd.Flags().Int("concurrency", defaultConcurrency, "how many workloads to work on at once")
	noRevive := cmd.Flags().Bool("no-revive", !mayRevive(),
		"only report a dead worker or forwarder (the default inside a pod, whose end would kill it, "+
			"unless KEYBRIDGE_REVIVE is true)")
	cmd.Args = func(*cobra.Command, []string) error {
		if *concurrency < 1 {
			return errors.New("--concurrency must be 1 or more")
		}
		return nil
	}
	return func() *agent.Syncer {
		return &agent.Syncer{Dir: c.dir(), Log: c.logger(), Concurrency: *concurrency, NoRevive: *noRevive}
	}
}

// mayRevive is false in a pod that the chart has not made privileged.
func mayRevive() bool { return podServer() == "" || os.Getenv("KEYBRIDGE_REVIVE") == "true" }

func (c *cli) logger() *slog.Logger {
	if c.json {
		return slog.New(slog.NewJSONHandler(os.Stderr, nil))
	}
	return slog.New(slog.NewTextHandler(os.Stderr, nil))
}

func (c *cli) sync() *cobra.Command {
	cmd := &cobra.Command{
		Use: "sync [WORKLOAD]...", Short: "Repair running tunnels and apply their changed secrets",
		Long: "Repair running tunnels and apply their changed secrets, and take each unanswered tunnel to its next server.\n\n" +
			aboutWorkloads + " Without one, all are synced.",
		Example: "  keybridgectl sync\n  keybridgectl sync --next web",
	}
	syncer := c.syncFlags(cmd)
	force := cmd.Flags().Bool("force", false, "apply a secret's file even if it looks cut off or is still open for writing")
	allowNarrower := cmd.Flags().Bool("allow-narrower", false,
		"let workloads reach destinations outside the tunnel once their secrets no longer list them")
	next := cmd.Flags().Bool("next", false, "take the workload's tunnel to the next server that answers, even if this one does")
	cmd.Args = cobra.MatchAll(cmd.Args, func(_ *cobra.Command, names []string) error {
		if *next && len(names) == 0 {
			return errors.New("--next needs a workload")
		}
		return nil
	})
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		debug.SetGCPercent(syncGCPercent)
		c.preferOwnState()
		restored := c.restoreNode(cmd.Context())
		var collected []agent.Outcome
		if len(names) == 0 {
			collected = c.collect(cmd.Context())
		}
		keys, err := c.find(names...)
		if err != nil {
			return err
		}
		s := syncer()
		s.Force = *force
		s.AllowNarrower = *allowNarrower
		synced, err := c.syncKeys(cmd.Context(), s, keys, *next)
		if err != nil {
			return err
		}
		outcomes := append(agent.Merge(synced, restored), collected...)
		rows := output.Table{{"ATTACHMENT", "CHANGED", "NOTE"}}
		failed := cmd.Context().Err() != nil
		for _, o := range outcomes {
			rows.Add(c.dir().Label(o.Key), cmp.Or(strings.Join(o.Changed, ", "), "nothing"), o.Problem+o.Skipped)
			failed = failed || o.Problem != ""
		}
		return c.print(outcomes, failed, rows)
	}
	return cmd
}

func (c *cli) syncKeys(ctx context.Context, s *agent.Syncer, keys []state.Key, next bool) ([]agent.Outcome, error) {
	if c.mustEnter() {
		return gather[agent.Outcome](c, keys, "sync",
			fmt.Sprint("--force=", s.Force), fmt.Sprint("--allow-narrower=", s.AllowNarrower), fmt.Sprint("--next=", next))
	}
	defer s.Close(ctx)
	if next {
		return s.Next(ctx, keys), nil
	}
	return s.Sync(ctx, keys), nil
}

// collect removes what a killed run, up or down has left. Inside a pod that is out of reach.
func (c *cli) collect(ctx context.Context) (outcomes []agent.Outcome) {
	if podServer() != "" {
		return nil
	}
	removed, err := runner.Collect(ctx, c.dir())
	for _, name := range removed {
		outcomes = append(outcomes, agent.Outcome{
			Key: runner.Key(name), Changed: []string{"removed it, since its keybridgectl was killed"},
		})
	}
	if err != nil {
		outcomes = append(outcomes, agent.Outcome{Key: runner.Key("*"), Changed: []string{}, Problem: fault.Message(err)})
	}
	return outcomes
}

// restoreNode puts back what the hubs, and the namespaces of run and up, need on the node.
func (c *cli) restoreNode(ctx context.Context) (outcomes []agent.Outcome) {
	if podServer() != "" {
		return c.keepHubsFromPod(ctx)
	}
	outcomes = c.hubSyncer().KeepHubs(ctx)
	for _, lack := range runner.Restore(ctx, c.dir()) {
		outcome := agent.Outcome{Key: lack.Key, Changed: []string{}, Problem: fault.Message(lack.Err)}
		for _, part := range lack.Parts {
			outcome.Changed = append(outcome.Changed, string(part))
		}
		outcomes = append(outcomes, outcome)
	}
	return outcomes
}
