package remote

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// probeTimeout is all that a server gets after a recent timeout. One that is back answers within it.
const probeTimeout = 250 * time.Millisecond

// Outages remembers, from one call to the next, the servers that have just used up a whole timeout.
// Runtimes such as Nomad run one ADD at a time, so each such wait holds up every workload of the node.
type Outages interface {
	// Recent reports whether host has timed out a short while ago, and not answered since.
	Recent(host string) bool
	// Begin says that host has timed out, and End that it has answered.
	Begin(host string)
	End(host string)
}

type outagesKey struct{}

// WithOutages makes the requests under ctx give up at once on a server that is known not to answer.
func WithOutages(ctx context.Context, outages Outages) context.Context {
	return context.WithValue(ctx, outagesKey{}, outages)
}

// WithBreaker is the circuit breaker: it makes a call to a server, and gives up early if the server has just timed out.
func WithBreaker[T any](ctx context.Context, outages Outages, server string, call func(context.Context) (T, error)) (T, error) {
	if !outages.Recent(server) {
		result, err := call(ctx)
		isAbandoned := errors.Is(ctx.Err(), context.Canceled)
		if fault.CodeOf(err) == fault.TryAgain && !isAbandoned {
			outages.Begin(server)
		}
		return result, err
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	result, err := call(ctx)
	if fault.CodeOf(err) == fault.TryAgain {
		return result, fmt.Errorf("it has just timed out for another workload, and is not waited for again: %w", err)
	}
	outages.End(server)
	return result, err
}
