package reconcile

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

func propose(t *testing.T, text string, values settings.Values) (*spec.Proposal, error) {
	t.Helper()
	p, _, err := (&resolve.Lookup{Field: "wireguard"}).Propose("wg0", store.Item{Secret: secret.New(map[string]string{"wireguard": text})}, values)
	return p, err
}

func running(t *testing.T, text string) *spec.Tunnel {
	t.Helper()
	p, err := propose(t, text, settings.Values{})
	require.NoError(t, err)
	return &spec.Tunnel{Spec: p.Spec, Choices: spec.Choices{Server: p.Server}}
}

func refusal(from *spec.Tunnel, p *spec.Proposal) error {
	_, err := Choose(&state.Revision{Tunnel: from}, Wanted{Proposal: p}, Observed{})
	return err
}

func TestNarrowing(t *testing.T) {
	unfinished := strings.TrimSpace
	tests := []struct {
		name, from, to string
		values         settings.Values
		held           string
	}{
		{name: "an edit", from: head + peer + wide + endpoint, to: head + peer + narrow + endpoint},
		{name: "an edit without a final line break", from: head + peer + wide + endpoint, to: unfinished(head + peer + narrow + endpoint)},
		{name: "a peer removed", from: head + peer + wide + endpoint + second, to: head + peer + wide + endpoint},
		{name: "a widening that looks cut off", from: head + peer + narrow + endpoint, to: unfinished(head + peer + wide)},
		{name: "a lost Endpoint", from: head + peer + wide + endpoint, to: head + peer + narrow, held: "172.20.0.0/16, and a peer has lost its Endpoint"},
		{name: "another peer, without one", from: head + peer + wide + endpoint, to: head + second, held: "lost its Endpoint"},
		{name: "an unfinished list", from: head + peer + endpoint + wide, to: unfinished(head + peer + endpoint + narrow), held: "unfinished"},
		{name: "an unfinished comment", from: head + peer + endpoint + wide, to: head + peer + endpoint + narrow + "# and", held: "unfinished"},
		{name: "a peer lost after an unfinished line", from: head + peer + wide + endpoint + second, to: unfinished(head + peer + wide + endpoint), held: "unfinished"},
		{name: "DNS", from: peer + wide + endpoint + head + dns, to: peer + wide + endpoint + head + "DNS =", held: "gives up DNS"},
		{name: "DNS removed above an unfinished list", from: head + dns + peer + endpoint + wide, to: unfinished(head + peer + endpoint + wide)},
		{name: "the job's bypass", from: head + peer + endpoint + wide, to: unfinished(head + peer + endpoint + wide),
			values: settings.Values{Bypass: []netip.Prefix{netip.MustParsePrefix("172.20.1.0/24")}}},
		{name: "the job's dns", from: head + dns + peer + endpoint + wide, to: unfinished(head + dns + peer + endpoint + wide), values: settings.Values{DNS: settings.DNSKeep}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			p, err := propose(t, tt.to, tt.values)
			require.NoError(t, err)
			if err = refusal(running(t, tt.from), p); tt.held == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, tt.held)
			}
		})
	}
}

func TestNoCutInsideALineNarrows(t *testing.T) {
	for _, whole := range []string{
		head + dns + peer + "AllowedIPs = 0.0.0.0/0, ::/0\n" + endpoint,
		head + dns + peer + endpoint + "AllowedIPs = ::/0, 0.0.0.0/0\n",
		head + dns + peer + narrow + endpoint + "PersistentKeepalive = 25\n# the office\nAllowedIPs = 172.20.0.0/16 # all of it\n" + second,
		peer + endpoint + wide + head + "MTU = 1380\nPostUp = true\n" + dns,
	} {
		from := running(t, whole)
		for end := 1; end < len(whole); end++ {
			p, err := propose(t, whole[:end], settings.Values{})
			if err != nil || whole[end] == '\n' || whole[end-1] == '\n' {
				continue
			}
			if refusal(from, p) != nil {
				continue
			}
			assert.Empty(t, describe(cidr.Without(from.Spec.Protection, p.Spec.Protection)), "after a cut at %q", whole[max(0, end-30):end])
		}
	}
}
