package enrol

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// A Counter orders the enrolments of one lease. A request that a node has given up can still arrive, after a later
// one, and would then give the lease a key that the tunnel no longer has.
//
// A node takes the counter from its clock, so it stores nothing. If the clock has gone back, the gateway refuses the
// request and names a counter to use. Only a node that still waits for the reply can do so.
type Counter int64

// OutdatedError refuses a request that is older than the last one of its lease.
type OutdatedError struct{ Next Counter }

func (OutdatedError) Error() string { return "a later enrolment of this lease has arrived first" }

// Advance is the gateway's side: it moves a lease's counter on to that of a request, or refuses the request.
func (c *Counter) Advance(request Counter) error {
	if request >= *c {
		*c = request
		return nil
	}
	*c++ // No two refusals name the same counter, so their retries have an order too.
	return OutdatedError{*c}
}

// Enrol is the node's side: it sends a request with a counter that the gateway accepts.
func Enrol(ctx context.Context, client Client, ticket wgconf.Ticket, request Request) (*Grant, error) {
	const tries = 3
	request.Counter = Counter(time.Now().UnixNano())
	for range tries {
		grant, err := client.Send(ctx, ticket, request)
		outdated, isOutdated := errors.AsType[OutdatedError](err)
		if !isOutdated {
			return grant, err
		}
		request.Counter = outdated.Next
	}
	return nil, fault.New(fault.TryAgain,
		"the gateway %s keeps getting later enrolments for this lease: check that no other node has a copy of this state folder",
		ticket.Endpoint)
}
