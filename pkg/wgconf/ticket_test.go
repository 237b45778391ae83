package wgconf_test

import (
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

const (
	token  = "dG9rZW4tdG9rZW4tdG9rZW4tdG9rZW4tdG9rZW4tdG8="
	ticket = "[Ticket]\nEndpoint = gw.example.net:51820\nFingerprint = ZmluZ2VycHJpbnQtZmluZ2VycHJpbnQtZmluZ2VycHI=\nToken = " + token + "\n"
)

func TestTicketAsPeopleSaveIt(t *testing.T) {
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(ticket)
	require.NoError(t, err)
	for name, text := range map[string]string{
		"clean": ticket, "UTF-16": utf16, "Windows": "\ufeff" + strings.ReplaceAll(ticket, "\n", "\r\n"), "no final line break": strings.TrimSpace(ticket),
		"comments": "\n# billing\n" + strings.ReplaceAll(ticket, "\n", " # a note\n"), "indented": strings.NewReplacer("\n", "\n\t", "Ticket", "ticket", "Token", "TOKEN").Replace(ticket),
	} {
		parsed, err := wgconf.ParseTicket([]byte(text))
		require.NoError(t, err, name)
		assert.Equal(t, ticket, parsed.Text().Reveal(), name)
		assert.NotContains(t, fmt.Sprintf("%v %+v %#v %s", parsed, parsed, parsed, parsed.Text()), token[:12])
	}
}

func TestTicketProblems(t *testing.T) {
	for says, text := range map[string]string{
		"Token: is missing":               strings.Split(ticket, "Token")[0],
		"line 4: Token: must be 44":       ticket[:len(ticket)-3],
		"line 4: unknown key: did you":    strings.Replace(ticket, "Token", "Tokn", 1),
		"line 5: unknown key":             ticket + token,
		"line 2: Endpoint: must end in":   strings.Replace(ticket, ":51820", "", 1),
		"line 2: Endpoint: must start":    strings.Replace(ticket, "gw.", "user@gw/", 1),
		"line 5: a file holds one ticket": ticket + ticket,
		"line 6: a file holds one ticket": ticket + "\nEndpoint = other.example.net:1\n",
		"the limit is 16384":              ticket + strings.Repeat("#", wgconf.MaxTicketSize),
		"not a ticket":                    clean,
	} {
		_, err := wgconf.ParseTicket([]byte(text))
		require.ErrorContains(t, err, says)
		assert.NotContains(t, err.Error(), token[:12])
	}
	_, err := wgconf.Parse([]byte(clean + ticket))
	require.ErrorContains(t, err, "a ticket is a file of its own")
}

func FuzzTicket(f *testing.F) {
	f.Add(ticket)
	f.Add("\ufeff# a\r\n" + strings.Replace(ticket, "gw.example.net", "[::1]", 1))
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := wgconf.ParseTicket([]byte(text))
		if err != nil {
			require.NotContains(t, err.Error(), token[:12])
			return
		}
		again, err := wgconf.ParseTicket([]byte(parsed.Text().Reveal()))
		require.NoError(t, err)
		require.Equal(t, parsed, again)
		address, err := url.Parse("https://" + parsed.Endpoint.String())
		require.NoError(t, err)
		require.Equal(t, parsed.Endpoint.Host, address.Hostname(), "the node would call another host")
	})
}
