package gateway

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

func example(t *testing.T) *config.Config {
	t.Helper()
	c, err := config.Load("../../deploy/gateway/gateway.json")
	require.NoError(t, err)
	c.StateDir = t.TempDir()
	return c
}

// openStored makes a database of testdata's buckets. Never edit the file of a format that has been released.
func openStored(t *testing.T, c *config.Config, edits ...string) (*registry, error) {
	t.Helper()
	data, err := os.ReadFile("testdata/format-1.json")
	require.NoError(t, err)
	var buckets map[string]map[string]json.RawMessage
	require.NoError(t, json.Unmarshal([]byte(strings.NewReplacer(edits...).Replace(string(data))), &buckets))
	db, err := bbolt.Open(filepath.Join(c.StateDir, "gateway.db"), 0o600, nil)
	require.NoError(t, err)
	require.NoError(t, db.Update(func(tx *bbolt.Tx) error {
		for name, values := range buckets {
			bucket, err := tx.CreateBucket([]byte(name))
			require.NoError(t, err)
			for key, value := range values {
				require.NoError(t, bucket.Put([]byte(key), value))
			}
		}
		return nil
	}))
	require.NoError(t, db.Close())
	return openRegistry(c, time.Second)
}

func TestFormat1Opens(t *testing.T) {
	r, err := openStored(t, example(t))
	require.NoError(t, err)
	defer r.db.Close()

	assert.Equal(t, "FYMwckOoQoXKEQ2qSqr1achNp+/o3tVd16/zTLXAlKM=", r.db.identity.fingerprint())
	ticket := find(r.tickets, secret.NewValue("dG9rZW4tdG9rZW4tdG9rZW4tdG9rZW4tdG9rZW4tdG8="))
	require.NotNil(t, ticket)
	c, err := r.lease(ticket, "billing", enrol.Request{Lease: strings.Repeat("ab", 32), PublicKey: enrol.Key{2}}, netip.Addr{})
	require.NoError(t, err)
	require.NotNil(t, c.former)
	l := c.now
	assert.Equal(t, "[10.78.0.7 fd78::7] billing", fmt.Sprint(l.Addresses, " ", l.Profile))

	for subnet, misfit := range map[string]bool{"10.78.0.0/15": false, "10.78.0.0/29": true, "10.79.0.0/16": true} {
		r.Subnets[0] = netip.MustParsePrefix(subnet)
		assert.Equal(t, misfit, r.misfit(l) != "", subnet)
	}
}

func TestLaterFormatIsRefused(t *testing.T) {
	_, err := openStored(t, example(t), `"format": 1`, `"format": 2`)
	require.ErrorContains(t, err, "has format 2")
}
