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
	VLAN   int
	IPs    []Address
	MAC    net.HardwareAddr
}

// A row is all that keybridge knows about a setting, apart from its effect.
type row struct {
	name Name
	// arg is the key in CNI_ARGS.
	arg string
	// help is for a flag, with the word for its value in back quotes.
	help string
	// list settings may be a JSON array.
	list bool
	// conventional settings are defined by CNI, and stand outside the "keybridge" object.
	conventional bool
	// tunnel settings have no effect without a secret.
	tunnel bool
	// additive settings keep the operator's value beside the job's.
	additive bool
	parse    func(v *Values, text string) error
	// refuse, if set, finds slips in a value that is being given. One that a record has is only parsed.
	refuse func(text string) error
	// bound reads the list form of allow. Without it, allow takes only a boolean.
	bound func(items []string) (within, error)
}

var table = []row{
	{name: Secret, arg: "KEYBRIDGE_SECRET", bound: secretBound, help: "the secret's `name`",
		parse: func(v *Values, s string) error { v.Secret = s; return placeholder.CheckName(s) }},
	{name: MTU, arg: "KEYBRIDGE_MTU", tunnel: true, help: "the tunnel's MTU, in `bytes`",
		parse: func(v *Values, s string) (err error) { v.MTU, err = parseNumber(s, spec.MinMTU, spec.MaxMTU); return }},
	{name: Bypass, arg: "KEYBRIDGE_BYPASS", list: true, tunnel: true, additive: true, bound: bypassBound, refuse: refuseWideCIDRs,
		help:  "`CIDRs` that go around the tunnel",
		parse: func(v *Values, s string) (err error) { v.Bypass, err = parseList(s, cidr.ParseAny); return }},
	{name: DNS, arg: "KEYBRIDGE_DNS", tunnel: true, help: "`tunnel` for the secret's DNS server, or keep",
		parse: func(v *Values, s string) (err error) { v.DNS, err = parseDNS(s); return }},
	{name: Inbound, arg: "KEYBRIDGE_INBOUND", list: true, tunnel: true,
		help:  "`ports` that take connections from the tunnel's side, as 8080/tcp",
		parse: func(v *Values, s string) (err error) { v.Inbound, err = parsePorts(s); return }},
	{name: Wait, arg: "KEYBRIDGE_WAIT", tunnel: true, help: "fail unless the tunnel answers within this `duration`",
		parse: func(v *Values, s string) (err error) { v.Wait, err = parseDuration(s); return }},
	{name: Probe, arg: "KEYBRIDGE_PROBE", tunnel: true, help: "an `address:port` that must take connections through the tunnel",
		parse: func(v *Values, s string) (err error) { v.Probe, err = parseAddressAndPort(s); return }},
	{name: Failover, arg: "KEYBRIDGE_FAILOVER", tunnel: true, help: "leave a server that is silent for this `duration`: 1s to 10m, or off",
		parse: func(v *Values, s string) (err error) { v.Failover, err = parseFailover(s); return }},
	{name: Servers, arg: "KEYBRIDGE_SERVERS", list: true, tunnel: true,
		help:  "use only the servers that match one of these `patterns`, as se-*,ch/*",
		parse: func(v *Values, s string) (err error) { v.Servers, err = parseList(s, parsePattern); return }},
	{name: Order, arg: "KEYBRIDGE_ORDER", tunnel: true, help: "try the servers by `name`, at random, or the fastest first",
		parse: func(v *Values, s string) (err error) { v.Order, err = parseOrder(s); return }},
	{name: Status, arg: "KEYBRIDGE_STATUS", tunnel: true, help: "a `port` for /healthz and /v1/portforward",
		parse: func(v *Values, s string) (err error) { v.Status, err = parseNumber(s, 1, 65535); return }},
	{name: Forward, arg: "KEYBRIDGE_FORWARD", tunnel: true, help: "`natpmp` asks the provider for a public port",
		parse: func(v *Values, s string) (err error) { v.Forward, v.NATPMP, err = parseForward(s); return }},
	{name: Zones, arg: "KEYBRIDGE_ZONES", list: true, tunnel: true, bound: zonesBound,
		help:  "names for a local resolver, as `domain@address`",
		parse: func(v *Values, s string) (err error) { v.Zones, err = parseList(s, parseZone); return }},
	{name: VLAN, arg: "KEYBRIDGE_VLAN", bound: vlanBound, help: "the interface's VLAN `id`",
		parse: func(v *Values, s string) (err error) { v.VLAN, err = parseNumber(s, 1, maxVLAN); return }},
	{name: IPs, arg: "IP", list: true, conventional: true, bound: ipsBound, help: "the interface's `addresses`",
		parse: func(v *Values, s string) (err error) { v.IPs, err = parseList(s, parseAddress); return }},
	{name: MAC, arg: "MAC", conventional: true, help: "the interface's MAC `address`",
		parse: func(v *Values, s string) (err error) { v.MAC, err = parseMAC(s); return }},
}

// ArgKeys lists the CNI_ARGS keys that carry settings.
func ArgKeys() []string {
	keys := make([]string, len(table))
	for i, r := range table {
		keys[i] = r.arg
	}
	return keys
}

// Description is what a front end needs to offer a setting.
type Description struct {
	Name      Name
	Arg, Help string
}

// All describes every setting.
func All() []Description {
	all := make([]Description, len(table))
	for i, r := range table {
		all[i] = Description{r.name, r.arg, r.help}
	}
	return all
}

// CheckArg checks the value of a CNI_ARGS key. Any value passes for a key that is no setting.
func CheckArg(key, value string) error {
	for _, r := range table {
		if r.arg == key {
			return r.check(value)
		}
	}
	return nil
}
