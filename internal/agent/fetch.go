package agent

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/hub"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	// hurriedTimeout is for a tunnel that is down. It may have servers that need no store or resolver.
	hurriedTimeout = 3 * time.Second
	// refetchAfter spaces out the fetches of one outage while they fail.
	refetchAfter = 30 * time.Second
)

// A fetched is what the store has said about one attachment's secret.
type fetched struct {
	// offer has no proposal if the secret cannot be had or used. err then says why.
	offer reconcile.Offer
	err   error
	// deleted is set when err says that the secret is gone for good, or that a member has lost the right to it.
	deleted bool
}

// fetchWhole also looks up the server that is in use. It runs without the lock, so that a slow store never holds up a DEL.
func (s *Syncer) fetchWhole(ctx context.Context, r *state.Record, earlier *pendingFetch) fetched {
	hasEarlier := earlier != nil && earlier.await(ctx, workTimeout)
	if hasEarlier && earlier.err == nil && !isOutdated(earlier.record, r) {
		return earlier.fetched
	}
	f := s.fetch(ctx, r, workTimeout)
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

func (s *Syncer) hurriedCompleter() *resolve.Completer {
	return &resolve.Completer{
		LookUpTimeout: hurriedTimeout, EnrolTimeout: resolve.EnrolShare, Client: s.gateways(), Log: slog.New(slog.DiscardHandler),
	}
}

// fetch makes an offer of the applied revision's secret and settings. A hub's settings are those that its members have now.
func (s *Syncer) fetch(ctx context.Context, r *state.Record, longestLookUp time.Duration) (f fetched) {
	applied := r.Applied
	completer := s.hurriedCompleter()
	f.offer.Completer = completer
	merged := applied.Settings
	var members state.Members
	if r.IsHub() {
		members, f.err = s.Dir.Members(r.Key)
		merged = members.Settings()
	}
	c, clientErr := s.client(applied.Secret)
	values, valuesErr := merged.Values()
	f.err = errors.Join(f.err, clientErr, valuesErr)
	if f.err != nil {
		return f
	}
	completer.Values = values
	completer.LookUpTimeout = min(c.Timeout, longestLookUp)
	completer.EnrolTimeout = min(c.Timeout, resolve.EnrolShare)

	read, err := s.read(ctx, c, r, members)
	var proposal *spec.Proposal
	if err == nil {
		proposal, err = s.propose(c, r, read.item, values, members)
	}
	if err != nil {
		f.err = resolve.AboutSecret(applied.Secret.Name, err)
		f.deleted = read.isLost || errors.Is(err, errOtherKey)
		return f
	}
	proposal.Spec.AllowsSharedKey = applied.Tunnel.Spec.AllowsSharedKey
	f.offer.Wanted = reconcile.Wanted{
		Inputs: state.Inputs{Settings: merged, Secret: read.secret}, Proposal: proposal, AcceptsCutOff: s.Force,
		// Each member lets go for itself. If the hub did, they all would.
		AllowsNarrower: s.AllowNarrower && !r.IsHub(),
	}
	return f
}

func (s *Syncer) read(ctx context.Context, c *client, r *state.Record, members state.Members) (read reading, err error) {
	switch {
	case r.IsHub():
		read, err = s.fetchForHub(ctx, c, r, members)
	case r.Tunnel().Spec.IsMember():
		read, err = c.fetchForMember(ctx, r)
	default:
		read, err = c.fetch(ctx, r.Applied.Secret, r.Status.Revoked)
	}
	if file := read.item.Unfinished; file != "" && !s.Force {
		err = fault.New(fault.TryAgain, "%q is still being written: close it, or run keybridgectl sync --force", file)
	}
	return read, err
}

func (s *Syncer) propose(
	c *client, r *state.Record, item store.Item, values settings.Values, members state.Members,
) (*spec.Proposal, error) {
	applied := r.Tunnel().Spec
	switch {
	case r.IsHub():
		return hub.Propose(&c.Lookup, item, members)
	case applied.IsMember():
		return s.proposeMember(c, r, item, values)
	}
	p, _, err := c.Propose(applied.Link, item, values)
	if err == nil && applied.ShutsDockerResolver {
		p.ShutDockerResolver()
	}
	return p, err
}

// A pendingFetch runs beside the jobs of an outage, which share it. Its result may be read once done is closed.
type pendingFetch struct {
	record *state.Record
	began  time.Time
	done   chan struct{}
	fetched
}

// startFetch asks for a sync if it finds that the secret has changed.
func (a *Agent) startFetch(ctx context.Context, r *state.Record, in *inbox) *pendingFetch {
	f := &pendingFetch{record: r, began: time.Now(), done: make(chan struct{})}
	go func() {
		defer close(f.done)
		f.fetched = a.fetch(ctx, r, hurriedTimeout)
		if f.deleted || f.err == nil && f.offer.Secret.Version != r.Applied.Secret.Version {
			in.post(func(e *events) { e.needsSync = true })
		}
	}()
	return f
}

// await reports whether the fetch has ended within a time after its start.
func (f *pendingFetch) await(ctx context.Context, within time.Duration) bool {
	signal(f.done).await(ctx, time.Until(f.began.Add(within)))
	return f.isDone()
}

func (f *pendingFetch) isDone() bool {
	select {
	case <-f.done:
		return true
	default:
		return false
	}
}

// isStale reports whether a record needs another fetch than f, which may be nil.
func (f *pendingFetch) isStale(r *state.Record, interval time.Duration) bool {
	if f == nil || isOutdated(f.record, r) {
		return true
	}
	age := time.Since(f.began)
	return f.isDone() && (age > interval || f.err != nil && age > refetchAfter)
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
