package agent

import (
	"errors"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// longestPortRetry is the most that a tunnel without a forwarded port waits before it asks again.
const longestPortRetry = 30 * time.Second

// A lease decides what follows from each answer of a gateway about a forwarded port. It has no I/O and no clock.
type lease struct {
	// held is the last port that was lent. It is asked for again even after it has lapsed.
	held spec.Mapping
	// ends is when it lapses, or zero if it has. why then says what the gateway has said.
	ends time.Time
	why  error
	// failures counts the requests since the last one that was granted.
	failures int
	// due is when the gateway is to be asked next.
	due     time.Time
	retries backoff.ExponentialBackOff
}

// newLease begins with the port of a record, so that a restart of the agent keeps it.
func newLease(held spec.Mapping, ends time.Time) *lease {
	retries := backoff.ExponentialBackOff{InitialInterval: time.Second, Multiplier: 2, MaxInterval: longestPortRetry}
	return &lease{held: held, ends: ends, retries: retries}
}

// step takes the outcome of a request that left at asked.
func (l *lease) step(asked, now time.Time, granted probe.Lease, err error) {
	l.failures++
	switch {
	case err == nil:
		l.failures = 0
		l.held = granted.Mapping
		l.ends = asked.Add(granted.Lifetime)
		l.why = nil
		l.due = asked.Add(granted.Lifetime * 2 / 5)
		l.retries.Reset()
	case errors.Is(err, probe.ErrRefused) || !now.Before(l.ends):
		l.ends = time.Time{}
		l.why = err
		l.due = now.Add(l.retries.NextBackOff())
	default:
		// The lease may outlast the gateway's silence.
		l.due = now.Add(min(l.retries.NextBackOff(), l.ends.Sub(now)))
	}
}

// port returns the one that is to be open, or zero.
func (l *lease) port() spec.Mapping {
	if l.ends.IsZero() {
		return spec.Mapping{}
	}
	return l.held
}
