package agent

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file looks for a server that lends a port. Only a tunnel to that server can ask, so each try is a failover.

const (
	// After so many servers have refused, the account is the likely cause. The tunnel then returns to the first, and stays for portRest.
	mostPortless, portRest = 8, time.Hour
	// A server that has lent a port may be restarting. It is left only after so many failed requests, which take half a minute.
	failuresAfterPort = 6
)

// A portSearch outlasts the paths that it tries.
type portSearch struct {
	// portless names the servers that have lent no port, the earliest first.
	portless []string
	// restsUntil is zero unless a search has found none.
	restsUntil time.Time
}

// isHopeless reports whether the gateway is not going to lend a port. Its silence counts only while the tunnel answers.
func (l *lease) isHopeless(tunnelAnswers bool) bool {
	if l.held.Public != 0 && l.failures < failuresAfterPort {
		return false
	}
	return errors.Is(l.why, probe.ErrRefused) || l.why != nil && tunnelAnswers
}

// searchPort returns nil unless the tunnel is to leave its server for want of a port.
func (c *controller) searchPort() work {
	t, p := c.tunnel, c.tunnel.path
	if p.lease.port().Public != 0 {
		t.portSearch = portSearch{}
		return nil
	}
	mayLeave := t.health.Servers > 1 && t.record.Tunnel().Spec.Failover != spec.FailoverOff && time.Now().After(t.portSearch.restsUntil)
	if !mayLeave || !p.lease.isHopeless(t.health.Verdict() == 0) {
		return nil
	}
	present := t.record.Tunnel().Choices.Server
	if !slices.Contains(t.portSearch.portless, present) {
		t.portSearch.portless = append(t.portSearch.portless, present)
	}
	a, on, portless := c.agent, p.pathID, slices.Clone(t.portSearch.portless)
	isUntried := func(server string) bool { return len(portless) < mostPortless && !slices.Contains(portless, server) }
	isFirst := func(server string) bool { return server == portless[0] && server != present }
	return func(ctx context.Context) step {
		err := a.failOverAmong(ctx, on, isUntried, "it lends no forwarded port")
		if !errors.Is(err, reconcile.ErrNoOtherServer) {
			return finish(err)
		}
		return func() (work, error) {
			t.portSearch = portSearch{restsUntil: time.Now().Add(portRest)}
			return func(ctx context.Context) step {
				err := a.failOverAmong(ctx, on, isFirst, "no server that was tried lends a forwarded port")
				if errors.Is(err, reconcile.ErrNoOtherServer) {
					err = nil
				}
				return finish(err)
			}, nil
		}
	}
}

// failOverAmong takes a tunnel to the first of some servers that answers.
func (a *Agent) failOverAmong(ctx context.Context, on pathID, accepts func(server string) bool, why string) error {
	r, err := a.load(on)
	if err != nil {
		return err
	}
	offer := a.fetch(ctx, r, hurriedTimeout).offer // Without the store there are still the servers that need no other key.
	return a.change(ctx, on, func(attachment *reconcile.Attachment) error {
		if isOutdated(r, attachment.Record) {
			return errStale
		}
		return attachment.FailOverAmong(ctx, offer, reconcile.Criteria{Accepts: accepts}, why)
	})
}
