//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestPodman(t *testing.T) {
	l := lab.New(t)
	client := l.Secret("vpn")
	l.WriteFile("net.d/keybridge.conflist", l.Shipped("conflist/podman.conflist"))
	config := l.WriteFile("servers/containers.conf", fmt.Sprintf(`[containers]
default_ulimits = []
[network]
network_backend = "cni"
cni_plugin_dirs = [%q, %q]
network_config_dir = %q
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
`, lab.Bin, lab.Tools, l.Path("net.d")))

	podman := func(cniArgs string, args ...string) (string, error) {
		cmd := command(t, "podman", append([]string{"--root", l.Path("servers", "root"), "--runroot", l.Path("servers", "run"), "--storage-driver", "vfs"}, args...)...)
		cmd.Env = append(os.Environ(), "CONTAINERS_CONF="+config, "CNI_ARGS="+cniArgs)
		return l.Node.Run(cmd)
	}
	output, err := podman(vpn, "run", "--name", "web", "--network", "keybridge", "--ulimit", "host", "--rootfs", busyboxRoot(l), "/bin/sh", "-c", snoop)
	require.NoError(t, err, output)
	requireConfined(t, l, client, output)

	// podman does not keep the arguments.
	output, err = podman("", "start", "--attach", "web")
	require.Error(t, err)
	assert.Contains(t, output, "requires a secret")
	output, err = podman(vpn, "start", "--attach", "web")
	require.NoError(t, err, output)
	requireConfined(t, l, client, output)
	output, err = podman("", "rm", "web")
	require.NoError(t, err, output)
	l.RequireClean()
}
