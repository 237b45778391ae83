package integration

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestShippedConflists(t *testing.T) {
	optional := func(t *testing.T, l *lab.Lab, network *lab.Network) []*lab.Workload {
		client := l.Secret("vpn")
		tunnelled, plain := network.Attach("IgnoreUnknown=1", vpn), network.Attach()
		assert.Equal(t, client.Addr4, tunnelled.SeenAs(lab.Inside4))
		assert.Equal(t, lab.Node4, plain.SeenAs(lab.Inside4))
		return []*lab.Workload{tunnelled, plain}
	}
	tests := map[string]func(*testing.T, *lab.Lab, *lab.Network) []*lab.Workload{
		"delegating.conflist": optional,
		"chained.conflist":    optional,
		"forced.conflist": func(t *testing.T, l *lab.Lab, network *lab.Network) []*lab.Workload {
			w := l.Workload()
			client := l.Secret("vpn-" + w.ContainerID)
			network.MustAdd(w)
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
			_, err := network.Add(l.Workload(vpn))
			lab.RequireCode(t, err, 100, "does not allow")
			return []*lab.Workload{w}
		},
		"no-vpn.conflist": func(t *testing.T, l *lab.Lab, network *lab.Network) []*lab.Workload {
			byArgs, byCapability := l.Workload("IP=10.59.1.5", "MAC=02:00:00:00:01:05"), l.Workload()
			byCapability.CapabilityArgs = JSON{"ips": []string{"10.59.2.6/16"}, "mac": "02:00:00:00:02:06"}
			assert.Equal(t, "10.59.1.5/16", network.MustAdd(byArgs).IPs[0].Address.String())
			assert.Equal(t, "10.59.2.6/16", network.MustAdd(byCapability).IPs[0].Address.String())
			assert.Equal(t, "02:00:00:00:01:05", byArgs.Link("eth0").Attrs().HardwareAddr.String())
			assert.Equal(t, "02:00:00:00:02:06", byCapability.Link("eth0").Attrs().HardwareAddr.String())
			assert.Equal(t, lab.Node4, byArgs.SeenAs(lab.Inside4))
			_, err := network.Add(l.Workload("IP=10.59.2.7"))
			lab.RequireCode(t, err, 100, "10.59.1.0/24")
			return []*lab.Workload{byArgs, byCapability}
		},
	}
	// These need iptables or a server, so make e2e runs them.
	elsewhere := []string{"portmap.conflist", "podman.conflist", "nomad.conflist", "nomad-vault.conflist"}

	files, err := filepath.Glob(filepath.Join(lab.Root, "conflist", "*.conflist"))
	require.NoError(t, err)
	require.Len(t, files, len(tests)+len(elsewhere), "every example needs a test")
	for name, run := range tests {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			network := l.Conflist(l.Shipped("conflist/" + name))
			require.NoError(t, network.Status())
			workloads := run(t, l, network)
			for _, w := range workloads {
				require.NoError(t, network.Check(w))
				require.NoError(t, network.Del(w))
			}
			l.RequireClean(workloads...)
		})
	}
}
