package state_test

import (
	"bufio"
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

var claimAtX, claimAtY = spec.KeyClaim{Key: "a", Peer: "x"}, spec.KeyClaim{Key: "a", Peer: "y"}

func TestAttachmentHoldsEachKeyThatItClaims(t *testing.T) {
	dir := state.Dir(t.TempDir())
	entry, err := dir.Create(t.Context(), key)
	require.NoError(t, err)
	defer entry.Unlock()
	require.NoError(t, entry.ClaimKey(claimAtX))
	require.NoError(t, entry.ClaimKey(claimAtY))
	assert.Empty(t, dir.Neighbours(key).On(claimAtX), "its own claim is no neighbour's")

	others := dir.Neighbours(neighbour)
	assert.Equal(t, []state.Key{key}, others.On(claimAtX))
	require.NoError(t, entry.KeepClaims(claimAtY))
	assert.Empty(t, others.On(claimAtX))
	assert.Equal(t, []state.Key{key}, others.On(claimAtY))
	assert.True(t, others.Have("a"))
	require.NoError(t, entry.KeepClaims())
	assert.False(t, others.Have("a"))
}

// These are the links that the release of format 3 makes for the key "a" at the server "x".
func TestClaimOfFormat3Counts(t *testing.T) {
	dir := state.Dir(t.TempDir())
	entry, err := dir.Create(t.Context(), key)
	require.NoError(t, err)
	defer entry.Unlock()
	for _, name := range []string{"ca978112ca1bbdcafac231b3", "bd39e6feafd837011c64e8a2"} {
		folder := filepath.Join(string(dir), ".keys", name)
		require.NoError(t, os.MkdirAll(folder, 0o700))
		require.NoError(t, os.Symlink("../../lab/workload-1:eth0", filepath.Join(folder, "keybridge-1a08dea4fe2ef20563e390d1")))
		require.NoError(t, os.Symlink(name, filepath.Join(entry.Path, "key-"+name)))
	}
	others := dir.Neighbours(neighbour)
	assert.True(t, others.Have("a"))
	assert.Equal(t, []state.Key{key}, others.On(claimAtX))
	require.NoError(t, entry.KeepClaims())
	assert.False(t, others.Have("a"))
	assert.Empty(t, others.On(claimAtX))
}

func TestLockOfAClaimEndsWithItsProcess(t *testing.T) {
	const variable = "KEYBRIDGE_TEST_LOCK_IN"
	if dir := os.Getenv(variable); dir != "" {
		lock, err := state.Dir(dir).LockClaim(t.Context(), claimAtX, state.Key{ContainerID: "holder"})
		require.NoError(t, err)
		defer lock.Close()
		_, _ = os.Stdout.WriteString("locked\n")
		_, _ = io.ReadAll(os.Stdin)
		return
	}
	dir := state.Dir(t.TempDir())
	holder := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	holder.Env = append(os.Environ(), variable+"="+string(dir))
	_, err := holder.StdinPipe()
	require.NoError(t, err)
	output, err := holder.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, holder.Start())
	line, _ := bufio.NewReader(output).ReadString('\n')
	require.Equal(t, "locked\n", line)

	assert.True(t, dir.HasLockedClaim(claimAtX, state.Key{ContainerID: "holder"}))
	assert.False(t, dir.HasLockedClaim(claimAtX, state.Key{ContainerID: "another"}))

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	tryOnce := func(claim spec.KeyClaim) error {
		lock, err := dir.LockClaim(ended, claim, state.Key{})
		if err != nil {
			return err
		}
		return lock.Close()
	}
	require.ErrorIs(t, tryOnce(claimAtX), state.ErrBusy)
	require.NoError(t, tryOnce(claimAtY))
	require.NoError(t, holder.Process.Kill())
	require.Error(t, holder.Wait())
	require.NoError(t, tryOnce(claimAtX))
}
