package enrol_test

import (
	"encoding/json"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
)

func FuzzRequest(f *testing.F) {
	f.Add(`{"lease":"` + strings.Repeat("ab", 32) + `","publicKey":"` + enrol.Key{1}.String() + `","later":true}`)
	f.Add(`{"lease":"` + strings.Repeat("ab", 32) + `","publicKey":"` + enrol.Key{1}.String() +
		`","addresses":["10.78.0.9","fe80::1%x"],"workload":{"name":"a\nmsg=b\u001b[2J","node":"` + strings.Repeat("ü", 200) + `"}}`)
	f.Add(`{"lease":"ab","publicKey":null}`)
	f.Fuzz(func(t *testing.T, body string) {
		request, err := enrol.ParseRequest([]byte(body))
		if err != nil {
			require.Zero(t, request)
			return
		}
		require.LessOrEqual(t, len(body), enrol.MaxRequest)
		require.Regexp(t, `^[0-9a-fA-F]{64}$`, request.Lease)
		require.NotZero(t, request.PublicKey)
		w := request.Workload
		for _, name := range []string{w.Namespace, w.Name, w.ID, w.Node} {
			require.Regexp(t, `^[ -~]{0,128}$`, name)
		}
		request.Addresses = nil // A node has at most two.
		data, _ := json.Marshal(request)
		again, err := enrol.ParseRequest(data)
		require.NoError(t, err)
		require.Equal(t, request, again)
	})
}

func TestLongestRequestFitsAnEarlierGateway(t *testing.T) {
	long := strings.Repeat("<ü", 300)
	data, err := json.Marshal(enrol.Request{
		Lease: strings.Repeat("ab", 32), Workload: enrol.Workload{Namespace: long, Name: long, ID: long, Node: long}.Bounded(),
		Addresses: []netip.Addr{netip.MustParseAddr("255.255.255.255"), netip.MustParseAddr("ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff")},
	})
	require.NoError(t, err)
	require.LessOrEqual(t, len(data), enrol.MaxRequest)
}
