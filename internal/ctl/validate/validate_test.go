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

func TestFilesAreJudgedAsWhatTheyAre(t *testing.T) {
	for name, tt := range map[string]struct{ text, want string }{
		"runtime.json.new": {`{"requireSecret": false, "allowNetAdmin": ["mesh"]}`, "[]"},
		"copy.json":        {`{"environment": true}`, "[]"},
		"runtime.json":     {"{\n  \"environment\": true,\n}", "in line 2: remove the comma"},
		"gluetun.env":      {"VPN_TYPE=wireguard\nWIREGUARD_PRIVATE_KEY=private\nTZ=UTC\n", "VPN_TYPE, WIREGUARD_PRIVATE_KEY. The manual's page gluetun.md"},
		"compose.yaml":     {"environment:\n  - FIREWALL_OUTBOUND_SUBNETS=10.0.0.0/8\n", "does not read them: FIREWALL_OUTBOUND_SUBNETS"},
	} {
		path := filepath.Join(t.TempDir(), name)
		require.NoError(t, os.WriteFile(path, []byte(tt.text), 0o600))
		problems := Run([]string{path}, nil)
		assert.LessOrEqual(t, len(problems), 1, name)
		assert.Contains(t, fmt.Sprint(problems), tt.want, name)
		assert.NotContains(t, fmt.Sprint(problems), "private", name)
	}
}

func TestFolderThatIsTooDeep(t *testing.T) {
	folder := t.TempDir()
	deepest := filepath.Join(folder, "1/2/3/4/5/6/7/8/9")
	require.NoError(t, os.MkdirAll(deepest, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(deepest, "vpn.conf"), []byte("[Interface]\n"), 0o600))
	assert.Contains(t, fmt.Sprint(Run([]string{folder}, nil)), "only down to 8 levels")
}
