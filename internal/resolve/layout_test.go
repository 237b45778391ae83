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
		{"exclude private, without IPv6", read("exclude-private.conf", "::/0, ", ""), []string{public4}, "[10.77.0.1]", "IPv6 goes around"},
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
