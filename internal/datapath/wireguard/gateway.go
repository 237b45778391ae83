package wireguard

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const hubMTU = 1500 - spec.Overhead

// Gateway is a gateway's link, in this process's namespace: one key, a fixed port, and a peer for each lease.
// The kernel's outlives the process.
type Gateway struct {
	link     Link
	embedded *worker.Embedded
}

// NewGateway touches nothing. Of the server it takes the key, the port, and the addresses with their subnets.
func NewGateway(name, owner string, engine spec.Engine, server spec.Server) *Gateway {
	tunnel := &spec.Tunnel{Spec: &spec.Spec{Link: name, Servers: []spec.Server{server}}, Choices: spec.Choices{Engine: engine, MTU: hubMTU}}
	return &Gateway{link: Link{NS: netns.Own(), Tunnel: tunnel, Owner: owner}}
}

// find returns the link, or nil. One that a kill has left without its label has no address yet.
func (g *Gateway) find() (netlink.Link, error) {
	l := &g.link
	link, err := l.NS.Link(l.Spec.Link)
	if link == nil {
		return nil, err
	}
	addresses, _ := l.NS.Addresses(link)
	if !l.owns(link) || link.Attrs().Alias == "" && len(addresses) > 0 {
		return nil, fmt.Errorf("the link %s is not this gateway's: delete it, or set link to another name", l.Spec.Link)
	}
	return link, nil
}

// Restore makes the link with its addresses and routes, and returns the parts that were not right.
func (g *Gateway) Restore() (parts []datapath.Part, err error) {
	l := &g.link
	link, err := g.find()
	if err != nil {
		return nil, err
	}
	if link == nil || link.Type() != l.engine().linkType() {
		if err := g.create(); err != nil {
			return nil, fmt.Errorf("cannot make the link %s: %w", l.Spec.Link, err)
		}
		parts = append(parts, datapath.PartLink)
	}
	changed, err := datapath.Converge(l.CompareSettings, l.CompareAddresses, g.compareRoutes)
	parts = append(parts, changed...)
	if g.embedded != nil && len(parts) > 0 {
		g.embedded.FollowMTU()
	}
	return parts, err
}

func (g *Gateway) create() error {
	l := &g.link
	err := g.Remove()
	if err != nil {
		return err
	}
	if l.Choices.Engine == spec.EngineKernel {
		return l.engine().create(0)
	}
	fd, err := l.openTUN()
	if err != nil {
		return err
	}
	embedded, err := worker.Embed(fd, l.Server().ListenPort)
	if err == nil {
		g.embedded = embedded
	}
	return err
}

func (g *Gateway) compareRoutes() (differences datapath.Differences, _ error) {
	l := &g.link
	link, err := l.netlink()
	if err != nil {
		return nil, err
	}
	routes, err := l.NS.Netlink.RouteList(link, netlink.FAMILY_ALL)
	for _, address := range l.Server().Addresses {
		if isIPv6(address) && l.LostIPv6() {
			return nil, errors.New("IPv6 is disabled here: enable it, or take the IPv6 subnet out of subnets")
		}
		route := &netlink.Route{LinkIndex: link.Attrs().Index, Dst: netipx.PrefixIPNet(address.Masked())}
		if !slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.Dst.String() == route.Dst.String() }) {
			differences.Add(datapath.PartRoutes, func() error {
				if err := l.NS.Netlink.RouteAdd(route); err != nil {
					return fmt.Errorf("%s may be in use on this machine: choose other subnets: %w", route.Dst, err)
				}
				return nil
			})
		}
	}
	return differences, err
}

// Peers maps each public key to its addresses.
type Peers map[wgtypes.Key][]netip.Prefix

func (g *Gateway) configure(config wgtypes.Config) error {
	if g.embedded != nil {
		return g.embedded.Configure(config)
	}
	return kernel{&g.link}.configure(config)
}

// Change adds peers and removes others, in a time that does not depend on how many there are.
func (g *Gateway) Change(add Peers, remove ...wgtypes.Key) error {
	var config wgtypes.Config
	for key, addresses := range add {
		peer := wgtypes.PeerConfig{PublicKey: key, ReplaceAllowedIPs: true}
		for _, address := range addresses {
			peer.AllowedIPs = append(peer.AllowedIPs, *netipx.PrefixIPNet(address))
		}
		config.Peers = append(config.Peers, peer)
	}
	for _, key := range remove {
		config.Peers = append(config.Peers, wgtypes.PeerConfig{PublicKey: key, Remove: true})
	}
	return g.configure(config)
}

// SetPeers gives the device its key, its port and just these peers, whose addresses are sorted. It
// leaves the sessions of those that are right, and returns all as it has found them.
func (g *Gateway) SetPeers(wanted Peers) (found []wgtypes.Peer, changed bool, err error) {
	device := kernel{&g.link}.device
	if g.embedded != nil {
		device = g.embedded.Device
	}
	d, err := device()
	if err != nil {
		return nil, false, err
	}
	server := g.link.Server()
	present := peersOf(d)
	add := Peers{}
	changed = d.PublicKey.String() != server.PublicKey || g.link.needsOtherPort(d)
	if changed {
		err := g.configure(wgtypes.Config{PrivateKey: new(key(server.PrivateKey.Reveal())), ListenPort: new(int(server.ListenPort))})
		if err != nil {
			return nil, true, fmt.Errorf("cannot give the link its key and the port %d: %w", server.ListenPort, err)
		}
	}
	for key, addresses := range wanted {
		if have := present[key]; have == nil || !slices.Equal(allowedIPsOf(have), addresses) {
			add[key] = addresses
		}
		delete(present, key)
	}
	if len(add)+len(present) == 0 {
		return d.Peers, changed, nil
	}
	return d.Peers, true, g.Change(add, slices.Collect(maps.Keys(present))...)
}

// Remove takes the link away, if there is one.
func (g *Gateway) Remove() error {
	if g.embedded != nil {
		g.embedded.Close()
		g.embedded = nil
	}
	link, err := g.find()
	if link == nil {
		return err
	}
	return g.link.NS.Netlink.LinkDel(link)
}

// Outlived reports whether an earlier process has left the link behind, still carrying.
func (g *Gateway) Outlived() bool {
	link, _ := g.find()
	return link != nil && link.Type() == kernel{}.linkType()
}
