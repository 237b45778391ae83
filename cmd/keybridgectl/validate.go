package main

import (
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/ctl/validate"
)

func (c *cli) validate() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "validate [FILE or FOLDER]...",
		Short: "Check configuration files, secrets, Nomad jobs and arguments",
		Example: "  keybridgectl validate keybridge.conflist vpn.conf --args 'KEYBRIDGE_SECRET=vpn;KEYBRIDGE_MTU=1380'\n" +
			"  nomad job run -output web.nomad.hcl | keybridgectl validate - keybridge.conflist",
		Args: func(cmd *cobra.Command, files []string) error {
			if len(files) == 0 && !cmd.Flags().Changed("args") {
				return errors.New("give a file, or --args")
			}
			return nil
		},
	}
	args := cmd.Flags().String("args", "", "CNI_ARGS, checked against each conflist's allow")
	cmd.RunE = func(cmd *cobra.Command, files []string) error {
		if !cmd.Flags().Changed("args") {
			args = nil
		}
		findings := validate.Run(files, args)
		failed := slices.ContainsFunc(findings, func(f validate.Finding) bool { return f.Severity == validate.Error })
		var rows output.Table
		for _, f := range findings {
			rows.Add(string(f.Severity), f.Source, f.Message)
		}
		if !failed {
			rows.Add("valid")
		}
		return c.print(map[string]any{"valid": !failed, "findings": findings}, failed, rows)
	}
	return cmd
}
