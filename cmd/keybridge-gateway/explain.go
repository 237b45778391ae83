package main

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

func (c *cli) explain() *cobra.Command {
	return &cobra.Command{
		Use: "explain CLUSTER/NAMESPACE/WORKLOAD [DESTINATION]", Args: cobra.RangeArgs(1, 2),
		Short: "Say which profiles admit a workload, and whether it may reach a destination",
		Long: "Say which profiles admit a workload, and whether it may reach a destination. This reads only the configuration.\n\n" +
			"It fails if no profile admits the workload, or if none of those allows the destination.",
		Example: "  keybridge-gateway explain --config gateway.json prod/billing/api api.partner.example:443",
		RunE: func(_ *cobra.Command, args []string) error {
			loaded, err := config.Load(c.config)
			if err != nil {
				return err
			}
			workload, destination := args[0], append(args, "")[1]
			explanations, err := loaded.Explain(workload, destination)
			if err != nil {
				return err
			}
			if err := c.printExplanations(explanations); err != nil {
				return err
			}
			isAllowed := slices.ContainsFunc(explanations, func(e config.Explanation) bool { return e.Verdict == config.Allowed })
			switch {
			case len(explanations) == 0:
				return fmt.Errorf("no profile admits %s: add %[1]q to the admit of one", workload)
			case destination != "" && !isAllowed:
				return fmt.Errorf("no profile of %s allows %s: add it to the destinations of one", workload, destination)
			}
			return nil
		},
	}
}

func (c *cli) printExplanations(explanations []config.Explanation) error {
	if c.json {
		return output.JSON(explanations)
	}
	if len(explanations) == 0 {
		return nil
	}
	table := output.Table{{"PROFILE", "ADMITTED BY", "SOURCE", "VERDICT", "WHY"}}
	for _, e := range explanations {
		source := cmp.Or(output.Commas(e.SeenAs), "the gateway's own")
		if e.Via != "" {
			source = "via " + e.Via
		}
		table.Add(e.Profile, e.Pattern, source, string(e.Verdict), e.Why)
	}
	return output.Tables(table)
}
