package config_test

// These servers are fakes, for the faults that the real ones cannot be made to show.
// make e2e runs the real ones.

import (
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
)

const (
	token = "s3cret-token"
	// item is a secret both to Vault's KV v1 and to Nomad.
	item       = `{"data":{"wireguard":"text"},"Items":{"wireguard":"text"}}`
	vaultKeys  = `"store":{"type":"vault","address":%q,"kvVersion":1,"namespace":"tenant/a","auth":{"tokenFile":%q}}`
	nomadKeys  = `"store":{"type":"nomad"},"orchestrator":{"type":"nomad","address":%q,"tokenFile":%q}`
	allocation = "ef42c3cf-f37b-8949-ddf5-fcc4595fdf40"
)

// serve answers with handle, which is told how many requests came before.
func serve(t *testing.T, keys string, handle func(n int, w http.ResponseWriter, r *http.Request)) (*config.Config, context.Context) {
	t.Helper()
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handle(int(requests.Add(1))-1, w, r) }))
	t.Cleanup(server.Close)
	path := filepath.Join(t.TempDir(), "token")
	require.NoError(t, os.WriteFile(path, []byte("\ufeff"+token+"\r\n"), 0o600))
	c, err := config.Parse(entry(fmt.Sprintf(keys, server.URL, path)))
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	t.Cleanup(func() { c.Store.Close(ctx); cancel() })
	return c, ctx
}

var ref = store.Ref{Identity: identity.Identity{Namespace: "team"}, Name: "vpn"}

func TestServerFaults(t *testing.T) {
	tests := []struct {
		name   string
		handle func(n int, w http.ResponseWriter, r *http.Request)
		code   fault.Code
		says   string
	}{
		{"transient statuses", func(n int, w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader([]int{412, 429, 503, 200}[n])
			_, _ = io.WriteString(w, item)
		}, 0, ""},
		{"a cut connection", func(n int, w http.ResponseWriter, _ *http.Request) {
			if n == 0 {
				panic(http.ErrAbortHandler)
			}
			_, _ = io.WriteString(w, item)
		}, 0, ""},
		{"Retry-After beyond the deadline", func(n int, w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "60")
			w.WriteHeader([]int{429, 200}[n])
		}, 11, "status 429"},
		{"redirect to another host", func(n int, w http.ResponseWriter, r *http.Request) {
			if n == 0 {
				http.Redirect(w, r, "http://"+strings.Replace(r.Host, "127.0.0.1", "localhost", 1)+r.URL.Path, http.StatusTemporaryRedirect)
			}
		}, 11, "no other host"},
		{"redirect on the same host", func(n int, w http.ResponseWriter, r *http.Request) {
			if n == 0 {
				http.Redirect(w, r, r.URL.Path, http.StatusTemporaryRedirect)
				return
			}
			_, _ = io.WriteString(w, item)
		}, 0, ""},
		{"a small reply that unpacks to a huge one", func(_ int, w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			packed, _ := gzip.NewWriterLevel(w, gzip.BestSpeed)
			_, _ = packed.Write(make([]byte, remote.MaxReply+1))
			_ = packed.Close()
		}, 102, "over the limit"},
		{"a refusal that echoes the token", func(_ int, w http.ResponseWriter, _ *http.Request) {
			http.Error(w, "bad token "+token, http.StatusForbidden)
		}, 100, "bad token [REDACTED]"},
		{"not JSON", func(_ int, w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, token) }, 999, "cannot be read"},
	}
	for server, keys := range map[string]string{"vault": vaultKeys, "nomad": nomadKeys} {
		for _, tt := range tests {
			t.Run(server+"/"+tt.name, func(t *testing.T) {
				c, ctx := serve(t, keys, tt.handle)
				got, err := c.Store.Fetch(ctx, ref)
				if tt.code == 0 {
					require.NoError(t, err)
					assert.Equal(t, []string{"wireguard"}, got.Secret.Names())
					return
				}
				require.ErrorContains(t, err, tt.says)
				assert.Equal(t, tt.code, fault.CodeOf(err))
				assert.NotContains(t, err.Error(), token)
			})
		}
		t.Run(server+"/a proxy's 404 is no deletion", func(t *testing.T) {
			c, ctx := serve(t, keys, func(_ int, w http.ResponseWriter, r *http.Request) { http.NotFound(w, r) })
			_, err := c.Store.Fetch(ctx, ref)
			require.Error(t, err)
			assert.NotErrorIs(t, err, store.ErrGone)
		})
	}
}

// Namespaces are in no open build of Vault, so only the header can be checked.
func TestVaultNamespace(t *testing.T) {
	c, ctx := serve(t, vaultKeys, func(_ int, w http.ResponseWriter, r *http.Request) {
		assert.Equal(t, "/v1/secret/keybridge/team/vpn", r.URL.Path)
		assert.Equal(t, "tenant/a", r.Header.Get("X-Vault-Namespace"))
		assert.Equal(t, token, r.Header.Get("X-Vault-Token"))
		_, _ = io.WriteString(w, item)
	})
	_, err := c.Store.Fetch(ctx, ref)
	require.NoError(t, err)
}

func TestAllocationThatIsLateOrElsewhere(t *testing.T) {
	for node, says := range map[string]string{"here": "", "there": "another node"} {
		c, ctx := serve(t, nomadKeys, func(n int, w http.ResponseWriter, _ *http.Request) {
			switch n {
			case 0:
				_, _ = io.WriteString(w, `{"stats":{"client":{"node_id":"here"}}}`)
			case 1, 2:
				w.WriteHeader(http.StatusNotFound)
				_, _ = io.WriteString(w, "alloc not found")
			default:
				fmt.Fprintf(w, `{"ID":%q,"NodeID":%q,"Namespace":"team","JobID":"web","TaskGroup":"g[7]","Name":"web.g[7][2]","Job":{"Region":"global"}}`, allocation, node)
			}
		})
		id, err := c.Orchestrator.Identify(ctx, identity.Claim{ContainerID: allocation})
		if says != "" {
			require.ErrorContains(t, err, says)
			continue
		}
		require.NoError(t, err)
		assert.Equal(t, identity.Identity{Namespace: "team", Workload: "web", Group: "g[7]", Index: "2"}, id)
	}
}
