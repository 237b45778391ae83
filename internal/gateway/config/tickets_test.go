package config

import (
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const minimal = `{"endpoint": "gw.example.net:51820", "subnets": ["10.78.0.0/16", "fd78::/64"], "profiles": %s}`

func withProfiles(text string) []byte { return []byte(strings.Replace(minimal, "%s", text, 1)) }

func TestWithTicketKeepsTheRestOfTheText(t *testing.T) {
	entry := `"new": { "sha256": "01` + strings.Repeat("00", 31) + `", "expires": "2028-01-01T00:00:00Z" }`
	old := `"old": {"sha256": "` + strings.Repeat("ab", 32) + `"}`
	ticket := Ticket{Name: "new", Hash: [32]byte{1}, Expires: time.Date(2028, 1, 1, 0, 0, 0, 0, time.UTC)}
	for before, after := range map[string]string{
		`{"a": {"maxPeers": 1}, "b": {}}`:      `{"a": {"maxPeers": 1}, "b": { "tickets": { ` + entry + ` } }}`,
		"{\"b\": {\r\n\t\"maxPeers\": 1\r\n}}": "{\"b\": {\r\n\t\"tickets\": { " + entry + " },\r\n\t\"maxPeers\": 1\r\n}}",
		`{"b": {"tickets": {` + old + `}}}`:    `{"b": {"tickets": {` + entry + `,` + old + `}}}`,
	} {
		text, err := Document{Text: withProfiles(before)}.WithTicket(Owner{Profile: "b"}, ticket)
		require.NoError(t, err)
		assert.Equal(t, string(withProfiles(after)), string(text))
		again, err := Document{Text: text}.WithTicket(Owner{Profile: "b"}, ticket)
		require.NoError(t, err)
		assert.Equal(t, text, again)
		_, err = Document{Text: text}.WithTicket(Owner{Profile: "b"}, Ticket{Name: "new", Hash: [32]byte{2}})
		require.ErrorContains(t, err, "has a ticket new already")
	}
}

func TestDeclaredTicketsAreChecked(t *testing.T) {
	hash := `"sha256": "` + strings.Repeat("ab", 32) + `"`
	for profiles, says := range map[string]string{
		`{"b": {"tickets": {"t": {"sha256": "s3cret"}}}}`:                                    "a token must never stand here",
		`{"b": {"tickets": {"t": {` + hash + `, "expires": "1.1.2028"}}}}`:                   "must be a day such as",
		`{"b": {"tickets": {"t": {` + hash + `, "expiry": "2028-01-01"}}}}`:                  "did you mean expires?",
		`{"a": {"tickets": {"t": {` + hash + `}}}, "b": {"tickets": {"u": {` + hash + `}}}}`: "has the sha256 of a's t",
		`{"b": {"otherTraffic": "drop"}}`:                                                    "otherTraffic",
	} {
		_, err := Parse(withProfiles(profiles))
		require.ErrorContains(t, err, says)
		assert.NotContains(t, err.Error(), "s3cret")
	}
}

func TestSlotOf(t *testing.T) {
	c, err := Parse(withProfiles(`{"b": {}}`))
	require.NoError(t, err)
	for text, want := range map[string]Slot{
		"10.78.1.2": 258, "fd78::102": 258, "10.78.0.1": 0, "10.78.255.255": 0, "10.79.0.2": 0, "fd78::1:0:102": 0, "fd78::1:102": 0,
	} {
		slot, ok := c.SlotOf(netip.MustParseAddr(text))
		assert.Equal(t, want != 0, ok, text)
		assert.True(t, !ok || slot == want, text)
	}
}

// FuzzConfig adds a ticket to whatever is valid.
func FuzzConfig(f *testing.F) {
	for _, path := range []string{example, "../../../deploy/gateway/replicas.json"} {
		text, err := os.ReadFile(path)
		require.NoError(f, err)
		f.Add(text)
	}
	f.Add(withProfiles(`{"billing": {"tickets": null}}`))
	f.Add(withProfiles(`{"billing": null}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		before, err := Parse(text)
		if err != nil {
			return
		}
		added := Ticket{Name: "added-by-the-test", Hash: [32]byte{1, 2, 3}}
		changed, err := Document{Text: text}.WithTicket(Owner{Profile: "billing"}, added)
		if err != nil {
			return
		}
		after, err := Parse(changed)
		require.NoError(t, err)
		require.ElementsMatch(t, append(before.Profiles["billing"].Tickets, added), after.Profiles["billing"].Tickets)
		require.Equal(t, before.Fixed, after.Fixed)
	})
}
