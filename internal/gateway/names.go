package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

// This file follows the destinations that are names. Each has a goroutine that looks it up, and keeps the table in line.

const (
	// The pause between two look-ups is the answer's TTL, within these bounds.
	shortestPause, longestPause = 500 * time.Millisecond, 5 * time.Minute
	// After a failure it doubles up to longestRetry.
	longestRetry = 8 * time.Second
	// maxLookUps bounds those under way.
	maxLookUps = 64
)

// A name is what the gateway knows of one. Its fields are guarded by the gateway's lock.
type name struct {
	// addresses are the last that it has had, sorted. isUnsaved is set while the database has others.
	addresses []netip.Addr
	isUnsaved bool
	// problem says why they may be outdated.
	problem string
	// stop is nil until it is followed.
	stop context.CancelFunc
}

// loadNames lets a gateway that starts while its resolver is down go on with the addresses that it had.
func (g *Gateway) loadNames() error {
	stored, err := load[name1](g.db, namesBucket)
	g.names = map[string]*name{}
	for host, one := range stored {
		g.names[host] = &name{addresses: one.Addresses}
	}
	return err
}

// saveNames is part of the sweep, since a name may change with every answer.
func (g *Gateway) saveNames() error {
	changed := map[string]name1{}
	for host, n := range g.names {
		if n.isUnsaved {
			changed[host] = name1{n.addresses}
		}
	}
	if len(changed) == 0 {
		return nil
	}
	err := put(g.db, namesBucket, changed)
	for host := range changed {
		g.names[host].isUnsaved = err != nil
	}
	return err
}

// followNames starts and stops the goroutines, as the configuration needs them.
func (g *Gateway) followNames() {
	hosts := g.Hosts()
	var gone []string
	for host, n := range g.names {
		if hosts[host] {
			continue
		}
		if n.stop != nil {
			n.stop()
		}
		delete(g.names, host)
		gone = append(gone, host)
	}
	if gone != nil {
		_ = g.db.remove(map[string][]string{namesBucket: gone}) // The next start tries again.
	}
	for host := range hosts {
		n := cmp.Or(g.names[host], new(name))
		g.names[host] = n
		if n.stop == nil {
			var ctx context.Context
			ctx, n.stop = context.WithCancel(context.Background())
			go g.followName(ctx, host)
		}
	}
}

func (g *Gateway) followName(ctx context.Context, host string) {
	retry := shortestPause
	for ctx.Err() == nil {
		pause, err := g.refreshName(ctx, host)
		if err != nil {
			pause = min(pause, retry)
			retry = min(2*retry, longestRetry)
		} else {
			retry = shortestPause
		}
		select {
		case <-ctx.Done():
		case <-time.After(max(pause, shortestPause)):
		}
	}
}

// refreshName looks a name up in each family that the gateway carries, and returns how long that holds.
func (g *Gateway) refreshName(ctx context.Context, host string) (ttl time.Duration, err error) {
	c := g.admission.Load().Config
	resolvers := c.Resolvers
	if len(resolvers) == 0 {
		resolvers = machineResolvers()
	}
	ttl = longestPause
	var found [2]*answer
	g.lookUps <- struct{}{}
	for i, recordType := range []uint16{dns.TypeA, dns.TypeAAAA} {
		if !c.Subnets[i].IsValid() {
			continue
		}
		a, lookUpErr := lookUp(ctx, resolvers, host, recordType)
		if lookUpErr == nil {
			found[i] = &a
			ttl = min(ttl, a.ttl)
		}
		err = cmp.Or(err, lookUpErr)
	}
	<-g.lookUps
	addresses, refusal := usableIn(c, found)
	err = cmp.Or(err, refusal)

	g.mu.Lock()
	defer g.mu.Unlock()
	if ctx.Err() != nil {
		return ttl, nil
	}
	if refusal == nil {
		// A family whose look-up has failed keeps its addresses.
		for _, addr := range g.names[host].addresses {
			if found[config.FamilyIndex(addr)] == nil {
				addresses = append(addresses, addr)
			}
		}
		g.moveName(host, slices.SortedFunc(slices.Values(addresses), netip.Addr.Compare))
	}
	g.reportName(host, err)
	return ttl, err
}

// usableIn leaves out the addresses to which no name may lead. It fails if there are no others.
func usableIn(c *config.Config, found [2]*answer) (usable []netip.Addr, _ error) {
	var closed []netip.Addr
	for i, a := range found {
		for _, addr := range cmp.Or(a, new(answer)).addresses {
			isOurs := c.Subnets[i].Contains(addr) || c.NameSubnets[i].Contains(addr)
			if !addr.IsGlobalUnicast() || addr.Is4In6() || config.FamilyIndex(addr) != i || isOurs || firewall.IsLocal(addr) {
				closed = append(closed, addr)
			} else {
				usable = append(usable, addr)
			}
		}
	}
	switch {
	case len(usable) > 0:
		return usable, nil
	case len(closed) > 0:
		return nil, fmt.Errorf("it resolves to %s, but no name may lead to the gateway, a workload or a link-local address", closed[0])
	}
	return nil, errors.New("it has no address")
}

// moveName changes only that name's part of the table.
func (g *Gateway) moveName(host string, addresses []netip.Addr) {
	n := g.names[host]
	before := n.addresses
	if slices.Equal(before, addresses) {
		return
	}
	n.addresses = addresses
	n.isUnsaved = true
	for _, p := range g.Profiles {
		// The next repair then installs the whole table.
		if err := g.table.Retarget(p.Name, targetsOf(p, host, before), targetsOf(p, host, addresses)); err != nil {
			g.broken = err
		}
	}
}

func (g *Gateway) reportName(host string, err error) {
	n := g.names[host]
	problem := ""
	if err != nil {
		problem = err.Error()
	}
	switch problem {
	case n.problem:
	case "":
		g.log.Info("a name resolves again", "name", host, "addresses", fmt.Sprint(n.addresses))
	default:
		g.log.Warn("a name does not resolve, and keeps its last addresses",
			"name", host, "why", problem, "addresses", fmt.Sprint(n.addresses))
	}
	n.problem = problem
}

// targetsOf returns where a name leads for a profile, if it has these addresses. It is empty for a name that the profile lacks.
func targetsOf(p config.Profile, host string, addresses []netip.Addr) firewall.Targets {
	targets := firewall.Targets{}
	for _, listed := range p.Names[host] {
		targets[listed] = slices.DeleteFunc(slices.Clone(addresses), func(addr netip.Addr) bool {
			isExcluded := slices.ContainsFunc(p.Excluded, func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
			return isExcluded || addr.Is4() != listed.Is4()
		})
	}
	return targets
}

func (g *Gateway) targets(p config.Profile) firewall.Targets {
	all := firewall.Targets{}
	for host := range p.Names {
		maps.Copy(all, targetsOf(p, host, cmp.Or(g.names[host], new(name)).addresses))
	}
	return all
}
