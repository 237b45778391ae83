//go:build e2e

package e2e

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// integrationTests is that package's test program, which make e2e has built.
var integrationTests = filepath.Join(lab.Root, ".build", "vm.test")

// TestKernelEngine runs the integration tests of the tunnel again, on a kernel that has
// WireGuard, VLANs and cgroup v2. Two machines share them.
func TestKernelEngine(t *testing.T) {
	listed, err := command(t, integrationTests, "-test.list=^Test(Tunnel|VLAN|WorkerHasACgroup)").Output()
	require.NoError(t, err)
	names := strings.Fields(string(listed))
	// This one deletes each rule of the kill switch in turn, and those are the same on both engines.
	names = slices.DeleteFunc(names, func(name string) bool { return name == "TestTunnelNeedsEachRule" })
	require.Subset(t, names, []string{"TestTunnelCarriesEverything", "TestVLANsKeepWorkloadsApart"})

	var shares [2][]string
	for i, name := range names {
		machine := i % len(shares)
		shares[machine] = append(shares[machine], name)
	}
	for i, share := range shares {
		t.Run(fmt.Sprint("machine ", i+1), func(t *testing.T) {
			t.Parallel()
			requirePassInMachine(t, share)
		})
	}
}

func requirePassInMachine(t *testing.T, names []string) {
	// The inner limit shows where a test hangs. The outer one ends a machine that has frozen.
	output, err := command(t, "timeout", "--verbose", "27m", filepath.Join(lab.Root, "scripts", "run-in-vm.sh"),
		"env", "KEYBRIDGE_BUILT=1", "KEYBRIDGE_TEST_ENGINE=kernel", "KEYBRIDGE_TEST_OWNS_CLOCK=1", "KEYBRIDGE_MODEL_STEPS=120", integrationTests,
		"-test.v", "-test.timeout=25m", "-test.parallel=2", "-test.run=^("+strings.Join(names, "|")+")$",
	).CombinedOutput()
	// The machine's failures get their names in this run's report.
	for _, failed := range regexp.MustCompile(`--- FAIL: (\S+)`).FindAllSubmatch(output, -1) {
		t.Run(string(failed[1]), func(t *testing.T) { t.Error("failed in the machine") })
	}
	// Hundreds of lines about what ran and passed would bury a failure.
	require.NoError(t, err, "%s", regexp.MustCompile(`(?m)^\s*(=== (RUN|PAUSE|CONT)|--- PASS).*\n`).ReplaceAll(output, nil))
	for _, name := range names {
		require.Contains(t, string(output), "--- PASS: "+name+" ")
	}
}
