package config

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/spelling"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// This file says which workloads a profile admits.

const maxClusters, maxPatterns = 256, 1024

// A Cluster is a set of nodes that share a ticket, and whose word counts for who their workloads are.
type Cluster struct {
	From    Nodes
	Tickets []Ticket
}

// Nodes lists the ranges from which nodes may enrol. It is empty where any may.
type Nodes []netip.Prefix

// Has reports whether a node with that address may enrol.
func (n Nodes) Has(node netip.Addr) bool {
	return len(n) == 0 || slices.ContainsFunc(n, func(allowed netip.Prefix) bool { return allowed.Contains(node) })
}

// An Identity is a workload as a node has confirmed it. Cluster is empty for one that has a profile's own ticket.
type Identity struct{ Cluster, Namespace, Workload string }

func (i Identity) String() string {
	if i.Cluster == "" {
		i.Cluster = "*"
	}
	return i.Cluster + "/" + i.Namespace + "/" + i.Workload
}

// A Pattern is an identity in whose parts * stands for any text.
type Pattern Identity

func (p Pattern) String() string { return Identity(p).String() }

// ParsePattern reads CLUSTER/NAMESPACE/WORKLOAD.
func ParsePattern(text string) (Pattern, error) {
	parts := strings.Split(text, "/")
	if len(parts) != 3 {
		return Pattern{}, errors.New("must be CLUSTER/NAMESPACE/WORKLOAD, as in prod/billing/api or prod/billing/*")
	}
	for _, part := range parts {
		if strings.Contains(part, "**") || !placeholder.IsName(strings.ReplaceAll(part, "*", "x")) || len(part) >= enrol.MaxPart {
			return Pattern{}, fmt.Errorf("must have three parts, each of 1 to %d letters, digits, '.', '_', '-' and single '*'",
				enrol.MaxPart-1)
		}
	}
	return Pattern{parts[0], parts[1], parts[2]}, nil
}

// Matches leaves the cluster aside for an identity without one.
func (p Pattern) Matches(i Identity) bool {
	isInCluster := i.Cluster == "" || matchesPart(p.Cluster, i.Cluster)
	return isInCluster && matchesPart(p.Namespace, i.Namespace) && matchesPart(p.Workload, i.Workload)
}

// matchesPart refuses a part that is unknown, or that may have been cut short on its way here.
func matchesPart(pattern, part string) bool {
	isMatch, _ := path.Match(pattern, part) // Its only special character is *.
	return isMatch && part != "" && len(part) < enrol.MaxPart
}

// Admitting returns the first of the profile's patterns that matches an identity.
func (p Profile) Admitting(i Identity) (_ Pattern, isFound bool) {
	index := slices.IndexFunc(p.Admit, func(pattern Pattern) bool { return pattern.Matches(i) })
	if index < 0 {
		return Pattern{}, false
	}
	return p.Admit[index], true
}

// Admits reports whether a workload may have a lease. Without patterns, a profile admits whoever has one of its own tickets.
func (p Profile) Admits(i Identity) bool {
	_, isMatched := p.Admitting(i)
	return isMatched || i.Cluster == "" && len(p.Admit) == 0
}

func readClusters(o *strictjson.Object) map[string]Cluster {
	clusters := map[string]Cluster{}
	all := o.Object("clusters")
	if len(all.Keys()) > maxClusters {
		o.Invalid("clusters", "has %d, and the limit is %d", len(all.Keys()), maxClusters)
		return clusters
	}
	for _, name := range all.Keys() {
		if !isShortName(name) {
			all.Invalid(name, "a cluster's name %s", nameRule)
		}
		one := all.Object(name)
		clusters[name] = Cluster{From: readList(one, "from", maxList, cidr.Parse), Tickets: readTickets(one.Object("tickets"))}
		one.RefuseEmpty("from")
		one.RefuseUnknown()
	}
	return clusters
}

// parsePattern also refuses a pattern that no cluster could ever match.
func (c *Config) parsePattern(text string) (Pattern, error) {
	p, err := ParsePattern(text)
	names := slices.Sorted(maps.Keys(c.Clusters))
	isKnown := slices.ContainsFunc(names, func(name string) bool { return matchesPart(p.Cluster, name) })
	switch {
	case err != nil || isKnown || p.Cluster == "*":
		return p, err
	case len(names) == 0:
		return p, fmt.Errorf("names the cluster %q, but the file has no clusters: add it to clusters, or write * for any", p.Cluster)
	}
	return p, fmt.Errorf("names the cluster %q, which is not in clusters: %s", p.Cluster, spelling.Hint(p.Cluster, names))
}
