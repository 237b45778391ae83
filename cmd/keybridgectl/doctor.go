package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/ctl/doctor"
	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/rootless"
)

func (c *cli) doctor() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor [CONFLIST or FOLDER]...",
		Short: "Check this node, and give the cure for each finding",
		Long: "Check this node, and give the cure for each finding.\n\n" +
			"By default the networks are those in $NETCONFPATH, /etc/cni/net.d and /opt/cni/config.",
		Example: "  keybridgectl doctor\n  keybridgectl doctor keybridge.conflist --cni-path /usr/lib/cni",
	}
	cniPath := cmd.Flags().String("cni-path", strings.Join(conflist.PluginFolders(), ":"), "the runtime's folders of plugins")
	cmd.RunE = func(cmd *cobra.Command, paths []string) error {
		if c.hidesRootsTunnels() {
			return errRootsTunnels
		}
		if rootless.IsOutside() && podServer() == "" {
			return errors.New("doctor checks the machine for root's tunnels: put sudo before the command")
		}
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
