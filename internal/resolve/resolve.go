// Package resolve turns a runtime's request into a workload's spec: settings, identity, secret.
// Nothing here needs privileges or changes the node, so a dry run shares it with ADD.
package resolve

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// Policy is what a network's configuration says about its workloads.
type Policy struct {
	// Defaults come before the annotation and CNI_ARGS, and Overrides after them.
	Defaults, Overrides []settings.Layer
	// Annotations is nil when the runtime does not send them.
	Annotations   map[string]string
	Allow         settings.Allow
	RequireSecret bool
	// MayLackSecret is for a check of some of a job's arguments.
	MayLackSecret bool
	Lookup

	TunnelName string
	Engine     spec.Engine
	// ShutDockerResolver is for a container whose names Docker would look up from the node.
	ShutDockerResolver bool
	// RefuseSharedKey fails an ADD that would cut another workload off.
	RefuseSharedKey bool
	ShareWhen       ShareWhen
	// Chained is set when an earlier plugin makes the interface.
	Chained bool
	// DelegateRoutes is set when the delegate gives the node an address on the workload's link, as isGateway does.
	DelegateRoutes bool
}

// ForcesSecret reports whether the operator gives every workload a secret.
func (p *Policy) ForcesSecret() bool {
	return slices.ContainsFunc(p.Defaults, func(l settings.Layer) bool { return !l.Job && l.Text[settings.Secret] != "" })
}

// Workload is what is known about one workload. Each step fills in more of it.
type Workload struct {
	// From [MergeSettings].
	Args     cniargs.Args
	Settings settings.Merged
	Values   settings.Values

	// From [Workload.Locate]. Secret is nil for a workload without one.
	Secret   *store.Ref
	Location string

	// From [Resolve]. Proposal is nil for a workload without a tunnel.
	Item     store.Item
	Passed   map[string]secret.Value
	Proposal *spec.Proposal

	Warnings []string
	policy   *Policy
	layers   []settings.Layer
}

// Resolve runs every step, as ADD does, under the policy's one deadline.
func Resolve(ctx context.Context, p *Policy, containerID, cniArgs string) (*Workload, error) {
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	w, err := Identify(ctx, p, containerID, cniArgs)
	if err != nil || w.Secret == nil {
		return w, err
	}
	defer p.Store.Close(ctx)
	return w, AboutSecret(w.Secret.Name, w.fetch(ctx))
}

// Identify runs the steps that come before the store is asked.
func Identify(ctx context.Context, p *Policy, containerID, cniArgs string) (*Workload, error) {
	args, err := ParseArgs(cniArgs)
	if err != nil {
		return nil, err
	}
	claim := identity.Claim{ContainerID: containerID, Args: args}
	annotations := p.Annotations
	source, hasAnnotations := p.Orchestrator.(identity.Annotator)
	if hasAnnotations && annotations == nil {
		annotations, err = source.Annotations(ctx, claim)
		if err != nil {
			return nil, err
		}
	}
	w, err := MergeSettings(p, args, annotations)
	if err != nil || w.Values.Secret == "" {
		return w, err
	}
	id, err := p.Orchestrator.Identify(ctx, claim)
	if err != nil {
		return nil, err
	}
	return w, w.Locate(id)
}

// ParseArgs reads CNI_ARGS, with the code and the words of the plugin's reply.
func ParseArgs(text string) (cniargs.Args, error) {
	args, err := cniargs.Parse(text)
	return args, fault.Each(fault.BadArgs, "CNI_ARGS: ", err)
}

// MergeSettings merges the sources of settings and holds them against the policy, without any look-up.
func MergeSettings(p *Policy, args cniargs.Args, annotations map[string]string) (*Workload, error) {
	annotated, err := settings.AnnotationLayer(annotations)
	if err != nil {
		return nil, err
	}
	w := &Workload{policy: p, Args: args}
	for _, layer := range slices.Concat(p.Defaults, []settings.Layer{annotated, settings.ArgsLayer(args.Get)}, p.Overrides) {
		if p.Chained {
			layer = layer.Without(settings.IPs, settings.MAC) // They are the earlier plugin's business.
		}
		w.layers = append(w.layers, layer)
	}
	w.Settings = settings.Merge(w.layers)
	w.Values, err = w.Settings.Values()
	if err != nil {
		return nil, err
	}
	err = errors.Join(p.Allow.Check(w.layers, nil), w.checkVLAN(), w.checkTunnel(), w.checkSecret())
	if err != nil {
		return nil, err
	}
	return w, nil
}

func (w *Workload) checkVLAN() error {
	switch {
	case w.Values.VLAN != 0 && w.policy.Chained:
		return fault.New(fault.BadConfig,
			"vlan needs a delegate, and keybridge is chained here: set it on the plugin that makes the interface")
	case w.Settings.FromJob(settings.VLAN) && w.policy.DelegateRoutes:
		return fault.New(fault.BadConfig,
			"a job's vlan needs a delegate that is not a gateway, since bridge would put one address on every VLAN: "+
				"remove isGateway and isDefaultGateway")
	}
	return nil
}

