package agent

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/settings"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A secret is deleted only if it stays away: editors save by renaming, and some tools delete
// before they create. The pauses between the looks double, and add up to 1.3 s.
const firstPause, lastPause = 20 * time.Millisecond, 640 * time.Millisecond

const moveTimeout = 3 * time.Second

// A source is one store's configuration during a pass.
type source struct {
	resolve.Lookup
	// timeouts counts the latest fetches that got no answer.
	timeouts atomic.Int32
}

// A fetched is the store's word on one attachment.
type fetched struct {
	item     store.Item
	proposal *spec.Proposal
	err      error
	// deleted is set when err says that the secret is gone for good.
	deleted bool
	// timeout is for further look-ups.
	timeout time.Duration
	values  settings.Values
}

func (p *pass) fetch(ctx context.Context, r *state.Record) (f fetched) {
	from, err := p.source(r.Secret.Lookup)
	values, valuesErr := r.Settings.Values()
	if f.err = errors.Join(err, valuesErr); f.err != nil {
		return f
	}
	f.timeout, f.values = from.Timeout, values
	for pause := firstPause; ; pause *= 2 {
		f.item, err = p.fetchOnce(ctx, from, r.Secret.Ref)
		if f.deleted = store.IsDeleted(err, r.Secret.Folder); !f.deleted || r.Cut || pause > lastPause {
			break
		} else if !reconcile.Sleep(ctx, pause) {
			f.deleted = false
			break
		}
	}
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, from.Timeout)
		defer cancel()
		f.proposal, _, err = from.Propose(ctx, r.Tunnel().Spec.Link, f.item.Secret, values)
		// The resolver is asked now for the same reason as the store: it must not hold up a DEL.
		if name := r.Tunnel().Choices.Server; err == nil && f.proposal.Hosts == nil && f.proposal.Spec.Server(name) != nil && !f.proposal.Spec.Server(name).CanEnrol() {
			f.proposal.Server = name
			f.proposal.Hosts, err = resolve.LookUpHosts(ctx, f.proposal.Spec.Server(name))
		}
	}
	f.err = resolve.AboutSecret(r.Secret.Name, err)
	return f
}

func (p *pass) fetchOnce(ctx context.Context, from *source, ref store.Ref) (store.Item, error) {
	// Otherwise a hung store would hold up the repair of every other attachment's kill switch.
	if int(from.timeouts.Load()) > p.Concurrency {
		return store.Item{}, fault.New(fault.TryAgain, "not fetched, since the %s store has stopped answering", from.StoreType)
	}
	ctx, cancel := context.WithTimeout(ctx, from.Timeout)
	defer cancel()
	start := time.Now()
	item, err := from.Store.Fetch(ctx, ref)
	if from.timeouts.Add(1); fault.CodeOf(err) != fault.TryAgain {
		from.timeouts.Store(0)
	}
	if p.Fetched != nil {
		p.Fetched(from.StoreType, time.Since(start), err)
	}
	return item, err
}

func (p *pass) source(raw []byte) (*source, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if known, ok := p.sources[string(raw)]; ok {
		return known, nil
	}
	lookup, err := resolve.ParseLookup(raw)
	if err != nil {
		return nil, err
	}
	// A tunnel that is down does not wait long for a store: it may have servers that need none.
	if p.Moves == MoveSilent {
		lookup.Timeout = min(lookup.Timeout, moveTimeout)
	}
	p.sources[string(raw)] = &source{Lookup: lookup}
	return p.sources[string(raw)], nil
}

// close gives up the pass's logins.
func (p *pass) close(ctx context.Context) {
	for _, from := range p.sources {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), from.Timeout)
		from.Store.Close(ctx)
		cancel()
	}
}
