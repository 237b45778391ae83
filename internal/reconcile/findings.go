package reconcile

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
)

// This file puts what has become of a traced datagram into words. It has no I/O.

const (
	engineCure = "if Docker or podman has lost its rules, run systemctl restart docker, or podman network reload --all"
	legacy     = "outside nftables, as by iptables-legacy"
)

// A tracedDatagram is all that is known of one datagram.
type tracedDatagram struct {
	endpoint  netip.AddrPort
	publicKey string
	hop       routing.NextHop
	// refused is set where the workload's own netfilter has dropped it.
	refused            bool
	inWorkload, onNode firewall.Trace

	nodeRoutes, nodeForwards bool
	// masquerades is set where the translation is keybridge's job, and wasTranslated where an older flow still has one.
	masquerades, wasTranslated bool
}

func (d tracedDatagram) blocked(cure, format string, args ...any) Trace {
	return Trace{Blocked: true, Finding: fmt.Sprintf("a datagram to %s ", d.endpoint) + fmt.Sprintf(format, args...), Cure: cure}
}

func (d tracedDatagram) judge() Trace {
	switch {
	case d.hop.Link == "":
		return d.blocked("use an Endpoint in an address family that the network has, or restart the workload",
			"has no route in the workload")
	case d.refused:
		return d.blocked("remove that rule", "is dropped in the workload's own namespace, %s", placeOf(d.inWorkload))
	case d.onNode.Reached == "" && d.hop.Unreachable:
		return d.blocked("bring its bridge on the node up, or restart the workload",
			"does not leave the workload, since %s does not answer on %s", d.hop.Addr, d.hop.Link)
	case d.onNode.Reached == "":
		return Trace{
			Finding: fmt.Sprintf("a datagram to %s leaves the workload, and is not seen on the node, as with macvlan or eBPF", d.endpoint),
			Cure:    "check the network's own policy, and " + d.serverCure(),
		}
	case d.onNode.Reached == firewall.Left || d.onNode.Reached == firewall.Delivered:
		return d.judgeDeparture()
	case d.onNode.Reached == firewall.Admitted && d.onNode.StoppedBy.Chain == "":
		return d.judgeRouting()
	}
	return d.blocked(d.firewallCure(), "is dropped %s of the node, %s", hookAfter[d.onNode.Reached], placeOf(d.onNode))
}

var hookAfter = map[firewall.Hook]string{
	firewall.Arrived: "at prerouting", firewall.Admitted: "at the input", firewall.Routed: "in the forwarding",
	firewall.Forwarded: "at postrouting",
}

func (d tracedDatagram) serverCure() string {
	return "that the server runs and knows the public key " + d.publicKey
}

func (d tracedDatagram) judgeRouting() Trace {
	switch {
	case !d.nodeForwards:
		sysctl := "net." + strings.ReplaceAll(routing.ForwardingSysctl(d.endpoint.Addr()), "/", ".")
		return d.blocked("run sysctl -w "+sysctl+"=1", "ends on the node, which does not forward")
	case !d.nodeRoutes:
		return d.blocked("bring the node's uplink up, or give it a route", "has no route on the node")
	}
	return d.blocked("check the node's ip rule, its rp_filter, and the forwarding of the workload's bridge",
		"is dropped by the node's routing")
}

func (d tracedDatagram) judgeDeparture() Trace {
	left := Trace{
		Finding: fmt.Sprintf("a datagram to %s leaves the node", d.endpoint), Cure: "check the way there and back, and " + d.serverCure(),
	}
	const untranslated = "leaves the node with the workload's own address %s, since no rule masquerades it"
	switch {
	case d.onNode.Reached == firewall.Delivered || d.onNode.Source != d.hop.Source:
		return left
	case d.masquerades:
		return d.blocked("run keybridgectl sync", untranslated, d.hop.Source)
	case d.wasTranslated:
		return d.blocked(engineCure, untranslated+" any more", d.hop.Source)
	}
	// That is right in a routed network.
	left.Finding = fmt.Sprintf("a datagram to %s "+untranslated, d.endpoint, d.hop.Source)
	left.Cure = engineCure + "; where that address is routed, " + left.Cure
	return left
}

func placeOf(trace firewall.Trace) string {
	c := trace.StoppedBy
	if c.Chain == "" {
		return legacy
	}
	how := "a rule"
	if trace.ByPolicy {
		how = "the policy"
	}
	place := fmt.Sprintf("by %s of the chain %q in the table %s %q", how, c.Chain, c.Family, c.Table)
	if o := ownerOf(trace); o.name != "" {
		return place + ", which is " + o.name + "'s"
	}
	return place
}

// An owner is a program that is known by the start of its tables' or chains' names.
type owner struct{ prefix, name, cure string }

var owners = []owner{
	{"firewalld", "firewalld", "put the workload's bridge into a zone that forwards, such as trusted; " + engineCure},
	{"ufw", "ufw", "run ufw route allow in on BRIDGE, with the workload's bridge"},
	{"DOCKER", "Docker", "run iptables -I DOCKER-USER -i BRIDGE -j ACCEPT with the workload's bridge, and accept the replies too"},
	{"netavark", "podman", "run podman network reload --all"},
	{"cali", "Calico", policyCure},
	{"KUBE-NWPLCY", "kube-router", policyCure},
	{"KUBE-POD-FW", "kube-router", policyCure},
	{"kube-network-policies", "kube-network-policies", policyCure},
}

const policyCure = "have the pod's NetworkPolicy allow UDP to that endpoint"

// ownerOf goes by the chain that has stopped a datagram. iptables' FORWARD is everybody's, so its policy goes by the chains before.
func ownerOf(trace firewall.Trace) owner {
	suspects := []firewall.ChainName{trace.StoppedBy}
	if trace.ByPolicy && trace.StoppedBy.Chain == "FORWARD" {
		suspects = slices.DeleteFunc(slices.Clone(trace.Visited),
			func(c firewall.ChainName) bool { return c.Table != trace.StoppedBy.Table })
	}
	for _, o := range owners {
		isOwn := func(c firewall.ChainName) bool {
			return strings.HasPrefix(c.Table, o.prefix) || strings.HasPrefix(c.Chain, o.prefix)
		}
		if slices.ContainsFunc(suspects, isOwn) {
			return o
		}
	}
	return owner{}
}

func (d tracedDatagram) firewallCure() string {
	if o := ownerOf(d.onNode); o.name != "" {
		return o.cure
	}
	return fmt.Sprintf("accept UDP from %s there, and its replies", d.hop.Source)
}
