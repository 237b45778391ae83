package main

import (
	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
)

func (c *cli) guard() *cobra.Command {
	return &cobra.Command{
		Use:   "guard",
		Short: "Inside a workload, fail unless its tunnel is there",
		Long: "Inside a workload, fail unless its tunnel is there.\n\n" +
			"A plugin that is never called cannot fail closed, so run this before the workload's own tasks. It needs no privilege.",
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			name, err := reconcile.Guard()
			if err != nil {
				return err
			}
			return c.print(map[string]string{"tunnel": name}, false, table{{"traffic is routed into the tunnel " + name}})
		},
	}
}
