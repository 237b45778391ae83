package config

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// parseWith reads a file with the cluster prod, more keys at its top, and the profile billing.
func parseWith(top, billing string) (*Config, error) {
	const file = `{"endpoint": "gw.example.net:51820", "subnets": ["10.78.0.0/16", "fd78::/64"], "clusters": {"prod": {}, "test": {}}, %s
		"profiles": {"billing": {%s}, "other": {"admit": ["test/*/*"]}}}`
	return Parse(fmt.Appendf(nil, file, top, billing))
}

func numbered(format string, count int) string {
	items := make([]string, count)
	for i := range items {
		items[i] = `"` + fmt.Sprintf(format, i+1) + `"`
	}
	return strings.Join(items, ",")
}

func TestSlipsHaveAPlaceAndACure(t *testing.T) {
	for _, tt := range []struct{ top, billing, want string }{
		{"", `"destinations": ["10.0.0.0/8", "https://api.partner.example/v1"]`, "profiles.billing.destinations: item 2 is a URL: write only its host and port"},
		{"", `"destinations": ["*.partner.example:443"]`, "item 1 has a wildcard"},
		{"", `"destinations": ["api.partner.example/v1"]`, "without a path"},
		{"", `"destinations": ["partner:443"]`, "whole name"},
		{"", `"destinations": ["bücher.example"]`, "in ASCII"},
		{"", `"destinations": ["198.51.100.9"]`, "one address is /32"},
		{"", `"destinations": ["198.51.100.300:443"]`, "must be a CIDR"},
		{"", `"destinations": ["2001:db8::/32:443"]`, "stands in brackets"},
		{"", `"destinations": ["api.partner.example:"]`, "must end in a port"},
		{"", `"destinations": ["api.partner.example:0"]`, "must end in a port"},
		{"", `"destinations": ["api.partner.example:90-80"]`, "must end in a port"},
		{"", `"destinations": ["api.partner.example:443/sctp"]`, "must end in a port"},
		{"", `"destinations": ["0.0.0.0/0", "!10.0.0.0/8:22"]`, "only a CIDR after '!'"},
		{"", `"destinations": ["!10.0.0.0/8"]`, "has only entries with !"},
		{"", `"destinations": [` + numbered("n%d.example", 1025) + `]`, "more than 1024 names"},
		{"", `"destinations": [` + numbered("10.0.0.0/8:%d", 257) + `]`, "257 different ports"},
		{"", `"admit": [` + numbered("prod/n%d/*", 1025) + `]`, "the limit is 1024"},
		{"", `"admit": ["prd/billing/*"]`, `profiles.billing.admit: item 1 names the cluster "prd", which is not in clusters: did you mean prod?`},
		{"", `"admit": ["billing/*"]`, "must be CLUSTER/NAMESPACE/WORKLOAD"},
		{"", `"admit": ["prod/billing/"]`, "must have three parts"},
		{"", `"admit": ["prod/**/api"]`, "must have three parts"},
		{"", `"admit": []`, "profiles.billing.admit"},
		{`"nameSubnets": ["10.0.0.0/8"],`, `"destinations": ["a.example"]`, "nameSubnets: 10.0.0.0/8 overlaps the subnet 10.78.0.0/16"},
		{"", `"destinations": ["a.example", "198.18.4.0/24"]`, "overlaps the destination 198.18.4.0/24 of billing"},
		{`"nameSubnets": ["100.80.0.0/30"],`, "", "at least 256 addresses"},
		{`"nameAddresses": {"a.example": ["10.0.0.1"]},`, "", "must be inside nameSubnets"},
		{`"resolvers": ["dns.example.net"],`, "", "resolvers: item 1 must be an IP address"},
	} {
		_, err := parseWith(tt.top, tt.billing)
		assert.ErrorContains(t, err, tt.want, "%.100s", tt.billing)
	}
}

func TestNamesKeepTheirAddresses(t *testing.T) {
	alone, err := parseWith("", `"destinations": ["api.partner.example:443"]`)
	require.NoError(t, err)
	// Running workloads have these, so no release may derive others.
	assert.Equal(t, "map[api.partner.example:[198.19.236.6 fd6b:6272:6467:0:e271:6641:1098:d127]]", fmt.Sprint(alone.Profiles["billing"].Names))
	among, err := parseWith("", `"destinations": [`+numbered("n%d.example", 20)+`, " API.Partner.Example.:22 "]`)
	require.NoError(t, err)
	assert.Equal(t, alone.Profiles["billing"].Names["api.partner.example"], among.Profiles["billing"].Names["api.partner.example"])
}

