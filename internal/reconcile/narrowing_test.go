package reconcile

import (
	"cmp"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

const (
	head     = "[Interface]\nPrivateKey = SEhISEhISEhISEhISEhISEhISEhISEhISEhISEhISEg=\nAddress = 10.77.0.2/32\n"
	dns      = "DNS = 10.77.0.1\n"
	peer     = "[Peer]\nPublicKey = UVFRUVFRUVFRUVFRUVFRUVFRUVFRUVFRUVFRUVFRUVE=\n"
	second   = "[Peer]\nPublicKey = 3p7bfXt9wbTTW2HC7OQ1Nz+DQ8hbeGdNrfx+FG+IK08=\nAllowedIPs = 192.168.7.0/24\n"
	endpoint = "Endpoint = 192.0.2.2:51820\n"
	wide     = "AllowedIPs = 10.77.0.0/16, 172.20.0.0/16\n"
	narrow   = "AllowedIPs = 10.77.0.0/16\n"
)

var everything = spec.Protection{Protected: []netip.Prefix{spec.AllIPv4, spec.AllIPv6}, ProtectsDNS: true}

func propose(storeType, text string, values settings.Values) (*spec.Proposal, error) {
	lookup := &resolve.Lookup{StoreType: storeType, Field: "wireguard"}
	p, _, err := lookup.Propose("wg0", store.Item{Secret: secret.New(map[string]string{"wireguard": text})}, values)
	return p, err
}

func running(t *testing.T, text string) *spec.Tunnel {
	t.Helper()
	p, err := propose("file", text, settings.Values{})
	require.NoError(t, err)
	return &spec.Tunnel{Spec: p.Spec, Choices: spec.Choices{Server: p.Server}}
}

func TestNarrowing(t *testing.T) {
	unfinished := strings.TrimSpace
	const office = "172.20.0.0/16"
	tests := []struct {
		name, from, to, storeType string
		values                    settings.Values
		flags                     Wanted
		// held is the error's text. retained and released are what the secret has given up.
		held, retained, released string
	}{
		{name: "an edit", from: head + peer + wide + endpoint, to: head + peer + narrow + endpoint, retained: office},
		{name: "an edit without a final line break", from: head + peer + wide + endpoint, to: unfinished(head + peer + narrow + endpoint), retained: office},
		{name: "a peer removed", from: head + peer + wide + endpoint + second, to: head + peer + wide + endpoint, retained: "192.168.7.0/24"},
		{name: "DNS removed", from: head + dns + peer + endpoint + wide, to: unfinished(head + peer + endpoint + wide), retained: "DNS"},
		{name: "a widening that looks cut off", from: head + peer + endpoint + narrow, to: unfinished(head + peer + endpoint + wide)},
		{name: "--allow-narrower", from: head + peer + wide + endpoint, to: head + peer + narrow + endpoint, flags: Wanted{AllowsNarrower: true}, released: office},
		{name: "a store of whole documents", storeType: "vault", from: head + peer + endpoint + wide, to: unfinished(head + peer + endpoint + narrow), released: office},

		{name: "an unfinished list", from: head + peer + endpoint + wide, to: unfinished(head + peer + endpoint + narrow), held: office + ", and its last line is unfinished"},
		{name: "an unfinished comment", from: head + peer + endpoint + wide, to: head + peer + endpoint + narrow + "# and", held: "unfinished"},
		{name: "a peer lost after an unfinished line", from: head + peer + wide + endpoint + second, to: unfinished(head + peer + wide + endpoint), held: "unfinished"},
		{name: "unfinished DNS", from: peer + wide + endpoint + head + dns, to: peer + wide + endpoint + head + "DNS =", held: "gives up DNS"},
		{name: "an unfinished list with --allow-narrower", from: head + peer + endpoint + wide, to: unfinished(head + peer + endpoint + narrow),
			flags: Wanted{AllowsNarrower: true}, held: "unfinished"},
		{name: "an unfinished list with --force", from: head + peer + endpoint + wide, to: unfinished(head + peer + endpoint + narrow),
			flags: Wanted{AcceptsCutOff: true}, retained: office},

		{name: "the job's bypass", from: head + peer + endpoint + wide, to: unfinished(head + peer + endpoint + wide),
			values: settings.Values{Bypass: []netip.Prefix{netip.MustParsePrefix("172.20.1.0/24")}}, released: "172.20.1.0/24"},
		{name: "the job's dns", from: head + dns + peer + endpoint + wide, to: unfinished(head + dns + peer + endpoint + wide),
			values: settings.Values{DNS: settings.DNSKeep}, released: "DNS"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			from, wanted := running(t, tt.from), tt.flags
			var err error
			wanted.Proposal, err = propose(cmp.Or(tt.storeType, "file"), tt.to, tt.values)
			require.NoError(t, err)
			next, err := Choose(&state.Revision{Tunnel: from}, wanted, Observed{})
			if tt.held != "" {
				require.ErrorContains(t, err, tt.held)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, tt.retained, describe(next.Tunnel.Spec.Retained))
			assert.Equal(t, tt.released, describe(cidr.Without(from.Spec.Protection, next.Tunnel.Spec.Protection)))

			again, err := Choose(next, unchanged(next), Observed{})
			require.NoError(t, err)
			assert.Equal(t, next.Tunnel.Spec, again.Tunnel.Spec, "a move or a probed MTU lets go of nothing")
		})
	}
}

// TestNoCutOfAFileNarrows cuts each file at every byte, as a writer that dies would, and then writes it whole again.
func TestNoCutOfAFileNarrows(t *testing.T) {
	for _, whole := range []string{
		head + dns + peer + "AllowedIPs = 0.0.0.0/0, ::/0\n" + endpoint,
		head + dns + peer + endpoint + "AllowedIPs = 10.77.0.0/16\nAllowedIPs = ::/0, 0.0.0.0/0\n",
		head + dns + peer + narrow + endpoint + "PersistentKeepalive = 25\n# the office\nAllowedIPs = 172.20.0.0/16 # all of it\n" + second,
		peer + endpoint + wide + head + "MTU = 1380\nPostUp = true\n" + dns,
		head + "ListenPort = 5000\r\n" + peer + narrow + "\r\nAllowedIPs = 172.20.0.0/16\r\n" + endpoint,
	} {
		applied, followed := &state.Revision{Tunnel: running(t, whole)}, 0
		for end := range whole {
			p, err := propose("file", whole[:end], settings.Values{})
			if err != nil {
				continue
			}
			next, err := Choose(applied, Wanted{Proposal: p}, Observed{})
			if err != nil {
				continue
			}
			followed++
			lost := cidr.Without(applied.Tunnel.Spec.Protection, next.Tunnel.Spec.Protection)
			assert.Empty(t, describe(lost), "after a cut at %q", whole[max(0, end-30):end])

			p, err = propose("file", whole, settings.Values{})
			require.NoError(t, err)
			restored, err := Choose(next, Wanted{Proposal: p}, Observed{})
			require.NoError(t, err)
			assert.Equal(t, applied.Tunnel.Server().Routed, restored.Tunnel.Server().Routed)
		}
		assert.Positive(t, followed, "some cuts look like an edit")
	}
}
