// Package config reads gateway.json, and adds tickets to it.
package config

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/utils"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// Limits of the configuration.
const (
	maxConfig, maxProfiles, maxDNS, maxList = 1 << 20, 256, 8, 4096
	shortest, longest                       = 5 * time.Second, 10 * 365 * 24 * time.Hour
)

// Config is the operator's file.
type Config struct {
	Fixed
	// Endpoint goes into tickets. Its port is the one that the gateway listens on.
	Endpoint wgconf.Endpoint
	// Fingerprint is that of the identity, if the file has it. Hash is equal for files that mean the same to a replica.
	Fingerprint, Hash string
	DNS               []netip.Addr
	LeaseTime         time.Duration
	Profiles          map[string]Profile
	Clusters          map[string]Cluster
	// NameSubnets has IPv4's and then IPv6's. Resolvers is empty where the machine's are asked for names.
	NameSubnets []netip.Prefix
	Resolvers   []netip.AddrPort
	// Exits has each secret that is a profile's via, once. ActiveAddress is on the replica that holds their tunnels.
	Exits         []string
	ActiveAddress netip.Addr
	// pinned has the addresses that the operator has chosen for names.
	pinned enrol.Names
}

// Fixed is the part that takes a restart to change.
type Fixed struct {
	Port uint16
	// Subnets has IPv4's and then IPv6's. One of them may be zero.
	Subnets                 [2]netip.Prefix
	StateDir, Link, Metrics string
	SecretsDir              string
	// IdentityFile is empty for a gateway that is alone, and keeps its identity in StateDir.
	IdentityFile string
	Engine       spec.Engine
}

// Profile is what a ticket's workloads get.
type Profile struct {
	// The embedded Profile lists no peers and no targets. They come from the leases and the resolver.
	firewall.Profile
	// Entries is the list of destinations as it is written. Excluded has the ranges that it takes out.
	Entries  []Destination
	Excluded []netip.Prefix
	// ListsDestinations is false for a profile that may go everywhere.
	ListsDestinations bool
	// HostAt has the name that each address in Names stands for.
	HostAt map[netip.Addr]string
	// Routed and Names go into each lease.
	Routed []netip.Prefix
	Names  enrol.Names

	// Via names the secret through whose tunnel the profile leaves, or is empty.
	Via   string
	Admit []Pattern
	From  Nodes
	// MaxPeers is zero where any number may enrol.
	MaxPeers    int
	KeyLifetime time.Duration
	// BlocksOtherTraffic gives the workloads a full tunnel, whatever the destinations are.
	BlocksOtherTraffic bool
	LogsConnections    bool
	Tickets            []Ticket
}

// SourceText says from where the world sees the profile's workloads.
func (p Profile) SourceText() string {
	switch {
	case p.Via != "":
		return "via " + p.Via
	case len(p.Sources) == 0:
		return "the gateway's own"
	}
	return strings.Trim(fmt.Sprint(p.Sources), "[]")
}

// DefaultStateDir is the state folder of a configuration that names none.
const DefaultStateDir = "/var/lib/keybridge-gateway"

// Load reads and parses a [Document].
func Load(path string) (*Config, error) {
	text, err := Read(path)
	if err != nil {
		return nil, err
	}
	c, err := DocumentOf(path, text).Parse()
	return c, fault.Each(fault.BadConfig, path+": ", err)
}

// Read returns a file as UTF-8, up to just past its limit.
func Read(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(transform.NewReader(io.LimitReader(f, 2*maxConfig+4), unicode.BOMOverride(transform.Nop)))
}

// Parse reads what [Read] has returned. The error joins all of its problems.
func Parse(text []byte) (*Config, error) {
	if len(text) > maxConfig {
		return nil, fmt.Errorf("the file is over the limit of %d bytes", maxConfig)
	}
	o := strictjson.Parse(text, "")
	if o.Err() != nil {
		return nil, o.Err()
	}
	c := &Config{
		Fixed: Fixed{
			StateDir: o.Path("stateDir", DefaultStateDir), Link: o.String("link", "kbgw0"), Metrics: o.String("metrics", "127.0.0.1:9764"),
			Engine: spec.Engine(o.OneOf("engine", "auto", "auto", "kernel", "userspace")), IdentityFile: o.Path("identityFile", ""),
			SecretsDir: o.Path("secretsDir", "/etc/keybridge/gateway-secrets"),
		},
		DNS: readList(o, "dns", maxDNS, parseAddress), LeaseTime: readDuration(o, "leaseTime", 10*time.Minute),
		Profiles: map[string]Profile{}, Clusters: readClusters(o), Fingerprint: readFingerprint(o), Hash: hashOf(text),
	}
	var err error
	c.Endpoint, err = wgconf.ParseEndpoint(o.String("endpoint", ""))
	if err != nil {
		o.Invalid("endpoint", "%v", err)
	}
	c.Port = c.Endpoint.Port
	if utils.ValidateInterfaceName(c.Link) != nil || !placeholder.IsName(c.Link) {
		o.Invalid("link", "must be an interface name of at most 15 letters, digits, '.', '_' and '-'")
	}
	c.readSubnets(o)
	c.readNames(o)
	c.readActiveAddress(o)
	requiresSource := readBool(o, "requireSource", c.IdentityFile != "")
	profiles := o.Object("profiles")
	n := len(profiles.Keys())
	if n == 0 || n > maxProfiles {
		o.Invalid("profiles", `must have 1 to %d, as in {"default": {}}`, maxProfiles)
	} else {
		for _, name := range profiles.Keys() {
			if !isShortName(name) {
				profiles.Invalid(name, "a profile's name %s", nameRule)
			}
			c.Profiles[name] = c.readProfile(profiles.Object(name), name, requiresSource)
		}
	}
	c.checkNames(o)
	c.refuseTwins(o)
	o.RefuseUnknown()
	return c, o.Err()
}

