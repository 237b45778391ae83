package vault

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
)

// TestWhichFailedLoginsAreRemembered has a fake, which can also answer as a proxy in front of Vault does.
func TestWhichFailedLoginsAreRemembered(t *testing.T) {
	credential := filepath.Join(t.TempDir(), "credential")
	require.NoError(t, os.WriteFile(credential, []byte("credential"), 0o600))
	for _, tt := range []struct {
		name, method string
		status       int
		wantLogins   int32
	}{
		{"a wrong secret id", "approle", http.StatusBadRequest, 1},
		{"a locked role", "approle", http.StatusForbidden, 1},
		{"Vault's storage fails", "approle", http.StatusInternalServerError, 2},
		{"a proxy times out", "approle", http.StatusRequestTimeout, 2},
		{"Vault cannot fetch the issuer's keys", "jwt", http.StatusBadRequest, 2},
	} {
		t.Run(tt.name, func(t *testing.T) {
			var logins atomic.Int32
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				logins.Add(1)
				http.Error(w, `{"errors": ["no"]}`, tt.status)
			}))
			defer server.Close()
			s := newSession(login{
				endpoint: remote.Endpoint{Address: server.URL}, method: tt.method, mount: tt.method,
				roleIDFile: credential, secretIDFile: credential, jwtFile: credential,
			})
			for range 2 {
				_, err := s.read(t.Context(), "secret/vpn")
				require.ErrorAs(t, err, new(loginError))
			}
			assert.Equal(t, tt.wantLogins, logins.Load())
		})
	}
}
