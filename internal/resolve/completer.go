package resolve

import (
	"context"
	"log/slog"
	"time"

	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// EnrolShare is how long a gateway gets while the tunnel has other servers, or is running.
const EnrolShare = 2 * time.Second

// A Completer finds what a secret does not say about a server, under a workload's settings.
type Completer struct {
	Values settings.Values
	// The timeouts are for one look-up and one enrolment.
	LookUpTimeout, EnrolTimeout time.Duration
	// Patient repeats a failed look-up until its timeout.
	Patient bool
	// Client is nil for the real one.
	Client enrol.Client
	// Log gets the warnings that a grant draws.
	Log *slog.Logger
}

// LookUp finds the addresses of a server's endpoints.
func (c Completer) LookUp(ctx context.Context, server *spec.Server) (spec.Hosts, error) {
	ctx, cancel := context.WithTimeout(ctx, c.LookUpTimeout)
	defer cancel()
	if c.Patient {
		return awaitHosts(ctx, server)
	}
	return lookUpHosts(ctx, server)
}
