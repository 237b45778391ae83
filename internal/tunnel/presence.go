package tunnel

import (
	"errors"
	"net"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
)

// Find returns the name of the tunnel in this process's own namespace. It needs no privilege,
// and so sees the link, the rules and the routes, but not the firewall or the keys.
func Find(ownerPrefix string) (string, error) {
	links, err := netlinksafe.LinkList()
	if err != nil {
		return "", err
	}
	i := slices.IndexFunc(links, func(link netlink.Link) bool {
		return IsTunnel(link) && strings.HasPrefix(link.Attrs().Alias, ownerPrefix) && link.Attrs().Flags&net.FlagUp != 0
	})
	if i < 0 {
		return "", errors.New("there is no keybridge tunnel here, so traffic would leave in clear: check the workload's network and its secret")
	}
	rules, rulesErr := netlinksafe.RuleList(netlink.FAMILY_ALL)
	routes, routesErr := netlinksafe.RouteListFiltered(netlink.FAMILY_ALL,
		&netlink.Route{Table: tunnelTable, LinkIndex: links[i].Attrs().Index}, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_OIF)
	if len(routes) == 0 || !slices.ContainsFunc(rules, func(r netlink.Rule) bool { return r.Table == tunnelTable }) {
		return "", errors.Join(errors.New("nothing is routed into the tunnel: check bypass, and run keybridgectl sync on the node"), rulesErr, routesErr)
	}
	return links[i].Attrs().Name, nil
}
