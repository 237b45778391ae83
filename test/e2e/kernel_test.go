//go:build e2e

package e2e

import (
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// dependOnTheEngine are the integration tests that run again on the kernel's WireGuard. See CONTRIBUTING.md for what belongs here.
var dependOnTheEngine = []string{
	// These make the link and its peers, and read them back.
	"TestTunnelCarriesEverything",
	"TestTunnelAutoPrefersTheKernel",
	"TestTunnelWithSeveralPeers",
	"TestTunnelEndpoints",
	"TestTunnelCarriesAnMTUThatDoesNotFit",
	"TestTunnelCheckFindsDamage",
	"TestTunnelIsListed",
	"TestTunnelSatisfiesTheGuard",
	"TestTunnelOutlivesItsState",

	// The kill switch must tell the engine's own datagrams from all others.
	"TestTunnelNeverLeaks",
	"TestTunnelLeaksWithoutTheKillSwitch",
	"TestTunnelStopsPacketSockets",
	"TestTunnelIsNotDisturbedByATrace",

	// These change a link that is in use, or undo such a change.
	"TestTunnelRotatesUnderATransfer",
	"TestTunnelFollowsItsSecret",
	"TestTunnelIsUntouchedByAnIdleSync",
	"TestTunnelIsRepairedBySync",
	"TestTunnelIsCutOnlyByADeletedSecret",
	"TestTunnelThatWasHalfConfiguredIsFinished",
	"TestTunnelIsAsBeforeAfterAFailedAdd",
	"TestTunnelModel",

	// Each engine has its own counters, handshake timers and roaming.
	"TestTunnelMustHaveAnsweredAuthenticallyForWait",
	"TestTunnelIsUnansweredOnlyWhenItIs",
	"TestTunnelKeepsOneOfEachNoteUnderTraffic",
	"TestTunnelFailsOver",
	"TestTunnelKeepsItsSocketsWhenItIsMadeAnew",
	"TestTunnelLeavesNoConnectionHangingAtAFailover",
	"TestTunnelKeepsTheConnectionsThatCanGoOnAfterAFailover",
	"TestTunnelKeepsItsKeyWhileItTriesAnother",
	"TestTunnelIsNotPulledBackByAFormerEndpoint",
	"TestTunnelMovesFromIPv4ToIPv6",
	"TestTunnelAnswersAPeerThatHasLostItsEndpoint",

	// A hub routes and translates between its members and the engine's link.
	"TestTunnelIsShared",
	"TestTunnelKeepsItsMembersApart",
	"TestTunnelOfAHubFailsClosedAndIsRebuilt",
	"TestTunnelOfAHubFailsOverForAllMembers",
	"TestTunnelOfAHubFollowsItsSecretForAllMembers",
	"TestTunnelOfAHubForwardsItsPortToOneMember",
	"TestTunnelOfATicketIsShared",

	// The gateway uses the engine too, and the kernel's link outlives it.
	"TestTunnelsShareATicket",
	"TestTunnelOfATicketGetsNewKeys",
	"TestTunnelOfARevokedTicketStops",
	"TestTunnelGatewayRestarts",
	"TestTunnelGatewayForwardsNothingWithoutItsTable",
	"TestTunnelGatewayLeavesItsMachineAsItFoundIt",
	"TestTunnelGatewayKeepsItsServicesClosedWithoutItsTable",
	"TestTunnelGatewayRoutesASourceAsItsMachineDoes",
	"TestTunnelGatewaySaysWhenItsLogIsIncomplete",
	"TestTunnelIsRefusedWhatItsProfileForbids",
	"TestTunnelThatOnlyReadsOutlastsATakeover",
	"TestTunnelFollowsItsGatewayToAnotherReplica",
	"TestTunnelKeepsItsConnectionsUnderANewNodeTicket",
	"TestTunnelFollowsItsProfile",
	"TestTunnelsLeaveThroughAProvider",
	"TestTunnelsNeverLeaveTheirGatewayInClear",
}

// integrationTests is that package's test program, which make e2e has built.
var integrationTests = filepath.Join(lab.Root, ".build", "vm.test")

// testsForTheMachine returns the listed tests, and those of the files with the build tag vm.
func testsForTheMachine(t *testing.T) []string {
	names := slices.Clone(dependOnTheEngine)
	files, err := filepath.Glob(filepath.Join(lab.Root, "test", "integration", "*_test.go"))
	require.NoError(t, err)
	for _, file := range files {
		source := readText(t, file)
		if !regexp.MustCompile(`^//go:build .*\bvm\b`).MatchString(source) {
			continue
		}
		for _, match := range regexp.MustCompile(`(?m)^func (Test\w+)`).FindAllStringSubmatch(source, -1) {
			names = append(names, match[1])
		}
	}
	require.Contains(t, names, "TestVLANsKeepWorkloadsApart")

	existing, err := command(t, integrationTests, "-test.list=.").Output()
	require.NoError(t, err)
	for _, name := range names {
		require.True(t, slices.Contains(strings.Fields(string(existing)), name), "dependOnTheEngine has %s, and test/integration has no such test", name)
	}
	return names
}

// TestKernelListIsCurrent finds a renamed test without a machine.
func TestKernelListIsCurrent(t *testing.T) {
	testsForTheMachine(t)
}

// TestKernelEngine runs integration tests on a kernel that has WireGuard, VLANs and cgroup v2.
func TestKernelEngine(t *testing.T) {
	names := testsForTheMachine(t)
	// The inner limit shows where a test hangs. The outer one ends a machine that has frozen.
	output, err := command(t, "timeout", "--verbose", "32m", filepath.Join(lab.Root, "scripts", "run-in-vm.sh"),
		"env", "KEYBRIDGE_BUILT=1", "KEYBRIDGE_TEST_ENGINE=kernel", "KEYBRIDGE_TEST_OWNS_CLOCK=1", "KEYBRIDGE_MODEL_STEPS=60", integrationTests,
		"-test.v", "-test.timeout=30m", "-test.parallel=2", "-test.run=^("+strings.Join(names, "|")+")$",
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
	t.Log(strings.Join(regexp.MustCompile(`(?m)^\s*--- PASS.*\(\d\d+\.\d+s\)`).FindAllString(string(output), -1), "\n"))
}
