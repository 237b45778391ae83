package config

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const values = `# Für die Zahlungen.
replicas: 2

config:
  endpoint: gw.example.net:51820
  subnets: [10.78.0.0/16]
  profiles:
    billing: `

func TestTicketsAreAddedToValues(t *testing.T) {
	old := "old: {sha256: " + strings.Repeat("ab", 32) + ", expires: 2028-01-01}"
	for _, profile := range []string{
		"{}", "{ source: [203.0.113.10] } # the partner's", "\n      # the partner's\n      source:\n        - 203.0.113.10\n",
		"\n      tickets:\n        " + old + "\n", "\n      tickets: {" + old + "}", "&shared\n      maxPeers: 3\n",
	} {
		for _, lineBreak := range []string{"\n", "\r\n"} {
			before := strings.ReplaceAll(values+profile, "\n", lineBreak)
			text, err := DocumentOf("values.yaml", []byte(before)).WithTicket(Owner{Profile: "billing"}, Ticket{Name: "new", Hash: [32]byte{1}})
			require.NoError(t, err, before)
			c, err := DocumentOf("values.yml", text).Parse()
			require.NoError(t, err)
			assert.Equal(t, "new", c.Profiles["billing"].Tickets[0].Name)
			assert.True(t, c.Profiles["billing"].RequiresSource, "the chart's gateways are replicas")
			assert.Equal(t, strings.Count(before, "#"), strings.Count(string(text), "#"))
			assert.Equal(t, strings.Count(before, "old:"), len(c.Profiles["billing"].Tickets)-1)
		}
	}
	_, err := DocumentOf("values.yaml", []byte(values+"&a {}\n    twin: *a")).WithTicket(Owner{Profile: "twin"}, Ticket{Name: "new"})
	require.ErrorContains(t, err, "alias")
}

func TestValuesAreRefused(t *testing.T) {
	for text, says := range map[string]string{
		values + "{}\n    billing: {}":                     "already set",
		values + "{source: [203.0.113.10, 203.0.113.11]}":  "one address for each family",
		values + "{tickets: {a: {expires: '2028-13-01'}}}": "must be a day",
		"replicas: 2": "under config",
	} {
		_, err := DocumentOf("values.yaml", []byte(text)).Parse()
		require.ErrorContains(t, err, says)
	}
}

func TestWarnings(t *testing.T) {
	c, err := edited(t)
	require.NoError(t, err)
	assert.Empty(t, c.Warnings(time.Now()))
	for says, change := range map[string][]string{
		"give each a source of its own": {`"maxPeers": 50`, `"source": ["203.0.113.10"]`},
		"set dns":                       {`"maxPeers": 50`, `"otherTraffic": "block"`, `"dns": ["192.0.2.53"],`, ""},
		"no metrics are served":         {`"dns"`, `"metrics": "203.0.113.10:9764", "dns"`},
	} {
		c, err := edited(t, change...)
		require.NoError(t, err)
		assert.Contains(t, strings.Join(c.Warnings(time.Now()), "\n"), says)
	}
	_, err = edited(t, `"partner"`, `"billing"`)
	require.ErrorContains(t, err, "profiles.billing: stands twice")
}
