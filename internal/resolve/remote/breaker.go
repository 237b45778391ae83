package remote

import (
	"context"
	"fmt"
	"net/http"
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

// breaker is the circuit breaker in front of the retries.
type breaker struct {
	next http.RoundTripper
}

func (b breaker) RoundTrip(req *http.Request) (*http.Response, error) {
	outages, ok := req.Context().Value(outagesKey{}).(Outages)
	if !ok {
		return b.next.RoundTrip(req)
	}
	host := req.URL.Host
	if !outages.Recent(host) {
		reply, err := b.next.RoundTrip(req)
		if fault.CodeOf(err) == fault.TryAgain {
			outages.Begin(host)
		}
		return reply, err
	}
	ctx, cancel := context.WithTimeout(req.Context(), probeTimeout)
	defer cancel() // The reply has been read whole by then.
	reply, err := b.next.RoundTrip(req.WithContext(ctx))
	if fault.CodeOf(err) == fault.TryAgain {
		return nil, fmt.Errorf("it has just timed out for another workload, and is not waited for again: %w", err)
	}
	outages.End(host)
	return reply, err
}
