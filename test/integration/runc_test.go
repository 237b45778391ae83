//go:build vm

package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestTunnelThroughTheOCIRuntime takes an engine's part, on the kernel's WireGuard. Package e2e has the real engines.
func TestTunnelThroughTheOCIRuntime(t *testing.T) {
	l := newLab(t)
	client, w := l.Secret("vpn"), l.Workload()
	l.Chain(l.Bridge()).MustAdd(w)
	require.NoError(t, os.MkdirAll("/etc/keybridge", 0o755))
	require.NoError(t, os.WriteFile("/etc/keybridge/runtime.json", []byte(lab.Encode(JSON{
		"store": JSON{"dir": l.Path("secrets")}, "stateDir": l.Path("state"), "timeout": "30s", "tunnel": JSON{"engine": lab.Engine},
	})), 0o644))
	l.Internet.Route("10.88.0.0/16", lab.Node4)
	bundle := filepath.Dir(l.WriteFile("bundle/config.json", lab.Encode(JSON{
		"ociVersion": "1.0.2", "root": JSON{"path": "root"}, "annotations": JSON{"keybridge/secret": "vpn"},
		"mounts": []JSON{{"destination": "/proc", "type": "proc"}},
		"linux":  JSON{"namespaces": []JSON{{"type": "mount"}, {"type": "pid"}, {"type": "network", "path": w.Path}}},
		"process": JSON{
			"cwd": "/", "capabilities": JSON{"bounding": []string{"CAP_NET_RAW", "CAP_KILL"}},
			"args": []string{"/busybox", "sh", "-c", "/busybox grep CapBnd /proc/self/status; /busybox nc " + lab.Inside4 + " 7; /busybox sleep 600"},
		},
	})))
	output, err := os.Create(l.Path("output"))
	require.NoError(t, err)
	defer output.Close()
	printed := func() string { text, _ := os.ReadFile(output.Name()); return string(text) }
	run := func(name string, args ...string) {
		cmd := exec.Command(name, args...)
		cmd.Dir, cmd.Stdout, cmd.Stderr = bundle, output, output
		require.NoError(t, l.Node.Do(cmd.Run), printed())
	}
	runtime := func(args ...string) {
		run(filepath.Join(l.Bin, "keybridge-runc"), append([]string{"--root", l.Path("runc")}, args...)...)
	}
	run("install", "-D", "/bin/busybox", "root/busybox")
	runtime("create", "--no-pivot", "box")
	runtime("start", "box")
	l.Eventually("it has called out", func() bool { return strings.Contains(printed(), lab.Inside4) })
	assert.Equal(t, "CapBnd:\t0000000000000020\n"+client.Addr4+" "+lab.Inside4+"\n", printed())
	assert.EqualValues(t, lab.Engine, list(l, 0)[0].Tunnel.Engine)

	runtime("delete", "--force", "box")
	assert.Empty(t, list(l, 0))
	assert.Empty(t, l.Workers())
	assert.Zero(t, l.InClear())
}
