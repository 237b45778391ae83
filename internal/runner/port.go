package runner

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Port is a port of the node's that leads into a namespace, as portmap takes it.
type Port struct {
	HostIP        string `json:"hostIP,omitempty"`
	HostPort      uint16 `json:"hostPort"`
	ContainerPort uint16 `json:"containerPort"`
	Protocol      string `json:"protocol"`
}

// ParsePort reads [ADDRESS:]NODE-PORT:PORT[/udp].
func ParsePort(text string) (Port, error) {
	ports, protocol, named := strings.Cut(strings.ToLower(strings.TrimSpace(text)), "/")
	if !named {
		protocol = "tcp"
	}
	colon := max(strings.LastIndexByte(ports, ':'), 0)
	address, outer, err := net.SplitHostPort(ports[:colon])
	if err != nil {
		address, outer = "", ports[:colon]
	}
	from, _ := strconv.ParseUint(outer, 10, 32)
	to, _ := strconv.ParseUint(ports[min(colon+1, len(ports)):], 10, 32)
	_, err = netip.ParseAddr(address)
	if address != "" && err != nil || min(from, to) == 0 || max(from, to) > 65535 || protocol != "tcp" && protocol != "udp" {
		return Port{}, errors.New("must be the node's port and then the program's, as in 8080:80, 127.0.0.1:8080:80 or 5353:53/udp")
	}
	return Port{address, uint16(from), uint16(to), protocol}, nil
}

// isPrivate reports whether only callers on the node's private networks may reach the port.
func (p Port) isPrivate() bool { return p.HostIP == "" }

// onNode has 0.0.0.0 for a port of every address.
func (p Port) onNode() netip.AddrPort {
	addr, err := netip.ParseAddr(p.HostIP)
	if err != nil {
		addr = netip.IPv4Unspecified()
	}
	return netip.AddrPortFrom(addr.Unmap(), p.HostPort)
}

func (p Port) forFirewall() firewall.Port {
	return firewall.Port{Protocol: p.Protocol, From: p.onNode(), To: p.ContainerPort, IsPrivate: p.isPrivate()}
}

func (p Port) forPasta() string {
	ports := fmt.Sprintf("%d:%d", p.HostPort, p.ContainerPort)
	if p.HostIP == "" {
		return ports
	}
	return p.HostIP + "/" + ports
}

func (p Port) overlaps(other Port) bool {
	mine := p.onNode().Addr()
	its := other.onNode().Addr()
	switch {
	case p.Protocol != other.Protocol || p.HostPort != other.HostPort:
		return false
	case p.isPrivate() || other.isPrivate():
		return true
	}
	return mine.Is4() == its.Is4() && (mine == its || mine.IsUnspecified() || its.IsUnspecified())
}

// checkPorts refuses a port that leads somewhere already, since one would take the other's callers.
func checkPorts(dir state.Dir, ports []Port) error {
	others := loadAll(dir)
	for i, port := range ports {
		name := fmt.Sprintf("%d/%s", port.HostPort, port.Protocol)
		if slices.ContainsFunc(ports[:i], port.overlaps) {
			return fmt.Errorf("the port %s is published twice: keep one", name)
		}
		for _, other := range others {
			if slices.ContainsFunc(other.Publish, port.overlaps) {
				return fmt.Errorf("the port %s is published by %s already: choose another", name, other.Name)
			}
		}
		if errors.Is(port.tryToBind(), unix.EADDRINUSE) {
			return fmt.Errorf("a program on this machine has the port %s already: choose another", name)
		}
	}
	return nil
}

func (p Port) tryToBind() (err error) {
	network := p.Protocol + "6"
	if p.onNode().Addr().Is4() {
		network = p.Protocol + "4"
	}
	var socket io.Closer
	if p.Protocol == "udp" {
		socket, err = net.ListenPacket(network, p.onNode().String())
	} else {
		socket, err = net.Listen(network, p.onNode().String())
	}
	if err != nil {
		return err
	}
	return socket.Close()
}

// routeReplies is for a UDP server that is bound to no address, whose replies would go into the tunnel. Its callers
// have the node's address, to which the kill switch lets only replies.
func (n *Namespace) routeReplies(ns *netns.NS) error {
	for _, port := range n.Publish {
		if port.Protocol != "udp" {
			continue
		}
		if err := routing.ReplyToGateway(ns, port.ContainerPort); err != nil {
			return fmt.Errorf("cannot route the replies of the port %d/udp: %w", port.ContainerPort, err)
		}
	}
	return nil
}
