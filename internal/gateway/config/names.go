package config

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// This file gives each destination that is a name the addresses which stand for it in the workloads.

// maxHosts counts the different names in all profiles, each of which the gateway keeps looking up.
const maxHosts = 4096

// The first default is set aside for benchmarks, and is not on the Internet.
var defaultNameSubnets = []netip.Prefix{netip.MustParsePrefix("198.18.0.0/15"), netip.MustParsePrefix("fd6b:6272:6467::/64")}

func (c *Config) readNames(o *strictjson.Object) {
	c.Resolvers = readList(o, "resolvers", maxDNS, parseResolver)
	c.NameSubnets = slices.Clone(defaultNameSubnets)
	given := readList(o, "nameSubnets", len(c.NameSubnets), cidr.Parse)
	for _, subnet := range given {
		isTwice := len(given) == 2 && given[0].Addr().Is4() == given[1].Addr().Is4()
		if isTwice || !subnet.Addr().IsGlobalUnicast() || subnet.Bits() < 8 || subnet.Addr().BitLen()-subnet.Bits() < 8 {
			o.Invalid("nameSubnets",
				"must be a range of at least 256 addresses, such as 100.80.0.0/16, and at most one for each address family")
			break
		}
		c.NameSubnets[FamilyIndex(subnet.Addr())] = subnet
	}
	c.pinned = enrol.Names{}
	pins := o.Object("nameAddresses")
	for _, host := range pins.Keys() {
		c.pinned[host] = readList(pins, host, len(c.NameSubnets), c.parseNameAddress)
		if !enrol.IsHostName(host) {
			pins.Invalid(host, "must be a host's name in lower case, without a port or a final dot")
		}
	}
	o.RefuseEmpty("resolvers", "nameSubnets")
}

func parseResolver(text string) (netip.AddrPort, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.AddrPortFrom(addr, 53), nil
	}
	at, err := netip.ParseAddrPort(text)
	if err != nil {
		return at, errors.New("must be an IP address, with a port if that is not 53")
	}
	return at, nil
}

func (c *Config) parseNameAddress(text string) (netip.Addr, error) {
	addr, err := parseAddress(text)
	if err == nil && !c.NameSubnets[FamilyIndex(addr)].Contains(addr) {
		return addr, fmt.Errorf("must be inside nameSubnets, which has %s", c.NameSubnets[FamilyIndex(addr)])
	}
	return addr, err
}

// nameSubnetsOf returns those in the families that a profile carries.
func (c *Config) nameSubnetsOf(p *Profile) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(c.NameSubnets), func(subnet netip.Prefix) bool {
		return !c.Subnets[FamilyIndex(subnet.Addr())].IsValid() || !p.Carries(subnet.Addr())
	})
}

// addressOf depends on nothing but the name and the subnet, so that every replica and every later release gives the same.
func (c *Config) addressOf(host string, subnet netip.Prefix) netip.Addr {
	if i := slices.IndexFunc(c.pinned[host], subnet.Contains); i >= 0 {
		return c.pinned[host][i]
	}
	hash := sha256.Sum256([]byte(host))
	bytes := subnet.Addr().AsSlice()
	for bit := subnet.Bits(); bit < subnet.Addr().BitLen(); bit++ {
		bytes[bit/8] |= hash[bit/8] & (0x80 >> (bit % 8))
	}
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

func (c *Config) giveNamesAddresses(o *strictjson.Object, p *Profile) {
	p.Names = enrol.Names{}
	subnets := c.nameSubnetsOf(p)
	p.HostAt = map[netip.Addr]string{}
	for _, d := range p.Entries {
		if d.Host == "" || p.Names[d.Host] != nil {
			continue
		}
		if len(p.Names) == enrol.MaxNames {
			o.Invalid("destinations", "has more than %d names, which is the limit: split the profile", enrol.MaxNames)
			return
		}
		for _, subnet := range subnets {
			addr := c.addressOf(d.Host, subnet)
			if other := p.HostAt[addr]; other != "" {
				o.Invalid("destinations",
					`%s and %s would both have the address %s: give the newer one another, as with "nameAddresses": {%[2]q: ["%[4]s"]}`,
					other, d.Host, addr, c.addressOf(d.Host+" again", subnet))
			}
			p.HostAt[addr] = d.Host
			p.Names[d.Host] = append(p.Names[d.Host], addr)
		}
	}
}

// Hosts returns the names that any profile has as a destination.
func (c *Config) Hosts() map[string]bool {
	hosts := map[string]bool{}
	for _, p := range c.Profiles {
		for host := range p.Names {
			hosts[host] = true
		}
	}
	return hosts
}

// checkNames leaves a file without names alone, since it may use the default ranges for something else.
func (c *Config) checkNames(o *strictjson.Object) {
	count := len(c.Hosts())
	if count > maxHosts {
		o.Invalid("profiles", "have %d different names in their destinations, and the limit is %d", count, maxHosts)
	}
	if count == 0 {
		return
	}
	for _, subnet := range c.NameSubnets {
		if use := c.otherUseOf(subnet); use != "" {
			o.Invalid("nameSubnets", "%s overlaps %s: give a range that nothing else uses", subnet, use)
		}
	}
}

// otherUseOf says what else in the file is in a subnet. A destination that is wider, as 0.0.0.0/0 is, does not count.
func (c *Config) otherUseOf(subnet netip.Prefix) string {
	var uses []string
	if own := c.Subnets[FamilyIndex(subnet.Addr())]; own.Overlaps(subnet) {
		uses = append(uses, "the subnet "+own.String())
	}
	if i := slices.IndexFunc(c.DNS, subnet.Contains); i >= 0 {
		uses = append(uses, "the DNS server "+c.DNS[i].String())
	}
	for name, p := range c.Profiles {
		isInside := func(d Destination) bool {
			return !d.IsExcluded && d.Prefix.Bits() >= subnet.Bits() && d.Prefix.Overlaps(subnet)
		}
		if i := slices.IndexFunc(p.Entries, isInside); i >= 0 && len(p.Names) > 0 {
			uses = append(uses, fmt.Sprintf("the destination %s of %s", p.Entries[i].Prefix, name))
		}
	}
	slices.Sort(uses)
	return strings.Join(uses, " and ")
}
