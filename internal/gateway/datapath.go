package gateway

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/gateway/via"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// This file keeps the link and the table in line with the registry. Its callers hold the lock.

// describeDevice describes the WireGuard link, with the database's identity. It changes nothing on the machine.
func (g *Gateway) describeDevice(engine spec.Engine) {
	key := wgtypes.Key(g.db.identity.WireGuardKey)
	g.publicKey = enrol.Key(key.PublicKey())
	label := datapath.GatewayLabel + datapath.Digest([]string{filepath.Clean(g.StateDir)})
	g.device = wireguard.NewGateway(g.Link, label, engine, spec.Server{
		PrivateKey: secret.NewValue(key.String()), PublicKey: g.publicKey.String(), ListenPort: g.Port,
		Addresses: g.Addresses(config.OwnSlot),
	})
}

// carries reports whether a lease is to have a tunnel. It is not if its profile is unserved, or if only a failed write has kept it.
func (g *Gateway) carries(l *lease) bool {
	return !g.suspended[l.Ticket] && !g.unserved[l.Profile] && g.misfit(l) == ""
}

// findFence looks at the machine's links and routing rules, and reports whether the table has to change with them.
func (g *Gateway) findFence() (hasChanged bool, err error) {
	f := routing.Fence{
		Link: g.Link, Subnets: slices.DeleteFunc(slices.Clone(g.Subnets[:]), func(p netip.Prefix) bool { return !p.IsValid() }),
		Exits: g.exitLinks(),
	}
	f.Guarded, err = f.GuardedLinks()
	if err != nil {
		return false, err
	}
	sourceRules, err := routing.ListSourceRules()
	if err != nil {
		return false, err
	}
	marks := map[string]int{}
	for _, name := range slices.Sorted(maps.Keys(g.Profiles)) {
		p := g.Profiles[name]
		rules := sourceRules.For(p.Sources)
		switch {
		case p.Via != "":
			marks[name] = slices.Index(g.Exits, p.Via) + 1
		case len(rules) > 0:
			if !slices.ContainsFunc(f.Sources, rules.Equal) {
				f.Sources = append(f.Sources, rules)
			}
			marks[name] = f.SourceMark(slices.IndexFunc(f.Sources, rules.Equal))
		}
	}
	if len(f.Exits)+len(f.Sources) > datapath.RouteBits {
		return false, fmt.Errorf("the profiles leave by more than %d different tunnels and routing tables, which is the limit",
			datapath.RouteBits)
	}
	hasChanged = !maps.Equal(marks, g.routeMarks) || !slices.EqualFunc(f.Guarded[:], g.fence.Guarded[:], slices.Equal)
	g.fence = f
	g.routeMarks = marks
	return hasChanged, nil
}

func (g *Gateway) policy() firewall.GatewayPolicy {
	peers := map[string][]netip.Addr{}
	for _, l := range g.pick(g.carries) {
		peers[l.Profile] = append(peers[l.Profile], g.Addrs(l.Slot)...)
	}
	p := firewall.GatewayPolicy{Link: g.Link, Addresses: g.Addresses(config.OwnSlot), DNS: g.DNS, Guarded: g.fence.Guarded, Port: g.Port}
	for _, name := range slices.Sorted(maps.Keys(g.Profiles)) {
		profile := g.Profiles[name].Profile
		profile.Peers = peers[name]
		profile.Targets = g.targets(g.Profiles[name])
		profile.RouteMark = g.routeMarks[name]
		if secret := g.Profiles[name].Via; secret != "" {
			profile.Exit = firewall.Exit{Link: via.LinkOf(g.Link, secret), DNS: g.exits[secret].DNS}
		}
		p.Profiles = append(p.Profiles, profile)
	}
	return p
}

func (g *Gateway) peersOf(leases ...*lease) wireguard.Peers {
	peers := wireguard.Peers{}
	for _, l := range leases {
		for _, addr := range g.Addrs(l.Slot) {
			peers[wgtypes.Key(l.PublicKey)] = append(peers[wgtypes.Key(l.PublicKey)], cidr.Single(addr))
		}
	}
	return peers
}

// carry applies saved changes to the datapath.
func (g *Gateway) carry(changes []change) error {
	changesSlot := slices.ContainsFunc(changes, func(c change) bool { return c.former != nil && c.hasNewSlot() })
	if g.broken == nil && !changesSlot && g.admit(changes) == nil {
		return nil
	}
	for _, c := range changes {
		if c.former != nil && c.hasNewSlot() {
			g.vacate(c.former, "it has asked for another address")
		}
	}
	_, err := g.restore(true)
	return err
}

// admit takes a time that does not depend on the other leases. An address is in its profile's set before any packet can come from it.
func (g *Gateway) admit(changes []change) error {
	joining := map[string][]netip.Addr{}
	var keyed []*lease
	var retired []wgtypes.Key
	for _, c := range changes {
		if c.former == nil {
			joining[c.now.Profile] = append(joining[c.now.Profile], g.Addrs(c.now.Slot)...)
		}
		// One batch can have two changes of a lease.
		if c.former == nil || c.former.PublicKey != c.now.PublicKey {
			keyed = append(keyed, g.leases[c.now.key])
		}
		if c.former != nil && g.byKey[c.former.PublicKey] == nil {
			retired = append(retired, wgtypes.Key(c.former.PublicKey))
		}
	}
	for profile, addrs := range joining {
		if err := g.table.Admit(profile, addrs); err != nil {
			return err
		}
	}
	if keyed == nil {
		return nil
	}
	g.hasNewcomers = g.hasNewcomers || len(joining) > 0
	return g.device.Change(g.peersOf(keyed...), retired...)
}

