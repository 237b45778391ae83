package integration

import (
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This follows "From one gateway to a group" in docs/gateway.md.
func TestTunnelOutlastsItsGatewaysChangeToAGroup(t *testing.T) {
	l := newLab(t)
	r := l.NewReplicas()
	identityFile := r.A.Config["identityFile"].(string)
	delete(r.A.Config, "identityFile")
	r.MoveTo(r.A)
	l.Store("vpn", r.A.Start().Ticket("billing"))
	streams := l.Streams(l.Network(lab.Listed(r.A)).Attach(vpn).Host)

	require.NoError(t, os.WriteFile(identityFile, []byte(r.A.Ctl(0, "identity")), 0o600))
	assert.Contains(t, r.A.Ctl(0, "ticket", "--declare-stored"), "declared 1 tickets")
	r.Share()
	r.A.Config["identityFile"] = identityFile
	r.A.Stop(syscall.SIGTERM)
	assert.Len(t, r.A.Start().List().Leases, 1)
	r.B.Start()

	r.MoveTo(r.B)
	r.A.Stop(syscall.SIGTERM)
	startAgent(l, "--interval", "1000h")
	require.NoError(t, lab.Pass(streams[0].Near, streams[0].Far, lab.Timeout))

	// The entry in the file is all that is left of the ticket.
	delete(r.Billing, "tickets")
	assert.Empty(t, r.A.Start().List().Tickets)
	assert.Zero(t, l.InClear())
}
