package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// NoteLease opens the forwarded port, and closes the one before it. Without a port, why is the reason.
func (a *Attachment) NoteLease(ctx context.Context, port spec.Mapping, ends time.Time, why error) error {
	r := a.Record
	reason := fault.Message(why)
	if reason != "" && reason != r.Findings.NoPort {
		a.Log.Warn("there is no forwarded port: " + reason)
	}
	if r.Findings.NoPort, r.Findings.LeaseEnds = reason, max(ends.Unix(), 0); r.Applied.Choices.Forwarded == port {
		return a.Entry.Save(r)
	}
	a.Changed = append(a.Changed, fmt.Sprint("forwarded port ", port.Public))
	return a.Adjust(ctx, func(t *spec.Tunnel) { t.Choices.Forwarded = port })
}

// ForwardedPort returns a record's public port while its lease lasts, and otherwise why there is none.
func ForwardedPort(r *state.Record) (port uint16, why string) {
	switch port = r.Tunnel().Choices.Forwarded.Public; {
	case port == 0:
		return 0, cmp.Or(r.Findings.NoPort, "the gateway has not been asked yet")
	case time.Now().Unix() > r.Findings.LeaseEnds:
		return 0, "its lease has ended"
	}
	return port, ""
}
