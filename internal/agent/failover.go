package agent

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file does what a health machine asks for while its tunnel is unanswered.

const (
	// fetchPatience is how long a search waits for the store. It then goes by the record, whose servers may need no other key.
	fetchPatience = 500 * time.Millisecond
	// refetchAfter spaces out the fetches of one outage while they fail.
	refetchAfter = 30 * time.Second
)

// An outage is what a monitor keeps from a failed challenge until its tunnel answers or moves. Only then does it hold keys.
type outage struct {
	// rounds counts the searches and renewals so far.
	rounds int
	// handshakes counts those that the machine has asked for.
	handshakes int
	fetch      *outageFetch
	// find is what the last search has found, from the record searched.
	find     *reconcile.Candidate
	searched *state.Record
}

// An outageFetch serves all rounds of an outage, so that silent servers cost the store no more than a pass.
type outageFetch struct {
	record *state.Record
	began  time.Time
	done   chan struct{}
	fetched
}

func (o *outage) dropFind() {
	if o.find != nil {
		o.find.Release()
	}
	o.find = nil
}

func (o *outage) end() {
	o.dropFind()
	*o = outage{}
}

// isStale reports whether another fetch is due for a record.
func (f *outageFetch) isStale(r *state.Record, interval time.Duration) bool {
	select {
	case <-f.done:
	default:
		return false
	}
	age := time.Since(f.began)
	return isOutdated(f.record, r) || age > interval || f.err != nil && age > refetchAfter
}

// startFetch leaves a secret that has changed to a sync.
func (a *Agent) startFetch(ctx context.Context, r *state.Record) *outageFetch {
	f := &outageFetch{record: r, began: time.Now(), done: make(chan struct{})}
	go func() {
		defer close(f.done)
		f.fetched = a.fetchHurried(ctx, r)
		if f.deleted || f.err == nil && f.offer.Secret.Version != r.Applied.Secret.Version {
			a.queue.Add(item{r.Key, taskSync})
		}
	}()
	return f
}

// fetchFor returns the outage's, which may be under way.
func (m *monitor) fetchFor(ctx context.Context, r *state.Record) *outageFetch {
	if f := m.outage.fetch; f == nil || f.isStale(r, m.Interval) {
		m.outage.fetch = m.startFetch(ctx, r)
	}
	return m.outage.fetch
}

// offerFor returns what the store has for a record.
func (m *monitor) offerFor(ctx context.Context, r *state.Record) reconcile.Offer {
	f := m.fetchFor(ctx, r)
	select {
	case <-f.done:
	case <-time.After(time.Until(f.began.Add(fetchPatience))):
	}
	select {
	case <-f.done:
		return f.offer
	default:
		return reconcile.Offer{Completer: hurriedCompleter()}
	}
}

// renew cures what may be wrong on this side: the namespace, the node's masquerade, a NAT's flow, a ticket's lease.
// With search it then tries the other servers.
func (m *monitor) renew(ctx context.Context, search bool, cause health.Cause) (health.Event, error) {
	m.outage.dropFind()
	round := m.outage.rounds
	m.outage.rounds++
	r, err := m.refresh(ctx)
	if r == nil {
		return nil, err
	}
	if round == 0 && m.health.Failover == 0 {
		m.queue.Add(item{m.key, taskSync}) // No search will look its name up again.
	}
	m.askToEnrol(m.trip.Load(), m.fetchFor(ctx, r))
	offer := m.offerFor(ctx, r)
	onTrip, cancel := m.trip.Load().bound(ctx)
	defer cancel()
	if !search {
		return health.Searched(0), nil
	}
	err = m.beside(r, func(a *reconcile.Attachment) { m.outage.find = a.Search(onTrip, offer, &m.reserved, round) })
	m.outage.searched = r
	// A trial at the present server has drawn its traffic away, and no handshake follows a probe's search.
	if err == nil && cause == health.ProbeFails {
		_, err = m.shakeHands(ctx, (*reconcile.Attachment).TriggerHandshake)
	}
	if m.outage.find == nil {
		return health.Searched(0), err
	}
	return health.Searched(max(m.outage.find.RoundTrip, time.Microsecond)), err
}

// refresh restores the attachment and gives its tunnel a new source port. It returns the whole record, or nil.
func (m *monitor) refresh(ctx context.Context) (r *state.Record, err error) {
	var outcome Outcome
	err = m.change(ctx, m.key, m.trip.Load(), func(a *reconcile.Attachment) error {
		r = a.Record
		// The flow of a new port is translated afresh. A fixed one has to be found among all of the node's.
		if r.Tunnel().Server().ListenPort != 0 {
			outcome = Outcome{Key: m.key, masquerade: r.Masquerade, addresses: a.UnderlayAddresses()}
		}
		return errors.Join(a.Restore(context.WithoutCancel(ctx)), a.ChangePort())
	})
	m.reviveFlows(outcome)
	if r != nil && err != nil {
		m.queue.Add(item{m.key, taskRepair}) // It says what is wrong.
	}
	return r, err
}

// beside runs f on an attachment without its lock.
func (a *Agent) beside(r *state.Record, f func(*reconcile.Attachment)) error {
	attachment := a.attachment(r.Key)
	defer attachment.Close()
	own := *r
	attachment.Record = &own
	if err := attachment.Enter(r.NetNS.Open()); err != nil {
		return err
	}
	f(attachment)
	return nil
}

// move takes the tunnel to what the last search has found, unless its secret has changed since.
func (m *monitor) move(ctx context.Context, verdict health.Action) error {
	defer m.outage.dropFind()
	err := m.change(ctx, m.key, m.trip.Load(), func(a *reconcile.Attachment) error {
		if m.outage.find == nil || isOutdated(m.outage.searched, a.Record) {
			return errNoEvent
		}
		if err := a.FailOverTo(context.WithoutCancel(ctx), m.outage.find, verdict.Cause, verdict.Silence); err != nil {
			return err
		}
		a.Log.Warn("the tunnel has moved: " + a.Record.Status.LastFailover.Why)
		m.health.Moved()
		return nil
	})
	if errors.Is(err, reconcile.ErrNoOtherServer) {
		return nil // An ADD has taken the key. The next round looks further.
	}
	return err
}

// shakeHands takes the lock, since the device is given its own key again.
func (m *monitor) shakeHands(ctx context.Context, how func(*reconcile.Attachment) error) (health.Event, error) {
	err := m.change(ctx, m.key, m.trip.Load(), how)
	if errors.Is(err, wireguard.ErrOtherKeys) {
		return nil, m.foundDead()
	}
	return health.Initiated{}, err
}

// answered ends an outage, and what a keybridgectl sync has noted of it.
func (m *monitor) answered(ctx context.Context) error {
	m.outage.end()
	m.trip.Load().isAnswered.Store(true)
	if m.wasUnanswered {
		m.Log.Info("the tunnel answers again", "attachment", m.key.String(), "server", m.record.Tunnel().Choices.Server)
	}
	m.wasUnanswered = false
	if m.record.Status.Silent.IsZero() {
		return nil
	}
	return m.change(ctx, m.key, m.trip.Load(), func(a *reconcile.Attachment) error { return a.UpdateStatus(forgetSilence) })
}
