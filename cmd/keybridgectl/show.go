package main

import (
	"cmp"
	"fmt"
	"net/netip"
	"time"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/settings"
)

// details is the JSON form of show: list's, and what the record adds.
type details struct {
	*reconcile.Report
	NetNS     string          `json:"netns,omitempty"`
	Added     time.Time       `json:"added,omitzero"`
	Settings  settings.Merged `json:"settings,omitempty"`
	Protected []netip.Prefix  `json:"protected,omitempty"`
	DNS       []netip.Addr    `json:"dns,omitempty"`
}

func (c *cli) show() *cobra.Command {
	return &cobra.Command{
		Use: "show WORKLOAD", Short: "Show everything about one workload, with the cure for each finding", Args: cobra.ExactArgs(1),
		Long: "Show everything about one workload, with the cure for each finding.\n" + aboutWorkloads, Example: "  keybridgectl show web",
		RunE: func(_ *cobra.Command, names []string) error {
			reports, err := c.inspect(names...)
			if err != nil {
				return err
			}
			if len(reports) > 0 {
				if err := c.enterOwnerOf(reports[0].Key); err != nil {
					return err
				}
			}
			reconcile.Diagnose(c.dir(), reports)
			all, flagged := []details{}, false
			var tables []output.Table
			for _, r := range reports {
				d := c.detail(r)
				all = append(all, d)
				tables = append(tables, d.table())
				flagged = flagged || len(r.Flags) > 0
			}
			return c.print(all, flagged, tables...)
		},
	}
}

func (c *cli) detail(report *reconcile.Report) details {
	d := details{Report: report}
	r, _ := c.dir().Load(report.Key) // The report has the flag of one that is damaged.
	if r == nil {
		return d
	}
	d.NetNS = r.NetNS.Path
	d.Added = r.Added
	d.Settings = r.Revision().Settings
	if t := r.Tunnel(); t != nil {
		d.Protected = t.Spec.Protected
		d.DNS = t.Server().DNS
	}
	return d
}

func (d details) table() (rows output.Table) {
	add := func(name, value string) {
		if value != "" {
			rows.Add(name, value)
		}
	}
	add("container", d.ContainerID)
	add("workload", workloadOf(d.Report))
	add("state", stateOf(d.Report))
	for _, flag := range d.Flags {
		advice := d.Advice(flag)
		add(string(flag), cmp.Or(d.Reasons[flag], d.Error, advice.Meaning))
		add("  cure", advice.Cure)
	}
	add("network", d.Network)
	add("namespace", d.NetNS)
	add("interface", d.IfName+" "+output.Commas(d.Addresses))
	if !d.Added.IsZero() {
		add("added", d.Added.Format(time.RFC3339))
	}
	for _, choice := range d.Settings {
		add("setting", fmt.Sprintf("%s=%s, from %s", choice.Name, choice.Value, choice.Source))
	}
	t := d.Tunnel
	if t == nil {
		add("tunnel", "none")
		return rows
	}
	add("secret", t.Secret)
	add("version", t.Version)
	add("server", fmt.Sprintf("%s, one of %d", t.Server, t.Servers))
	add("ticket", t.Ticket)
	add("endpoint", endpointOf(t))
	add("engine", string(t.Engine))
	add("hub", t.Hub)
	add("public key", t.PublicKey)
	add("tunnel address", output.Commas(t.Addresses))
	add("MTU", fmt.Sprint(t.MTU))
	add("protected", output.Commas(d.Protected))
	add("DNS", cmp.Or(output.Commas(d.DNS), "kept"))
	add("forwarded port", portOf(t))
	add("handshake", handshakeOf(t))
	if t.RoundTrip != 0 {
		add("round trip", fmt.Sprintf("%.0f ms", 1000*t.RoundTrip))
	}
	add("traffic", fmt.Sprintf("%d bytes received, %d sent; %d packets stopped by the kill switch",
		t.ReceivedBytes, t.SentBytes, t.Stopped))
	add("changes", fmt.Sprintf("%d new keys, %d failovers", t.Rotations, t.Failovers))
	if failover := t.LastFailover; failover != nil {
		add("last failover", fmt.Sprintf("%s, to %s: %s", failover.At.Format(time.RFC3339), failover.To, failover.Why))
	}
	return rows
}
