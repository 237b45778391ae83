package state_test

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

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

var key = state.Key{Network: "lab", ContainerID: "workload-1", IfName: "eth0"}

// stored returns a record of testdata. Never edit the file of a format that has been released.
func stored(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile("testdata/record-" + name + ".json")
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
	current := fmt.Sprint(state.Format)
	for _, name := range []string{"1", "2", "2-moved", "2-forwarded", "2-lease", "3", current} {
		record, save, err := load(t, stored(t, name))
		require.NoError(t, err, name)
		values, err := record.Applied.Settings.Values()
		require.NoError(t, err, name)
		assert.NotEmpty(t, values.Secret, name)
		assert.Equal(t, record.Tunnel().Server().MTU, values.MTU, name)
		lookup, err := resolve.ParseLookup(record.Applied.Secret.Lookup)
		require.NoError(t, err, name)
		assert.Equal(t, "file", lookup.StoreType)

		saved := save()
		var before, after map[string]any
		require.NoError(t, json.Unmarshal([]byte(stored(t, name)), &before))
		require.NoError(t, json.Unmarshal([]byte(saved), &after))
		assert.EqualValues(t, state.Format, after["format"])
		delete(before, "format")
		assert.Subset(t, leaves(after), leaves(before), "record %s has lost a value", name)
		if name == current {
			assert.JSONEq(t, stored(t, name), saved)
		}
	}
}

func TestFormat2IsMigrated(t *testing.T) {
	open := func(name string, replacements ...string) *state.Record {
		r, _, err := load(t, strings.NewReplacer(replacements...).Replace(stored(t, name)))
		require.NoError(t, err, name)
		return r
	}
	r := open("2")
	assert.Equal(t, r.Applied.Inputs, r.Pending.Inputs)
	assert.Equal(t, "75eb6499d4f418d49386a8c0", r.Applied.Installed.KillSwitch)
	assert.EqualValues(t, 5000, r.Pending.Tunnel.Server().ListenPort)
	assert.Zero(t, r.Applied.Tunnel.Server().ListenPort)

	r = open("2-moved", `"engine":`, `"tried": ["192.0.2.9"], "engine":`,
		`"moves": 1`, `"moves": 1, "cut": true, "silent": "2026-12-26T01:47:01Z", "findings": {"probeFails": true, "noStatus": "taken"}`)
	assert.Equal(t, "001.conf", r.Tunnel().Server().Name)
	assert.Equal(t, state.Status{
		Revoked: true, Failovers: 1, Silent: time.Date(2026, 12, 26, 1, 47, 1, 0, time.UTC), Tried: []netip.Addr{netip.MustParseAddr("192.0.2.9")},
		NoStatus: "taken",
	}, r.Status)

	r = open("2-forwarded")
	assert.EqualValues(t, 41234, r.Tunnel().Choices.Forwarded.Public)
	assert.Positive(t, r.Status.LeaseEnds)

	ticket := open("2-lease").Tunnel().Server()
	assert.NotEmpty(t, ticket.Ticket.ID)
	assert.Positive(t, ticket.Ticket.KeyMade)
	assert.NotEmpty(t, ticket.Protects.Protected)

	r = open("2-lease", `"applied"`, `"x"`)
	assert.Equal(t, "ticket", r.Applied.Secret.Name, "a workload without a tunnel")
	assert.Nil(t, r.AnyTunnel())
	assert.Nil(t, open("2-lease", `"applied"`, `"x"`, `"ready"`, `"adding"`).Applied)
	assert.NotNil(t, open("2-lease", `"applied"`, `"pending"`).Applied.Tunnel, "a first tunnel for a running workload stays")
}

func TestUnchangedRecordIsNotWritten(t *testing.T) {
	dir := state.Dir(t.TempDir())
	entry, err := dir.Create(t.Context(), key)
	require.NoError(t, err)
	defer entry.Unlock()
	r, _, err := load(t, stored(t, "2"))
	require.NoError(t, err)
	require.NoError(t, entry.Save(r))
	require.NoError(t, os.Mkdir(filepath.Join(entry.Path, state.RecordFile+".new"), 0o700))
	require.NoError(t, entry.Save(r))
	r.Status.Failovers++
	require.ErrorContains(t, entry.Save(r), "cannot write")
}

func TestFormat1IsMigrated(t *testing.T) {
	const peer = "Z2PEyo57hQIz/yYCVGnj6bBOZ06b/VJRJ6bTtnDXC0A="
	endpoint := netip.MustParseAddrPort("198.51.100.2:51820")
	r, _, err := load(t, stored(t, "1"))
	require.NoError(t, err)
	assert.Equal(t, "/run/netns/workload-1", r.NetNS.Path)
	assert.EqualValues(t, 5832, r.NetNS.ID.Cookie)
	assert.Equal(t, []any{state.Ready, 1, "vpn", "host-local"}, []any{r.Phase, r.Status.Rotations, r.Applied.Secret.Name, r.Delegate.IPAM})
	assert.Nil(t, r.Pending)
	assert.Zero(t, r.Applied.Installed)
	assert.Equal(t, spec.Choices{Engine: spec.EngineUserspace, MTU: 1380, Endpoints: map[string]netip.AddrPort{peer: endpoint}}, r.Tunnel().Choices)
	assert.Equal(t, "[10.77.0.0/16 203.0.113.0/25 2001:db8:5::/64 fd77::/64] true", fmt.Sprint(r.Tunnel().Spec.Protected, " ", r.Tunnel().Spec.ProtectsDNS))
	assert.Equal(t, []spec.Peer{{PublicKey: peer, Host: "198.51.100.2", Port: 51820}}, r.Tunnel().Server().Peers)

	r, _, err = load(t, strings.NewReplacer(
		`"ready"`, `"adding"`, `"endpoint"`, `"lastEndpoint"`, `"rotations": 1`, `"cut": true, "failedReleases": 2`, `"mtu": 1380`, `"listenPort": 5000`,
	).Replace(stored(t, "1")))
	require.NoError(t, err)
	assert.Nil(t, r.Applied)
	assert.Equal(t, []any{true, 2, uint16(5000)}, []any{r.Status.Revoked, r.FailedReleases, r.Pending.Tunnel.Server().ListenPort})
	assert.Equal(t, endpoint, r.Pending.Tunnel.Choices.Endpoints[peer])
	assert.Empty(t, r.Pending.Tunnel.Server().Peers[0].Host)
}

func TestRecordThatIsNotWhole(t *testing.T) {
	for name, text := range map[string]string{
		"no format":          strings.Replace(stored(t, "2"), `"format"`, `"x"`, 1),
		"another attachment": strings.Replace(stored(t, "2"), `"eth0"`, `"eth1"`, 1),
		"no such server":     strings.Replace(stored(t, "2"), `"server": "`, `"server": "x`, 1),
		"no secret":          strings.Replace(stored(t, "1"), `"secret": {`, `"x": {`, 1),
		"no revision":        strings.NewReplacer(`"applied"`, `"x"`, `"pending"`, `"y"`).Replace(stored(t, "3")),
		"wrong type":         strings.Replace(stored(t, "1"), `"mtu": 1380`, `"mtu": "x"`, 1),
	} {
		_, _, err := load(t, text)
		require.ErrorContains(t, err, "damaged", name)
		assert.Equal(t, fault.IO, fault.CodeOf(err))
	}
}
