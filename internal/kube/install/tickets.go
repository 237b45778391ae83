package install

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// This file copies the cluster's tickets from a Secret's volume to the node, where the plugin reads them.

// ticketRetry spaces out the checks of a ticket that its gateway refuses.
const ticketRetry = 5 * time.Second

func (n Node) ticketFolder() string { return filepath.Join(n.ConfigDir, "node-tickets") }

// followTickets has no say in the installer's readiness, since a slip in that Secret must not stop other pods.
func (i *Installer) followTickets(ctx context.Context) {
	var last fault.Last
	for {
		pause := interval
		err := i.copyTickets(ctx)
		if err != nil {
			pause = ticketRetry
		}
		if last.IsNew(err) {
			i.Log.Warn("the node keeps the tickets that it has: " + fault.Message(err))
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// copyTickets replaces the node's tickets only once the gateways have accepted each new one.
func (i *Installer) copyTickets(ctx context.Context) error {
	wanted, err := readTickets(i.NodeTickets)
	if len(wanted) == 0 {
		return errors.Join(errors.New("the Secret of nodeTicket.secretName is missing or empty: create it in keybridge's namespace"), err)
	}
	present, _ := readTickets(i.ticketFolder()) // At first there is no such folder.
	if err != nil || maps.EqualFunc(wanted, present, bytes.Equal) {
		return err
	}
	for name, text := range wanted {
		ticket, err := wgconf.ParseTicket(text)
		if err == nil && len(present) > 0 && !bytes.Equal(text, present[name]) {
			err = checkTicket(ctx, *ticket)
		}
		if err != nil {
			return fmt.Errorf("%s in the Secret: %w", name, err)
		}
	}
	for name, text := range wanted {
		if err := i.write(filepath.Join(i.ticketFolder(), name), text, 0o600); err != nil {
			return err
		}
		delete(present, name)
	}
	for name := range present {
		err = errors.Join(err, os.Remove(filepath.Join(i.ticketFolder(), name)))
	}
	return err
}

func checkTicket(ctx context.Context, ticket wgconf.Ticket) error {
	ctx, cancel := context.WithTimeout(ctx, 2*resolve.EnrolShare)
	defer cancel()
	return enrol.CheckTicket(ctx, ticket)
}

// readTickets returns a folder's files, each under a name that ends in .conf.
func readTickets(folder string) (map[string][]byte, error) {
	entries, err := os.ReadDir(folder)
	tickets := map[string][]byte{}
	for _, entry := range entries {
		if store.IsHidden(entry.Name()) {
			continue
		}
		text, readErr := os.ReadFile(filepath.Join(folder, entry.Name()))
		tickets[store.Stem(entry.Name())+".conf"] = text
		err = errors.Join(err, readErr)
	}
	return tickets, err
}
