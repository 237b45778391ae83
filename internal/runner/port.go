package runner

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"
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
	if _, err := netip.ParseAddr(address); address != "" && err != nil || min(from, to) == 0 || max(from, to) > 65535 || protocol != "tcp" && protocol != "udp" {
		return Port{}, errors.New("must be the node's port and then the program's, as in 8080:80, 127.0.0.1:8080:80 or 5353:53/udp")
	}
	return Port{address, uint16(from), uint16(to), protocol}, nil
}

// onNode has 0.0.0.0 for a port of every address.
func (p Port) onNode() netip.AddrPort {
	addr, err := netip.ParseAddr(p.HostIP)
	if err != nil {
		addr = netip.IPv4Unspecified()
	}
	return netip.AddrPortFrom(addr.Unmap(), p.HostPort)
}
