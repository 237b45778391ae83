package state_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/config"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// TestEveryFormatOpensWhole reads a record that ADD wrote in each format. Never edit those files.
func TestEveryFormatOpensWhole(t *testing.T) {
	key := state.Key{Network: "lab", ContainerID: "workload-1", IfName: "eth0"}
	assert.Equal(t, "keybridge-1a08dea4fe2ef20563e390d1", key.Owner(), "running namespaces bear this mark")
	for format := 1; format <= state.Format; format++ {
		stored, err := os.ReadFile(fmt.Sprintf("testdata/record-%d.json", format))
		require.NoError(t, err)
		dir := state.Dir(t.TempDir())
		entry, err := dir.Create(t.Context(), key)
		require.NoError(t, err)
		path := filepath.Join(string(dir), "lab", "workload-1:eth0", "record.json")
		require.NoError(t, os.WriteFile(path, stored, 0o600))

		record, err := dir.Load(key)
		require.NoError(t, err)
		values, err := record.Settings.Values()
		require.NoError(t, err)
		assert.Equal(t, 1380, values.MTU)
		lookup, err := config.ParseLookup(record.Secret.Lookup)
		require.NoError(t, err)
		assert.Equal(t, "file", lookup.StoreType)

		require.NoError(t, entry.Save(record))
		saved, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.JSONEq(t, string(stored), string(saved))
		entry.Unlock()
	}
}
