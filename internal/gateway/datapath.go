package gateway

import (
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
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// This file keeps the link and the table in line with the registry. Its callers hold the lock.

func (g *Gateway) openDatapath(engine spec.Engine) (err error) {
	key := wgtypes.Key(g.db.identity.WireGuardKey)
	g.publicKey = enrol.Key(key.PublicKey())
	g.hub = wireguard.NewHub(g.Link, "keybridge gateway "+datapath.Digest([]string{filepath.Clean(g.StateDir)}), engine, spec.Server{
		PrivateKey: secret.NewValue(key.String()), PublicKey: g.publicKey.String(), ListenPort: g.Port, Addresses: g.Addresses(ownSlot),
	})
	g.table, err = firewall.OpenGateway(g.Link)
	return err
}

// carries is false for a lease that ought to be gone, but whose removal the disk has not taken.
func (g *Gateway) carries(l *lease) bool { return !g.suspended[l.Ticket] && !g.misfit(l) }

func (g *Gateway) policy() firewall.GatewayPolicy {
	peers := map[string][]netip.Addr{}
	for _, l := range g.pick(g.carries) {
		peers[l.profile] = append(peers[l.profile], g.addrs(l.Slot)...)
	}
	p := firewall.GatewayPolicy{Link: g.Link, Addresses: g.Addresses(ownSlot), DNS: g.DNS}
	for _, name := range slices.Sorted(maps.Keys(g.Profiles)) {
		profile := g.Profiles[name].Profile
		profile.Peers = peers[name]
		p.Profiles = append(p.Profiles, profile)
	}
	return p
}

func (g *Gateway) peersOf(leases ...*lease) wireguard.Peers {
	peers := wireguard.Peers{}
	for _, l := range leases {
		for _, addr := range g.addrs(l.Slot) {
			peers[wgtypes.Key(l.PublicKey)] = append(peers[wgtypes.Key(l.PublicKey)], cidr.Single(addr))
		}
	}
	return peers
}

// admit carries a lease. Its address is in its profile's set before any packet can come from it.
func (g *Gateway) admit(l, former *lease) error {
	if former == nil {
		if err := g.table.Admit(l.profile, g.addrs(l.Slot)); err != nil {
			return err
		}
		return g.hub.Change(g.peersOf(l))
	} else if former.PublicKey == l.PublicKey {
		return nil
	}
	return g.hub.Change(g.peersOf(l), wgtypes.Key(former.PublicKey))
}

// restore brings back whatever is missing, and returns what that was. Unless thorough is set, it takes
// the peers to be right while the link and the rules are.
func (g *Gateway) restore(thorough bool) (parts []datapath.Part, err error) {
	thorough = thorough || g.broken != nil
	defer func() { g.broken = err }()
	const partTable, partForwarding datapath.Part = "table", "forwarding"
	if !g.table.HasRules() || thorough && !g.table.Has(g.policy()) {
		if err := g.table.Install(g.policy()); err != nil {
			return nil, err
		}
		parts = append(parts, partTable)
	}
	some, err := g.hub.Restore()
	if parts = append(parts, some...); err != nil {
		return parts, err
	}
	if changed, err := enableForwarding(g.Subnets); err != nil {
		return parts, err
	} else if changed {
		parts = append(parts, partForwarding)
	}
	if !thorough && len(parts) == 0 {
		return nil, nil
	}
	found, changed, err := g.hub.SetPeers(g.peersOf(g.pick(g.carries)...))
	if changed {
		parts = append(parts, datapath.PartPeers)
	}
	for _, peer := range found {
		if l := g.byKey[enrol.Key(peer.PublicKey)]; l != nil && l.received != peer.ReceiveBytes {
			l.silent, l.received = 0, peer.ReceiveBytes
		}
	}
	if len(parts) > 0 {
		err = errors.Join(err, g.forgetFlows())
	}
	return parts, err
}

// forgetFlows removes the connections whose NAT is not their profile's now. The next holder of an
// address could otherwise go on with them, and so leave by another profile's source.
func (g *Gateway) forgetFlows() error {
	holders := map[netip.Addr]*lease{}
	for _, l := range g.pick(g.carries) {
		for _, addr := range g.addrs(l.Slot) {
			holders[addr] = l
		}
	}
	own := g.addrs(ownSlot)
	return firewall.ForgetFlows(g.Subnets[:], func(source, seenAs netip.Addr) bool {
		l := holders[source]
		if l == nil {
			return (g.Subnets[0].Contains(source) || g.Subnets[1].Contains(source)) && !slices.Contains(own, source)
		}
		wanted := g.Profiles[l.profile].SourceFor(source)
		return seenAs == source || wanted.IsValid() && seenAs != wanted
	})
}

// end removes leases, and tickets with them.
func (g *Gateway) end(why string, leases []*lease, tickets ...string) error {
	if len(leases)+len(tickets) == 0 {
		return nil
	}
	err := g.remove(leases, tickets...)
	for _, l := range leases {
		if err == nil {
			g.log.Info("a lease has ended", "why", why, "ticket", l.Ticket, "profile", l.profile, "addresses", fmt.Sprint(l.Addresses))
		}
	}
	if !g.serving && !g.hub.Outlived() {
		return err
	}
	_, restoreErr := g.restore(true)
	return errors.Join(err, restoreErr)
}

// age counts a while of silence against every lease, and ends those that have had their time. It goes
// by ticks and not by the clock, so that time in which the gateway did not run does not count.
func (g *Gateway) age(by time.Duration) error {
	return g.end("its peer is silent", g.pick(func(l *lease) bool {
		l.silent += by
		return l.silent > g.LeaseTime+by
	}))
}
