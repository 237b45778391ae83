package config

import (
	"net/netip"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// This file has the profiles that leave through a provider's tunnel.

func (c *Config) readActiveAddress(o *strictjson.Object) {
	c.ActiveAddress, _ = netip.ParseAddr(c.Endpoint.Host) // A name has none.
	if !o.Has("activeAddress") {
		return
	}
	var err error
	c.ActiveAddress, err = parseAddress(o.String("activeAddress", ""))
	if err != nil {
		o.Invalid("activeAddress", "%v", err)
	}
}

// checkVia comes after all else of a profile has been read.
func (c *Config) checkVia(o *strictjson.Object, p *Profile) {
	if p.Via == "" {
		return
	}
	switch {
	case !placeholder.IsName(p.Via):
		o.Invalid("via", "must be a secret's name in secretsDir, as vpn is for %s/vpn.conf", c.SecretsDir)
	case len(p.Sources) > 0:
		o.Invalid("via", "cannot be used with source, since the world sees the provider's address: remove one of the two")
	case len(p.Names) > 0:
		o.Invalid("via",
			"cannot have destinations by name, which the gateway would look up in clear: list CIDRs, or leave destinations out")
	case p.RequiresSource && !c.ActiveAddress.IsValid():
		o.Invalid("via",
			"needs to know which replica is active: write an IP address in endpoint, or set activeAddress to the one that moves")
	}
	if !slices.Contains(c.Exits, p.Via) {
		c.Exits = append(c.Exits, p.Via)
	}
	if len(c.Exits) > datapath.RouteBits {
		o.Invalid("via", "is one of more than %d different ones, which is the limit", datapath.RouteBits)
	}
}

// HasAddressesOf reports whether a machine with these addresses is the replica that serves a profile.
func (c *Config) HasAddressesOf(p Profile, present map[netip.Addr]bool) bool {
	needed := p.Sources
	if p.Via != "" {
		needed = []netip.Addr{c.ActiveAddress}
	}
	return !p.RequiresSource || !slices.ContainsFunc(needed, func(addr netip.Addr) bool { return !present[addr] })
}
