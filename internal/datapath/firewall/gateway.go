package firewall

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Gateway is a gateway's table, in this process's namespace. Its methods must not overlap.
type Gateway struct {
	conn       *nftables.Conn
	table      *nftables.Table
	generation string
	// rules is the digest of the installed chains.
	rules string
}

// OpenGateway connects to nftables, for the gateway with that link.
func OpenGateway(link string) (*Gateway, error) {
	conn, err := dial()
	return &Gateway{conn: conn, table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge-gateway-" + link}}, err
}

// Install fills new sets, and then switches the rules of the same chains over to them in one batch.
// No packet meets a table that is half made, and connections keep their NAT.
func (g *Gateway) Install(p GatewayPolicy) error {
	generation := strings.ToLower(rand.Text()[:6])
	r := gatewayRuleset(g.table, generation, p)
	g.conn.AddTable(g.table)
	if err := g.conn.Flush(); err != nil {
		return g.failed(err)
	}
	oldSets, setsErr := g.conn.GetSets(g.table)
	oldChains, chainsErr := g.conn.ListChainsOfTableFamily(g.table.Family)
	if err := errors.Join(setsErr, chainsErr); err != nil {
		return g.failed(err)
	}
	for _, s := range r.sets {
		if err := g.conn.AddSet(s.Set, nil); err != nil {
			return g.failed(err)
		}
		if err := g.fill(s); err != nil {
			return err
		}
	}
	g.conn.FlushTable(g.table)
	for _, c := range oldChains {
		if c.Table.Name == g.table.Name && r.chainNamed(c.Name) == nil {
			g.conn.DelChain(c)
		}
	}
	for _, c := range r.chains {
		if c.Hooknum != nil {
			c.Policy = new(nftables.ChainPolicyAccept)
		}
	}
	r.queueChains(g.conn)
	for _, s := range oldSets {
		g.conn.DelSet(s)
	}
	if err := g.conn.Flush(); err != nil {
		return g.failed(err)
	}
	g.generation = generation
	g.rules = (&ruleset{chains: r.chains}).digest()
	return nil
}

// fill adds a set's elements, in batches that every socket takes. Those of a map are twice as large.
func (g *Gateway) fill(s set) error {
	for elements := range slices.Chunk(s.elements, elementsPerMessage/2) {
		if err := errors.Join(g.conn.SetAddElements(s.Set, elements), g.conn.Flush()); err != nil {
			return g.failed(err)
		}
	}
	return nil
}

func (g *Gateway) failed(err error) error {
	return fmt.Errorf("cannot change the nftables table %s, which takes root or NET_ADMIN: %w", g.table.Name, err)
}

// Admit adds peers to a profile of the installed policy.
func (g *Gateway) Admit(profile string, peers []netip.Addr) error {
	for _, f := range families {
		if err := g.fill(peersSet(g.table, g.generation, profile, f, peers)); err != nil {
			return err
		}
	}
	return nil
}

// HasRules reports whether the chains are as they were installed. Its time does not depend on the peers.
func (g *Gateway) HasRules() bool {
	r, err := read(g.conn, g.table, false)
	return err == nil && r.digest() == g.rules
}

// Has reports whether the table is that of a policy, down to its peers.
func (g *Gateway) Has(p GatewayPolicy) bool {
	r, err := read(g.conn, g.table, true)
	return err == nil && r.digest() == gatewayRuleset(g.table, g.generation, p).digest()
}

// Remove takes the table away.
func (g *Gateway) Remove() error {
	discard(g.conn, g.table)
	return g.conn.Flush()
}

// Changes gets a value whenever anybody has changed nftables, until ctx ends.
func Changes(ctx context.Context) (<-chan struct{}, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, &netlink.Config{Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)})
	if err != nil {
		return nil, fmt.Errorf("cannot watch nftables, which takes root or NET_ADMIN: %w", err)
	}
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	changes := make(chan struct{}, 1)
	go func() {
		for ctx.Err() == nil {
			_, _ = conn.Receive() // An overflow of the queue is a change too.
			select {
			case changes <- struct{}{}:
			default:
			}
		}
	}()
	return changes, nil
}

// DroppingChains lists the forward chains whose policy is to drop. No other table can overrule them.
func DroppingChains() []*nftables.Chain {
	chains, _ := new(nftables.Conn).ListChains() // Whoever needs nftables reports that it is missing.
	return slices.DeleteFunc(chains, func(c *nftables.Chain) bool {
		return c.Hooknum == nil || *c.Hooknum != *nftables.ChainHookForward || c.Policy == nil || *c.Policy != nftables.ChainPolicyDrop
	})
}
