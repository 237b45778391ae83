package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/gateway"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

func (c *cli) ticket() *cobra.Command {
	var declared config.Ticket
	cmd := &cobra.Command{
		Use: "ticket [--declare NAME] {PROFILE | --cluster CLUSTER}", Short: "Print a new ticket",
		Long: "Print a new ticket. It is a secret, and cannot be printed again: store it wherever a WireGuard file can be.\n\n" +
			"With --declare, its hash goes into the configuration, where every replica finds it. " +
			"That needs neither a gateway nor its identity.",
		Example: "  keybridge-gateway ticket --declare billing-2027 --expires 2028-01-01 billing >vpn.conf\n" +
			"  keybridge-gateway ticket --declare prod-2027 --cluster prod >node.conf\n" +
			"  keybridge-gateway ticket billing >vpn.conf",
	}
	flags := cmd.Flags()
	flags.StringVar(&declared.Name, "declare", "", "add the ticket to the configuration, under this `name`")
	expires := flags.String("expires", "", "the `day` or time at which a declared ticket ends")
	identity := flags.String("identity", "", "a copy of the identity's `file`, for a configuration without a fingerprint")
	cluster := flags.String("cluster", "", "print the ticket of this `cluster`'s nodes, for their nodeTicket")
	declareStored := flags.Bool("declare-stored", false, "move the stored tickets into the configuration, and print no new one")
	cmd.Args = func(_ *cobra.Command, args []string) (err error) {
		declares := flags.Changed("declare")
		switch {
		case *declareStored && (declares || len(args) > 0):
			return errors.New("--declare-stored takes neither a name nor a profile")
		case !declares && (*expires != "" || *identity != "" || *cluster != ""):
			return errors.New("--expires, --identity and --cluster need --declare")
		case *cluster != "" && len(args) > 0:
			return errors.New("a cluster's ticket serves every profile that admits its workloads: give no profile")
		case !*declareStored && *cluster == "" && len(args) != 1:
			return errors.New("give one profile")
		}
		declared.Expires, err = parseExpiry(*expires)
		return err
	}
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		loaded, err := config.Load(c.config)
		switch {
		case err != nil:
			return err
		case *declareStored:
			return c.declareStored(loaded)
		case flags.Changed("declare"):
			owner := config.Owner{Profile: append(args, "")[0], Cluster: *cluster}
			return printSecret(gateway.Declare(c.config, loaded, *identity, owner, declared))
		}
		return printSecret(gateway.RunCommand[string](loaded, "Ticket", args[0]))
	}
	return cmd
}

// parseExpiry returns the zero time for an empty text.
func parseExpiry(text string) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	at, err := config.ParseExpiry(text)
	if err != nil {
		return at, fmt.Errorf("--expires %w", err)
	}
	if at.Before(time.Now()) {
		return at, errors.New("--expires is in the past")
	}
	return at, nil
}

func (c *cli) declareStored(loaded *config.Config) error {
	count, err := gateway.DeclareStored(c.config, loaded)
	if err == nil {
		fmt.Printf("declared %d tickets in %s\n", count, c.config)
	}
	return err
}
