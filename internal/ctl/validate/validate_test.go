package validate

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestJobsAgainstTheirNetwork(t *testing.T) {
	for name, tt := range map[string]struct{ group, mode, args, want string }{
		"one replica":            {`"Count": 1`, "cni/keybridge", `"KEYBRIDGE_SECRET": "vpn"`, "[]"},
		"a key each":             {`"Count": 3`, "cni/keybridge", `"KEYBRIDGE_SECRET": "vpn-{index}"`, "[]"},
		"one key for all":        {`"Count": 3`, "cni/keybridge", `"KEYBRIDGE_SECRET": "vpn"`, "all 3 replicas would share one key"},
		"a canary":               {`"Update": {"Canary": 1}`, "cni/keybridge", `"KEYBRIDGE_SECRET": "vpn-{index}"`, "set canary to 0"},
		"another mode":           {`"Count": 1`, "bridge", `"KEYBRIDGE_SECRET": "vpn"`, "would run in clear"},
		"another mode, unasked":  {`"Count": 1`, "bridge", ``, "[]"},
		"an interpolated secret": {`"Count": 3`, "cni/keybridge", `"KEYBRIDGE_SECRET": "${meta.vpn}"`, "cannot be checked until it runs}]"},
		"a slip in such a key":   {`"Count": 1`, "cni/keybridge", `"KEYBRIDGE_SECRTE": "${meta.vpn}"`, "did you mean KEYBRIDGE_SECRET?"},
		"what is not allowed":    {`"Count": 1`, "cni/keybridge", `"KEYBRIDGE_SECRET": "vpn", "KEYBRIDGE_VLAN": "7"`, "does not allow"},
	} {
		path := filepath.Join(t.TempDir(), "job.json")
		job := fmt.Sprintf(`{"Job": {"ID": "web", "TaskGroups": [{"Name": "g", %s, "Networks": [{"Mode": %q, "CNI": {"Args": {%s}}}]}]}}`,
			tt.group, tt.mode, tt.args)
		require.NoError(t, os.WriteFile(path, []byte(job), 0o600))
		assert.Contains(t, fmt.Sprint(Run([]string{path, "../../../conflist/nomad.conflist"}, nil)), tt.want, name)
	}
}