// restore brings back whatever is missing, and returns what that was. Unless thorough is set, it takes
// the peers to be right while the link and the rules are.
func (g *Gateway) restore(thorough bool) (parts []datapath.Part, err error) {
	defer func() { g.broken = err }()
	hasChanged, err := g.findFence()
	if err != nil {
		return nil, err
	}
	thorough = thorough || hasChanged || g.broken != nil
	const partTable datapath.Part = "table"
	if !g.table.HasRules() || thorough && !g.table.Has(g.policy()) {
		g.noteBlocked() // The new table starts without them.
		if err := g.table.Install(g.policy()); err != nil {
			return nil, err
		}
		parts = append(parts, partTable)
	}
	some, err := g.device.Restore()
	parts = append(parts, some...)
	if err != nil {
		return parts, err
	}
	some, err = datapath.Converge(g.fence.Compare)
	parts = append(parts, some...)
	if err != nil {
		return parts, fmt.Errorf("cannot set the routing rules and IP forwarding: %w", err)
	}
	if !thorough && len(parts) == 0 {
		return nil, nil
	}
	if err := g.acceptGaps(); err != nil {
		return parts, err
	}
	found, changed, err := g.device.SetPeers(g.peersOf(g.pick(g.carries)...))
	if changed {
		parts = append(parts, datapath.PartPeers)
	}
	for _, peer := range found {
		l := g.byKey[enrol.Key(peer.PublicKey)]
		if l != nil && l.received != peer.ReceiveBytes {
			l.silent = 0
			l.received = peer.ReceiveBytes
		}
	}
	if len(parts) > 0 {
		err = errors.Join(err, g.forgetFlows())
	}
	if hasChanged {
		return nil, err // It has followed a new link or rule of the machine's, and nothing was damaged.
	}
	return parts, err
}

// forgetFlows removes the connections whose NAT is not their profile's now. The next holder of an
// address could otherwise go on with them, and so leave by another profile's source. In a group, one
// without a holder may be another replica's, whose workload is yet to come.
func (g *Gateway) forgetFlows() error {
	isAlone := g.IdentityFile == ""
	hubAddresses := spec.AddressesOf(spec.FirstMember) // The gateway is the only member of each of its hubs.
	err := firewall.ForgetFlows(g.Subnets[:], func(c firewall.Connection) bool {
		slot, isPeers := g.SlotOf(c.From.Addr())
		l := g.bySlot[slot]
		if !isPeers || l == nil || !g.carries(l) {
			return isPeers && (isAlone || g.vacated[slot])
		}
		p := g.Profiles[l.Profile]
		wanted := p.SourceFor(c.From.Addr())
		hasChangedWay := (p.Via != "") != slices.Contains(hubAddresses[:], c.SeenAs.Addr())
		return g.vacated[slot] || hasChangedWay || !c.HasSourceNAT() || wanted.IsValid() && c.SeenAs.Addr() != wanted
	})
	if err == nil {
		clear(g.vacated)
		g.hasNewcomers = false
	}
	return err
}

// vacate logs that a lease has lost its addresses, and marks their connections to be forgotten.
func (g *Gateway) vacate(l *lease, why string) {
	g.log.Info("a lease has ended", "why", why, "addresses", fmt.Sprint(l.Addresses), l.holder())
	// A standby's copies of the connections are in use elsewhere.
	if !g.unserved[l.Profile] {
		g.vacated[l.Slot] = true
	}
}

// end removes leases, and stored tickets with them.
func (g *Gateway) end(why func(*lease) string, leases []*lease, tickets ...string) error {
	if len(leases)+len(tickets) == 0 {
		return nil
	}
	err := g.remove(leases, tickets...)
	for _, l := range leases {
		if err == nil {
			g.vacate(l, why(l))
		}
	}
	if !g.serving && !g.device.Outlived() {
		return err
	}
	_, restoreErr := g.restore(true)
	return errors.Join(err, restoreErr)
}

func because(why string) func(*lease) string { return func(*lease) string { return why } }

func (g *Gateway) endMisfits() error {
	return g.end(g.misfit, g.pick(func(l *lease) bool { return g.misfit(l) != "" }))
}

// age adds to the silence of every lease, and ends those that have been silent for longer than leaseTime. It goes
// by ticks and not by the clock, so that time in which the gateway did not run does not count.
func (g *Gateway) age(by time.Duration) error {
	return g.end(because("its peer is silent"), g.pick(func(l *lease) bool {
		l.silent += by
		return l.silent > g.LeaseTime+by
	}))
}

// removeDatapath removes the link first, so that it never exists without the rules and the table that confine it.
func (g *Gateway) removeDatapath() error {
	if err := g.device.Remove(); err != nil {
		return err
	}
	_, tunnelsErr := g.tunnels.Hold(context.Background(), nil)
	return errors.Join(tunnelsErr, routing.RemoveFence(g.Link), g.table.Remove(), g.restoreSysctls())
}
