package install

import (
	"encoding/base64"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// test/integration has the real gateway's side of the check.
func TestNodeKeepsItsTicketUntilTheNextIsAccepted(t *testing.T) {
	tokenOf := func(n int) string { return base64.StdEncoding.EncodeToString(fmt.Appendf(nil, "%032d", n)) }
	gateway := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path != enrol.TicketPath || !strings.HasSuffix(req.Header.Get("Authorization"), tokenOf(3)) {
			http.Error(w, "the ticket is unknown", http.StatusForbidden)
		}
	}))
	defer gateway.Close()
	endpoint, err := wgconf.ParseEndpoint(gateway.Listener.Addr().String())
	require.NoError(t, err)
	ticket := func(n int) string {
		return wgconf.Ticket{Endpoint: endpoint, Fingerprint: enrol.Fingerprint(gateway.Certificate()), Token: secret.NewValue(tokenOf(n))}.Text().Reveal()
	}
	i := &Installer{Node: Node{ConfigDir: t.TempDir()}, Log: slog.New(slog.DiscardHandler)}
	offer := func(key, text string) error {
		i.NodeTickets = t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(i.NodeTickets, key), []byte(text), 0o400))
		return i.copyTickets(t.Context())
	}
	requireOnly := func(name, text string) {
		t.Helper()
		present, err := readTickets(i.ticketFolder())
		require.NoError(t, err)
		require.Equal(t, map[string][]byte{name: []byte(text)}, present)
	}

	require.NoError(t, offer("ticket", ticket(1)), "the first has nothing to cut off")
	require.ErrorContains(t, offer("ticket", ticket(2)), "the ticket is unknown")
	require.ErrorContains(t, offer("other", "[Interface]"), "other.conf in the Secret")
	require.ErrorContains(t, offer("..data", ""), "missing or empty")
	requireOnly("ticket.conf", ticket(1))

	require.NoError(t, offer("node.conf", ticket(3)))
	requireOnly("node.conf", ticket(3))
	info, err := os.Stat(filepath.Join(i.ticketFolder(), "node.conf"))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
}
