package state_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// The list is written out here, since every later release must read it.
const storedMembers = `{"lastNumber": 6, "members": [
	{"network": "n", "containerID": "long-gone", "ifname": "eth0", "number": 2, "settings": {"order": "random"}, "left": "2020-01-01T00:00:00Z"},
	{"network": "n", "containerID": "older", "ifname": "eth0", "number": 3, "settings": {"mtu": "1400", "failover": "1s", "inbound": "80/tcp"}},
	{"network": "n", "containerID": "restarting", "ifname": "eth0", "number": 4, "settings": {"forward": "natpmp", "inbound": "81/tcp"}, "left": %q},
	{"network": "n", "containerID": "newer", "ifname": "eth0", "number": 5, "settings": {"mtu": "1300", "inbound": "53/udp"}},
	{"network": "n", "containerID": "newest", "ifname": "eth0", "number": 6}
]}`

func TestHubFollowsItsMembers(t *testing.T) {
	dir, key := state.Dir(t.TempDir()), state.HubKey("hub-1")
	require.NoError(t, os.MkdirAll(dir.Path(key), 0o700))
	text := fmt.Appendf(nil, storedMembers, time.Now().Format(time.RFC3339))
	require.NoError(t, os.WriteFile(filepath.Join(dir.Path(key), "members.json"), text, 0o600))

	members, err := dir.Members(key)
	require.NoError(t, err)
	assert.Len(t, members.All, 4)
	assert.Len(t, members.Present(), 3)
	for name, want := range map[settings.Name]string{
		settings.Order: "", settings.MTU: "1300", settings.Failover: "1s", settings.Forward: "natpmp", settings.Inbound: "80/tcp,53/udp",
	} {
		assert.Equal(t, want, members.Settings().Text(name), name)
	}
	assert.Equal(t, "{[{3 {false [{tcp 80 80}]}} {5 {false [{udp 53 53}]}}] 0 false}", fmt.Sprint(members.Deliveries()))
}
