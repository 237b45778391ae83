package config

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// This file says where a profile's workloads may go.

// maxPortRanges counts the different ones in a profile. Each is a rule that its packets may have to pass.
const maxPortRanges = 256

// A Destination is one entry of a profile's list. It has either a Host or a Prefix.
type Destination struct {
	// Text is the entry as the file has it.
	Text   string
	Host   string
	Prefix netip.Prefix
	// Ports is zero for all traffic.
	Ports spec.PortRange
	// IsExcluded takes the Prefix out of the other entries.
	IsExcluded bool
}

// ParseDestination reads a CIDR or a host's name, with an optional :PORT or :FROM-TO, and /udp after that.
func ParseDestination(text string) (d Destination, err error) {
	d.Text = text
	switch {
	case strings.Contains(text, "://"):
		return d, errors.New("is a URL: write only its host and port, as in api.partner.example:443")
	case strings.Contains(text, "*"):
		return d, errors.New("has a wildcard, which the gateway cannot look up: list each name")
	}
	text, d.IsExcluded = strings.CutPrefix(text, "!")
	where, ports, hasPorts := cutPorts(text)
	if hasPorts {
		d.Ports, err = parsePorts(ports)
	}
	if err != nil {
		return d, err
	}
	host := strings.TrimSuffix(strings.ToLower(where), ".")
	address, _, _ := strings.Cut(where, "/")
	_, notAddress := netip.ParseAddr(address)
	switch {
	case enrol.IsHostName(host):
		d.Host = host
	case notAddress == nil:
		d.Prefix, err = cidr.Parse(where)
	default:
		err = errors.New("must be a CIDR, or a host's whole name in ASCII without a path, as in api.partner.example:443")
	}
	if err != nil && strings.Count(where, ":") > 1 {
		return d, fmt.Errorf("%w; before a port, an IPv6 range stands in brackets, as in [2001:db8::/32]:443", err)
	}
	if err == nil && d.IsExcluded && (hasPorts || d.Host != "") {
		return d, errors.New("may have only a CIDR after '!', and no name or port")
	}
	return d, err
}

// cutPorts takes several colons for an IPv6 range, unless that is in brackets.
func cutPorts(text string) (where, ports string, hasPorts bool) {
	if inner, isBracketed := strings.CutPrefix(text, "["); isBracketed {
		where, ports, hasPorts = strings.Cut(inner, "]:")
		return strings.TrimSuffix(where, "]"), ports, hasPorts
	}
	if strings.Count(text, ":") > 1 {
		return text, "", false
	}
	return strings.Cut(text, ":")
}

func parsePorts(text string) (spec.PortRange, error) {
	numbers, protocol, hasProtocol := strings.Cut(strings.ToLower(text), "/")
	if !hasProtocol {
		protocol = "tcp"
	}
	from, to, isRange := strings.Cut(numbers, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.ParseUint(from, 10, 16)
	last, lastErr := strconv.ParseUint(to, 10, 16)
	if firstErr != nil || lastErr != nil || first == 0 || first > last || protocol != "tcp" && protocol != "udp" {
		return spec.PortRange{}, errors.New("must end in a port from 1 to 65535 or a range of them, as in :443, :8000-8010 or :123/udp")
	}
	return spec.PortRange{Protocol: protocol, First: uint16(first), Last: uint16(last)}, nil
}

// covers reports whether the entry has all that another one names.
func (d Destination) covers(other Destination) bool {
	hasPlace := d.Host == other.Host && (d.Host != "" || d.Prefix.Bits() <= other.Prefix.Bits() && d.Prefix.Overlaps(other.Prefix))
	hasPorts := d.Ports.Protocol == other.Ports.Protocol && d.Ports.First <= other.Ports.First && other.Ports.Last <= d.Ports.Last
	return hasPlace && (d.Ports == spec.PortRange{} || hasPorts)
}

// EntryFor returns the entry that decides on a target: one that excludes it, or else the first that has it.
func (p Profile) EntryFor(target Destination) (_ Destination, isFound bool) {
	index := slices.IndexFunc(p.Entries, func(d Destination) bool { return d.IsExcluded && d.Prefix.Overlaps(target.Prefix) })
	if index < 0 {
		index = slices.IndexFunc(p.Entries, func(d Destination) bool { return d.covers(target) })
	}
	if index < 0 {
		return Destination{}, false
	}
	return p.Entries[index], true
}

// readDestinations needs the profile's sources, which say what families it carries.
func (c *Config) readDestinations(o *strictjson.Object, p *Profile) {
	p.Entries = readList(o, "destinations", maxList, ParseDestination)
	p.ListsDestinations = o.Has("destinations")
	if !p.ListsDestinations {
		p.Entries = []Destination{{Text: "0.0.0.0/0", Prefix: spec.AllIPv4}, {Text: "::/0", Prefix: spec.AllIPv6}}
	}
	c.giveNamesAddresses(o, p)
	for _, d := range p.Entries {
		if d.IsExcluded {
			p.Excluded = append(p.Excluded, d.Prefix)
		}
	}
	if len(p.Entries) > 0 && len(p.Excluded) == len(p.Entries) {
		o.Invalid("destinations", `has only entries with !, which close ranges: add an entry that opens some, such as "0.0.0.0/0"`)
	}
	p.Destinations = p.groupByPorts()
	if count := len(p.Destinations); count > maxPortRanges {
		o.Invalid("destinations", "has %d different ports and ranges of ports, and the limit is %d: join some", count, maxPortRanges)
	}
	p.Routed = c.routedFor(p)
}

func (p Profile) groupByPorts() (groups []firewall.Destinations) {
	ranges, names := map[spec.PortRange][]netip.Prefix{}, map[spec.PortRange][]netip.Prefix{}
	for _, d := range p.Entries {
		if d.IsExcluded {
			continue
		}
		if ranges[d.Ports] == nil {
			groups = append(groups, firewall.Destinations{Ports: d.Ports})
		}
		ranges[d.Ports] = append(ranges[d.Ports], d.Prefix) // A name's is zero, and counts for nothing.
		for _, addr := range p.Names[d.Host] {
			names[d.Ports] = append(names[d.Ports], cidr.Single(addr))
		}
	}
	for i, group := range groups {
		groups[i].Prefixes = cidr.Union(cidr.Subtract(ranges[group.Ports], p.Excluded), names[group.Ports])
	}
	return groups
}

// routedFor returns what the profile's workloads send into their tunnels, beside DNS. A new name changes none of their routes.
func (c *Config) routedFor(p *Profile) []netip.Prefix {
	if p.BlocksOtherTraffic {
		return []netip.Prefix{spec.AllIPv4, spec.AllIPv6}
	}
	var routed []netip.Prefix
	for _, group := range p.Destinations {
		routed = append(routed, group.Prefixes...)
	}
	if len(p.Names) > 0 {
		routed = append(routed, c.nameSubnetsOf(p)...)
	}
	return cidr.Union(routed)
}
