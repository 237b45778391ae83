package state_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

var neighbour = state.Key{Network: "lab", ContainerID: "workload-2", IfName: "eth0"}

func TestTurnIsOneAttachments(t *testing.T) {
	dir := state.Dir(t.TempDir())
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	turn, err := dir.TakeTurn(ended, key)
	require.NoError(t, err)
	_, err = dir.TakeTurn(ended, key)
	require.ErrorIs(t, err, state.ErrBusy)
	other, err := dir.TakeTurn(ended, neighbour)
	require.NoError(t, err)
	require.NoError(t, other.Close())

	require.NoError(t, turn.Close())
	turn, err = dir.TakeTurn(ended, key)
	require.NoError(t, err)
	require.NoError(t, turn.Close())
}

func TestAttachmentHoldsEachKeyThatItClaims(t *testing.T) {
	dir := state.Dir(t.TempDir())
	entry, err := dir.Create(t.Context(), key)
	require.NoError(t, err)
	defer entry.Unlock()
	other, err := dir.Create(t.Context(), neighbour)
	require.NoError(t, err)
	defer other.Unlock()
	a, b, c := spec.KeyClaim{Key: "a", Peer: "x"}, spec.KeyClaim{Key: "b", Peer: "x"}, spec.KeyClaim{Key: "c", Peer: "x"}
	claim := func(e *state.Entry, seats ...spec.KeyClaim) int {
		i, err := e.ClaimFreeKey(t.Context(), seats, "")
		require.NoError(t, err)
		return i
	}
	assert.Equal(t, 0, claim(entry, a, b, c))
	assert.Equal(t, 0, claim(entry, b, c))
	assert.Equal(t, 2, claim(other, a, b, c))
	assert.Equal(t, -1, claim(entry, c))

	elsewhere, fresh := spec.KeyClaim{Key: "c", Peer: "y"}, spec.KeyClaim{Key: "d", Peer: "x"}
	assert.Equal(t, 2, claim(entry, c, elsewhere, fresh), "a free key comes first")
	assert.Equal(t, 1, claim(entry, c, elsewhere), "then a server that the key's other holder is not on")
	assert.Equal(t, -1, claim(other, elsewhere))

	require.NoError(t, entry.KeepClaims(b))
	assert.Equal(t, 0, claim(other, a, b, c))
	require.NoError(t, other.ClaimKey(b))
	assert.Equal(t, []state.Key{key}, dir.Neighbours(neighbour).On(b))
}

func TestVerdictLastsAsLongAsItsAgent(t *testing.T) {
	dir := state.Dir(t.TempDir())
	assert.Zero(t, dir.Verdict(key))
	announcement, err := dir.AnnounceAgent()
	require.NoError(t, err)
	for _, verdict := range []uint8{2, 15, 1, 0, 3} {
		require.NoError(t, announcement.SetVerdict(key, verdict))
		assert.Equal(t, verdict, dir.Verdict(key))
		assert.Zero(t, dir.Verdict(neighbour))
		assert.True(t, dir.HasAgent())
	}
	announcement.Close()
	assert.Zero(t, dir.Verdict(key))
	assert.False(t, dir.HasAgent())
}
