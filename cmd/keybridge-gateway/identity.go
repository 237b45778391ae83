package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/gateway"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

func (c *cli) identity() *cobra.Command {
	cmd := &cobra.Command{
		Use: "identity [FILE]", Short: "Write the gateway's identity, which its replicas share", Args: cobra.MaximumNArgs(1),
		Long: "Write the gateway's identity to a new file, or print it. It is a secret, and all tickets are void without it.\n\n" +
			"On a machine where the gateway has run, this is a copy of the identity in its stateDir. " +
			"Elsewhere it is a new identity, whose fingerprint is added to the configuration.",
		Example: "  keybridge-gateway identity --config gateway.json ~/gateway.identity",
	}
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		loaded, err := config.Load(c.config)
		hasFile := !errors.Is(err, fs.ErrNotExist) || cmd.Flags().Changed("config")
		if !hasFile {
			loaded, err = &config.Config{Fixed: config.Fixed{StateDir: config.DefaultStateDir}}, nil
		}
		if err != nil {
			return err
		}
		stored, err := gateway.StoredIdentity(loaded)
		if err != nil {
			return err
		}
		if stored != "" {
			return writeIdentity(args, stored)
		}
		text, fingerprint, err := gateway.NewIdentity(loaded)
		if err != nil {
			return err
		}
		if err := writeIdentity(args, text); err != nil {
			return err
		}
		if !hasFile || config.AddFingerprint(c.config, fingerprint) != nil {
			fmt.Fprintf(os.Stderr, "keybridge-gateway: this is a new identity: add \"fingerprint\": %q to the configuration\n", fingerprint)
			return nil
		}
		fmt.Fprintf(os.Stderr, "keybridge-gateway: this is a new identity, and its fingerprint is now in %s\n", c.config)
		return nil
	}
	return cmd
}

// writeIdentity prints the text unless args names a file. It never replaces one, since that may be the only copy.
func writeIdentity(args []string, text string) error {
	if len(args) == 0 {
		return printSecret(text, nil)
	}
	f, err := os.OpenFile(args[0], os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s exists, and is left as it is: name a new file", args[0])
	}
	if err != nil {
		return err
	}
	_, err = f.WriteString(text)
	return errors.Join(err, f.Sync(), f.Close())
}
