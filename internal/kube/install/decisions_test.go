package install

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGuardsVerdict(t *testing.T) {
	for status, want := range map[string]verdict{
		`{"name": "own", "state": {"terminated": {"exitCode": 1}}}`:                 passed,
		`{"name": "keybridge-guard", "state": {"terminated": {"exitCode": 0}}}`:     passed,
		`{"name": "keybridge-guard", "state": {"terminated": {"exitCode": 1}}}`:     stopped,
		`{"name": "keybridge-guard", "lastState": {"terminated": {"exitCode": 1}}}`: stopped,
		`{"name": "keybridge-guard", "state": {"terminated": {"exitCode": 137}}}`:   undecided,
		`{"name": "keybridge-guard", "state": {"waiting": {}}}`:                     undecided,
	} {
		var pod podObject
		require.NoError(t, json.Unmarshal([]byte(`{"status": {"initContainerStatuses": [`+status+`]}}`), &pod))
		assert.Equal(t, want, pod.verdict(), status)
	}
}

func TestWhichPodsComeBack(t *testing.T) {
	for owner, want := range map[string]bool{
		`{"kind": "ReplicaSet", "controller": true}`: true, `{"kind": "ReplicaSet"}`: false, `{"kind": "Node", "controller": true}`: false,
	} {
		var pod podObject
		require.NoError(t, json.Unmarshal([]byte(`{"metadata": {"ownerReferences": [`+owner+`]}}`), &pod))
		assert.Equal(t, want, pod.hasController(), owner)
	}
}
