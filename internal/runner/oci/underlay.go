package oci

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
)

// An underlay is what the engine has made.
type underlay struct {
	// name is that of the interface with the default route, and addresses are its own.
	name      string
	addresses []netip.Prefix
	// subnets holds those of every interface.
	subnets []netip.Prefix
}

func (u underlay) isNeighbour(addr netip.Addr) bool { return cidr.Set(u.subnets).Contains(addr) }

func findUnderlay(ns *netns.NS) (u underlay, err error) {
	links, linksErr := ns.Netlink.LinkList()
	routes, routesErr := ns.Netlink.RouteList(nil, netlink.FAMILY_ALL)
	if err := errors.Join(linksErr, routesErr); err != nil {
		return u, err
	}
	for _, link := range slices.DeleteFunc(links, isOwnTunnel) {
		addresses, err := globalAddresses(ns, link)
		if err != nil {
			return u, err
		}
		for _, address := range addresses {
			// pasta copies this machine's address, whose subnet is the LAN and has no containers.
			if link.Type() != "tuntap" {
				u.subnets = append(u.subnets, address.Masked())
			}
		}
		hasGateway := slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.LinkIndex == link.Attrs().Index && r.Gw != nil })
		if len(addresses) > 0 && (u.name == "" || hasGateway) {
			u.name = link.Attrs().Name
			u.addresses = addresses
		}
	}
	if u.name == "" {
		return u, errNoInterface
	}
	return u, nil
}

func isOwnTunnel(link netlink.Link) bool {
	return strings.HasPrefix(link.Attrs().Alias, datapath.OwnerPrefix) && wireguard.IsTunnel(link)
}

func globalAddresses(ns *netns.NS, link netlink.Link) (addresses []netip.Prefix, err error) {
	present, err := ns.Addresses(link)
	for _, address := range present {
		prefix, _ := netipx.FromStdIPNet(address.IPNet)
		if prefix.Addr().IsGlobalUnicast() {
			addresses = append(addresses, prefix)
		}
	}
	return addresses, err
}
