package agent

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file brings a ticket's tunnel back to a gateway that has lost its lease or its session, as when another replica has taken over.

const (
	// parallelEnrolments is for each gateway, and well within what that takes from one address.
	parallelEnrolments = 16
	// The pause after a silence grows with the outage, to a tenth of its length.
	shortestEnrolPause, longestEnrolPause = 100 * time.Millisecond, 5 * time.Second
	// termPatience is how long into an outage a tunnel that answers again still tries to enrol. A replica that has
	// returned may know its key, and only a grant tells of the new term, for which the idle tunnels wait.
	termPatience = 30 * time.Second
	// rallyPause keeps two replicas that answer by turns from having all tunnels enrol all the time.
	rallyPause = 5 * time.Second
	// scoutPause is how often one of a gateway's tunnels may enrol on a mere suspicion.
	scoutPause = time.Second
	// longestHold is how long a rallied tunnel may wait for its turn before it is challenged all the same.
	longestHold, holdPoll = 3 * time.Second, 200 * time.Millisecond
)

// A gateway is what the node's tunnels to one endpoint share.
type gateway struct {
	enrolments *semaphore.Weighted
	scouts     *rate.Limiter

	mu sync.Mutex
	// term is that of the last grant.
	term    string
	rallied time.Time
	// isRallyDue is set from the beginning of a term until its rally.
	isRallyDue bool
}

func (a *Agent) gatewayAt(endpoint netip.AddrPort) *gateway {
	fresh := &gateway{enrolments: semaphore.NewWeighted(parallelEnrolments), scouts: rate.NewLimiter(rate.Every(scoutPause), 1)}
	g, _ := a.gateways.LoadOrStore(endpoint, fresh)
	return g.(*gateway)
}

// noteTerm calls rally after the first grant of a term: at once, or when the pause since the last rally is over.
// One rally serves all the terms that begin before it. A gateway of an earlier release has no terms.
func (g *gateway) noteTerm(term string, rally func(isLate bool)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	isNew := term != g.term
	g.term = term
	if !isNew || g.isRallyDue {
		return
	}
	g.isRallyDue = true
	wait := time.Until(g.rallied.Add(rallyPause))
	time.AfterFunc(wait, func() {
		g.beginRally()
		rally(wait > 0)
	})
}

func (g *gateway) beginRally() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.isRallyDue = false
	g.rallied = time.Now()
}

// needsEnrolment is true while a tunnel is to enrol, and has not been answered without that.
func (t *trip) needsEnrolment() bool { return t.enrolWith.Load() != nil && !t.isAnswered.Load() }

// awaitsItsTurn is true for a tunnel that has been rallied, and is yet to enrol. No handshake of its can succeed
// before that, and those of a full node would take the processors from the enrolments.
func (m *monitor) awaitsItsTurn() bool {
	on := m.trip.Load()
	if !on.needsEnrolment() {
		return false
	}
	g := m.gatewayAt(on.gateway)
	g.mu.Lock()
	defer g.mu.Unlock()
	return time.Since(g.rallied) < longestHold
}

// countHandshake has a ticket's tunnel enrol once its first handshake has failed. The first to miss an answer
// does not wait for that, since it finds out for all whether another replica has taken over.
func (m *monitor) countHandshake(ctx context.Context) {
	m.outage.handshakes++
	on := m.trip.Load()
	if !on.gateway.IsValid() {
		return
	}
	isScout := m.outage.handshakes == 1 && m.health.MissesData() && m.gatewayAt(on.gateway).scouts.Allow()
	if m.outage.handshakes != 2 && !isScout {
		return
	}
	r, _ := m.Dir.Load(m.key) // The watch reports it.
	if on.isOn(r) {
		m.askToEnrol(on, m.fetchFor(ctx, r))
	}
}

func (m *monitor) askToEnrol(on *trip, with *outageFetch) {
	if !on.gateway.IsValid() {
		return
	}
	wasAnswered := on.isAnswered.Swap(false)
	former := on.enrolWith.Swap(with)
	if former == nil || wasAnswered {
		m.queue.Add(item{m.key, taskEnrol})
	}
}

// enrol makes one try. It comes again until the gateway answers, or until the tunnel does and termPatience is over.
func (a *Agent) enrol(ctx context.Context, key state.Key) (again time.Duration, err error) {
	on := a.trip(key)
	if on == nil {
		return 0, nil
	}
	f := on.enrolWith.Load()
	if f == nil {
		return 0, nil
	}
	<-f.done
	reply := a.enrolOnce(ctx, key, on, f.offer)
	lasted := time.Since(f.began)
	isWanted := on.needsEnrolment() || lasted < termPatience
	if reply.IsSilent && isWanted {
		return min(max(lasted/10, shortestEnrolPause), longestEnrolPause), nil
	}
	defer on.enrolWith.Store(nil)
	sync := item{key, taskSync}
	if reply.NeedsSync && (reply.IsGranted || !a.queue.isFailing(sync)) {
		a.queue.Add(sync)
	}
	if !reply.IsGranted {
		return 0, nil
	}
	a.gatewayAt(on.gateway).noteTerm(reply.Epoch, func(isLate bool) { a.rally(ctx, on, isLate) })
	err = a.change(ctx, key, on, (*reconcile.Attachment).ForceHandshake)
	if errors.Is(err, errNoEvent) {
		return 0, nil
	}
	return 0, err
}

func (a *Agent) enrolOnce(ctx context.Context, key state.Key, on *trip, offer reconcile.Offer) (reply reconcile.Reply) {
	ctx, cancel := on.bound(ctx)
	defer cancel()
	turns := a.gatewayAt(on.gateway).enrolments
	if err := turns.Acquire(ctx, 1); err != nil {
		return reply
	}
	defer turns.Release(1)
	r, _ := a.Dir.Load(key) // The watch reports it, and a namespace that cannot be entered.
	if on.isOn(r) {
		_ = a.beside(r, func(attachment *reconcile.Attachment) { reply = attachment.EnrolAgain(ctx, offer) })
	}
	return reply
}

// rally has the other tunnels to a gateway enrol too. An idle one would not notice that it has to, and the far side could not reach it.
// A late rally takes the first along, since the addresses may have moved again.
func (a *Agent) rally(ctx context.Context, first *trip, isLate bool) {
	for _, m := range a.monitors.all() {
		on := m.trip.Load()
		if on == nil || (on == first && !isLate) || on.gateway != first.gateway || on.needsEnrolment() {
			continue
		}
		r, _ := a.Dir.Load(m.key) // Its watch reports it.
		if on.isOn(r) {
			m.askToEnrol(on, a.startFetch(ctx, r))
		}
	}
}
