package integration

import (
	"context"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// A search probes many servers while it checks those that have answered. On one netlink socket they would take each other's replies.
func TestHandshakeProbesRunBesideOtherRequests(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	a := &reconcile.Attachment{Record: recordOf(l, l.Network().Attach(vpn))}
	require.NoError(t, a.EnterNamespaceOf(a.Record))
	defer a.Close()

	keys := probe.Keys{Private: [32]byte{1: 1}, Peer: [32]byte{1: 2}}
	var probes errgroup.Group
	for port := range uint16(16) {
		probes.Go(func() error {
			for range 5 {
				ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
				_, err := a.Datapath.ProbeHandshake(ctx, netip.AddrPortFrom(netip.MustParseAddr(lab.Outside4), 6000+port), keys)
				cancel()
				if !errors.Is(err, probe.ErrNoReply) {
					return err
				}
			}
			return nil
		})
	}
	ended := make(chan error, 1)
	go func() { ended <- probes.Wait() }()
	for len(ended) == 0 {
		owner, err := a.Datapath.Owner()
		require.NoError(t, err)
		require.Equal(t, a.Record.Owner(), owner)
	}
	require.NoError(t, <-ended)
}
