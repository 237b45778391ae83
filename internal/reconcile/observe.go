package reconcile

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file asks the namespace what Choose needs to know, and whether its choice can work there.

func needsDaemon(kind string) error {
	return fmt.Errorf("the tunnel needs a new %s, which would end with this process: "+
		"restart the workload, or run keybridgectl sync on the node", kind)
}

// plan returns the revision that wanted leads to in this namespace, or says why there is none. It changes nothing.
func (a *Attachment) plan(wanted Wanted) (*state.Revision, error) {
	applied := a.begin().base
	if wanted.Proposal == nil {
		return Choose(applied, wanted, Observed{})
	}
	underlay, err := a.observeUnderlay(wanted.Proposal.Hosts)
	if err != nil {
		return nil, err
	}
	next, err := Choose(applied, wanted, Observed{Underlay: underlay})
	if err != nil {
		return nil, err
	}
	return next, a.validate(next.Tunnel)
}

func (a *Attachment) observeUnderlay(hosts spec.Hosts) (*Underlay, error) {
	mtu, err := a.Datapath.LinkMTU(a.Record.IfName)
	if mtu == 0 {
		return nil, errors.Join(fmt.Errorf("there is no interface %s for the tunnel to run over", a.Record.IfName), err)
	}
	underlay := &Underlay{MTU: mtu, Routes: map[netip.Addr]Route{}}
	for _, addrs := range hosts {
		for _, addr := range addrs {
			// Where there is no choice, the answer would change nothing.
			usable := len(addrs) == 1 || a.Datapath.IsRouted(addr)
			underlay.Routes[addr] = Route{Usable: usable, MTU: a.Datapath.MTUTo(addr)}
		}
	}
	if running := a.begin().tunnel(); running != nil {
		for _, endpoint := range running.Choices.Endpoints {
			if _, known := underlay.Routes[endpoint.Addr()]; !known {
				underlay.Routes[endpoint.Addr()] = Route{MTU: a.Datapath.MTUTo(endpoint.Addr())}
			}
		}
	}
	return underlay, nil
}

// validate says why a tunnel cannot work in this namespace.
func (a *Attachment) validate(t *spec.Tunnel) error {
	if err := a.checkOwner(); err != nil {
		return err
	}
	for _, endpoint := range t.Endpoints() {
		if err := checkEndpoint(t.Spec, t.Server(), endpoint.Addr()); err != nil {
			return err
		}
	}
	link := a.link(t)
	if err := link.Validate(); err != nil {
		return err
	}
	if a.NoRevive && t.Choices.Engine == spec.EngineUserspace && !link.IsUp() {
		return needsDaemon("worker")
	}
	return nil
}

// checkOwner refuses a namespace that has another attachment's kill switch.
func (a *Attachment) checkOwner() error {
	owner, err := a.Datapath.Owner()
	if err == nil && owner != "" && owner != a.Record.Owner() {
		return firewall.ErrTaken
	}
	return err
}

// unrouted returns an endpoint to which there is no route, or zero.
func (a *Attachment) unrouted(t *spec.Tunnel) netip.AddrPort {
	for _, endpoint := range t.Endpoints() {
		if !a.Datapath.IsRouted(endpoint.Addr()) {
			return endpoint
		}
	}
	return netip.AddrPort{}
}

// Resolvers returns those of the tunnel's DNS servers that its link can reach.
func (a *Attachment) Resolvers() []netip.Addr {
	t := a.Record.Tunnel()
	servers := t.Server().DNS
	if slices.ContainsFunc(servers, netip.Addr.Is6) && a.link(t).LostIPv6() {
		return slices.DeleteFunc(slices.Clone(servers), netip.Addr.Is6)
	}
	return servers
}

// WarnOfLimits logs what the tunnel will not do in this namespace.
func (a *Attachment) WarnOfLimits() {
	t := a.Record.Tunnel()
	a.warnOfGivenMTU(t)
	if a.link(t).LostIPv6() {
		a.Log.Warn("the tunnel carries only IPv4: IPv6 is disabled in the namespace, or the MTU is below 1280")
	}
	if len(t.Server().DNS) > 0 && len(a.Resolvers()) == 0 {
		a.Log.Warn("the secret has only IPv6 DNS servers, so no name will resolve: add an IPv4 server, or set dns to keep")
	}
	if t.Spec.NeedsAgent() && !a.Dir.HasAgent() {
		a.Log.Warn("no agent runs on this node, so there is no failover, probe, status port or forwarded port: " +
			"systemctl enable --now keybridge-agent")
	}
	if endpoint := a.unrouted(t); endpoint.IsValid() {
		a.Log.Warn("there is no route to the tunnel's endpoint, so it will not answer: "+
			"use an Endpoint in an address family that the network has", "endpoint", endpoint)
	}
}

func (a *Attachment) warnOfGivenMTU(t *spec.Tunnel) {
	given := t.Server().MTU
	if given == 0 {
		return
	}
	fits := spec.MaxMTU
	for _, endpoint := range t.Choices.Endpoints {
		if mtu := a.Datapath.MTUTo(endpoint.Addr()); mtu > 0 {
			fits = min(fits, mtu-spec.OverheadTo(endpoint.Addr()))
		}
	}
	if given > fits {
		a.Log.Warn(fmt.Sprintf("the MTU %d does not fit the route to the endpoint, so large packets are fragmented: "+
			"leave the MTU out, or lower it to %d", given, fits))
	}
}
