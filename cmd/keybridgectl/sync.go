package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/agent"
	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/kube"
	"github.com/keybridge-cni/keybridge/internal/kube/report"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
	"github.com/keybridge-cni/keybridge/internal/runner"
)

// A sync keeps little and ends soon, so it collects its garbage rarely. The agent runs for months, and is mostly idle.
const syncGCPercent, agentGCPercent = 400, 50

// syncFlags gives cmd the flags that sync and agent share, and returns what they make.
func (c *cli) syncFlags(cmd *cobra.Command) func() *agent.Syncer {
	concurrency := cmd.Flags().Int("concurrency", 8, "how many attachments to work on at once")
	noRevive := cmd.Flags().Bool("no-revive", podServer() != "" && os.Getenv("KEYBRIDGE_REVIVE") != "true",
		"report a dead worker or forwarder, and start no new one (the default inside a pod, whose end would kill it, unless KEYBRIDGE_REVIVE is true)")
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

func (c *cli) logger() *slog.Logger {
	if c.json {
		return slog.New(slog.NewJSONHandler(os.Stderr, nil))
	}
	return slog.New(slog.NewTextHandler(os.Stderr, nil))
}

func (c *cli) sync() *cobra.Command {
	cmd := &cobra.Command{
		Use: "sync [WORKLOAD]...", Short: "Bring live attachments in line with their secrets",
		Long: "Bring live attachments in line with their secrets, and take each unanswered tunnel to its next server.\n\n" +
			aboutWorkloads + " Without one, all are synced.",
		Example: "  keybridgectl sync\n  keybridgectl sync --next web",
	}
	syncer := c.syncFlags(cmd)
	force := cmd.Flags().Bool("force", false, "apply a secret that protects less than before, even if it looks cut off")
	next := cmd.Flags().Bool("next", false, "move the workload's tunnel to its next server, even if this one answers")
	cmd.Args = cobra.MatchAll(cmd.Args, func(_ *cobra.Command, names []string) error {
		if *next && len(names) == 0 {
			return errors.New("--next needs a workload")
		}
		return nil
	})
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		debug.SetGCPercent(syncGCPercent)
		restored := c.restoreNode(cmd.Context())
		var collected []agent.Outcome
		if len(names) == 0 {
			collected = c.collect(cmd.Context())
		}
		keys, err := c.dir().Find(names...)
		if err != nil {
			return err
		}
		s := syncer()
		defer s.Close(cmd.Context())
		s.Force = *force
		run := s.Sync
		if *next {
			run = s.Next
		}
		outcomes := append(agent.Merge(run(cmd.Context(), keys), restored), collected...)
		rows, failed := output.Table{{"ATTACHMENT", "CHANGED", "NOTE"}}, cmd.Context().Err() != nil
		for _, o := range outcomes {
			rows.Add(o.String(), cmp.Or(strings.Join(o.Changed, ", "), "nothing"), o.Problem+o.Skipped)
			failed = failed || o.Problem != ""
		}
		return c.print(outcomes, failed, rows)
	}
	return cmd
}

// collect removes what a killed run, up or down has left. Inside a pod that is out of reach.
func (c *cli) collect(ctx context.Context) (outcomes []agent.Outcome) {
	if podServer() != "" {
		return nil
	}
	removed, err := runner.Collect(ctx, c.dir())
	for _, name := range removed {
		outcomes = append(outcomes, agent.Outcome{Key: runner.Key(name), Changed: []string{"removed it, since its keybridgectl was killed"}})
	}
	if err != nil {
		outcomes = append(outcomes, agent.Outcome{Key: runner.Key("*"), Changed: []string{}, Problem: fault.Message(err)})
	}
	return outcomes
}

// restoreNode puts back the node's rules for the namespaces of run and up.
func (c *cli) restoreNode(ctx context.Context) (outcomes []agent.Outcome) {
	if podServer() != "" {
		return nil
	}
	for _, lack := range runner.Restore(ctx, c.dir()) {
		outcome := agent.Outcome{Key: lack.Key, Changed: []string{}, Problem: fault.Message(lack.Err)}
		for _, part := range lack.Parts {
			outcome.Changed = append(outcome.Changed, string(part))
		}
		outcomes = append(outcomes, outcome)
	}
	return outcomes
}

func (c *cli) agent() *cobra.Command {
	cmd := &cobra.Command{
		Use: "agent", Short: "Run sync when a secret changes and on an interval, keep tunnels on servers that answer, and serve metrics",
		Example: "  keybridgectl agent --interval 1m",
	}
	syncer := c.syncFlags(cmd)
	interval := cmd.Flags().Duration("interval", 5*time.Minute, "the mean time between passes")
	node := cmd.Flags().String("kubernetes-node", "", "inside the DaemonSet, the node's name: write Events and readiness gates on its pods")
	listen := cmd.Flags().String("listen", "127.0.0.1:9762", "where to serve /metrics and /healthz")
	cmd.Args = cobra.MatchAll(cobra.NoArgs, cmd.Args, func(*cobra.Command, []string) error {
		if *interval <= 0 {
			return errors.New("--interval must be above zero")
		}
		return nil
	})
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		listener, err := net.Listen("tcp", *listen)
		if err != nil {
			return err
		}
		debug.SetGCPercent(agentGCPercent)
		a := &agent.Agent{Syncer: syncer(), Interval: *interval, Collect: c.collect, RestoreNode: c.restoreNode}
		if *node != "" {
			reporter := report.New(kube.API{Cluster: kubernetes.InPod(podServer(), serviceAccountDir), NodeName: *node}, a.Dir, a.Log)
			a.Observe = reporter.Observe
			go reporter.Run(cmd.Context())
		}
		a.Log.Info("serving", "address", listener.Addr())
		return a.Run(cmd.Context(), listener)
	}
	return cmd
}
