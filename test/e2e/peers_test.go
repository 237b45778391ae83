//go:build e2e && peers

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestPeers runs the container tests on what scripts/build-peers.sh has built.
func TestPeers(t *testing.T) {
	t.Setenv("PATH", filepath.Join(lab.Root, ".build", "peers", "bin")+":"+os.Getenv("PATH"))
	for program, version := range map[string]string{"dockerd": "version 28.", "containerd": "containerd/v2 2."} {
		output, err := command(t, program, "--version").Output()
		require.NoError(t, err)
		require.Contains(t, string(output), version, "run scripts/build-peers.sh")
	}
	t.Run("Docker", TestDocker)
	t.Run("Docker's resolver", TestDockersResolverSeesNoName)
	t.Run("containerd", TestContainerd)
	t.Run("nerdctl", testNerdctl)
}

func testNerdctl(t *testing.T) {
	e := newEngine(t, nil)
	l := e.lab
	socket := startContainerd(t, l).socket
	e.name = "nerdctl"
	e.keepsTasks = true
	e.env = []string{
		"PATH=" + lab.Bin + ":" + os.Getenv("PATH"), "CNI_PATH=/usr/lib/cni", "CONTAINERD_ADDRESS=" + socket, "CONTAINERD_SNAPSHOTTER=native",
	}
	e.runtime = []string{"--runtime", "keybridge-runc"}
	e.tunnel = e.words("RUNTIME --annotation keybridge/secret=vpn")
	e.loadImage("docker.io/library/busybox:latest", JSON{"Env": []string{"PATH=/bin"}})
	e.lifeOfAContainer()
	assert.NotContains(t, e.node.Log(), "tunnelled.example.net")
	e.refusals()
}
