// Package settings merges what the operator, the job and the runtime say about one workload.
//
// Every source is first turned into text, so that a setting has one parser and one set of
// messages wherever it was written. No parser's error repeats the value.
package settings

import (
	"net"
	"net/netip"
	"time"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Name identifies a setting.
type Name string

// The settings.
const (
	Secret   Name = "secret"
	MTU      Name = "mtu"
	Bypass   Name = "bypass"
	DNS      Name = "dns"
	Inbound  Name = "inbound"
	Wait     Name = "wait"
	Probe    Name = "probe"
	Failover Name = "failover"
	Servers  Name = "servers"
	Order    Name = "order"
	Status   Name = "status"
	Forward  Name = "forward"
	Zones    Name = "zones"
	Share    Name = "share"
	VLAN     Name = "vlan"
	IPs      Name = "ips"
	MAC      Name = "mac"
)

// Values are the parsed settings. A zero value means unset.
type Values struct {
	// Secret may still hold placeholders.
	Secret   string
	MTU      int
	Bypass   []netip.Prefix
	DNS      DNSMode
	Inbound  spec.Ports
	Wait     time.Duration
	Probe    netip.AddrPort
	Failover spec.Failover
	// Servers holds patterns, in lower case.
	Servers []string
	Order   spec.Order
	Status  int
	Forward spec.Forward
	// NATPMP is the address that forward names, or zero.
	NATPMP netip.Addr
	Zones  []spec.Zone
	Share  Sharing
	VLAN   int
	IPs    []Address
	MAC    net.HardwareAddr
}

// A Setting is all that keybridge knows about a setting, apart from its effect.
type Setting struct {
	Name Name
	// Arg is the key in CNI_ARGS.
	Arg string
	// Help is for a flag, with the word for its value in back quotes.
	Help string
	// IsSwitch is set for one that is true or false.
	IsSwitch bool
	// list settings may be a JSON array.
	list bool
	// conventional settings are defined by CNI, and stand outside the "keybridge" object.
	conventional bool
	// tunnel settings have no effect without a secret.
	tunnel bool
	// additive settings keep the operator's value beside the job's.
	additive bool
	parse    func(v *Values, text string) error
	// refuse, if set, finds likely mistakes in a new value. A value from a stored record is only parsed.
	refuse func(text string) error
	// bound reads the list form of allow. Without it, allow takes only a boolean.
	bound func(items []string) (within, error)
}

var table = []Setting{
	{Name: Secret, Arg: "KEYBRIDGE_SECRET", bound: secretBound, Help: "the secret's `name`",
		parse: func(v *Values, s string) error { v.Secret = s; return placeholder.CheckName(s) }},
	{Name: MTU, Arg: "KEYBRIDGE_MTU", tunnel: true, Help: "the tunnel's MTU, in `bytes`",
		parse: func(v *Values, s string) (err error) { v.MTU, err = parseNumber(s, spec.MinMTU, spec.MaxMTU); return }},
	{Name: Bypass, Arg: "KEYBRIDGE_BYPASS", list: true, tunnel: true, additive: true, bound: bypassBound, refuse: refuseWideCIDRs,
		Help:  "`CIDRs` that go around the tunnel",
		parse: func(v *Values, s string) (err error) { v.Bypass, err = parseList(s, cidr.ParseAny); return }},
	{Name: DNS, Arg: "KEYBRIDGE_DNS", tunnel: true, Help: "`tunnel` for the secret's DNS server, or keep",
		parse: func(v *Values, s string) (err error) { v.DNS, err = parseDNS(s); return }},
	{Name: Inbound, Arg: "KEYBRIDGE_INBOUND", list: true, tunnel: true,
		Help:  "`ports` that take connections from the tunnel's side, as 8080/tcp",
		parse: func(v *Values, s string) (err error) { v.Inbound, err = parsePorts(s); return }},
	{Name: Wait, Arg: "KEYBRIDGE_WAIT", tunnel: true, Help: "fail unless the tunnel answers within this `duration`",
		parse: func(v *Values, s string) (err error) { v.Wait, err = parseDuration(s); return }},
	{Name: Probe, Arg: "KEYBRIDGE_PROBE", tunnel: true, Help: "an `address:port` that must take connections through the tunnel",
		parse: func(v *Values, s string) (err error) { v.Probe, err = parseAddressAndPort(s); return }},
	{Name: Failover, Arg: "KEYBRIDGE_FAILOVER", tunnel: true, Help: "leave a server that is silent for this `duration`: 1s to 10m, or off",
		parse: func(v *Values, s string) (err error) { v.Failover, err = parseFailover(s); return }},
	{Name: Servers, Arg: "KEYBRIDGE_SERVERS", list: true, tunnel: true,
		Help:  "use only the servers that match one of these `patterns`, as se-*,ch/*; one that starts with ! leaves servers out",
		parse: func(v *Values, s string) (err error) { v.Servers, err = parseList(s, parsePattern); return }},
	{Name: Order, Arg: "KEYBRIDGE_ORDER", tunnel: true,
		Help:  "the `order` in which servers are tried: name, listed (as in --servers), random or fastest",
		parse: func(v *Values, s string) (err error) { v.Order, err = parseOrder(s); return }},
	{Name: Status, Arg: "KEYBRIDGE_STATUS", tunnel: true, Help: "a `port` for /healthz and /v1/portforward",
		parse: func(v *Values, s string) (err error) { v.Status, err = parseNumber(s, 1, 65535); return }},
	{Name: Forward, Arg: "KEYBRIDGE_FORWARD", tunnel: true, Help: "`natpmp` asks the provider for a public port",
		parse: func(v *Values, s string) (err error) { v.Forward, v.NATPMP, err = parseForward(s); return }},
	{Name: Zones, Arg: "KEYBRIDGE_ZONES", list: true, tunnel: true, bound: zonesBound,
		Help:  "names for a local resolver, as `domain@address`",
		parse: func(v *Values, s string) (err error) { v.Zones, err = parseList(s, parseZone); return }},
	{Name: Share, Arg: "KEYBRIDGE_SHARE", tunnel: true, IsSwitch: true,
		Help:  "use one tunnel together with the node's other workloads that have this secret",
		parse: func(v *Values, s string) (err error) { v.Share, err = parseSharing(s); return }},
	{Name: VLAN, Arg: "KEYBRIDGE_VLAN", bound: vlanBound, Help: "the interface's VLAN `id`",
		parse: func(v *Values, s string) (err error) { v.VLAN, err = parseNumber(s, 1, maxVLAN); return }},
	{Name: IPs, Arg: "IP", list: true, conventional: true, bound: ipsBound, Help: "the interface's `addresses`",
		parse: func(v *Values, s string) (err error) { v.IPs, err = parseList(s, parseAddress); return }},
	{Name: MAC, Arg: "MAC", conventional: true, Help: "the interface's MAC `address`",
		parse: func(v *Values, s string) (err error) { v.MAC, err = parseMAC(s); return }},
}

// keys returns each setting's key in one source, in the table's order.
func keys(keyOf func(Setting) string) []string {
	all := make([]string, len(table))
	for i, s := range table {
		all[i] = keyOf(s)
	}
	return all
}

var (
	names          = keys(func(s Setting) string { return string(s.Name) })
	annotationKeys = keys(func(s Setting) string { return AnnotationPrefix + string(s.Name) })
)

// ArgKeys lists the CNI_ARGS keys that carry settings.
func ArgKeys() []string { return keys(func(s Setting) string { return s.Arg }) }

// All lists every setting, for a front end that offers them.
func All() []Setting { return table }

// CheckArg checks the value of a CNI_ARGS key. Any value is accepted for a key that is no setting.
func CheckArg(key, value string) error {
	for _, s := range table {
		if s.Arg == key {
			return s.check(value)
		}
	}
	return nil
}
