package wgconf

import (
	"encoding/base64"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// A field is a key of the format. It is read, or else ignored or refused for a reason.
type field struct {
	name string
	// section is empty for a key that may stand in any.
	section section
	read    func(p *parser, value string) error
	// optional is set where an empty value cannot change where traffic goes.
	optional         bool
	ignored, refused string
}

const (
	hookIgnored = "hooks are never run: to route a range around the tunnel, use the bypass setting"
	appsIgnored = "is ignored: the tunnel is for the whole workload"
	otherClient = "is for another client, and is ignored"
)

var fields = []field{
	{name: "PrivateKey", section: interfaceSection, read: (*parser).readPrivateKey},
	{name: "Address", section: interfaceSection, read: (*parser).readAddress},
	{name: "DNS", section: interfaceSection, read: (*parser).readDNS},
	{name: "MTU", section: interfaceSection, read: (*parser).readMTU, optional: true},
	{name: "ListenPort", section: interfaceSection, read: (*parser).readListenPort, optional: true},
	{name: "PreUp", section: interfaceSection, ignored: hookIgnored},
	{name: "PostUp", section: interfaceSection, ignored: hookIgnored},
	{name: "PreDown", section: interfaceSection, ignored: hookIgnored},
	{name: "PostDown", section: interfaceSection, ignored: hookIgnored},
	{name: "Table", section: interfaceSection, ignored: "is ignored: routes always follow AllowedIPs"},
	{name: "FwMark", section: interfaceSection, ignored: "is ignored: the kill switch sets its own mark"},
	{name: "SaveConfig", section: interfaceSection, ignored: "is ignored: a secret is never written back"},
	{name: "PublicKey", section: peerSection, read: (*parser).readPublicKey},
	{name: "PresharedKey", section: peerSection, read: (*parser).readPresharedKey, optional: true},
	{name: "AllowedIPs", section: peerSection, read: (*parser).readAllowedIPs},
	{name: "Endpoint", section: peerSection, read: (*parser).readEndpoint},
	{name: "PersistentKeepalive", section: peerSection, read: (*parser).readKeepalive, optional: true},

	// What the Android app, WireSock, wireproxy and some generators add.
	{name: "ExcludedApplications", ignored: appsIgnored},
	{name: "IncludedApplications", ignored: appsIgnored},
	{name: "AllowedApps", ignored: appsIgnored},
	{name: "DisallowedApps", ignored: appsIgnored},
	{name: "CheckAlive", ignored: otherClient},
	{name: "CheckAliveInterval", ignored: otherClient},
	{name: "Name", ignored: otherClient},
	{name: "DisallowedIPs", refused: "is for another client: remove it, and put its ranges into the bypass setting"},
	{
		name: "Socks5Proxy", refused: "is for another client, and keybridge calls the Endpoint without a proxy: " +
			"remove it if that is all right",
	},
}

// The last label has a letter, so that a mistyped address is not taken for a name.
var domain = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^([\w-]+\.)*[\w-]*[A-Za-z][\w-]*\.?$`) })

var spacedSlash = strings.NewReplacer(" / ", "/", " /", "/", "/ ", "/")

func (p *parser) peer() *Peer { return &p.Peers[len(p.Peers)-1] }

func (p *parser) readPrivateKey(value string) error {
	text, key, err := parseKey(value)
	if err != nil {
		return err
	}
	if key == (wgtypes.Key{}) {
		return errors.New("is all zeros, which WireGuard takes for no key: make one with wg genkey")
	}
	if text != p.last.privateKey.Reveal() {
		*p.last = Parser{secret.NewValue(text), key.PublicKey().String()}
	}
	p.PrivateKey = p.last.privateKey
	p.PublicKey = p.last.publicKey
	return nil
}

func (p *parser) readPublicKey(value string) (err error) {
	p.peer().PublicKey, _, err = parseKey(value)
	return err
}

func (p *parser) readPresharedKey(value string) error {
	text, _, err := parseKey(value)
	p.peer().PresharedKey = secret.NewValue(text)
	return err
}

func (p *parser) readAddress(value string) error {
	prefixes, err := parsePrefixes(value, maxAddresses-len(p.Addresses), maxAddresses)
	for i, prefix := range prefixes {
		addr := prefix.Addr()
		if addr.IsUnspecified() || addr.IsMulticast() || addr.IsLoopback() {
			return fmt.Errorf("item %d cannot be an interface's address: give the one that the gateway expects", i+1)
		}
		if !slices.ContainsFunc(p.Addresses, func(have netip.Prefix) bool { return have.Addr() == prefix.Addr() }) {
			p.Addresses = append(p.Addresses, prefix)
		}
	}
	return err
}

func (p *parser) readAllowedIPs(value string) error {
	prefixes, err := parsePrefixes(value, MaxAllowedIPs-p.allowedIPs, MaxAllowedIPs)
	for i, prefix := range prefixes {
		// This is what is left of 0.0.0.0/0 in a file that has been cut off, and it would protect nothing.
		if prefix.Addr().IsUnspecified() && prefix.IsSingleIP() && !strings.Contains(splitList(value)[i], "/") {
			return fmt.Errorf("item %d has no prefix length, as in a file that has been cut off: write 0.0.0.0/0 or ::/0", i+1)
		}
		p.peer().AllowedIPs = append(p.peer().AllowedIPs, prefix.Masked())
	}
	p.allowedIPs += len(prefixes)
	return err
}

func (p *parser) readDNS(value string) error {
	for i, item := range splitList(value) {
		addr, err := netip.ParseAddr(item)
		switch {
		case len(p.DNS)+len(p.Search) == maxDNS:
			return fmt.Errorf("the limit is %d entries", maxDNS)
		case err == nil && addr.Zone() == "":
			p.DNS = append(p.DNS, addr.Unmap())
		case err == nil:
			p.warn(p.line, "DNS", fmt.Sprintf("item %d is on one of another machine's links, and is ignored", i+1))
		case item[0] == '~':
			p.warn(p.line, "DNS", "routing domains ('~') are ignored: use the dns setting")
		case isDomain(item):
			p.Search = append(p.Search, item)
		default:
			return fmt.Errorf("item %d must be an IP address, without port or prefix length, or a search domain", i+1)
		}
	}
	return nil
}

func (p *parser) readMTU(value string) error {
	if value == "0" || strings.EqualFold(value, "auto") {
		p.MTU = 0
		return nil
	}
	mtu, err := parseNumber(value, spec.MinMTU, spec.MaxMTU)
	p.MTU = int(mtu)
	return err
}

func (p *parser) readListenPort(value string) (err error) {
	p.ListenPort, err = parseNumber(value, 0, 65535)
	return err
}

func (p *parser) readKeepalive(value string) (err error) {
	if strings.EqualFold(value, "off") {
		value = "0"
	}
	p.peer().PersistentKeepalive, err = parseNumber(value, 0, 65535)
	return err
}

func (p *parser) readEndpoint(value string) (err error) {
	p.peer().Endpoint, err = ParseEndpoint(value)
	return err
}

// ParseEndpoint reads host:port as a file has it. The error does not repeat it.
func ParseEndpoint(value string) (Endpoint, error) {
	value = squeeze(value)
	colon := strings.LastIndexByte(value, ':')
	port, err := parseNumber(value[colon+1:], 1, 65535)
	if colon < 0 || err != nil {
		return Endpoint{}, errors.New("must end in a port from 1 to 65535, as in gw.example.net:51820 or [2001:db8::1]:51820")
	}
	host := value[:colon]
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		host = host[1 : len(host)-1]
	}
	addr, err := netip.ParseAddr(host)
	if err == nil && addr.Zone() == "" && !addr.IsUnspecified() {
		host = addr.Unmap().String()
	} else if !isDomain(host) {
		return Endpoint{}, errors.New("must start with a host name or an IP address, as in gw.example.net:51820 or [2001:db8::1]:51820")
	}
	return Endpoint{host, port}, nil
}

func parseKey(value string) (text string, key wgtypes.Key, err error) {
	const length = 44
	text = squeeze(value)
	data, err := base64.StdEncoding.Strict().DecodeString(text)
	if err != nil || len(text) != length || len(data) != len(key) {
		return "", key, fmt.Errorf("must be %d characters of base64 that end in '=' (this has %d): copy it again, without quotes",
			length, len([]rune(text)))
	}
	return text, wgtypes.Key(data), nil
}

func parseNumber(value string, least, most uint64) (uint16, error) {
	n, err := strconv.ParseUint(squeeze(value), 10, 16)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("must be a whole number from %d to %d", least, most)
	}
	return uint16(n), nil
}

func parsePrefixes(value string, room, limit int) ([]netip.Prefix, error) {
	items := splitList(value)
	if len(items) > room {
		return nil, fmt.Errorf("the limit is %d entries in a file", limit)
	}
	prefixes := make([]netip.Prefix, len(items))
	for i, item := range items {
		prefix, err := netip.ParsePrefix(item)
		addr, addrErr := netip.ParseAddr(item)
		if addrErr == nil && addr.Zone() == "" {
			prefix = netip.PrefixFrom(addr, addr.BitLen())
			err = nil
		}
		if err != nil || prefix.Addr().Is4In6() {
			return nil, fmt.Errorf("item %d must be an IP address or a CIDR, such as 10.0.0.0/24 or fd00::/64", i+1)
		}
		prefixes[i] = prefix
	}
	return prefixes, nil
}

// splitList splits at commas and white space, except for space around a prefix's slash.
func splitList(value string) []string {
	value = spacedSlash.Replace(strings.Join(strings.Fields(value), " "))
	return strings.FieldsFunc(value, func(r rune) bool { return r == ',' || r == ' ' })
}

func isDomain(text string) bool { return len(text) <= 253 && domain().MatchString(text) }
