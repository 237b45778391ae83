package main

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/gateway"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

func call[Reply any](c *cli, command, argument string) (reply Reply, _ error) {
	loaded, err := config.Load(c.config)
	if err != nil {
		return reply, err
	}
	return gateway.RunCommand[Reply](loaded, command, argument)
}

// printSecret prints text. If the output is a file, it first makes that unreadable for others.
func printSecret(text string, err error) error {
	if err != nil {
		return err
	}
	info, err := os.Stdout.Stat()
	if err == nil && info.Mode().IsRegular() {
		_ = os.Stdout.Chmod(0o600) // Another user's file keeps its mode.
	}
	_, err = io.WriteString(os.Stdout, text)
	return err
}

func (c *cli) validate() *cobra.Command {
	return &cobra.Command{
		Use: "validate", Short: "Check the configuration, and its identity if this machine has that", Args: cobra.NoArgs,
		Example: "  keybridge-gateway validate --config gateway.json\n  keybridge-gateway validate --config values.yaml",
		RunE: func(*cobra.Command, []string) error {
			loaded, err := config.Load(c.config)
			if err != nil {
				return err
			}
			for _, warning := range loaded.Warnings(time.Now()) {
				fmt.Println("warning:", warning)
			}
			if loaded.IdentityFile != "" {
				err = gateway.CheckIdentity(loaded)
			}
			// Away from the gateway there is no identity to check.
			if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
				return err
			}
			fmt.Println("valid")
			return nil
		},
	}
}

func (c *cli) backup() *cobra.Command {
	return &cobra.Command{
		Use: "backup", Short: "Print a copy of the database, also while the gateway runs", Args: cobra.NoArgs,
		Long: "Print a copy of the database, also while the gateway runs. It has the gateway's private keys.\n" +
			"Restoring it brings back the stored tickets that have been revoked since.",
		Example: "  keybridge-gateway backup >gateway.db",
		RunE: func(*cobra.Command, []string) error {
			if _, piped := unix.IoctlGetTermios(unix.Stdout, unix.TCGETS); piped == nil {
				return errors.New("a backup is not for a terminal: send it to a file, as with >gateway.db")
			}
			data, err := call[[]byte](c, "Backup", "")
			return printSecret(string(data), err)
		},
	}
}

func (c *cli) list() *cobra.Command {
	return &cobra.Command{
		Use: "list", Short: "Show the tickets and the leases", Args: cobra.NoArgs, Example: "  keybridge-gateway list --json",
		RunE: func(*cobra.Command, []string) error {
			listing, err := call[gateway.Listing](c, "List", "")
			if err != nil {
				return err
			}
			if c.json {
				return output.JSON(listing)
			}
			tickets := output.Table{{"TICKET", "PROFILE", "ISSUED", "LEASES", "NAME", "EXPIRES"}}
			for _, t := range listing.Tickets {
				owner := config.Owner{Profile: t.Profile, Cluster: t.Cluster}
				tickets.Add(t.ID, owner.String(), timeOf(t.Issued), fmt.Sprint(t.Leases), t.Name, timeOf(t.Expires))
			}
			leases := output.Table{{"ADDRESSES", "PROFILE", "TICKET", "NODE", "SILENT", "NAMESPACE", "WORKLOAD", "NODE NAME"}}
			for _, l := range listing.Leases {
				silent := time.Duration(l.SilentSeconds) * time.Second
				w := l.Workload
				leases.Add(output.Commas(l.Addresses), l.Profile, l.Ticket, l.From.String(), silent.String(), w.Namespace, w.Name, w.Node)
			}
			defer explainListing(listing)
			return output.Tables(tickets, leases)
		},
	}
}

// explainListing says why a listing may not show the leases that are in use.
func explainListing(listing gateway.Listing) {
	if !listing.IsRunning {
		fmt.Fprintln(os.Stderr, "\nThe gateway is not running here. These are the leases that it had when it stopped.")
	}
	if len(listing.Standby) > 0 {
		fmt.Fprintf(os.Stderr, "\nThis replica stands by for %s. Run list on the active replica to see the leases that are in use.\n",
			strings.Join(listing.Standby, ", "))
	}
}

func timeOf(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Format(time.RFC3339)
}

func (c *cli) revoke() *cobra.Command {
	return &cobra.Command{
		Use: "revoke FILE or ID", Short: "Delete a ticket, and stop its tunnels", Args: cobra.ExactArgs(1),
		Long:    "Delete a ticket, and stop its tunnels. Name its file, - for the standard input, or its id as list shows it.",
		Example: "  keybridge-gateway revoke vpn.conf",
		RunE: func(_ *cobra.Command, args []string) error {
			id, err := ticketID(args[0])
			if err != nil {
				return err
			}
			leases, err := call[int](c, "Revoke", id)
			if err == nil {
				fmt.Printf("revoked the ticket %s, and ended %d leases\n", id, leases)
			}
			return err
		},
	}
}

// ticketID takes an id, a file or -. Its error does not quote the name of a missing file, since that name may be a token.
func ticketID(name string) (string, error) {
	f, err := os.Stdin, error(nil)
	id, notHex := hex.DecodeString(name)
	if notHex == nil && len(id) == 8 {
		return hex.EncodeToString(id), nil
	}
	if name != "-" {
		f, err = os.Open(name)
	}
	if err != nil {
		return "", fmt.Errorf("give a ticket's file, or its id as list shows it: %w", errors.Unwrap(err))
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, wgconf.MaxTicketSize+1))
	if err != nil {
		return "", err
	}
	ticket, err := wgconf.ParseTicket(data)
	if err != nil {
		return "", err
	}
	return enrol.TicketID(ticket.Token), nil
}

func (c *cli) down() *cobra.Command {
	return &cobra.Command{
		Use: "down", Short: "Undo all that a stopped gateway has changed on its machine", Args: cobra.NoArgs,
		Example: "  systemctl stop keybridge-gateway && keybridge-gateway down",
		RunE:    func(*cobra.Command, []string) error { _, err := call[string](c, "Down", ""); return err },
	}
}
