package routing

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// This file turns IP forwarding on for a gateway, without making its machine a router for anybody else.
//
// The kernel takes any value but 0 for on. A gateway writes 2 and all other software writes 1, so each sysctl says who has
// turned it on. When Docker or an operator turns forwarding on later, the gateway sees that and stops guarding the links.

const (
	off, onForGateway = "0", "2"

	conf4, conf6 = "/proc/sys/net/ipv4/conf/", "/proc/sys/net/ipv6/conf/"
	forwarding6  = conf6 + "all/forwarding"

	// guardPriority comes just before the main table, so that the machine's own rules still decide what it receives.
	guardPriority = 32765
)

// sysctl returns an empty string for one that cannot be read. Writing it says what is wrong.
func sysctl(path string) string {
	value, _ := os.ReadFile(path)
	return strings.TrimSpace(string(value))
}

func setSysctl(path, value string) error { return os.WriteFile(path, []byte(value), 0) }

// turnOn adds a difference for a sysctl that is off.
func turnOn(differences *datapath.Differences, part datapath.Part, path string) {
	if sysctl(path) != off {
		return
	}
	differences.Add(part, func() error {
		// A link may go at any time.
		return datapath.Ignore(setSysctl(path, onForGateway), unix.ENOENT)
	})
}

func isGatewayLink(link netlink.Link) bool {
	return strings.HasPrefix(link.Attrs().Alias, datapath.GatewayLabel)
}

// GuardedLinks lists the links that forward only for a gateway, or are about to: first IPv4's, then IPv6's.
func (f Fence) GuardedLinks() (guarded [2][]string, err error) {
	isForGateway := func(of family, path string) bool {
		value := sysctl(path)
		return value == onForGateway || value == off && f.carries(of)
	}
	guards4 := sysctl(conf4+"all/forwarding") == off
	guards6 := isForGateway(families[1], forwarding6)
	if !guards4 && !guards6 {
		return guarded, nil
	}
	links, err := netns.Own().Netlink.LinkList()
	for _, link := range links {
		name := link.Attrs().Name
		if name == "lo" || isGatewayLink(link) {
			continue
		}
		if guards4 && isForGateway(families[0], conf4+name+"/forwarding") {
			guarded[0] = append(guarded[0], name)
		}
		if guards6 && sysctl(conf6+name+"/force_forwarding") != "1" {
			guarded[1] = append(guarded[1], name)
		}
	}
	return guarded, err
}

// guardRules stop what comes in by a guarded link and is not for a peer, also while the gateway's table is gone.
func guardRules(of family, links []string) []*netlink.Rule {
	list := ruleList{family: of}
	for _, link := range links {
		rule := list.addLookup(guardPriority, link, 0)
		rule.Mask = new(uint32(datapath.GatewayMark))
		rule.Type = nl.FR_ACT_BLACKHOLE
	}
	return list.rules
}

// compareForwarding must be applied after the guards. IPv4 has a switch for each link, and IPv6 has one for the machine.
func (f Fence) compareForwarding() (differences datapath.Differences) {
	if f.carries(families[0]) {
		for _, link := range append(slices.Clone(f.Guarded[0]), f.Link) {
			turnOn(&differences, datapath.PartForwarding, conf4+link+"/forwarding")
		}
	}
	if f.carries(families[1]) && sysctl(forwarding6) == off {
		differences.Add(datapath.PartForwarding, func() error { return setForwarding6(onForGateway) })
	}
	return differences
}

// setForwarding6 leaves each link the host or the router that it is. The kernel would make all of them the same, and would
// drop the default routes that have been advertised to a link unless its accept_ra is 2.
func setForwarding6(value string) (err error) {
	roles, _ := filepath.Glob(conf6 + "*/forwarding")
	roles = slices.DeleteFunc(roles, func(path string) bool { return path == forwarding6 })
	advertisements, _ := filepath.Glob(conf6 + "*/accept_ra")
	paths := slices.Concat(roles, advertisements)
	before := map[string]string{}
	for _, path := range paths {
		before[path] = sysctl(path)
	}
	for _, path := range advertisements {
		if before[path] == "1" {
			err = errors.Join(err, setSysctl(path, "2"))
		}
	}
	err = errors.Join(err, setSysctl(forwarding6, value))
	for _, path := range paths {
		if sysctl(path) != before[path] {
			err = errors.Join(err, setSysctl(path, before[path]))
		}
	}
	if err != nil {
		return fmt.Errorf("cannot set net.ipv6.conf.all.forwarding: %w", err)
	}
	return nil
}

// restoreSysctls turns off what gateways have turned on, unless the machine still has the link of one.
func restoreSysctls() error {
	links, err := netns.Own().Netlink.LinkList()
	if err != nil || slices.ContainsFunc(links, isGatewayLink) {
		return err
	}
	for _, link := range links {
		for _, name := range []string{"forwarding", "src_valid_mark"} {
			path := conf4 + link.Attrs().Name + "/" + name
			if sysctl(path) == onForGateway {
				err = errors.Join(err, setSysctl(path, off))
			}
		}
	}
	if sysctl(forwarding6) == onForGateway {
		err = errors.Join(err, setForwarding6(off))
	}
	return err
}
