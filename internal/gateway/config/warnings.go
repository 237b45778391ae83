package config

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"
)

// Warnings lists what is valid, and likely not what is meant.
func (c *Config) Warnings(now time.Time) (warnings []string) {
	warn := func(format string, args ...any) { warnings = append(warnings, fmt.Sprintf(format, args...)) }
	for owner, t := range c.Tickets {
		if !t.Expires.IsZero() && t.Expires.Before(now) {
			warn("%s: the ticket %s has expired: remove it", owner.dottedPlace(), t.Name)
		}
	}
	metrics, _ := netip.ParseAddrPort(c.Metrics) // It may have a name, or only a port.
	firstWith := map[netip.Addr]string{}
	for _, name := range slices.Sorted(maps.Keys(c.Profiles)) {
		p := c.Profiles[name]
		if c.IdentityFile != "" && len(p.Sources) == 0 && p.Via == "" {
			warn("profiles.%s: without a source, the address that the world sees changes with the replica", name)
		}
		if p.BlocksOtherTraffic && len(c.DNS) == 0 && p.Via == "" {
			warn("profiles.%s: with otherTraffic block and no dns, its workloads cannot reach a DNS server, "+
				"so only the names in its destinations resolve: set dns", name)
		}
		for _, source := range p.Sources {
			if first := firstWith[source]; first != "" {
				warn("profiles.%s: the profile %s has the source %s too, so a partner who allows one of them allows both: "+
					"give each a source of its own", name, first, source)
			} else {
				firstWith[source] = name
			}
			if source == metrics.Addr() {
				warn("metrics: %s is the source of the profile %s, on which no metrics are served: choose another address", source, name)
			}
		}
	}
	return warnings
}
