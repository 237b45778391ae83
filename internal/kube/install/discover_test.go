package install

import (
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

func TestClustersDefaults(t *testing.T) {
	found := func(list ...string) ClusterList {
		return ClusterList{Find: func() ([]string, error) { return list, nil }}
	}
	given := func(list ...string) ClusterList {
		return ClusterList{Given: list, Find: func() ([]string, error) { return nil, errors.New("the API server is down") }}
	}
	const ranges, zone = "10.96.0.0/16", "cluster.local@10.96.0.10"
	for name, tt := range map[string]struct {
		policy        string
		bypass, zones ClusterList
		want          string
	}{
		"nothing is found":   {`{}`, found(), found(), `{}`},
		"both are found":     {`{}`, found(ranges), found(zone), `{"bypass": ["10.96.0.0/16"], "zones": ["cluster.local@10.96.0.10"]}`},
		"given ranges":       {`{}`, given("10.0.0.0/8"), found(zone), `{"bypass": ["10.0.0.0/8"], "zones": ["cluster.local@10.96.0.10"]}`},
		"a given resolver":   {`{}`, found(), given("own@10.0.0.1"), `{"zones": ["own@10.0.0.1"]}`},
		"the policy's":       {`{"defaults": {"bypass": [], "zones": []}}`, given(), given(), `{"bypass": [], "zones": []}`},
		"no resolver":        {`{}`, given(ranges), found(), `{"bypass": ["10.96.0.0/16"], "dns": "tunnel"}`},
		"the operator's dns": {`{"defaults": {"dns": "keep"}}`, found(ranges), found(), `{"bypass": ["10.96.0.0/16"], "dns": "keep"}`},
	} {
		pinned, err := PinnedFrom([]byte(tt.policy), Facts{Bypass: tt.bypass, Zones: tt.zones})
		require.NoError(t, err, name)
		assert.JSONEq(t, tt.want, string(strictjson.Parse(pinned, "").Raw("defaults")), name)
	}
	_, err := PinnedFrom([]byte(`{"defaults": {"bypass": "10.0.0.0/8"}}`), Facts{Bypass: given(ranges)})
	require.ErrorContains(t, err, "put the whole list in one of the two")
	_, err = PinnedFrom([]byte(`{}`), Facts{Bypass: given()})
	require.ErrorContains(t, err, "the API server is down")
}

func TestClusterZones(t *testing.T) {
	const search = "search system.svc.cluster.local svc.cluster.local cluster.local ec2.internal\n"
	for name, tt := range map[string]struct{ resolvConf, want string }{
		"the usual":          {search + "nameserver 10.96.0.10\noptions ndots:5", "cluster.local@10.96.0.10"},
		"another domain":     {"search svc.svc.svc.example svc.svc.example svc.example\nnameserver 10.43.0.10", "svc.example@10.43.0.10"},
		"NodeLocal DNSCache": {search + "nameserver 169.254.20.10", "cluster.local@169.254.20.10"},
		"two families":       {search + "nameserver 10.96.0.10\nnameserver fd00::a", "cluster.local@10.96.0.10,cluster.local@fd00::a"},
		"on loopback":        {search + "nameserver 127.0.0.1", ""},
		"the node's own":     {"search a.example.net b.example.net example.net\nnameserver 192.168.1.1", ""},
		"no search list":     {"nameserver 192.168.1.1", ""},
	} {
		resolvConf, err := dns.ClientConfigFromReader(strings.NewReader(tt.resolvConf))
		require.NoError(t, err, name)
		assert.Equal(t, tt.want, strings.Join(clusterZones(resolvConf), ","), name)
	}
}

// TestRangesOutlastAnOutage has a fake API server, which can fail between two requests.
func TestRangesOutlastAnOutage(t *testing.T) {
	var items atomic.Value
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == networkingAPI:
			fmt.Fprint(w, `{"resources": [{"name": "servicecidrs"}]}`)
		case items.Load() == "":
			w.WriteHeader(http.StatusForbidden)
		default:
			fmt.Fprintf(w, `{"items": [%s]}`, items.Load())
		}
	}))
	defer server.Close()
	account := t.TempDir()
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	require.NoError(t, os.WriteFile(filepath.Join(account, "ca.crt"), ca, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(account, "token"), []byte("token"), 0o600))
	i := &Installer{Log: slog.New(slog.DiscardHandler)}
	i.Cluster = kubernetes.InPod(server.URL, account)

	const first, second = `{"spec": {"cidrs": ["10.96.0.0/16", "fd00::/108"]}}`, `{"spec": {"cidrs": ["10.97.0.0/16"]}}`
	for _, step := range []struct{ items, want string }{
		{"", ""},
		{first, "10.96.0.0/16,fd00::/108"},
		{"", "10.96.0.0/16,fd00::/108"},
		{first + "," + second, "10.96.0.0/16,10.97.0.0/16,fd00::/108"},
	} {
		items.Store(step.items)
		i.discovery.askAt = time.Time{}
		ranges, err := i.findRanges(t.Context())
		assert.Equal(t, step.want, strings.Join(ranges, ","))
		assert.Equal(t, step.want == "", err != nil, "only the first failure holds the installer back")
	}
}
