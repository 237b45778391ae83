package main

import (
	"context"
	"errors"
	"net"
	"runtime/debug"
	"time"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/agent"
	"github.com/keybridge-cni/keybridge/internal/kube"
	"github.com/keybridge-cni/keybridge/internal/kube/report"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
	"github.com/keybridge-cni/keybridge/internal/rootless"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/runner/oci"
	"github.com/keybridge-cni/keybridge/internal/state"
)

func (c *cli) newAgent(s *agent.Syncer, interval time.Duration) *agent.Agent {
	return &agent.Agent{
		Syncer: s, Interval: interval, Collect: c.collect, RestoreNode: c.restoreNode,
		RunPortHook: func(ctx context.Context, key state.Key) error {
			if podServer() != "" {
				return nil // The node's programs are out of reach.
			}
			return errors.Join(runner.RunPortHook(ctx, c.dir(), key), oci.RunPortHooks(ctx, c.dir(), key))
		},
	}
}

func (c *cli) agent() *cobra.Command {
	cmd := &cobra.Command{
		Use: "agent", Short: "Keep tunnels working: follow their secrets, fail them over, and serve metrics",
		Example: "  keybridgectl agent --interval 1m\n  podman unshare keybridgectl agent --listen ''",
	}
	syncer := c.syncFlags(cmd)
	interval := cmd.Flags().Duration("interval", defaultInterval, "the mean time between resyncs")
	node := cmd.Flags().String("kubernetes-node", "", "this node's name in Kubernetes, for writing Events and readiness on its pods")
	listen := cmd.Flags().String("listen", "127.0.0.1:9762", "where to serve /metrics and /healthz, or empty for nowhere")
	cmd.Args = cobra.MatchAll(cobra.NoArgs, cmd.Args, func(*cobra.Command, []string) error {
		if *interval <= 0 {
			return errors.New("--interval must be above zero")
		}
		return nil
	})
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if rootless.IsInside() {
			if err := c.useOwnState(); err != nil {
				return err
			}
		}
		debug.SetGCPercent(agentGCPercent)
		a := c.newAgent(syncer(), *interval)
		if rootless.IsInside() {
			a.Serves = func(key state.Key) bool { return !runner.IsBuiltIn(key) } // Each run is its own agent.
		}
		var listener net.Listener
		if *listen != "" {
			listener, err = net.Listen("tcp", *listen)
			if err != nil {
				return err
			}
			a.Log.Info("serving", "address", listener.Addr())
		}
		if *node != "" {
			reporter := report.New(kube.API{Cluster: kubernetes.InPod(podServer(), serviceAccountDir), NodeName: *node}, a.Dir, a.Log)
			a.Observe = reporter.Observe
			go reporter.Run(cmd.Context())
		}
		return a.Run(cmd.Context(), listener)
	}
	return cmd
}
