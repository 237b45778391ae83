// Keybridge-gateway is a WireGuard server for keybridge's workloads. It hands out tickets in the place of keys.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/containernetworking/plugins/pkg/utils/buildversion"
	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/datapath/daemon"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/gateway"
)

// cli holds what all verbs share.
type cli struct {
	config string
	json   bool
	// started is set once the command line has been accepted.
	started bool
}

func main() {
	worker.RunIfAsked()
	c := new(cli)
	root := &cobra.Command{
		Use: "keybridge-gateway", Short: "A WireGuard server that hands out tickets", Version: buildversion.BuildVersion,
		Long: "A WireGuard server that hands out tickets. " +
			"Any number of workloads share one, and each gets a key and an address of its own.\n\n" +
			"The exit code is 0 for success, 1 for a failure and 2 for misuse.",
		Example:       "  keybridge-gateway serve\n  keybridge-gateway ticket billing >vpn.conf",
		SilenceErrors: true, SilenceUsage: true,
		PersistentPreRunE: func(*cobra.Command, []string) error {
			c.started = true
			return daemon.ForbidDumps()
		},
	}
	root.PersistentFlags().StringVar(&c.config, "config", "/etc/keybridge/gateway.json",
		"the gateway's configuration, or the values of its chart in YAML")
	root.PersistentFlags().BoolVar(&c.json, "json", false, "print JSON, in list, explain and the log")
	root.AddCommand(c.serve(), c.ticket(), c.list(), c.revoke(), c.identity(), c.validate(), c.explain(), c.backup(), c.down())

	cmd, err := root.ExecuteC()
	switch {
	case err == nil:
	case !c.started:
		fmt.Fprintf(os.Stderr, "keybridge-gateway: %s\nSee '%s --help'.\n", fault.OneLine(err.Error()), cmd.CommandPath())
		os.Exit(2)
	default:
		fmt.Fprintln(os.Stderr, "keybridge-gateway:", fault.Message(err))
		os.Exit(1)
	}
}

func (c *cli) serve() *cobra.Command {
	var downAtExit bool
	cmd := &cobra.Command{
		Use: "serve", Short: "Run the gateway", Args: cobra.NoArgs,
		Long: "Run the gateway. It follows changes of its configuration. " +
			"With kernel WireGuard, tunnels go on working after it has stopped.",
		Example: "  keybridge-gateway serve --config gateway.json",
		RunE: func(*cobra.Command, []string) error {
			ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
			defer stop()
			reload := make(chan os.Signal, 1)
			signal.Notify(reload, syscall.SIGHUP)
			var handler slog.Handler = slog.NewTextHandler(os.Stderr, nil)
			if c.json {
				handler = slog.NewJSONHandler(os.Stderr, nil)
			}
			server := gateway.Server{Path: c.config, Reload: reload, DownAtExit: downAtExit, Log: slog.New(handler)}
			return server.Run(ctx)
		},
	}
	cmd.Flags().BoolVar(&downAtExit, "down-at-exit", false, "after SIGTERM, undo all changes to the machine, as down does")
	return cmd
}
