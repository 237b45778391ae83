package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/spelling"
)

// An Explanation says what the file gives one workload under a profile that admits it.
type Explanation struct {
	Profile string `json:"profile"`
	// Pattern is the entry of admit that matches.
	Pattern string `json:"pattern"`
	// SeenAs and Via are empty for the gateway's own address.
	SeenAs []netip.Addr `json:"source,omitempty"`
	Via    string       `json:"via,omitempty"`
	// Verdict is empty if no destination was asked about. Why names the entry that decides.
	Verdict Verdict `json:"verdict,omitempty"`
	Why     string  `json:"why,omitempty"`
}

// A Verdict says what becomes of a workload's traffic to one destination.
type Verdict string

// The verdicts.
const (
	Allowed Verdict = "allowed"
	Blocked Verdict = "blocked"
	// Direct traffic does not come to the gateway, and leaves from the workload's node.
	Direct Verdict = "direct"
)

// Explain answers for a workload of a cluster's. destination may be empty.
func (c *Config) Explain(workload, destination string) ([]Explanation, error) {
	pattern, err := ParsePattern(workload)
	if err != nil || strings.Contains(workload, "*") {
		return nil, errors.New("the workload must be CLUSTER/NAMESPACE/WORKLOAD without a wildcard, as in prod/billing/api")
	}
	if _, isKnown := c.Clusters[pattern.Cluster]; !isKnown {
		return nil, c.noSuchCluster(pattern.Cluster)
	}
	target, err := parseTarget(destination)
	if err != nil {
		return nil, fmt.Errorf("the destination %w", err)
	}
	explanations := []Explanation{}
	for _, name := range slices.Sorted(maps.Keys(c.Profiles)) {
		p := c.Profiles[name]
		admitting, isAdmitted := p.Admitting(Identity(pattern))
		if !isAdmitted {
			continue
		}
		e := Explanation{Profile: name, Pattern: admitting.String(), SeenAs: p.Sources, Via: p.Via}
		if destination != "" {
			e.Verdict, e.Why = c.judge(p, target)
		}
		explanations = append(explanations, e)
	}
	return explanations, nil
}

func (c *Config) noSuchCluster(name string) error {
	if len(c.Clusters) == 0 {
		return fmt.Errorf(`there is no cluster %.64q: add "clusters": {%.64[1]q: {}} to the file`, name)
	}
	return fmt.Errorf("there is no cluster %.64q: %s", name, spelling.Hint(name, slices.Sorted(maps.Keys(c.Clusters))))
}

// parseTarget takes an address without a prefix length too.
func parseTarget(text string) (Destination, error) {
	if text == "" {
		return Destination{}, nil
	}
	where, ports, hasPorts := cutPorts(text)
	if addr, err := netip.ParseAddr(where); err == nil {
		text = "[" + cidr.Single(addr).String() + "]"
		if hasPorts {
			text += ":" + ports
		}
	}
	return ParseDestination(text)
}

func (c *Config) judge(p Profile, target Destination) (_ Verdict, why string) {
	addr := target.Prefix.Addr()
	entry, isListed := p.EntryFor(target)
	isRouted := p.BlocksOtherTraffic || p.Names[target.Host] != nil || cidr.Set(p.Routed).ContainsPrefix(target.Prefix)
	isDNS := p.Via == "" && slices.Contains(c.DNS, addr)
	why = cmp.Or(entry.Text, "no entry of destinations has it")
	switch {
	case !isRouted && !isDNS:
		return Direct, why
	case addr.IsLinkLocalUnicast() || slices.ContainsFunc(c.Subnets[:], target.Prefix.Overlaps):
		return Blocked, "link-local addresses and other workloads are always closed"
	case addr.IsValid() && (!p.Carries(addr) || !c.Subnets[FamilyIndex(addr)].IsValid()):
		return Blocked, "the profile does not carry that address family"
	case isDNS && target.Ports == spec.PortRange{Protocol: target.Ports.Protocol, First: 53, Last: 53}:
		return Allowed, "it is a server in dns"
	case isListed && !entry.IsExcluded:
		return Allowed, why
	}
	return Blocked, why
}
