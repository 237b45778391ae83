package integration

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestResultHasNoLoopbackAddress(t *testing.T) {
	l := newLab(t)
	result := l.Chain(JSON{"type": "loopback"}, l.Plugin()).MustAdd(l.Workload())
	require.Len(t, result.IPs, 2)
	for _, ip := range result.IPs {
		assert.Equal(t, "eth0", result.Interfaces[*ip.Interface].Name)
	}
	assert.Len(t, result.Interfaces, 3)
}

func TestStaticAddressKeepsItsGateway(t *testing.T) {
	l := newLab(t)
	bridge := l.Bridge(JSON{"isDefaultGateway": nil, "ipam": JSON{"type": "static"}})
	args := []string{"IgnoreUnknown=1", "IP=10.88.0.5/24,fd88::5/64", "GATEWAY=10.88.0.254,fd88::fe"}
	alone, w := l.Chain(bridge).MustAdd(l.Workload(args...)), l.Workload(args...)
	require.Equal(t, "10.88.0.254", alone.IPs[0].Gateway.String())
	network := l.Network(JSON{"delegate": bridge})
	assert.Equal(t, alone.IPs, network.MustAdd(w).IPs)
	w.SetArgs("IgnoreUnknown=1", "IP=10.88.0.6/24", "GATEWAY=10.88.0.254")
	assert.Equal(t, "10.88.0.6/24", network.MustAdd(w).IPs[0].Address.String(), "a repeated ADD that asks for another")
}

func TestDoctorFindsLeasesFromBeforeAReboot(t *testing.T) {
	for name, chain := range map[string]func(*lab.Lab) *lab.Network{
		"delegating": func(l *lab.Lab) *lab.Network { return l.Network() },
		"chained":    func(l *lab.Lab) *lab.Network { return l.Chain(l.Bridge(), l.Plugin(JSON{"delegate": nil})) },
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			l.Secret("vpn")
			network := chain(l)
			path := l.WriteFile("lab.conflist", string(network.Bytes))
			network.Attach().Destroy()
			require.NoError(t, os.RemoveAll(l.Path("state")))
			for _, lease := range l.Leases() {
				require.NoError(t, os.Chtimes(l.Path("leases", "lab", lease), time.Time{}, time.Unix(1, 0)))
			}
			network.Attach()
			assert.Regexp(t, `FAIL .*leases +2 in .* \(10.88.0.2, fd88::2\): delete`, l.Ctl(1, "doctor", path))
			require.NoError(t, errors.Join(os.Remove(l.Path("leases", "lab", "10.88.0.2")), os.Remove(l.Path("leases", "lab", "fd88::2"))))
			l.Ctl(0, "doctor", path)
		})
	}
}

func TestLongestSecretNames(t *testing.T) {
	l := newLab(t)
	inFile, inFolder := strings.Repeat("f", 250), strings.Repeat("d", 253)
	require.NoError(t, os.Rename(l.Store("vpn", l.Gateway.NewClient().File()), l.Path("secrets", "default", inFile+".conf")))
	l.Network().Attach("KEYBRIDGE_SECRET=" + inFile)
	w := l.Workload("KEYBRIDGE_SECRET=" + inFolder)
	_, err := l.Network().Add(w)
	lab.RequireCode(t, err, 7, "only 250 characters")
	l.WriteFile("secrets/default/"+inFolder+"/wireguard", l.Gateway.NewClient().File())
	l.Network().MustAdd(w)
}
