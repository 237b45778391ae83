package main

import (
	"cmp"
	"os"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/ctl/doctor"
	"github.com/keybridge-cni/keybridge/internal/ctl/output"
)

func (c *cli) doctor() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor [CONFLIST or FOLDER]...",
		Short: "Check this node, and give the cure for each finding",
		Long: "Check this node, and give the cure for each finding.\n\n" +
			"By default the networks are those in $NETCONFPATH, /etc/cni/net.d and /opt/cni/config.",
		Example: "  keybridgectl doctor\n  keybridgectl doctor keybridge.conflist --cni-path /usr/lib/cni",
	}
	cniPath := cmd.Flags().String("cni-path", cmp.Or(os.Getenv("CNI_PATH"), "/opt/cni/bin"), "the runtime's folders of plugins")
	cmd.RunE = func(cmd *cobra.Command, paths []string) error {
		return c.printChecks(doctor.Run(cmd.Context(), paths, *cniPath, c.dir()))
	}
	return cmd
}

// printChecks ends the verb as a finding if one has failed.
func (c *cli) printChecks(results []doctor.Result) error {
	rows := output.Table{{"RESULT", "SUBJECT", "CHECK", "DETAIL"}}
	failed := false
	for _, r := range results {
		verdict := "ok"
		if !r.OK {
			verdict = "FAIL"
			failed = true
		}
		rows.Add(verdict, r.Subject, r.Check, r.Detail)
	}
	return c.print(results, failed, rows)
}
