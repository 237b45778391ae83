//go:build e2e

// Package e2e tests keybridge with the programs that scripts/install-e2e.sh installs, as root.
// A missing program fails a test; nothing is skipped. The network is drawn in package lab.
package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

type JSON = lab.JSON

const vpn = "KEYBRIDGE_SECRET=vpn"

func TestMain(m *testing.M) {
	lab.Enter()
	if os.Setenv("PATH", filepath.Join(lab.Root, ".build", "e2e", "bin")+":"+os.Getenv("PATH")) != nil {
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// command fails the test if the program is not installed.
func command(t require.TestingT, name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	require.NoError(t, cmd.Err, "run scripts/install-e2e.sh")
	return cmd
}

// run runs a program on a host, and returns what it printed.
func run(t require.TestingT, h *lab.Host, name string, args ...string) string {
	output, err := h.Run(command(t, name, args...))
	require.NoError(t, err, "%s %v: %s", name, args, output)
	return output
}
