package cni

import (
	"context"
	"net/netip"
	"os"
	"slices"

	"github.com/google/nftables"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/hub"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file decides whether a workload gets a tunnel of its own or joins a hub.

// selectTunnel completes the offer, with a server or with a place at a hub.
func (a *adder) selectTunnel(ctx context.Context) (reconcile.Offer, error) {
	if a.offer.Proposal == nil {
		return a.offer, nil
	}
	name, err := a.chooseHub(ctx)
	if err != nil {
		return a.offer, err
	}
	hub.Collect(ctx, a.Node, a.offer.Proposal.Spec, name)
	if name == "" {
		return a.Select(ctx, a.offer)
	}
	return a.join(ctx, name)
}

// chooseHub returns nothing for a direct tunnel.
func (a *adder) chooseHub(ctx context.Context) (string, error) {
	w := a.workload
	own := w.HubName(a.config.StateDir)
	wasDirect := a.Record.Tunnel() != nil && !a.Record.Tunnel().Spec.IsMember()
	switch {
	case w.Values.Share == settings.ShareYes && !netns.OwnsNode():
		return "", fault.New(fault.Denied,
			"share takes root, since a hub is linked to the node: leave it out, or join a running workload with keybridgectl exec")
	case w.Values.Share == settings.ShareYes:
		return own, nil
	case w.Values.Share == settings.ShareNo || wasDirect || !netns.OwnsNode():
		return "", nil
	case a.config.ShareWhen == resolve.ShareHeldKey:
		return hub.Holding(a.Dir, w.Proposal.Spec), nil
	case !w.MayMakeHub():
		return "", nil
	}
	canStandIn, err := a.hubCanStandIn(ctx, own)
	if !canStandIn {
		return "", err
	}
	return own, nil
}

// hubCanStandIn reports whether a hub's datagrams would reach the server as the workload's own do.
func (a *adder) hubCanStandIn(ctx context.Context, name string) (bool, error) {
	link, err := a.NS.Link(a.Record.IfName)
	if link == nil || link.Type() != "veth" || !a.isBeyondGateway(netip.MustParseAddr("192.0.2.1")) {
		return false, err // It is a macvlan, or a network without a way out.
	}
	if _, err := os.Stat(a.Dir.Path(state.HubKey(name))); err == nil {
		return true, nil
	}
	// An administrator's own table would know the engine's bridges, and not the hub's uplink.
	if slices.ContainsFunc(firewall.DroppingChains(), func(c *nftables.Chain) bool { return c.Name != "FORWARD" }) {
		return false, nil
	}
	p := a.offer.Proposal
	p.Hosts, err = a.offer.LookUp(ctx, &p.Spec.Servers[0])
	if err != nil {
		return false, resolve.AboutSecret(a.offer.Secret.Name, err)
	}
	for _, addrs := range p.Hosts {
		if !addrs[0].Is4() || !a.isBeyondGateway(addrs[0]) {
			return false, nil
		}
	}
	return true, nil
}

// isBeyondGateway is false for a neighbour on one of the workload's networks, and for an address without a route.
func (a *adder) isBeyondGateway(addr netip.Addr) bool {
	hop := routing.NextHopTo(a.NS, addr)
	return hop.Link != "" && hop.Addr != addr
}

// join returns the offer of a member.
func (a *adder) join(ctx context.Context, name string) (reconcile.Offer, error) {
	w, offer := a.workload, a.offer
	tunnel, member, err := hub.Join(ctx, a.Node, hub.Request{
		Hub: name, Key: a.Record.Key, Offer: offer, Item: w.Item, IsGuest: name != w.HubName(a.config.StateDir),
		Wait: w.Values.Wait, Completer: a.completer,
	})
	if err != nil {
		return offer, err
	}
	offer.Engine = spec.EngineHub
	offer.Proposal, err = resolve.ProposeMember(tunnel, member, a.config.TunnelName, w.Values)
	if err == nil && a.config.ShutDockerResolver {
		offer.Proposal.ShutDockerResolver()
	}
	return offer, resolve.AboutSecret(offer.Secret.Name, err)
}

// leaveOtherHubs follows a repeated ADD, which may have asked for another hub than the workload has now.
func (a *adder) leaveOtherHubs(ctx context.Context) {
	key, _ := a.Record.Hub()
	if err := hub.Leave(ctx, a.Node, hub.Departure{Key: a.Record.Key, Except: key.ContainerID}); err != nil {
		a.Log.Warn("another hub still lists the workload; its DEL will mend that", "error", fault.Message(err))
	}
}
