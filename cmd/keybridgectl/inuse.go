package main

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/hub"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/runner/oci"
)

// inUse is for the packages' scripts.
func (c *cli) inUse() *cobra.Command {
	return &cobra.Command{
		Use: "check-unused", Short: "Fail while a workload needs keybridge in order to stop", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			hub.Collect(cmd.Context(), c.hubSyncer().Node(), nil, "")
			reports, _ := reconcile.Inspect(c.dir(), resolve.Missing) // An unreadable folder is no reason to keep the package.
			var names []string
			for _, r := range reports {
				if !r.Has(reconcile.FlagGone) && !r.Has(reconcile.FlagDamaged) && !r.IsHub() {
					names = append(names, cmp.Or(workloadOf(r), r.ContainerID))
				}
			}
			for _, container := range oci.AllRunning() {
				if filepath.Base(container.Runtime) == oci.ProgramName {
					names = append(names, container.Name)
				}
			}
			if len(names) == 0 {
				return nil
			}
			slices.Sort(names)
			return fmt.Errorf("these workloads run, and could not be stopped without keybridge: %s. Stop them first",
				strings.Join(slices.Compact(names), ", "))
		},
	}
}
