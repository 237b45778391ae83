package main

import (
	"fmt"
	"net"
	"os"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// A move is one kind of failover under an open connection, on which the program only waits for data.
type move struct {
	name string
	// keepsAddress gives the tunnel the same address at both servers.
	keepsAddress bool
	// isSilent is set for a far side that drops the connection's packets, and so sends no reset.
	isSilent bool
	isShared bool
}

// connections times how long a program waits on a connection that cannot go on, from when its tunnel works again.
func connections(*lab.Program) {
	const tries = 10
	for _, m := range []move{
		{name: "another tunnel address"},
		{name: "the same address, and the far side sends a reset", keepsAddress: true},
		{name: "the same address, and the far side is silent", keepsAddress: true, isSilent: true},
		{name: "a member of a hub, and the far side is silent", isShared: true, isSilent: true},
	} {
		var s samples
		for range tries {
			s.add(m.name, m.waitForError().Seconds())
		}
		fmt.Printf("%.2f s median, %.2f s worst of %d until the error (goal: 2 at most): %s\n",
			s.quantile(m.name, 0.5), s.quantile(m.name, 1), tries, m.name)
	}
}

// waitForError is negative if the error comes before a new call has got through.
func (m move) waitForError() time.Duration {
	p := new(lab.Program)
	defer p.Close()
	r := newRival(p, withTunnel)
	dying, spare := r.NewGateway(), r.NewGateway()
	first, second := dying.NewClient(), spare.NewClient()
	if m.keepsAddress {
		second = first.At(spare)
	}
	startAgent(r.Lab)
	w := r.Workload("KEYBRIDGE_SECRET={workload}", "KEYBRIDGE_FAILOVER=1s", fmt.Sprint("KEYBRIDGE_SHARE=", m.isShared))
	r.StoreServers(w.ContainerID, first, second)
	r.add(w)
	stream := r.Streams(w.Host)[0]
	if m.isSilent {
		port := uint16(stream.Near.LocalAddr().(*net.TCPAddr).Port)
		r.Internet.AddRule(nftables.ChainHookInput, append(lab.FromPort(port), &expr.Verdict{Kind: expr.VerdictDrop})...)
	}

	dying.Stop()
	healed := make(chan time.Time, 1)
	go func() {
		awaitCaller(w, spare.Endpoint)
		healed <- time.Now()
	}()
	require.NoError(p, stream.Near.SetReadDeadline(time.Now().Add(lab.Timeout)))
	_, err := stream.Near.Read(make([]byte, 1))
	failed := time.Now()
	require.NotErrorIs(p, err, os.ErrDeadlineExceeded)
	return failed.Sub(<-healed)
}