// nameRule is for the names of profiles, clusters and tickets.
const nameRule = "starts with a letter or digit, and has at most 63 of those, '.', '_' and '-'"

func isShortName(name string) bool { return placeholder.IsName(name) && len(name) <= 63 }

// FamilyIndex returns where an address's family stands in a pair of subnets.
func FamilyIndex(addr netip.Addr) int {
	if addr.Is6() {
		return 1
	}
	return 0
}

func (c *Config) readSubnets(o *strictjson.Object) {
	subnets := readList(o, "subnets", len(c.Subnets), cidr.Parse)
	for _, subnet := range subnets {
		i := FamilyIndex(subnet.Addr())
		hostBits := subnet.Addr().BitLen() - subnet.Bits()
		if c.Subnets[i].IsValid() || !subnet.Addr().IsGlobalUnicast() || subnet.Bits() < 8 || hostBits < 2 {
			o.Invalid("subnets",
				"must be a range of at least four addresses, such as 10.78.0.0/16, and at most one for each address family")
		}
		c.Subnets[i] = subnet
	}
	if len(o.Strings("subnets")) == 0 {
		o.Invalid("subnets", `is required: give ranges that nothing else uses, as in ["10.78.0.0/16", "fd78::/64"]`)
	}
}

func (c *Config) readProfile(o *strictjson.Object, name string, requiresSource bool) Profile {
	p := Profile{
		Profile: firewall.Profile{Name: name, Sources: readList(o, "source", 2, parseAddress)},
		Admit:   readList(o, "admit", maxPatterns, c.parsePattern),
		From:    readList(o, "from", maxList, cidr.Parse), MaxPeers: o.Int("maxPeers"),
		KeyLifetime: readDuration(o, "keyLifetime", 24*time.Hour),
	}
	p.RequiresSource = readBool(o, "requireSource", requiresSource)
	p.BlocksOtherTraffic = o.OneOf("otherTraffic", "direct", "direct", "block") == "block"
	p.LogsConnections = o.Bool("logConnections")
	p.Tickets = readTickets(o.Object("tickets"))
	p.Via = o.String("via", "")
	c.readDestinations(o, &p)
	c.checkVia(o, &p)
	o.RefuseEmpty("source", "destinations", "from", "otherTraffic", "admit", "via")
	own := c.Addresses(OwnSlot)
	carriesSome := slices.ContainsFunc(own, func(address netip.Prefix) bool { return p.Carries(address.Addr()) })
	if len(p.Sources) == 2 && p.Sources[0].Is4() == p.Sources[1].Is4() {
		o.Invalid("source", "may have one address for each family")
	} else if len(own) > 0 && !carriesSome {
		o.Invalid("source", "is of another address family than subnets")
	}
	if o.Has("maxPeers") && p.MaxPeers < 1 {
		o.Invalid("maxPeers", "must be 1 or more: leave it out for no limit")
	}
	o.RefuseUnknown()
	return p
}

func readBool(o *strictjson.Object, key string, fallback bool) bool {
	if !o.Has(key) {
		return fallback
	}
	return o.Bool(key)
}

func readList[T comparable](o *strictjson.Object, key string, limit int, parse func(string) (T, error)) (list []T) {
	items := o.Strings(key)
	if len(items) > limit {
		o.Invalid(key, "has %d items, and the limit is %d", len(items), limit)
		return nil
	}
	for i, item := range items {
		value, err := parse(strings.TrimSpace(item))
		if err != nil {
			o.Invalid(key, "item %d %v", i+1, err)
		} else {
			list = append(list, value)
		}
	}
	return list
}

func parseAddress(text string) (netip.Addr, error) {
	addr, _ := netip.ParseAddr(text)
	if !addr.IsGlobalUnicast() || addr.Zone() != "" || addr.Is4In6() {
		return addr, errors.New("must be an IP address without a prefix length, and neither loopback nor link-local")
	}
	return addr, nil
}

func readDuration(o *strictjson.Object, key string, fallback time.Duration) time.Duration {
	d, err := time.ParseDuration(o.String(key, fallback.String()))
	if err != nil || d < shortest || d > longest {
		o.Invalid(key, `must be a duration from %s to ten years, with the unit s, m or h, such as "10m"`, shortest)
	}
	return d
}
