package agent

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// longestPortRetry is the most that a tunnel without a forwarded port waits before it asks again.
const longestPortRetry = 30 * time.Second

// forwardPort keeps a lease at the tunnel's gateway, where one is wanted.
func (m *monitor) forwardPort(ctx context.Context) {
	if r := m.record; r.Applied.Spec.Forward.Wanted && !m.forward.isRunning() {
		m.forward.start(ctx, func(ctx context.Context) { m.keepLease(ctx, r) })
	}
}

// keepLease begins with the port of the record, so that a restart of the agent keeps it.
func (m *monitor) keepLease(ctx context.Context, r *state.Record) {
	tunnel := probe.Tunnel{NetNS: r.NetNS, Link: r.Applied.Spec.Link}
	held, ends := r.Applied.Choices.Forwarded, time.Unix(r.Findings.LeaseEnds, 0)
	var retry time.Duration
	for pause := time.Duration(0); reconcile.Sleep(ctx, pause); {
		asked := time.Now()
		lease, err := tunnel.MapPort(ctx, r.Applied.Server().Gateway, held)
		if ctx.Err() != nil {
			return
		}
		if err == nil {
			held, ends, retry, pause = lease.Mapping, asked.Add(lease.Lifetime), 0, time.Until(asked.Add(lease.Lifetime*2/5))
		} else if retry = min(max(2*retry, time.Second), longestPortRetry); errors.Is(err, probe.ErrRefused) || time.Now().After(ends) {
			ends, pause = time.Time{}, retry
		} else {
			pause = min(retry, time.Until(ends)) // The lease may outlast the gateway's silence.
			continue
		}
		err = m.locked(ctx, r, func(a *reconcile.Attachment) error {
			return a.NoteLease(context.WithoutCancel(ctx), lease.Mapping, ends, err)
		})
		if m.report(ctx, err); errors.Is(err, errOvertaken) {
			return
		}
	}
}
