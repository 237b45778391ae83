package attach

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/plan"
	"github.com/keybridge-cni/keybridge/internal/sandbox"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Syncer brings live attachments in line with their secrets.
type Syncer struct {
	Dir state.Dir
	Log *slog.Logger
	// Concurrency bounds the attachments that are worked on at once.
	Concurrency int
	// NoRevive is for a process whose children end with it, as in a pod.
	NoRevive bool
	// Fetched, if set, hears of every request to a store.
	Fetched func(storeType string, took time.Duration, err error)
}

// Outcome is what a sync did to one attachment.
type Outcome struct {
	state.Key
	// Changed is empty when nothing was touched.
	Changed []string `json:"changed"`
	// Skipped says why the attachment was left alone.
	Skipped string `json:"skipped,omitempty"`
	// Problem says what is still wrong.
	Problem string `json:"problem,omitempty"`
}

// Sync makes one pass over these attachments, with one login for each store.
func (s Syncer) Sync(ctx context.Context, keys []state.Key) []Outcome {
	p := &pass{Syncer: s, lookups: map[string]*source{}}
	outcomes := make([]Outcome, len(keys))
	var group errgroup.Group
	group.SetLimit(s.Concurrency)
	for i, key := range keys {
		group.Go(func() error { outcomes[i] = p.sync(ctx, key); return nil })
	}
	_ = group.Wait()
	for _, lookup := range p.lookups {
		closeCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookup.Timeout)
		lookup.Store.Close(closeCtx)
		cancel()
	}
	return outcomes
}

type pass struct {
	Syncer
	mu      sync.Mutex
	lookups map[string]*source
}

// A source is one store's configuration during a pass.
type source struct {
	config.Lookup
	// timeouts counts the latest fetches that got no answer.
	timeouts atomic.Int32
}

// A fetched is the store's word on one attachment.
type fetched struct {
	tunnel  *plan.Tunnel
	version string
	err     error
}

func (p *pass) sync(ctx context.Context, key state.Key) Outcome {
	m := &mender{Outcome: &Outcome{Key: key, Changed: []string{}}, noRevive: p.NoRevive}
	m.node = node{dir: p.Dir, patience: 2 * minPatience, log: p.Log.With("attachment", key.String())}
	defer m.close()
	if err := p.run(ctx, m); err != nil {
		m.Problem = fault.Message(err)
	}
	return *m.Outcome
}

func (p *pass) run(ctx context.Context, m *mender) (err error) {
	if m.record, err = m.dir.Load(m.Key); err != nil {
		return err
	}
	if m.record == nil || m.record.Phase == state.Adding || ctx.Err() != nil {
		m.Skipped = "its ADD has not finished, or this sync was stopped"
		return nil
	}
	if err := m.reenter(); err != nil && !errors.Is(err, sandbox.ErrGone) {
		return err
	}
	// The store is asked without the lock, so that a slow one never holds up a DEL.
	var f fetched
	before := m.record
	if before.Phase == state.Ready && before.Tunnel != nil && m.ns != nil {
		f = p.fetch(ctx, before)
	}
	if err := m.lock(ctx, m.Key); err != nil {
		return err
	}
	if m.record, err = m.dir.Load(m.Key); err != nil {
		return err
	}
	// Once begun, a change is finished.
	ctx = context.WithoutCancel(ctx)
	switch {
	case m.entry == nil || m.record == nil || overtaken(before, m.record):
		m.Skipped = "another call has changed it meanwhile"
	case m.record.Phase == state.Releasing:
		return m.finishDel(ctx)
	case m.ns == nil:
		m.Skipped = "its namespace is gone, and DEL or GC will remove it"
	default:
		return m.mend(ctx, f)
	}
	return nil
}

// overtaken reports whether what was fetched for one record may be out of date for the other.
func overtaken(before, now *state.Record) bool {
	return now.Phase != before.Phase || !now.Added.Equal(before.Added) || now.Cut != before.Cut || now.NetNSID != before.NetNSID ||
		(now.Tunnel == nil) != (before.Tunnel == nil) || now.Tunnel != nil && (now.Secret.Version != before.Secret.Version || now.Secret.Ref != before.Secret.Ref)
}

func (p *pass) fetch(ctx context.Context, r *state.Record) (f fetched) {
	lookup, err := p.lookup(r.Secret.Lookup)
	values, valuesErr := r.Settings.Values()
	if f.err = errors.Join(err, valuesErr); f.err != nil {
		return f
	}
	// Otherwise a hung store would hold up the repair of every other attachment's kill switch.
	if int(lookup.timeouts.Load()) > p.Concurrency {
		f.err = plan.AboutSecret(r.Secret.Name, fault.New(fault.TryAgain, "not fetched, since the %s store has stopped answering", lookup.StoreType))
		return f
	}
	ctx, cancel := context.WithTimeout(ctx, lookup.Timeout)
	defer cancel()
	start := time.Now()
	item, err := lookup.Store.Fetch(ctx, r.Secret.Ref)
	if lookup.timeouts.Add(1); fault.CodeOf(err) != fault.TryAgain {
		lookup.timeouts.Store(0)
	}
	if p.Fetched != nil {
		p.Fetched(lookup.StoreType, time.Since(start), err)
	}
	if err == nil {
		f.tunnel, err = plan.NewTunnel(ctx, r.Tunnel.Name, item.Secret, lookup.Field, values)
	}
	f.version, f.err = item.Version, plan.AboutSecret(r.Secret.Name, err)
	return f
}

func (p *pass) lookup(raw []byte) (*source, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if lookup, ok := p.lookups[string(raw)]; ok {
		return lookup, nil
	}
	lookup, err := config.ParseLookup(raw)
	if err != nil {
		return nil, err
	}
	p.lookups[string(raw)] = &source{Lookup: lookup}
	return p.lookups[string(raw)], nil
}
