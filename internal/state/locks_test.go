package state_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