func TestCollisionIsMendedAsItsErrorSays(t *testing.T) {
	small, names := `"nameSubnets": ["100.80.0.0/24"],`, ""
	var err error
	for count := 2; err == nil; count++ {
		names = `"destinations": [` + numbered("n%d.example", count) + `]`
		_, err = parseWith(small, names)
	}
	_, cure, found := strings.Cut(err.Error(), "as with ")
	require.True(t, found, err)
	_, err = parseWith(small+cure+",", names)
	assert.NoError(t, err)
}

func TestFileWithoutNamesMayUseTheirRange(t *testing.T) {
	_, err := Parse([]byte(`{"endpoint": "gw.example.net:1", "subnets": ["198.18.0.0/16"], "profiles": {"a": {}}}`))
	assert.NoError(t, err)
}

func TestExplain(t *testing.T) {
	const billing = `"source": ["203.0.113.10"], "admit": ["prod/billing/*", "*/reports/export*"],
		"destinations": ["api.partner.example:443", "time.example:123/udp", "198.51.100.0/24:8000-8010", "10.0.0.0/8", "!10.1.0.0/16"]`
	direct, err := parseWith("", billing)
	require.NoError(t, err)
	blocking, err := parseWith("", billing+`, "otherTraffic": "block"`)
	require.NoError(t, err)
	for destination, want := range map[string][2]Verdict{
		"api.partner.example:443":     {Allowed, Allowed},
		"api.partner.example:80":      {Blocked, Blocked},
		"api.partner.example:443/udp": {Blocked, Blocked},
		"time.example:123/udp":        {Allowed, Allowed},
		"www.partner.example:443":     {Direct, Blocked},
		"198.51.100.7:8010":           {Allowed, Allowed},
		"198.51.100.7:8011":           {Blocked, Blocked},
		"10.2.3.4":                    {Allowed, Allowed},
		"10.1.3.4:22":                 {Direct, Blocked},
		"10.78.0.9:22":                {Blocked, Blocked},
		"[2001:db8::1]:443":           {Direct, Blocked},
	} {
		for i, c := range []*Config{direct, blocking} {
			explanations, err := c.Explain("prod/billing/api", destination)
			require.NoError(t, err)
			require.Len(t, explanations, 1)
			assert.Equal(t, want[i], explanations[0].Verdict, destination)
		}
	}
	for workload, want := range map[string]string{
		"prod/billing/api": "[billing]", "prod/billing2/api": "[]", "prod/reports/exporter": "[billing]", "prod/reports/importer": "[]",
		"test/billing/api": "[other]", "test/reports/export": "[billing other]",
	} {
		explanations, err := direct.Explain(workload, "")
		require.NoError(t, err)
		var profiles []string
		for _, e := range explanations {
			profiles = append(profiles, e.Profile)
		}
		assert.Equal(t, want, fmt.Sprint(profiles), workload)
	}
	_, err = direct.Explain("prd/billing/api", "")
	assert.ErrorContains(t, err, "did you mean prod?")
}

func TestPatternRefusesWhatIsUnknownOrCutShort(t *testing.T) {
	everybody := Pattern{"*", "*", "*"}
	assert.True(t, everybody.Matches(Identity{"prod", "billing", "api"}))
	for _, workload := range []string{"", "api/more", strings.Repeat("a", 128)} {
		assert.False(t, everybody.Matches(Identity{"prod", "billing", workload}), workload)
	}
}

func TestViaRefusesWhatWouldLeaveInClear(t *testing.T) {
	for billing, want := range map[string]string{
		`"via": "vpn", "source": ["203.0.113.10"]`:    "remove one of the two",
		`"via": "vpn", "destinations": ["a.example"]`: "would look up in clear",
		`"via": "../vpn"`:                     "must be a secret's name",
		`"via": ""`:                           "profiles.billing.via",
		`"via": "vpn", "requireSource": true`: "set activeAddress",
	} {
		_, err := parseWith("", billing)
		require.ErrorContains(t, err, want, billing)
	}
	_, err := parseWith(`"activeAddress": "203.0.113.9",`, `"via": "vpn", "requireSource": true`)
	assert.NoError(t, err)
}
