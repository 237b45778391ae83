package agent

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// hurriedTimeout is for a tunnel that is down. It may have servers that need no store or resolver.
const hurriedTimeout = 3 * time.Second

// A fetched is the store's word on one attachment.
type fetched struct {
	// offer has no proposal if the secret cannot be had or used. err then says why.
	offer reconcile.Offer
	err   error
	// deleted is set when err says that the secret is gone for good.
	deleted bool
}

// fetchWhole also looks up the server that is in use. It runs without the lock, so that a slow store never holds up a DEL.
func (s *Syncer) fetchWhole(ctx context.Context, r *state.Record) fetched {
	f := s.fetch(ctx, r, 0)
	if f.err != nil {
		return f
	}
	p := f.offer.Proposal
	server := p.Spec.Server(r.Tunnel().Choices.Server)
	if server == nil || server.CanEnrol() {
		return f
	}
	hosts, err := f.offer.LookUp(ctx, server)
	p.Server = server.Name
	p.Hosts = hosts
	f.err = resolve.AboutSecret(f.offer.Secret.Name, err)
	return f
}

// fetchHurried is for a tunnel that is unanswered.
func (s *Syncer) fetchHurried(ctx context.Context, r *state.Record) fetched {
	ctx, cancel := context.WithTimeout(ctx, hurriedTimeout)
	defer cancel()
	return s.fetch(ctx, r, hurriedTimeout)
}

func hurriedCompleter() *resolve.Completer {
	return &resolve.Completer{LookUpTimeout: hurriedTimeout, EnrolTimeout: resolve.EnrolShare, Log: slog.New(slog.DiscardHandler)}
}

// fetch makes an offer of the applied revision's secret and settings. limit, unless it is zero, shortens the network's timeout.
func (s *Syncer) fetch(ctx context.Context, r *state.Record, limit time.Duration) (f fetched) {
	applied := r.Applied
	completer := hurriedCompleter()
	f.offer.Completer = completer
	c, clientErr := s.client(applied.Secret)
	values, valuesErr := applied.Settings.Values()
	f.err = errors.Join(clientErr, valuesErr)
	if f.err != nil {
		return f
	}
	timeout := c.Timeout
	if limit != 0 {
		timeout = min(timeout, limit)
	}
	completer.Values = values
	completer.LookUpTimeout = timeout
	completer.EnrolTimeout = min(timeout, resolve.EnrolShare)

	item, deleted, err := c.fetch(ctx, r, timeout)
	if item.Unfinished != "" && !s.Force {
		err = fault.New(fault.TryAgain, "%q is still being written: close it, or run keybridgectl sync --force", item.Unfinished)
	}
	var proposal *spec.Proposal
	if err == nil {
		proposal, _, err = c.Propose(applied.Tunnel.Spec.Link, item, values)
	}
	if err != nil {
		f.err = resolve.AboutSecret(applied.Secret.Name, err)
		f.deleted = deleted
		return f
	}
	if applied.Tunnel.Spec.ShutsDockerResolver {
		proposal.ShutDockerResolver()
	}
	secret := *applied.Secret
	secret.Version = item.Version
	secret.Folder = item.Folder
	secret.Mark = item.Mark
	f.offer.Wanted = reconcile.Wanted{
		Inputs: state.Inputs{Settings: applied.Settings, Secret: &secret}, Proposal: proposal,
		AllowsNarrower: s.AllowNarrower, AcceptsCutOff: s.Force,
	}
	return f
}

// isOutdated reports whether what was fetched for one record could undo what another call has made of it since.
// The choices and the status say nothing about the secret, so they do not count.
func isOutdated(before, now *state.Record) bool {
	if now.Phase != before.Phase || !now.Added.Equal(before.Added) || now.NetNS.ID != before.NetNS.ID {
		return true
	}
	return now.Status.Revoked != before.Status.Revoked || !state.SameRevision(withoutChoices(before.Applied), withoutChoices(now.Applied))
}

func withoutChoices(r *state.Revision) *state.Revision {
	if r == nil || r.Tunnel == nil {
		return r
	}
	return &state.Revision{Inputs: r.Inputs, Tunnel: &spec.Tunnel{Spec: r.Tunnel.Spec}}
}
