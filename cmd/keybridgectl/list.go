package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

func (c *cli) list() *cobra.Command {
	return &cobra.Command{
		Use:   "list",
		Short: "Show each attachment and its tunnel; a flagged one is a finding",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			reports, err := reconcile.Inspect(c.dir())
			if err != nil {
				return err
			}
			rows := output.Table{{"CONTAINER", "WORKLOAD", "NETWORK", "ADDRESS", "STATE", "ENGINE", "SECRET", "VERSION", "PUBLIC KEY", "ENDPOINT", "HANDSHAKE", "RX", "TX", "STOPPED", "SERVER", "PORT"}}
			flagged, reasons := false, output.Table{}
			for _, r := range reports {
				flagged = flagged || len(r.Flags) > 0
				rows.Add(listRow(r)...)
				for _, flag := range slices.Sorted(maps.Keys(r.Reasons)) {
					reasons.Add(fmt.Sprintf("%.20s", r.ContainerID), string(flag)+": "+r.Reasons[flag])
				}
			}
			if len(reasons) == 0 {
				return c.print(reports, flagged, rows)
			}
			return c.print(reports, flagged, rows, reasons)
		},
	}
}

func listRow(r *reconcile.Report) []string {
	workload, condition := "", cmp.Or(output.Commas(r.Flags), string(r.Phase))
	if r.Workload != "" && r.Workload != r.ContainerID {
		workload = r.Namespace + "/" + r.Workload
	}
	if condition == string(state.Ready) {
		condition = "ok"
	}
	row := []string{fmt.Sprintf("%.20s", r.ContainerID), workload, r.Network, output.Commas(r.Addresses), condition}
	t := r.Tunnel
	if t == nil {
		return append(row, make([]string, 11)...)
	}
	endpoint, handshake, port := "", "never", ""
	if t.ForwardedPort != nil {
		port = cmp.Or(strings.TrimLeft(fmt.Sprint(*t.ForwardedPort), "0"), "none")
	}
	if t.Endpoint.IsValid() {
		endpoint = t.Endpoint.String()
	}
	if !t.LastHandshake.IsZero() {
		handshake = time.Since(t.LastHandshake).Round(time.Second).String() + " ago"
	}
	server := t.Server
	if t.Ticket != "" {
		server += ",ticket:" + t.Ticket
	}
	return append(row, string(t.Engine), t.Secret, t.Version, t.PublicKey, endpoint, handshake,
		fmt.Sprint(t.ReceivedBytes), fmt.Sprint(t.SentBytes), fmt.Sprint(t.Stopped), server, port)
}
