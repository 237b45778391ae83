package resolve_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

func TestWhichFilesAreServers(t *testing.T) {
	for _, tt := range []struct{ name, fields, servers, want, warns string }{
		{"at the top", "a.conf b.conf notes.txt .c.conf", "", "a.conf b.conf", ""},
		{"backups", "a.conf b.CONF more/b.conf", "", "a.conf", `"b.CONF", "more/b.conf"`},
		{"only spare ones", "b.CONF c.conf.txt se/1.conf __MACOSX/se/1.conf se/.old/1.conf", "", "b.CONF c.conf.txt se/1.conf", ""},
		{"all", "a.conf b.CONF more/b.conf", "*", "a.conf b.CONF more/b.conf", ""},
		{"by a start and a folder", "se-1.conf no-1.conf ch/zrh/1.conf de/1.conf", "SE-*, ch/*", "ch/zrh/1.conf se-1.conf", ""},
		{"without the suffix", "se-1.conf se-10.conf", "se-1", "se-1.conf", ""},
		{"a folder as a shell completes it", "ch/1.conf de/1.conf", "ch/", "ch/1.conf", ""},
	} {
		t.Run(tt.name, func(t *testing.T) {
			fields := map[string]string{}
			for name := range strings.FieldsSeq(tt.fields) {
				fields[name] = file("10.0.0.2", "", "0.0.0.0/0, ::/0")
			}
			values, err := settings.Merged{{Name: settings.Servers, Origin: settings.Origin{Value: tt.servers}}}.Values()
			require.NoError(t, err)
			p, warnings, err := (&resolve.Lookup{Field: "wireguard"}).Propose("wg0", store.Item{Secret: secret.New(fields)}, values)
			require.NoError(t, err)
			var names []string
			for _, server := range p.Spec.Servers {
				names = append(names, server.Name)
			}
			assert.Equal(t, tt.want, strings.Join(names, " "))
			assert.Equal(t, tt.warns != "", len(warnings) > 0, warnings)
			assert.Contains(t, strings.Join(warnings, ""), tt.warns)
		})
	}
}

func TestBypassOfAResolverInTheFile(t *testing.T) {
	item := store.Item{Secret: secret.New(map[string]string{"f": file("10.77.0.2", "10.77.0.53, 192.168.7.1", "0.0.0.0/0")})}
	bypass := []netip.Prefix{netip.MustParsePrefix("192.168.7.1/32"), netip.MustParsePrefix("10.0.0.0/8")}
	for mode, lanIsProtected := range map[settings.DNSMode]bool{settings.DNSKeep: false, settings.DNSTunnel: true} {
		p, _, err := (&resolve.Lookup{Field: "f"}).Propose("wg0", item, settings.Values{DNS: mode, Bypass: bypass})
		require.NoError(t, err)
		protected := cidr.Set(p.Spec.Protected)
		assert.Equal(t, lanIsProtected, protected.Contains(netip.MustParseAddr("192.168.7.1")), mode)
		assert.True(t, protected.Contains(netip.MustParseAddr("10.77.0.53")), mode)
	}
}
