package hub

import (
	"fmt"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const tunnelName = "wg0"

// Propose makes a hub's spec from its secret and its members.
func Propose(lookup *resolve.Lookup, item store.Item, members state.Members) (*spec.Proposal, error) {
	values, err := members.Settings().Values()
	if err != nil {
		return nil, err
	}
	p, _, err := lookup.Propose(tunnelName, item, values) // Each member's ADD has logged the warnings.
	if err != nil {
		return nil, err
	}
	for _, server := range p.Spec.Servers {
		if !server.HasEndpoint() {
			return nil, fault.New(fault.Unusable, "%q has no Endpoint, and a shared tunnel cannot be called from outside: "+
				"add the server's Endpoint, or set share to false", server.Name)
		}
	}
	p.Spec.Hub = new(members.Deliveries())
	p.Spec.Hub.PublicOnly = lookup.Orchestrated()
	return p, nil
}

// ProposeMember makes the spec of a running member from what its hub has now. It does not admit the member.
func ProposeMember(dir state.Dir, member *state.Record) (*spec.Proposal, error) {
	applied := member.Tunnel().Spec
	hub := dir.Carrier(member)
	if !hub.IsHub() {
		return nil, fmt.Errorf("%s, which was its hub, is gone: restart the workload", applied.Member.Hub)
	}
	values, err := member.Applied.Settings.Values()
	if err != nil {
		return nil, err
	}
	p, err := resolve.ProposeMember(hub.Tunnel(), applied.Member, applied.Link, values)
	if err == nil && applied.ShutsDockerResolver {
		p.ShutDockerResolver()
	}
	return p, err
}

// settingsFor picks those of a member's settings that concern its hub.
func settingsFor(merged settings.Merged) map[settings.Name]string {
	picked := map[settings.Name]string{}
	for _, name := range state.HubSettings {
		if text := merged.Text(name); text != "" {
			picked[name] = text
		}
	}
	return picked
}
