package config

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const example = "../../../deploy/gateway/gateway.json"

// edited loads the example after some replacements.
func edited(t *testing.T, oldNew ...string) (*Config, error) {
	t.Helper()
	data, err := os.ReadFile(example)
	require.NoError(t, err)
	dir := t.TempDir()
	text := strings.NewReplacer(append(oldNew, "/var/lib/keybridge-gateway", dir)...).Replace(string(data))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "gateway.json"), []byte(text), 0o600))
	return Load(filepath.Join(dir, "gateway.json"))
}

func TestConfig(t *testing.T) {
	c, err := edited(t, "{\n  \"endpoint", "\ufeff{\r\n  \"endpoint")
	require.NoError(t, err)
	assert.Equal(t, "[10.78.1.2/16 fd78::102/64]", fmt.Sprint(c.Addresses(258)))
	assert.EqualValues(t, 65534, c.LastSlot())

	for says, change := range map[string][]string{
		"endpoint: must end in a port":        {":51820", ""},
		"subnets: must be a range":            {"10.78.0.0/16", "10.78.0.0/31"},
		"at most one for each":                {"fd78::/64", "10.79.0.0/16"},
		"subnets: item 1 must be a CIDR":      {"10.78.0.0/16", "10.78.0.0"},
		"did you mean subnets?":               {"subnets", "subnet"},
		"dns: item 1 must be an IP address":   {"192.0.2.53", "127.0.0.53"},
		"billing.source: must be a list":      {`["203.0.113.10"]`, `"203.0.113.10"`},
		"one address for each family":         {`"203.0.113.10"`, `"203.0.113.10", "203.0.113.11"`},
		"another address family than subnets": {`"10.78.0.0/16", `, ""},
		"partner.destinations: is empty":      {`"172.20.0.0/16"`, ""},
		"maxPeers: must be 1 or more":         {"50", "0"},
		"keyLifetime: must be a duration":     {`"maxPeers": 50`, `"keyLifetime": "1d"`},
		"a profile's name":                    {"billing", "bill ing"},
		"line 8: remove the comma":            {"] }\n  }", "] },\n  }"},
	} {
		_, err := edited(t, change...)
		require.ErrorContains(t, err, says)
	}
}
