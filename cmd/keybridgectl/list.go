package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/state"
)

func (c *cli) list() *cobra.Command {
	help := "Show each workload and its tunnel. On a terminal the table is short; piped, or with --wide, it has every column.\n" +
		aboutWorkloads + `

STATE is one of these. All but the first three make the exit code 1.
  ok                 nothing is known to be wrong
  adding             its ADD has not finished
  releasing          its DEL has not finished`
	for _, flag := range slices.Sorted(maps.Keys(reconcile.Flags)) {
		help += fmt.Sprintf("\n  %-18s %s", flag, reconcile.Flags[flag].Meaning)
	}
	cmd := &cobra.Command{
		Use: "list [WORKLOAD]...", Short: "Show each workload and its tunnel", Long: help,
		Example: "  keybridgectl list\n  keybridgectl list --wide web",
	}
	wide := cmd.Flags().Bool("wide", false, "show every column")
	cmd.RunE = func(_ *cobra.Command, names []string) error {
		hidesRoots := c.hidesRootsTunnels()
		reports, err := c.inspect(names...)
		switch {
		case hidesRoots && len(reports) == 0:
			return errRootsTunnels
		case err != nil:
			return err
		case hidesRoots && len(names) == 0:
			defer warn(errRootsTunnels.Error())
		}
		flagged := slices.ContainsFunc(reports, func(r *reconcile.Report) bool { return len(r.Flags) > 0 })
		if isTerminal() && !*wide {
			return c.print(reports, flagged, shortList(reports, flagged)...)
		}
		return c.print(reports, flagged, longList(reports, *wide))
	}
	return cmd
}

func isTerminal() bool {
	_, err := unix.IoctlGetTermios(unix.Stdout, unix.TCGETS)
	return err == nil
}

const aboutWorkloads = "A WORKLOAD is a name as list shows it, or the start of a container's id."

// inspect reports on the workloads with these names, or on all for none.
func (c *cli) inspect(names ...string) ([]*reconcile.Report, error) {
	c.preferOwnState()
	keys, err := c.find(names...)
	if err != nil {
		return nil, err
	}
	if c.mustEnter() {
		return gather[*reconcile.Report](c, keys, "list")
	}
	reports, err := reconcile.Inspect(c.dir(), resolve.Missing)
	if len(names) == 0 {
		return reports, err
	}
	return slices.DeleteFunc(reports, func(r *reconcile.Report) bool { return !slices.Contains(keys, r.Key) }), err
}

// shortList fits 100 columns.
func shortList(reports []*reconcile.Report, flagged bool) []output.Table {
	rows := output.Table{{"CONTAINER", "WORKLOAD", "STATE", "TUNNEL ADDRESS", "SERVER", "HANDSHAKE"}}
	for _, r := range reports {
		t := cmp.Or(r.Tunnel, new(reconcile.TunnelReport))
		address, server := "", endpointOf(t)
		if len(t.Addresses) > 0 {
			address = t.Addresses[0].Addr().String()
		}
		if t.Servers > 1 {
			server = t.Server
		}
		row := []string{fmt.Sprintf("%.12s", fault.Printable(r.ContainerID)), workloadOf(r), stateOf(r), address, server, ""}
		if r.Tunnel != nil {
			row[5] = strings.TrimSuffix(handshakeOf(t), " ago")
		}
		rows.Add(row...)
	}
	tables := []output.Table{rows.Fit(100)}
	if flagged {
		tables = append(tables, output.Table{{"For the cause and the cure: keybridgectl show WORKLOAD"}})
	}
	return tables
}

func longList(reports []*reconcile.Report, wide bool) output.Table {
	rows := output.Table{{
		"CONTAINER", "WORKLOAD", "NETWORK", "ADDRESS", "STATE", "ENGINE", "SECRET", "VERSION", "PUBLIC KEY", "ENDPOINT", "HANDSHAKE", "RX",
		"TX", "STOPPED", "SERVER", "PORT",
	}}
	if wide {
		rows[0] = append(rows[0], "TUNNEL ADDRESS")
	}
	for _, r := range reports {
		row := listRow(r)
		if wide {
			row = append(row, output.Commas(cmp.Or(r.Tunnel, new(reconcile.TunnelReport)).Addresses))
		}
		rows.Add(row...)
	}
	return rows
}

func listRow(r *reconcile.Report) []string {
	row := []string{fmt.Sprintf("%.20s", r.ContainerID), workloadOf(r), r.Network, output.Commas(r.Addresses), stateOf(r)}
	t := r.Tunnel
	if t == nil {
		return append(row, make([]string, 11)...)
	}
	server := t.Server
	if t.Ticket != "" {
		server += ",ticket:" + t.Ticket
	}
	return append(row, string(t.Engine), t.Secret, t.Version, t.PublicKey, endpointOf(t), handshakeOf(t),
		fmt.Sprint(t.ReceivedBytes), fmt.Sprint(t.SentBytes), fmt.Sprint(t.Stopped), server, portOf(t))
}

func workloadOf(r *reconcile.Report) string {
	if r.Workload != "" && r.Workload != r.ContainerID {
		return r.Namespace + "/" + r.Workload
	}
	return r.Name
}

func stateOf(r *reconcile.Report) string {
	if len(r.Flags) == 0 && r.Phase == state.Ready {
		return "ok"
	}
	return cmp.Or(output.Commas(r.Flags), string(r.Phase))
}

func endpointOf(t *reconcile.TunnelReport) string {
	if !t.Endpoint.IsValid() {
		return ""
	}
	return t.Endpoint.String()
}

func handshakeOf(t *reconcile.TunnelReport) string {
	if t.LastHandshake.IsZero() {
		return "never"
	}
	return time.Since(t.LastHandshake).Round(time.Second).String() + " ago"
}

func portOf(t *reconcile.TunnelReport) string {
	if t.ForwardedPort == nil {
		return ""
	}
	if *t.ForwardedPort == 0 {
		return "none"
	}
	return fmt.Sprint(*t.ForwardedPort)
}
