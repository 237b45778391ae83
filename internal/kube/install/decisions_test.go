package install

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/strictjson"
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

func TestClustersDefaults(t *testing.T) {
	ranges, zone := []string{"10.96.0.0/16"}, []string{"cluster.local@10.96.0.10"}
	for name, tt := range map[string]struct {
		policy string
		facts  Facts
		want   string
	}{
		"none":               {`{}`, Facts{}, `{}`},
		"ranges alone":       {`{}`, Facts{ClusterCIDRs: ranges}, `{"bypass": ["10.96.0.0/16"], "dns": "keep"}`},
		"the operator's dns": {`{"defaults": {"dns": "tunnel"}}`, Facts{ClusterCIDRs: ranges}, `{"bypass": ["10.96.0.0/16"], "dns": "tunnel"}`},
		"with a zone":        {`{}`, Facts{ClusterCIDRs: ranges, ClusterDNS: zone}, `{"bypass": ["10.96.0.0/16"], "zones": ["cluster.local@10.96.0.10"]}`},
	} {
		pinned, err := PinnedFrom([]byte(tt.policy), tt.facts)
		require.NoError(t, err, name)
		assert.JSONEq(t, tt.want, string(strictjson.Parse(pinned, "").Raw("defaults")), name)
	}
	_, err := PinnedFrom([]byte(`{"defaults": {"bypass": "10.0.0.0/8"}}`), Facts{ClusterCIDRs: ranges})
	require.ErrorContains(t, err, "put the whole list in one of the two")
}
