// Package guard lets a workload make sure of its own tunnel, from inside and without a privilege.
package guard

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

var errSilent = errors.New("the tunnel has not answered")

// Find returns the name of the tunnel in this process's own namespace. It sees the link, the rules and
// the routes, but not the firewall or the keys.
func Find() (string, error) {
	links, err := netlinksafe.LinkList()
	if err != nil {
		return "", err
	}
	link := wireguard.Find(links)
	if link == nil || link.Attrs().Flags&net.FlagUp == 0 {
		return "", errors.New("there is no keybridge tunnel here, so traffic would leave in clear: " +
			"check the workload's network and its secret")
	}
	return link.Attrs().Name, routing.LeadsInto(link)
}

// Await is [Find] for a tunnel that must have answered before ctx ends.
func Await(ctx context.Context) (string, error) {
	pauses := &backoff.ExponentialBackOff{InitialInterval: 10 * time.Millisecond, Multiplier: 2, MaxInterval: 500 * time.Millisecond}
	name, err := backoff.Retry(ctx, findAnswered, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(0))
	if err != nil && errors.Is(err, context.Cause(ctx)) {
		return "", fmt.Errorf("the tunnel %s has not answered: check that its server runs and knows its key; "+
			"keybridgectl list on the node shows both", name)
	}
	return name, err
}

// findAnswered sends empty datagrams to the discard port through a tunnel that has not answered, so that it shakes hands.
func findAnswered() (string, error) {
	name, err := Find()
	if err != nil {
		return "", backoff.Permanent(err)
	}
	link, err := netlinksafe.LinkByName(name)
	if err != nil {
		return "", backoff.Permanent(err)
	}
	if hasAnswered(link) {
		return name, nil
	}
	for _, addr := range routing.SampleDestinations(link) {
		conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, datapath.GuardPort)))
		if err == nil {
			_, _ = conn.Write(nil)
			_ = conn.Close()
		}
	}
	return name, errSilent
}

func hasAnswered(link netlink.Link) bool {
	if !wireguard.LeadsToHub(link) {
		return link.Attrs().Statistics.RxPackets > 0
	}
	// A member also receives the hub's own errors, so it asks the hub.
	addresses, _ := netlinksafe.AddrList(link, netlink.FAMILY_V4) // Without any, it has IPv6.
	hub := spec.AddressesOf(spec.HubNumber)
	if len(addresses) == 0 {
		return isRefusedBy(hub[1])
	}
	return isRefusedBy(hub[0])
}

// isRefusedBy reports whether the hub refuses a datagram, which it does only while it hears its server.
func isRefusedBy(hub netip.Addr) bool {
	const patience = 50 * time.Millisecond
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(hub, datapath.GuardPort)))
	if err != nil {
		return false
	}
	defer conn.Close()
	_, _ = conn.Write(nil)
	_ = conn.SetReadDeadline(time.Now().Add(patience))
	_, err = conn.Read(make([]byte, 1))
	return errors.Is(err, unix.ECONNREFUSED)
}