func (w *Workload) checkTunnel() error {
	if v := w.Values; v.Status != 0 && v.Status == int(v.Forward.Port) {
		return fault.New(fault.BadConfig, "forward would open the status port to the world: give them different ports")
	}
	if w.Values.Wait > w.policy.Timeout {
		return fault.New(fault.BadConfig,
			"wait is longer than this network's timeout of %s: shorten it, or have the operator raise timeout", w.policy.Timeout)
	}
	return nil
}

func (w *Workload) checkSecret() error {
	if w.Values.Secret == "" {
		return w.checkWithoutSecret()
	}
	for _, key := range []string{"NOMAD_ALLOC_ID", "K8S_POD_UID"} {
		_, ok := w.Args.Get(key)
		if ok && w.policy.OrchestratorType == "" {
			return fault.New(fault.BadConfig,
				`the call carries %s, but no orchestrator is set, so all tenants would share one namespace: `+
					`set orchestrator.type. To accept that, set it to "none"`, key)
		}
	}
	return nil
}

func (w *Workload) checkWithoutSecret() error {
	const cure = "set KEYBRIDGE_SECRET, or the annotation keybridge/secret"
	asked := settings.AskedOfTunnel(w.layers)
	switch {
	case w.policy.MayLackSecret:
	case w.policy.RequireSecret:
		return fault.New(fault.Denied, "this network requires a secret: %s", cure)
	case len(asked) > 0:
		return fault.New(fault.BadConfig,
			"the job sets %v but no secret, so it would run without a tunnel: %s, or remove those settings", asked, cure)
	}
	return nil
}

// Locate works out which secret the workload with this identity gets, and where it is.
func (w *Workload) Locate(id identity.Identity) error {
	name, err := id.Placeholders().ExpandName(w.Values.Secret)
	if err != nil {
		return err
	}
	if err := w.policy.Allow.Check(w.layers, id.Placeholders()); err != nil {
		return err
	}
	if _, isProfile := placeholder.ProfileOf(name); isProfile {
		if err := w.useNodeTicket(); err != nil {
			return err
		}
	}
	w.Secret = &store.Ref{Identity: id, Name: name}
	w.Location, err = w.policy.Store.Locate(*w.Secret)
	return err
}

// fetch gets the secret, and makes from it the spec and the fields that are passed to the delegate.
func (w *Workload) fetch(ctx context.Context) (err error) {
	p := w.policy
	w.Item, err = p.Store.Fetch(ctx, *w.Secret)
	if err != nil {
		return err
	}
	w.Warnings = append(w.Warnings, w.Item.Warnings...)
	w.Passed, err = p.passed(w.Item)
	if err != nil {
		return err
	}
	if p.Engine == spec.EngineNone {
		return nil
	}
	proposal, warnings, err := p.Propose(p.TunnelName, w.Item, w.Values)
	w.Warnings = append(w.Warnings, warnings...)
	if err != nil {
		return err
	}
	if p.ShutDockerResolver {
		proposal.ShutDockerResolver()
	}
	proposal.Spec.AllowsSharedKey = !p.RefuseSharedKey
	w.Proposal = proposal
	// A member needs no look-up, so it can start while the node's resolver is down.
	if servers := proposal.Spec.Servers; len(servers) == 1 && !servers[0].CanEnrol() && !w.MayMakeHub() {
		proposal.Hosts, err = awaitHosts(ctx, &servers[0])
	}
	return err
}

// FetchPassed returns the fields of a secret that are passed to the delegate. Without passSecrets it asks no store.
func (p *Policy) FetchPassed(ctx context.Context, ref store.Ref) (map[string]secret.Value, error) {
	if len(p.PassSecrets) == 0 {
		return nil, nil
	}
	item, err := p.Fetch(ctx, ref)
	if err != nil {
		return nil, err
	}
	return p.passed(item)
}

func (p *Policy) passed(item store.Item) (map[string]secret.Value, error) {
	passed := map[string]secret.Value{}
	for _, name := range p.PassSecrets {
		value, ok := item.Secret.Field(name)
		if !ok {
			return nil, missingField(item, name, "passSecrets")
		}
		if !utf8.ValidString(value.Reveal()) {
			return nil, fault.New(fault.Unusable, "the field %q is binary, which JSON cannot carry to the delegate: store it as text", name)
		}
		passed[name] = value
	}
	return passed, nil
}

// AboutSecret puts the secret's name before each of the errors that err joins.
func AboutSecret(name string, err error) error {
	return fault.Each(fault.CodeOf(err), fmt.Sprintf("secret %q: ", name), err)
}
