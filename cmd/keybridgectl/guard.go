package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/ctl/guard"
	"github.com/keybridge-cni/keybridge/internal/ctl/output"
)

func (c *cli) guard() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "guard",
		Short: "Inside a workload, fail unless its tunnel is there",
		Long: "Inside a workload, fail unless its tunnel is there.\n\n" +
			"A plugin that is never called cannot fail closed, so run this before the workload's own tasks. It needs no privilege.",
		Example: "  keybridgectl guard --wait 30s",
	}
	wait := cmd.Flags().Duration("wait", 0, "succeed only once the tunnel has answered, and give up after this long")
	cmd.Args = cobra.MatchAll(cobra.NoArgs, func(*cobra.Command, []string) error {
		if *wait < 0 {
			return errors.New("--wait cannot be negative")
		}
		return nil
	})
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		name, err := guard.Find()
		if err == nil && *wait > 0 {
			ctx, cancel := context.WithTimeout(cmd.Context(), *wait)
			defer cancel()
			name, err = guard.Await(ctx)
		}
		if err != nil {
			return err
		}
		return c.print(map[string]string{"tunnel": name}, false, output.Table{{"traffic is routed into the tunnel " + name}})
	}
	return cmd
}
