package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

type explainFlags struct {
	args, capArgs, containerID string
	annotations                []string
	id                         identity.Identity
	fetch                      bool
}

// explanation is the JSON form of explain.
type explanation struct {
	Network  string          `json:"network"`
	Settings settings.Merged `json:"settings"`
	Secret   *store.Ref      `json:"secret,omitempty"`
	Store    string          `json:"store,omitempty"`
	Location string          `json:"location,omitempty"`
	Version  string          `json:"version,omitempty"`
	Tunnel   *tunnelView     `json:"tunnel,omitempty"`
	Delegate *delegate.Call  `json:"delegate,omitempty"`
	Passed   []string        `json:"passSecrets,omitempty"`
	Warnings []string        `json:"warnings,omitempty"`
}

func (c *cli) explain() *cobra.Command {
	var f explainFlags
	cmd := &cobra.Command{
		Use:   "explain CONFLIST, NETWORK or WORKLOAD",
		Short: "Show what ADD would decide, and why",
		Long:  "Show what ADD would decide on a network, and why. For a workload that runs, show what it has decided.\n" + aboutWorkloads,
		Example: "  keybridgectl explain keybridge.conflist --args 'KEYBRIDGE_SECRET=vpn;KEYBRIDGE_MTU=1380'\n" +
			"  keybridgectl explain keybridge --args KEYBRIDGE_SECRET=vpn --namespace default --workload web\n  keybridgectl explain web",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, names []string) error {
			e, err := f.explain(cmd.Context(), c.dir(), names[0])
			if err != nil {
				return err
			}
			return c.print(e, false, e.settings(), e.outcome())
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&f.args, "args", "", "CNI_ARGS")
	flags.StringVar(&f.capArgs, "cap-args", "{}", "the runtime's capability arguments, as cnitool's CAP_ARGS")
	flags.StringArrayVar(&f.annotations, "annotation", nil, "a pod's annotation, as KEY=VALUE")
	flags.StringVar(&f.containerID, "container-id", "example", "the value of CNI_CONTAINERID, or a running WORKLOAD")
	flags.StringVar(&f.id.Namespace, "namespace", "", "the value of {namespace}, instead of asking the orchestrator")
	flags.StringVar(&f.id.Workload, "workload", "", "the value of {workload}")
	flags.StringVar(&f.id.Group, "group", "", "the value of {group}")
	flags.StringVar(&f.id.Index, "index", "", "the value of {index}")
	flags.StringVar(&f.id.Node, "node", "", "the value of {node}")
	flags.BoolVar(&f.fetch, "fetch", false, "read the secret too, and show the tunnel without its keys")
	return cmd
}

// explain looks for a network with that name first, and then for a workload.
func (f explainFlags) explain(ctx context.Context, dir state.Dir, name string) (*explanation, error) {
	path, noNetwork := conflist.Find(name)
	if noNetwork == nil {
		return f.dryRun(ctx, dir, path)
	}
	keys, _ := dir.Find(name)
	if len(keys) == 0 {
		return nil, noNetwork
	}
	return recorded(dir, keys[0])
}

func (f explainFlags) dryRun(ctx context.Context, dir state.Dir, path string) (*explanation, error) {
	network, err := f.load(path)
	if err != nil {
		return nil, err
	}
	if keys, _ := dir.Find(f.containerID); len(keys) > 0 {
		f.containerID = keys[0].ContainerID
	}
	p, err := f.resolve(ctx, &network.Policy)
	asksOrchestrator := network.Orchestrated() && f.id == (identity.Identity{})
	if err != nil && p == nil && asksOrchestrator && fault.CodeOf(err) != fault.BadArgs {
		return nil, fmt.Errorf("%w; to explain a workload that does not run, give --namespace and --workload", err)
	}
	if err != nil {
		return nil, err
	}
	e := &explanation{
		Network: network.Name, Settings: append(settings.Merged{}, p.Settings...), Secret: p.Secret, Location: p.Location,
		Version: p.Item.Version, Tunnel: viewOf(p.Proposal), Warnings: p.Warnings,
	}
	if network.Delegate != nil {
		e.Delegate = network.Delegate.Call(p.Values, p.Args)
	}
	if p.Secret != nil {
		e.Store = p.Lookup().StoreType
		e.Passed = network.PassSecrets
	}
	return e, nil
}

