package reconcile

import (
	"errors"
	"net"

	"github.com/containernetworking/plugins/pkg/netlinksafe"

	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
)

// Guard returns the name of the tunnel in this process's own namespace. It needs no privilege,
// and so sees the link, the rules and the routes, but not the firewall or the keys.
func Guard() (string, error) {
	links, err := netlinksafe.LinkList()
	if err != nil {
		return "", err
	}
	link := wireguard.Find(links)
	if link == nil || link.Attrs().Flags&net.FlagUp == 0 {
		return "", errors.New("there is no keybridge tunnel here, so traffic would leave in clear: check the workload's network and its secret")
	}
	return link.Attrs().Name, routing.LeadsInto(link)
}
