package settings

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Limits of the settings.
const (
	maxVLAN  = 4094
	maxItems = 1024
)

// DNSMode says where a tunnelled workload's queries go.
type DNSMode string

// The DNS modes.
const (
	DNSTunnel DNSMode = "tunnel"
	DNSKeep   DNSMode = "keep"
)

// Sharing says whether a workload joins a hub. If it is unset, the front end decides.
type Sharing string

// The values of share.
const (
	ShareUnset Sharing = ""
	ShareYes   Sharing = "true"
	ShareNo    Sharing = "false"
)

// Address is a requested address. Text keeps the prefix length, which some IPAM plugins need.
type Address struct {
	Addr netip.Addr
	Text string
}

func (s Setting) check(text string) error {
	if text == "" {
		return errors.New("the value is empty: give one, or leave the key out")
	}
	err := s.parse(new(Values), text)
	if err != nil || s.refuse == nil {
		return err
	}
	return s.refuse(text)
}

func refuseWideCIDRs(text string) error {
	_, err := parseList(text, cidr.Parse)
	return err
}

func parseNumber(text string, least, most int) (int, error) {
	n, err := strconv.ParseUint(text, 10, 31)
	if err != nil || int(n) < least || int(n) > most {
		return 0, fmt.Errorf("must be a whole number from %d to %d", least, most)
	}
	return int(n), nil
}

// parseRange reads "N" or "N-M".
func parseRange(text string, most int) (first, last int, err error) {
	low, high, isRange := strings.Cut(text, "-")
	first, err = parseNumber(low, 1, most)
	if err != nil || !isRange {
		return first, first, err
	}
	last, err = parseNumber(high, first, most)
	if err != nil {
		return 0, 0, fmt.Errorf("a range must run upwards and end at %d at most", most)
	}
	return first, last, nil
}

func parseList[T any](text string, parse func(string) (T, error)) ([]T, error) {
	if text == "" {
		return nil, nil
	}
	return parseItems(strings.Split(text, ","), parse)
}

func parseItems[T any](items []string, parse func(string) (T, error)) ([]T, error) {
	if len(items) > maxItems {
		return nil, fmt.Errorf("has %d items, and the limit is %d", len(items), maxItems)
	}
	values := make([]T, len(items))
	for i, item := range items {
		var err error
		values[i], err = parse(strings.TrimSpace(item))
		if err != nil {
			return nil, fmt.Errorf("item %d: %w", i+1, err)
		}
	}
	return values, nil
}

// isPlain is false for an address with a zone, and for an IPv4-mapped IPv6 address.
func isPlain(addr netip.Addr) bool { return addr.Zone() == "" && !addr.Is4In6() }

func parseAddress(text string) (Address, error) {
	addr, err := netip.ParseAddr(text)
	if prefix, prefixErr := netip.ParsePrefix(text); prefixErr == nil {
		addr, err = prefix.Addr(), nil
	}
	if err != nil || !isPlain(addr) {
		return Address{}, errors.New("must be an IP address, with or without a prefix length")
	}
	return Address{addr, text}, nil
}

func parseDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err != nil || d < 0 {
		return 0, errors.New("must be a duration with a unit, such as 5s")
	}
	return d, nil
}

func parseFailover(text string) (spec.Failover, error) {
	if text == "off" {
		return spec.FailoverOff, nil
	}
	d, err := time.ParseDuration(text)
	if err != nil || d < time.Second || d > 10*time.Minute {
		return 0, errors.New("must be a duration from 1s to 10m, with its unit, or off")
	}
	return spec.Failover(d), nil
}

func parsePattern(text string) (string, error) {
	const longest = 255
	pattern := strings.TrimSuffix(strings.ToLower(text), "/")
	_, err := path.Match(pattern, "")
	if err != nil || pattern == "" || pattern == "!" || len(pattern) > longest {
		return "", fmt.Errorf("must be a server's name or a pattern, such as se-*, ch/* or !at-*, of at most %d characters", longest)
	}
	return pattern, nil
}

