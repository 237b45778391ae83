package kubernetes

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestIndex(t *testing.T) {
	for _, tt := range []struct{ pod, completion, ownerKind, owner, want string }{
		{"db-12", "", "StatefulSet", "db", "12"},
		{"db-1-2", "", "StatefulSet", "db", ""},
		{"other-1", "", "StatefulSet", "db", ""},
		{"web-12345", "7", "ReplicaSet", "web", ""},
		{"batch-3-x7k2p", "3", "Job", "batch", "3"},
		{"batch-12345", "", "Job", "batch", ""},
		{"batch-x7k2p", "../3", "Job", "batch", ""},
	} {
		annotations := map[string]string{"batch.kubernetes.io/job-completion-index": tt.completion}
		assert.Equal(t, tt.want, Index(tt.pod, annotations, tt.ownerKind, tt.owner), tt)
	}
}
