package main

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/gateway"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

func call[Reply string | int | gateway.Listing](c *cli, command, argument string) (reply Reply, _ error) {
	config, err := gateway.LoadConfig(c.config)
	if err != nil {
		return reply, err
	}
	return gateway.Call[Reply](config, command, argument)
}

func (c *cli) ticket() *cobra.Command {
	return &cobra.Command{
		Use: "ticket PROFILE", Short: "Print a new ticket", Args: cobra.ExactArgs(1),
		Long:    "Print a new ticket. It is a secret, and cannot be printed again: store it wherever a WireGuard file can be.",
		Example: "  (umask 077; keybridge-gateway ticket billing >vpn.conf)",
		RunE: func(_ *cobra.Command, args []string) error {
			text, err := call[string](c, "Ticket", args[0])
			if err == nil {
				_, err = io.WriteString(os.Stdout, text)
			}
			return err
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
			} else if c.json {
				return output.JSON(listing)
			}
			tickets, leases := output.Table{{"TICKET", "PROFILE", "ISSUED", "LEASES"}}, output.Table{{"ADDRESSES", "PROFILE", "TICKET", "NODE", "SILENT"}}
			for _, t := range listing.Tickets {
				tickets.Add(t.ID, t.Profile, t.Issued.Format(time.RFC3339), fmt.Sprint(t.Leases))
			}
			for _, l := range listing.Leases {
				leases.Add(output.Commas(l.Addresses), l.Profile, l.Ticket, l.From.String(), (time.Duration(l.SilentSeconds) * time.Second).String())
			}
			return output.Tables(tickets, leases)
		},
	}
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

// ticketID does not repeat a name that leads nowhere, since that may be a token.
func ticketID(name string) (string, error) {
	f, err := os.Stdin, error(nil)
	if id, notHex := hex.DecodeString(name); notHex == nil && len(id) == 8 {
		return hex.EncodeToString(id), nil
	} else if name != "-" {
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
		Use: "down", Short: "Remove the link and the table that a stopped gateway has left", Args: cobra.NoArgs,
		Example: "  systemctl stop keybridge-gateway && keybridge-gateway down",
		RunE:    func(*cobra.Command, []string) error { _, err := call[string](c, "Down", ""); return err },
	}
}
