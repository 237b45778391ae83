// Package plan decides what a workload gets: request, settings, identity, secret, tunnel.
// Nothing here needs privileges or changes the node, so a dry run shares it with ADD.
package plan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/keybridge-cni/keybridge/internal/config"
	"github.com/keybridge-cni/keybridge/internal/delegate"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/identity"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/store"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// Plan is the decision about one workload. Each step fills in more of it.
type Plan struct {
	Config *config.Config

	// From [Settle].
	Args     cniargs.Args
	Settings settings.Merged
	Values   settings.Values
	// Delegate is nil when keybridge is chained.
	Delegate *delegate.Call

	// From [Plan.Name]. Secret is nil for a workload without one.
	Secret   *store.Ref
	Location string

	// From [Plan.Fetch]. Tunnel is nil for a workload without one.
	Version string
	Passed  map[string]secret.Value
	Tunnel  *Tunnel

	Warnings []string
	layers   []settings.Layer
}

// Make runs every step, as ADD does, under the configuration's one deadline.
func Make(ctx context.Context, c *config.Config, containerID, cniArgs string) (*Plan, error) {
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	p, err := Decide(ctx, c, containerID, cniArgs)
	if err != nil || p.Secret == nil {
		return p, err
	}
	defer c.Store.Close(ctx)
	return p, p.Fetch(ctx)
}

// Decide runs the steps that come before the store is asked.
func Decide(ctx context.Context, c *config.Config, containerID, cniArgs string) (*Plan, error) {
	args, err := ParseArgs(cniArgs)
	if err != nil {
		return nil, err
	}
	claim := identity.Claim{ContainerID: containerID, Args: args}
	annotations := c.Annotations
	if source, ok := c.Orchestrator.(identity.Annotator); ok && annotations == nil {
		if annotations, err = source.Annotations(ctx, claim); err != nil {
			return nil, err
		}
	}
	p, err := Settle(c, args, annotations)
	if err != nil || p.Values.Secret == "" {
		return p, err
	}
	id, err := c.Orchestrator.Identify(ctx, claim)
	if err != nil {
		return nil, err
	}
	return p, p.Name(id)
}

// ParseArgs reads CNI_ARGS, with the code and the words of the plugin's reply.
func ParseArgs(text string) (cniargs.Args, error) {
	args, err := cniargs.Parse(text)
	return args, fault.Each(fault.BadArgs, "CNI_ARGS: ", err)
}

// Settle merges the settings and applies the network's policy, without any look-up.
func Settle(c *config.Config, args cniargs.Args, annotations map[string]string) (*Plan, error) {
	annotated, err := settings.AnnotationLayer(annotations)
	if err != nil {
		return nil, err
	}
	p := &Plan{Config: c, Args: args}
	for _, layer := range slices.Concat(c.Defaults, []settings.Layer{annotated, settings.ArgsLayer(args.Get)}, c.Overrides) {
		if c.Delegate == nil {
			layer = layer.Without(settings.IPs, settings.MAC) // They are the earlier plugin's business.
		}
		p.layers = append(p.layers, layer)
	}
	p.Settings = settings.Merge(p.layers)
	if p.Values, err = p.Settings.Values(); err != nil {
		return nil, err
	}
	if err := errors.Join(c.Allow.Check(p.layers, nil), p.checkVLAN(), p.checkSecret()); err != nil {
		return nil, err
	}
	if c.Delegate != nil {
		p.Delegate = c.Delegate.Call(p.Values, args)
	}
	if idle := p.Settings.JobTunnelSettings(); len(idle) > 0 && p.Values.Secret == "" {
		p.Warnings = append(p.Warnings, fmt.Sprintf("the job sets %v but no secret, so there is no tunnel and its traffic leaves in clear", idle))
	}
	return p, nil
}

func (p *Plan) checkVLAN() error {
	switch d := p.Config.Delegate; {
	case p.Values.VLAN != 0 && d == nil:
		return fault.New(fault.BadConfig, "vlan needs a delegate, and keybridge is chained here: set it on the plugin that makes the interface")
	case p.Settings.FromJob(settings.VLAN) && d.Gateway:
		return fault.New(fault.BadConfig,
			"a job's vlan needs a delegate that is not a gateway, since bridge would put one address on every VLAN: remove isGateway and isDefaultGateway")
	}
	return nil
}

func (p *Plan) checkSecret() error {
	if p.Values.Secret == "" {
		if p.Config.RequireSecret {
			return fault.New(fault.Denied, "this network requires a secret: set KEYBRIDGE_SECRET, or the annotation keybridge/secret")
		}
		return nil
	}
	for _, key := range []string{"NOMAD_ALLOC_ID", "K8S_POD_UID"} {
		if _, ok := p.Args.Get(key); ok && p.Config.OrchestratorType == "" {
			return fault.New(fault.BadConfig,
				`the call carries %s, but no orchestrator is set, so all tenants would share one namespace: set orchestrator.type, if need be to "none"`, key)
		}
	}
	return nil
}

// Name works out which secret the workload with this identity gets, and where it is.
func (p *Plan) Name(id identity.Identity) error {
	name, err := id.Placeholders().ExpandName(p.Values.Secret)
	if err != nil {
		return err
	}
	if err := p.Config.Allow.Check(p.layers, id.Placeholders()); err != nil {
		return err
	}
	p.Secret = &store.Ref{Identity: id, Name: name}
	p.Location, err = p.Config.Store.Locate(*p.Secret)
	return err
}

// Fetch gets the secret, and makes the tunnel's plan and the delegate's share from it.
func (p *Plan) Fetch(ctx context.Context) error {
	c := p.Config
	item, err := c.Store.Fetch(ctx, *p.Secret)
	if err != nil {
		return AboutSecret(p.Secret.Name, err)
	}
	p.Version, p.Warnings = item.Version, append(p.Warnings, item.Warnings...)
	p.Passed = map[string]secret.Value{}
	for _, name := range c.PassSecrets {
		value, ok := item.Secret.Field(name)
		if !ok {
			return AboutSecret(p.Secret.Name, missingField(item.Secret, name, "passSecrets"))
		}
		if !utf8.ValidString(value.Reveal()) {
			return AboutSecret(p.Secret.Name, fault.New(fault.Unusable, "the field %q is binary, which JSON cannot carry to the delegate: store it as text", name))
		}
		p.Passed[name] = value
	}
	if c.Engine == config.EngineNone {
		return nil
	}
	if p.Tunnel, err = NewTunnel(ctx, c.TunnelName, item.Secret, c.Field, p.Values); err != nil {
		return AboutSecret(p.Secret.Name, err)
	}
	p.Warnings = append(p.Warnings, p.Tunnel.Warnings...)
	return nil
}

// AboutSecret puts the secret's name before each of the errors that err joins.
func AboutSecret(name string, err error) error {
	return fault.Each(fault.CodeOf(err), fmt.Sprintf("secret %q: ", name), err)
}
