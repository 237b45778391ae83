//go:build e2e

package e2e

import (
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestKernelEngine runs the integration tests of the tunnel again, on a kernel that has
// WireGuard, VLANs and cgroup v2.
func TestKernelEngine(t *testing.T) {
	output, err := command(t, filepath.Join(lab.Root, "scripts", "run-in-vm.sh"),
		"env", "KEYBRIDGE_BUILT=1", "KEYBRIDGE_TEST_ENGINE=kernel", filepath.Join(lab.Root, ".build", "vm.test"),
		"-test.v", "-test.timeout=40m", "-test.parallel=3", "-test.run=^Test(Tunnel|VLAN|WorkerHasACgroup)",
	).CombinedOutput()
	// The machine's failures get their names in this run's report.
	for _, failed := range regexp.MustCompile(`--- FAIL: (\S+)`).FindAllSubmatch(output, -1) {
		t.Run(string(failed[1]), func(t *testing.T) { t.Error("failed in the machine") })
	}
	// Hundreds of lines about what ran and passed would bury a failure.
	require.NoError(t, err, "%s", regexp.MustCompile(`(?m)^\s*(=== (RUN|PAUSE|CONT)|--- PASS).*\n`).ReplaceAll(output, nil))
	require.Contains(t, string(output), "--- PASS: TestTunnelCarriesEverything")
	require.Contains(t, string(output), "--- PASS: TestVLANsKeepWorkloadsApart")
}
