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

// A journey is all that is known of one datagram.
type journey struct {
	endpoint  netip.AddrPort
	publicKey string
	hop       routing.NextHop
	// refused is set where the workload's own netfilter has dropped it.
	refused            bool
	inWorkload, onNode firewall.Trail

	nodeRoutes, nodeForwards bool
	// masquerades is set where the translation is keybridge's job, and wasTranslated where an older flow still has one.
	masquerades, wasTranslated bool
}

func (j journey) blocked(cure, format string, args ...any) Trace {
	return Trace{Blocked: true, Finding: fmt.Sprintf("a datagram to %s ", j.endpoint) + fmt.Sprintf(format, args...), Cure: cure}
}

func (j journey) judge() Trace {
	switch {
	case j.hop.Link == "":
		return j.blocked("use an Endpoint in an address family that the network has, or restart the workload",
			"has no route in the workload")
	case j.refused:
		return j.blocked("remove that rule", "is dropped in the workload's own namespace, %s", placeOf(j.inWorkload))
	case j.onNode.Reached == "" && j.hop.Unreachable:
		return j.blocked("bring its bridge on the node up, or restart the workload",
			"does not leave the workload, since %s does not answer on %s", j.hop.Addr, j.hop.Link)
	case j.onNode.Reached == "":
		return Trace{
			Finding: fmt.Sprintf("a datagram to %s leaves the workload, and is not seen on the node, as with macvlan or eBPF", j.endpoint),
			Cure:    "check the network's own policy, and " + j.serverCure(),
		}
	case j.onNode.Reached == firewall.Left || j.onNode.Reached == firewall.Delivered:
		return j.judgeDeparture()
	case j.onNode.Reached == firewall.Admitted && j.onNode.StoppedBy.Chain == "":
		return j.judgeRouting()
	}
	return j.blocked(j.firewallCure(), "is dropped %s of the node, %s", hookAfter[j.onNode.Reached], placeOf(j.onNode))
}

var hookAfter = map[firewall.Station]string{
	firewall.Arrived: "at prerouting", firewall.Admitted: "at the input", firewall.Routed: "in the forwarding",
	firewall.Forwarded: "at postrouting",
}

func (j journey) serverCure() string {
	return "that the server runs and knows the public key " + j.publicKey
}

func (j journey) judgeRouting() Trace {
	switch {
	case !j.nodeForwards:
		sysctl := "net." + strings.ReplaceAll(forwardingSysctl(j.endpoint.Addr()), "/", ".")
		return j.blocked("run sysctl -w "+sysctl+"=1", "ends on the node, which does not forward")
	case !j.nodeRoutes:
		return j.blocked("bring the node's uplink up, or give it a route", "has no route on the node")
	}
	return j.blocked("check the node's ip rule, its rp_filter, and the forwarding of the workload's bridge",
		"is dropped by the node's routing")
}

func (j journey) judgeDeparture() Trace {
	left := Trace{
		Finding: fmt.Sprintf("a datagram to %s leaves the node", j.endpoint), Cure: "check the way there and back, and " + j.serverCure(),
	}
	const untranslated = "leaves the node with the workload's own address %s, since no rule masquerades it"
	switch {
	case j.onNode.Reached == firewall.Delivered || j.onNode.Source != j.hop.Source:
		return left
	case j.masquerades:
		return j.blocked("run keybridgectl sync", untranslated, j.hop.Source)
	case j.wasTranslated:
		return j.blocked(engineCure, untranslated+" any more", j.hop.Source)
	}
	// That is right in a routed network.
	left.Finding = fmt.Sprintf("a datagram to %s "+untranslated, j.endpoint, j.hop.Source)
	left.Cure = engineCure + "; where that address is routed, " + left.Cure
	return left
}

func placeOf(trail firewall.Trail) string {
	c := trail.StoppedBy
	if c.Chain == "" {
		return legacy
	}
	how := "a rule"
	if trail.ByPolicy {
		how = "the policy"
	}
	place := fmt.Sprintf("by %s of the chain %q in the table %s %q", how, c.Chain, c.Family, c.Table)
	if o := ownerOf(trail); o.name != "" {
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
func ownerOf(trail firewall.Trail) owner {
	suspects := []firewall.ChainName{trail.StoppedBy}
	if trail.ByPolicy && trail.StoppedBy.Chain == "FORWARD" {
		suspects = slices.DeleteFunc(slices.Clone(trail.Visited),
			func(c firewall.ChainName) bool { return c.Table != trail.StoppedBy.Table })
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

func (j journey) firewallCure() string {
	if o := ownerOf(j.onNode); o.name != "" {
		return o.cure
	}
	return fmt.Sprintf("accept UDP from %s there, and its replies", j.hop.Source)
}