// recorded explains an ADD that has happened. It asks no server.
func recorded(dir state.Dir, key state.Key) (*explanation, error) {
	r, err := dir.Load(key)
	if r == nil {
		return nil, cmp.Or(err, errors.New("its ADD has not begun"))
	}
	revision := r.Revision()
	e := &explanation{Network: r.Network, Settings: append(settings.Merged{}, revision.Settings...), Delegate: (*delegate.Call)(r.Delegate)}
	if t := r.Tunnel(); t != nil {
		e.Tunnel = viewOf(&spec.Proposal{Spec: t.Spec, Server: t.Choices.Server})
	}
	if revision.Secret == nil {
		return e, nil
	}
	lookup, err := resolve.ParseLookup(revision.Secret.Lookup)
	if err == nil {
		e.Secret = &revision.Secret.Ref
		e.Store = lookup.StoreType
		e.Version = revision.Secret.Version
		e.Location, err = lookup.Store.Locate(revision.Secret.Ref)
	}
	return e, err
}

func (f explainFlags) load(path string) (*config.Config, error) {
	var capabilities map[string]json.RawMessage
	if err := json.Unmarshal([]byte(f.capArgs), &capabilities); err != nil {
		return nil, fmt.Errorf("--cap-args must be a JSON object: %w", err)
	}
	network, err := conflist.Load(path, capabilities)
	if err != nil {
		return nil, err
	}
	c := network.Config
	if f.id != (identity.Identity{}) {
		f.id.Namespace = cmp.Or(f.id.Namespace, "default")
		f.id.Node = cmp.Or(f.id.Node, identity.Hostname())
		c.Orchestrator = identity.Fixed(f.id)
	}
	if len(f.annotations) > 0 {
		c.Annotations = map[string]string{}
	}
	for _, annotation := range f.annotations {
		key, value, _ := strings.Cut(annotation, "=")
		c.Annotations[key] = value
	}
	return c, nil
}

func (f explainFlags) resolve(ctx context.Context, policy *resolve.Policy) (*resolve.Workload, error) {
	if f.fetch {
		return resolve.Resolve(ctx, policy, f.containerID, f.args)
	}
	ctx, cancel := context.WithTimeout(ctx, policy.Timeout)
	defer cancel()
	return resolve.Identify(ctx, policy, f.containerID, f.args)
}

func (e explanation) settings() output.Table {
	rows := output.Table{{"SETTING", "VALUE", "SOURCE", "OVERRODE"}}
	for _, choice := range e.Settings {
		var lost []string
		for _, origin := range choice.Overrode {
			lost = append(lost, fmt.Sprintf("%s (%s)", origin.Value, origin.Source))
		}
		rows.Add(string(choice.Name), choice.Value, string(choice.Source), strings.Join(lost, ", "))
	}
	return rows
}

func (e explanation) outcome() (rows output.Table) {
	if e.Secret == nil {
		rows.Add("secret", "none, so there is no tunnel")
	} else {
		rows.Add("secret", fmt.Sprintf("%s, in the %s store at %s", e.Secret.Name, e.Store, e.Location))
	}
	if t := e.Tunnel; t != nil {
		rows.Add("version", e.Version)
		if len(t.Servers) > 1 {
			rows.Add("servers", output.Commas(t.Servers))
		}
		if t.Ticket != nil {
			rows.Add("ticket", fmt.Sprintf("%s, for %s; ADD makes the key, and the gateway grants the rest", t.Ticket.ID, t.Ticket.Gateway))
		} else {
			rows.Add("public key", t.PublicKey)
			rows.Add("addresses", output.Commas(t.Addresses))
			rows.Add("protected", output.Commas(t.Protected))
			rows.Add("DNS", cmp.Or(output.Commas(t.DNS), "kept"))
		}
	}
	if e.Delegate == nil {
		rows.Add("delegate", "none: keybridge is chained")
	} else {
		stdin, _ := json.Marshal(e.Delegate.Config)
		rows.Add("delegate", e.Delegate.Type)
		rows.Add("its CNI_ARGS", e.Delegate.Args)
		rows.Add("its config", string(stdin))
	}
	if len(e.Passed) > 0 {
		rows.Add("its secrets", output.Commas(e.Passed))
	}
	for _, warning := range e.Warnings {
		rows.Add("warning", warning)
	}
	return rows
}
