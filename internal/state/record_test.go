package state_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

var key = state.Key{Network: "lab", ContainerID: "workload-1", IfName: "eth0"}

// stored returns a record of testdata. Never edit the file of a format that has been released.
func stored(t *testing.T, format int) string {
	t.Helper()
	data, err := os.ReadFile(fmt.Sprintf("testdata/record-%d.json", format))
	require.NoError(t, err)
	return string(data)
}

// load opens a record, and returns a function that saves it and gives what was written.
func load(t *testing.T, text string) (*state.Record, func() string, error) {
	t.Helper()
	dir := state.Dir(t.TempDir())
	entry, err := dir.Create(t.Context(), key)
	require.NoError(t, err)
	t.Cleanup(entry.Unlock)
	path := filepath.Join(string(dir), "lab", "workload-1:eth0", "record.json")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	record, err := dir.Load(key)
	return record, func() string {
		require.NoError(t, entry.Save(record))
		saved, err := os.ReadFile(path)
		require.NoError(t, err)
		return string(saved)
	}, err
}

// leaves lists the values in a JSON document.
func leaves(value any) (all []string) {
	switch value := value.(type) {
	case map[string]any:
		for _, item := range value {
			all = append(all, leaves(item)...)
		}
	case []any:
		for _, item := range value {
			all = append(all, leaves(item)...)
		}
	default:
		all = append(all, fmt.Sprint(value))
	}
	return all
}

func TestEveryFormatOpensWhole(t *testing.T) {
	assert.Equal(t, "keybridge-1a08dea4fe2ef20563e390d1", key.Owner(), "running namespaces bear this label")
	for format := 1; format <= state.Format; format++ {
		record, save, err := load(t, stored(t, format))
		require.NoError(t, err)
		values, err := record.Settings.Values()
		require.NoError(t, err)
		assert.Equal(t, 1380, values.MTU)
		lookup, err := resolve.ParseLookup(record.Secret.Lookup)
		require.NoError(t, err)
		assert.Equal(t, "file", lookup.StoreType)

		saved := save()
		var before, after map[string]any
		require.NoError(t, json.Unmarshal([]byte(stored(t, format)), &before))
		require.NoError(t, json.Unmarshal([]byte(saved), &after))
		assert.EqualValues(t, state.Format, after["format"])
		assert.Subset(t, leaves(after), leaves(before), "format %d has lost a value", format)
		if format == state.Format {
			assert.JSONEq(t, stored(t, format), saved)
		}
	}
}

func TestFormat1IsMigrated(t *testing.T) {
	const peer = "Z2PEyo57hQIz/yYCVGnj6bBOZ06b/VJRJ6bTtnDXC0A="
	endpoint := netip.MustParseAddrPort("198.51.100.2:51820")
	r, _, err := load(t, stored(t, 1))
	require.NoError(t, err)
	assert.Equal(t, "/run/netns/workload-1", r.NetNS.Path)
	assert.EqualValues(t, 5832, r.NetNS.ID.Cookie)
	assert.Equal(t, []any{state.Ready, 1, "vpn", "host-local"}, []any{r.Phase, r.Rotations, r.Secret.Name, r.Delegate.IPAM})
	assert.Nil(t, r.Pending)
	assert.Zero(t, r.Installed)
	assert.Equal(t, spec.Choices{Engine: spec.EngineUserspace, MTU: 1380, Endpoints: map[string]netip.AddrPort{peer: endpoint}}, r.Applied.Choices)
	assert.Equal(t, "[10.77.0.0/16 203.0.113.0/25 2001:db8:5::/64 fd77::/64] true", fmt.Sprint(r.Applied.Spec.Protected, " ", r.Applied.Spec.ProtectsDNS))
	assert.Equal(t, []spec.Peer{{PublicKey: peer, Host: "198.51.100.2", Port: 51820}}, r.Applied.Server().Peers)

	r, _, err = load(t, strings.NewReplacer(
		`"ready"`, `"adding"`, `"endpoint"`, `"lastEndpoint"`, `"rotations": 1`, `"cut": true, "failedReleases": 2`, `"mtu": 1380`, `"listenPort": 5000`,
	).Replace(stored(t, 1)))
	require.NoError(t, err)
	assert.Nil(t, r.Applied)
	assert.Equal(t, []any{true, 2, uint16(5000)}, []any{r.Cut, r.FailedReleases, r.Pending.Server().ListenPort})
	assert.Equal(t, endpoint, r.Pending.Choices.Endpoints[peer])
	assert.Empty(t, r.Pending.Server().Peers[0].Host)
}

func TestRecordThatIsNotWhole(t *testing.T) {
	for name, text := range map[string]string{
		"no format":          strings.Replace(stored(t, 2), `"format"`, `"x"`, 1),
		"another attachment": strings.Replace(stored(t, 2), `"eth0"`, `"eth1"`, 1),
		"no such server":     strings.Replace(stored(t, 2), `"server": "`, `"server": "x`, 1),
		"no secret":          strings.Replace(stored(t, 1), `"secret": {`, `"x": {`, 1),
		"wrong type":         strings.Replace(stored(t, 1), `"mtu": 1380`, `"mtu": "x"`, 1),
	} {
		_, _, err := load(t, text)
		require.ErrorContains(t, err, "damaged", name)
		assert.Equal(t, fault.IO, fault.CodeOf(err))
	}
}
