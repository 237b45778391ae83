package main

import (
	"cmp"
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
		Use: "ticket [--declare NAME] PROFILE", Short: "Print a new ticket",
		Long: "Print a new ticket. It is a secret, and cannot be printed again: store it wherever a WireGuard file can be.\n\n" +
			"With --declare, its hash goes into the configuration, where every replica finds it. That needs no running gateway.",
		Example: "  keybridge-gateway ticket --declare billing-2027 --expires 2028-01-01 billing >vpn.conf\n" +
			"  keybridge-gateway ticket billing >vpn.conf",
	}
	flags := cmd.Flags()
	flags.StringVar(&declared.Name, "declare", "", "add the ticket to the configuration, under this `name`")
	expires := flags.String("expires", "", "the `day` or time at which a declared ticket ends")
	identity := flags.String("identity", "", "a copy of the identity's `file`, in the place of identityFile")
	declareStored := flags.Bool("declare-stored", false, "print none, and move the stored tickets into the configuration")
	cmd.Args = func(_ *cobra.Command, args []string) (err error) {
		declares := flags.Changed("declare")
		switch {
		case *declareStored && (declares || len(args) > 0):
			return errors.New("--declare-stored takes neither a name nor a profile")
		case !*declareStored && len(args) != 1:
			return errors.New("give one profile")
		case !declares && (*expires != "" || *identity != ""):
			return errors.New("--expires and --identity need --declare")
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
			loaded.IdentityFile = cmp.Or(*identity, loaded.IdentityFile)
			return printSecret(gateway.Declare(c.config, loaded, args[0], declared))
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