func parseOrder(text string) (spec.Order, error) {
	order := spec.Order(text)
	switch order {
	case "name":
		return spec.OrderName, nil
	case spec.OrderListed, spec.OrderRandom, spec.OrderFastest:
		return order, nil
	}
	return "", errors.New("must be name, listed, random or fastest")
}

func parseAddressAndPort(text string) (netip.AddrPort, error) {
	at, err := netip.ParseAddrPort(text)
	addr := at.Addr()
	if err != nil || at.Port() == 0 || !isPlain(addr) || !addr.IsGlobalUnicast() {
		return netip.AddrPort{}, errors.New("must be an IP address and a port, such as 192.0.2.1:443 or [2001:db8::1]:443, and not a name")
	}
	return at, nil
}

func parseForward(text string) (f spec.Forward, gateway netip.Addr, err error) {
	rest, address, hasAddress := strings.Cut(text, "@")
	method, port, hasPort := strings.Cut(rest, ":")
	number := 0
	if hasPort {
		number, err = parseNumber(port, 1, 65535)
	}
	if hasAddress {
		gateway, _ = netip.ParseAddr(address)
	}
	if err != nil || method != "natpmp" || hasAddress && (!gateway.Is4() || !gateway.IsGlobalUnicast()) {
		return f, gateway, errors.New("must be natpmp, with :PORT for the workload's port " +
			"and @ADDRESS for the gateway's IPv4 address, both optional")
	}
	return spec.Forward{Wanted: true, Port: uint16(number)}, gateway, nil
}

var domainName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^([\w-]{1,63}\.)+$`) })

func parseZone(text string) (spec.Zone, error) {
	domain, address, _ := strings.Cut(text, "@")
	domain = strings.ToLower(strings.Trim(domain, ".")) + "."
	resolver, err := netip.ParseAddrPort(address)
	if addr, bare := netip.ParseAddr(strings.Trim(address, "[]")); bare == nil {
		resolver, err = netip.AddrPortFrom(addr, 53), nil
	}
	addr := resolver.Addr()
	isDomain := len(domain) <= 254 && domainName().MatchString(domain)
	switch {
	case err != nil || !isDomain || resolver.Port() == 0 || !isPlain(addr):
		return spec.Zone{}, errors.New("must be a domain and its resolver's address, " +
			"such as cluster.local@10.96.0.10 or consul@10.59.0.1:8600")
	case addr.IsLoopback() || addr.IsUnspecified() || addr.IsMulticast() || addr.Is6() && addr.IsLinkLocalUnicast():
		return spec.Zone{}, errors.New("the resolver must be reached from the workload: " +
			"for one on the node, give the node's address on the bridge")
	}
	return spec.Zone{Domain: domain, Resolver: resolver}, nil
}

func parseMAC(text string) (net.HardwareAddr, error) {
	mac, err := net.ParseMAC(text)
	if err != nil || len(mac) != 6 || mac[0]&1 != 0 || [6]byte(mac) == [6]byte{} {
		return nil, errors.New("must be a unicast Ethernet address such as 02:00:00:00:00:01")
	}
	return mac, nil
}

func parseDNS(text string) (DNSMode, error) {
	mode := DNSMode(text)
	if mode == DNSTunnel || mode == DNSKeep {
		return mode, nil
	}
	return "", errors.New("must be tunnel or keep")
}

func parseSharing(text string) (Sharing, error) {
	sharing := Sharing(strings.ToLower(text))
	if sharing == ShareYes || sharing == ShareNo {
		return sharing, nil
	}
	return "", errors.New("must be true or false")
}

func parsePorts(text string) (spec.Ports, error) {
	if text == "all" {
		return spec.Ports{All: true}, nil
	}
	ranges, err := parseList(text, func(item string) (spec.PortRange, error) {
		ports, protocol, _ := strings.Cut(strings.ToLower(item), "/")
		if protocol != "tcp" && protocol != "udp" {
			return spec.PortRange{}, errors.New("must be like 8080/tcp or 6000-6010/udp, unless the whole value is all")
		}
		first, last, err := parseRange(ports, 65535)
		return spec.PortRange{Protocol: protocol, First: uint16(first), Last: uint16(last)}, err
	})
	return spec.Ports{Ranges: ranges}, err
}
