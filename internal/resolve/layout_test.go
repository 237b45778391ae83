package resolve

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

func TestLayout(t *testing.T) {
	read := func(name string, changes ...string) string {
		data, err := os.ReadFile("../../pkg/wgconf/testdata/" + name)
		require.NoError(t, err)
		return strings.NewReplacer(changes...).Replace(string(data))
	}
	const lan4, lan6, public4, public6 = "192.168.1.1", "fd00::1", "9.9.9.9", "2620:fe::9"
	allowing := func(list string) string { return read("router-dns.conf", "0.0.0.0/0, ::/0", list+", 10.77.0.1") }
	dns := func(list string) string { return read("router-dns.conf", "10.77.0.1, fe80::1, fd77::1", list) }
	all := []string{lan4, lan6, public4, public6}
	for _, tt := range []struct {
		name, file string
		protected  []string
		dns, warns string
	}{
		{"exclude private", read("exclude-private.conf"), []string{lan6, public4, public6}, "[10.77.0.1]", ""},
		{"exclude private, without IPv6", read("exclude-private.conf", "::/0, ", ""), []string{lan6, public4, public6}, "[10.77.0.1]", ""},
		{"public IPv6 alone", allowing("2000::/3"), []string{lan4, public4, public6}, "[10.77.0.1]", ""},
		{"a public range is missing", read("exclude-private.conf", "11.0.0.0/8, ", ""), all, "[10.77.0.1]", ""},
		{"only the endpoint is missing", read("exclude-private.conf", "11.0.0.0/8", strings.Trim(fmt.Sprint(cidr.Subtract(
			[]netip.Prefix{netip.MustParsePrefix("11.0.0.0/8")}, []netip.Prefix{netip.MustParsePrefix("11.1.1.1/32")})), "[]"), "192.0.2.2", "11.1.1.1"),
			[]string{lan6, public4, public6}, "[10.77.0.1]", ""},
		{"public IPv6", allowing("0.0.0.0/0, 2000::/3"), []string{lan4, public4, public6}, "[10.77.0.1]", ""},
		{"a partial list", allowing("::/0, 10.0.0.0/8"), all, "[10.77.0.1 fd77::1]", ""},
		{"a router's servers", read("router-dns.conf"), all, "[10.77.0.1 fd77::1]", ""},
		{"a link-local server first", dns("fe80::1, 169.254.1.1, 0.0.0.0, 224.0.0.251, fd77::1"), all, "[fd77::1]", ""},
		{"only a link-local server", dns("fe80::1"), all, "[]", "no server is reached"},
		{"only a name", dns(""), all, "[]", "a name is a search domain"},
	} {
		t.Run(tt.name, func(t *testing.T) {
			file, err := wgconf.Parse([]byte(tt.file))
			require.NoError(t, err)
			l, err := layOut("", file, settings.Values{})
			require.NoError(t, err)
			assert.Equal(t, tt.protected, slices.DeleteFunc(slices.Clone(all), func(addr string) bool { return !cidr.Set(l.Protects.Protected).Contains(netip.MustParseAddr(addr)) }))
			assert.Equal(t, tt.dns, fmt.Sprint(l.DNS))
			assert.Contains(t, fmt.Sprint(l.warnings), cmp.Or(tt.warns, "[]"))
		})
	}
}

func TestTunnelsThatWouldCarryNothing(t *testing.T) {
	const head = "[Interface]\nPrivateKey = dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=\nDNS = 10.77.0.1\n"
	const peer, endpoint = "[Peer]\nPublicKey = 3p7bfXt9wbTTW2HC7OQ1Nz+DQ8hbeGdNrfx+FG+IK08=\n", "Endpoint = 192.0.2.2:51820\n"
	const four, both = "Address = 10.77.0.2/32\n", "Address = 10.77.0.2/24, fd77::2\n"
	for _, tt := range []struct{ name, file, bypass, want string }{
		{"nobody calls", four + peer + "AllowedIPs = 0.0.0.0/0", "", "neither side can call"},
		{"the peer calls", four + "ListenPort = 5000\n" + peer + "AllowedIPs = 0.0.0.0/0", "", ""},
		{"other families", four + peer + endpoint + "AllowedIPs = ::/0", "", "could carry nothing"},
		{"all of IPv4", both + peer + endpoint + "AllowedIPs = 0.0.0.0/0, ::/0", "0.0.0.0/0", "takes all of IPv4"},
		{"all of IPv4 in halves", four + peer + endpoint + "AllowedIPs = 0.0.0.0/0", "0.0.0.0/1,128.0.0.0/1", "takes all of IPv4"},
		{"IPv4 beside a tunnel for IPv6", both + peer + endpoint + "AllowedIPs = ::/0", "0.0.0.0/0", ""},
		{"all of IPv6", both + peer + endpoint + "AllowedIPs = 0.0.0.0/0, ::/0", "::/0", ""},
		{"all of a split tunnel", four + peer + endpoint + "AllowedIPs = 10.77.0.0/16, 10.20.0.0/16", "10.0.0.0/8", "leaves the tunnel nothing"},
		{"beside a tunnel for DNS alone", four + peer + endpoint + "AllowedIPs = 10.77.0.1/32", "10.0.0.0/8", ""},
	} {
		t.Run(tt.name, func(t *testing.T) {
			file, err := wgconf.Parse([]byte(head + tt.file))
			require.NoError(t, err)
			values, err := settings.Merged{{Name: settings.Bypass, Origin: settings.Origin{Value: tt.bypass}}}.Values()
			require.NoError(t, err)
			_, err = layOut("", file, values)
			if tt.want == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, tt.want)
			}
		})
	}
}

func TestZonesBesideASecretWithoutDNS(t *testing.T) {
	const text = "[Interface]\nPrivateKey = dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=\nAddress = 10.77.0.2/32\n" +
		"[Peer]\nPublicKey = 3p7bfXt9wbTTW2HC7OQ1Nz+DQ8hbeGdNrfx+FG+IK08=\nEndpoint = 192.0.2.2:51820\nAllowedIPs = "
	services := []netip.Prefix{netip.MustParsePrefix("10.96.0.0/12")}
	zones := []spec.Zone{{Domain: "cluster.local.", Resolver: netip.MustParseAddrPort("10.96.0.10:53")}}
	for name, tt := range map[string]struct {
		allowed   string
		values    settings.Values
		isRefused bool
	}{
		"a full tunnel":                  {"0.0.0.0/0", settings.Values{Zones: zones, Bypass: services}, true},
		"dns is keep":                    {"0.0.0.0/0", settings.Values{Zones: zones, Bypass: services, DNS: settings.DNSKeep}, false},
		"the resolver is not bypassed":   {"0.0.0.0/0", settings.Values{Zones: zones}, false},
		"Consul's port":                  {"0.0.0.0/0", settings.Values{Zones: []spec.Zone{{Resolver: netip.MustParseAddrPort("10.96.0.1:8600")}}, Bypass: services}, false},
		"a tunnel for a partner's range": {"198.51.100.0/24", settings.Values{Zones: zones, Bypass: services}, false},
	} {
		file, err := wgconf.Parse([]byte(text + tt.allowed))
		require.NoError(t, err)
		_, err = layOut("", file, tt.values)
		assert.Equal(t, tt.isRefused, err != nil, "%s: %v", name, err)
	}
}
