//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// TestDHCPLeaseIsRenewedBehindTheKillSwitch has Debian's dhcp IPAM, which speaks through a packet socket in the workload's namespace.
func TestDHCPLeaseIsRenewedBehindTheKillSwitch(t *testing.T) {
	const plugin = "/usr/lib/cni/dhcp"
	l := lab.New(t)
	client := l.Secret("vpn")
	// This gives the node its bridge, and the masquerade rule for that subnet.
	l.Network().Attach()

	log, err := os.Create(l.Path("udhcpd.log"))
	require.NoError(t, err)
	defer log.Close()
	server := exec.Command("busybox", "udhcpd", "-f", "-a", "1", l.WriteFile("udhcpd.conf", strings.Join([]string{
		"interface kb0", "start 10.88.7.1", "end 10.88.7.9", "min_lease 4", "option lease 4", "option subnet 255.255.0.0", "option router 10.88.0.1",
		"lease_file " + l.WriteFile("udhcpd.leases", ""), "pidfile " + l.Path("udhcpd.pid"),
	}, "\n")))
	server.Stderr = log
	l.Node.Start(server)
	socket := l.Path("dhcp.sock")
	l.Node.Start(exec.Command(plugin, "daemon", "-socketpath", socket))
	l.Eventually("the daemon listens", func() bool { _, err := os.Stat(socket); return err == nil })
	l.Script("dhcp", "exec "+plugin)

	bridge := l.Bridge(JSON{"isDefaultGateway": nil, "ipam": JSON{"type": "dhcp", "daemonSocketPath": socket}})
	network := l.Conflist(lab.Encode(JSON{"cniVersion": "1.0.0", "name": "leased", "plugins": []JSON{l.Plugin(JSON{"delegate": bridge})}}))
	w := network.Attach(vpn)
	acknowledged := func() int {
		text, _ := os.ReadFile(log.Name())
		return strings.Count(string(text), "sending ACK")
	}
	before := acknowledged()
	l.Eventually("the lease has been renewed twice", func() bool { return acknowledged() >= before+2 })
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	assert.Contains(t, run(t, w.Host, "nft", "list", "table", "netdev", "keybridge"), "the frames of packet sockets")
	assert.Zero(t, l.InClear())
	require.NoError(t, network.Del(w))
}
