package webhook_test

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/kube/webhook"
	"github.com/keybridge-cni/keybridge/internal/settings"
)

func TestLastGoodPolicyCounts(t *testing.T) {
	defaults, err := settings.AnnotationLayer(map[string]string{"keybridge/mtu": "1380"})
	require.NoError(t, err)
	var log strings.Builder
	f := &webhook.PolicyFile{Path: filepath.Join(t.TempDir(), "policy.json"), Defaults: defaults, Log: slog.New(slog.NewTextHandler(&log, nil))}
	for _, step := range []struct{ text, problem, timeout string }{
		{`{"gateway": []}`, "did you mean gateways?", ""},
		{`{"timeout": "20s"}`, "", "20s"},
		{`{"timeout": `, "JSON", "20s"},
		{`{"timeout": "30s", "allow": {"secret": true}}`, "--default", "20s"},
		{`{"timeout": "30s"}`, "", "30s"},
	} {
		require.NoError(t, os.WriteFile(f.Path, []byte(step.text), 0o600))
		c, err := f.Read()
		if step.problem == "" {
			require.NoError(t, err)
		} else {
			require.ErrorContains(t, err, step.problem)
		}
		if step.timeout == "" {
			assert.Nil(t, c)
			require.Error(t, f.Ready())
			continue
		}
		assert.Equal(t, step.timeout, c.Timeout.String())
		require.NoError(t, f.Ready())
	}
	assert.Equal(t, 3, strings.Count(log.String(), "\n"), "each problem is logged once")
}
