//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestPodman(t *testing.T) {
	l := lab.New(t)
	client := l.Secret("vpn")
	l.WriteFile("net.d/lab.conflist", lab.Encode(JSON{"cniVersion": "1.0.0", "name": "lab", "plugins": []JSON{l.Plugin()}}))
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

	cmd := command(t, "podman", "--root", l.Path("servers", "root"), "--runroot", l.Path("servers", "run"), "--storage-driver", "vfs",
		"run", "--rm", "--network", "lab", "--ulimit", "host", "--rootfs", busyboxRoot(l), "/bin/sh", "-c", snoop)
	cmd.Env = append(os.Environ(), "CONTAINERS_CONF="+config, "CNI_ARGS="+vpn)
	output, err := l.Node.Run(cmd)
	require.NoError(t, err, output)
	requireConfined(t, l, client, output)
	l.RequireClean()
}
