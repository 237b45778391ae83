package integration

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// A named pipe stands in for a file on a hung mount.
func TestGatewayGoesOnWhileItsFileBlocks(t *testing.T) {
	l := newLab(t)
	r := l.NewReplicas()
	g := r.A
	r.MoveTo(g)
	l.Store("kept", r.Declare("kept"))
	l.Store("removed", r.Declare("removed"))
	g.Start()
	network := l.Network(lab.Listed(g))
	removed := network.Attach("KEYBRIDGE_SECRET=removed")
	logs := func(text string) func() bool { return func() bool { return strings.Contains(g.Log(), text) } }

	path := g.WriteConfig()
	withBothTickets := lab.Encode(g.Config)
	require.NoError(t, unix.Mkfifo(path+".pipe", 0o600))
	require.NoError(t, os.Rename(path+".pipe", path))
	pipe, err := os.OpenFile(path, os.O_WRONLY, 0) // This returns once the gateway reads.
	require.NoError(t, err)
	defer pipe.Close()
	require.Equal(t, "ok\n", g.Get(gatewayPages+"/healthz"))
	kept := network.Attach("KEYBRIDGE_SECRET=kept")
	assert.Equal(t, r.Source, removed.SeenAs(lab.Inside4))
	l.Eventually("it says that the read blocks", logs("blocks: check its mount"))
	assert.Contains(t, g.Get(gatewayPages+"/metrics"), "reload_failed 1")

	delete(r.Billing["tickets"].(JSON), "removed")
	g.WriteConfig()
	l.Eventually("it has reloaded", logs("msg=reloaded"))
	assert.Contains(t, g.Log(), "its ticket is no longer declared")
	assert.Contains(t, g.Get(gatewayPages+"/metrics"), "reload_failed 0")

	// The blocked read ends at last, with the text that is out of date.
	_, err = pipe.WriteString(withBothTickets)
	require.NoError(t, err)
	require.NoError(t, pipe.Close())
	removed.RequireBlocked(lab.Call{Network: "udp", Addr: lab.Inside4}, l.Internet, func() { kept.SeenAs(lab.Inside4) })
	_, err = network.Add(l.Workload("KEYBRIDGE_SECRET=removed"))
	lab.RequireCode(t, err, 100, "the ticket is unknown")
	assert.Equal(t, 1, strings.Count(g.Log(), "msg=reloaded"), g.Log())
}
