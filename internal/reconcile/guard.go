package reconcile

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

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

// GuardAnswered is [Guard] for a tunnel that must have answered before ctx ends. It sends empty
// datagrams to the discard port, so that the tunnel calls its server.
func GuardAnswered(ctx context.Context) (string, error) {
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		name, err := Guard()
		if err != nil {
			return "", err
		}
		link, err := netlinksafe.LinkByName(name)
		if err != nil || link.Attrs().Statistics.RxPackets > 0 {
			return name, err
		}
		for _, addr := range routing.SampleDestinations(link) {
			if conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, 9))); err == nil {
				_, _ = conn.Write(nil)
				_ = conn.Close()
			}
		}
		if !Sleep(ctx, pause) {
			return "", fmt.Errorf("the tunnel %s has not answered: check that its server runs and knows its key; keybridgectl list on the node shows both", name)
		}
	}
}
