package enrol_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
)

func FuzzRequest(f *testing.F) {
	f.Add(`{"lease":"` + strings.Repeat("ab", 32) + `","publicKey":"` + enrol.Key{1}.String() + `","later":true}`)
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
		data, _ := json.Marshal(request)
		again, err := enrol.ParseRequest(data)
		require.NoError(t, err)
		require.Equal(t, request, again)
	})
}
