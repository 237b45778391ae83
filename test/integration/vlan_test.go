//go:build vm

package integration

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestVLANsKeepWorkloadsApart(t *testing.T) {
	l := newLab(t)
	network := l.Network(JSON{
		"delegate": l.Bridge(JSON{"isDefaultGateway": nil}), "masquerade": nil, "allow": JSON{"vlan": []any{10, "20-29"}},
	})
	server := l.Workload("KEYBRIDGE_VLAN=10")
	addr := network.MustAdd(server).IPs[0].Address.IP.String()
	server.Serve(addr, lab.Port)
	same, other := network.Attach("KEYBRIDGE_VLAN=10"), network.Attach("KEYBRIDGE_VLAN=20")

	assert.Equal(t, "10.88.0.3", same.SeenAs(addr))
	other.RequireBlocked(lab.Call{Addr: addr}, server.Host, func() { same.SeenAs(addr) })
	_, err := network.Add(l.Workload("KEYBRIDGE_VLAN=30"))
	lab.RequireCode(t, err, 100, "allow.vlan")
	for _, w := range []*lab.Workload{server, same, other} {
		require.NoError(t, network.Check(w))
		require.NoError(t, network.Del(w))
	}
	l.RequireClean(server, same, other)
}
