package agent

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// This file is the watcher of a gateway. It finds out for all of the node's tunnels whether the gateway answers, and
// whether another replica has taken over, or has applied another configuration. It changes no lease.

const (
	// epochInterval is the mean time between questions while no tunnel has a suspicion. shortestEpochPause is the least.
	epochInterval, shortestEpochPause = 30 * time.Second, 500 * time.Millisecond
	// While the gateway is silent, the pause between questions is a tenth of that silence, within these bounds.
	shortestSilentPause, longestSilentPause = 250 * time.Millisecond, 5 * time.Second
	// Two replicas that answer by turns must not have all tunnels enrol all the time. So after takeoverBurst
	// takeovers, the next counts only after takeoverPause.
	takeoverBurst, takeoverPause = 3, 5 * time.Second
)

type gatewayWatcher struct {
	// ask has the watcher ask the gateway soon.
	ask signal
	// takenOver ends the request that waits for a change, since that may be at a dead replica.
	takenOver signal

	mu sync.Mutex
	// answered is when the gateway has last answered. nextAnswer is closed when it does so again.
	answered   time.Time
	nextAnswer chan struct{}
	// followed is when a tunnel has last enrolled because of a takeover.
	followed time.Time
}

func (a *Agent) watchGateway(ctx context.Context, at wgconf.Endpoint) (w *gatewayWatcher, release func()) {
	return a.gatewayWatchers.acquire(ctx, at, func(ctx context.Context) *gatewayWatcher {
		w := &gatewayWatcher{ask: newSignal(), takenOver: newSignal(), nextAnswer: make(chan struct{})}
		go a.followEpoch(ctx, at, w)
		go a.followRevision(ctx, at, w)
		return w
	})
}

// awaitAnswer returns once the gateway is known to answer. A tunnel that waits here holds no lock.
func (w *gatewayWatcher) awaitAnswer(ctx context.Context) error {
	w.mu.Lock()
	answered, nextAnswer := w.answered, w.nextAnswer
	w.mu.Unlock()
	if time.Since(answered) < shortestEpochPause {
		return nil
	}
	w.ask.raise()
	select {
	case <-nextAnswer:
		return nil
	case <-ctx.Done():
		return errStale // If the tunnel is still unanswered, its next round asks again.
	}
}

func (w *gatewayWatcher) publishAnswer() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.answered = time.Now()
	close(w.nextAnswer)
	w.nextAnswer = make(chan struct{})
}

func (w *gatewayWatcher) markFollowed() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.followed = time.Now()
}

func (w *gatewayWatcher) sinceFollowed() time.Duration {
	w.mu.Lock()
	defer w.mu.Unlock()
	return time.Since(w.followed)
}

func (a *Agent) followEpoch(ctx context.Context, at wgconf.Endpoint, w *gatewayWatcher) {
	began := time.Now()
	takeovers := rate.NewLimiter(rate.Every(takeoverPause), takeoverBurst)
	known := ""
	for {
		epoch, isAnswered := a.awaitEpoch(ctx, at)
		if !isAnswered {
			return
		}
		a.outages.End(at.String())
		w.publishAnswer()
		// A prompt first answer is taken to come from the replica at which the tunnels have enrolled.
		if known == "" && time.Since(began) < resolve.EnrolShare {
			known = epoch
		}
		if epoch != known && takeovers.Allow() {
			known = epoch
			a.announceTakeover(at)
			w.takenOver.raise()
		}
		pause := epochInterval/2 + rand.N(epochInterval)
		if epoch != known {
			pause = pollPause
		}
		sleep(ctx, shortestEpochPause)
		w.ask.await(ctx, pause)
	}
}

func (a *Agent) announceTakeover(at wgconf.Endpoint) {
	a.Log.Info("the gateway has restarted, or another replica has taken over, so its tunnels enrol again", "gateway", at.String())
	for _, in := range a.allInboxes() {
		in.post(func(e *events) { e.takeovers = append(e.takeovers, at) })
	}
}

// awaitEpoch asks until the gateway answers or ctx ends. The questions overlap, since one that was sent to a dead
// replica would not reach the next one before TCP repeats it, a second later.
func (a *Agent) awaitEpoch(ctx context.Context, at wgconf.Endpoint) (epoch string, isAnswered bool) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers := make(chan string)
	for began := time.Now(); ctx.Err() == nil; {
		go a.askEpoch(ctx, at, answers)
		pause := min(max(time.Since(began)/10, shortestSilentPause), longestSilentPause)
		select {
		case epoch := <-answers:
			return epoch, true
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
	return "", false
}

func (a *Agent) askEpoch(ctx context.Context, at wgconf.Endpoint, answers chan<- string) {
	ctx, cancel := context.WithTimeout(ctx, resolve.EnrolShare)
	defer cancel()
	version, err := a.gateways().Version(ctx, at, enrol.Version{})
	if err != nil {
		return
	}
	select {
	case answers <- version.Epoch:
	case <-ctx.Done():
	}
}

// followRevision has the tunnels synced when the gateway's configuration changes. One request waits for that.
func (a *Agent) followRevision(ctx context.Context, at wgconf.Endpoint, w *gatewayWatcher) {
	var known enrol.Version
	// A gateway that is too busy to let a request wait is asked once a second.
	questions := rate.NewLimiter(rate.Every(time.Second), 2)
	for questions.Wait(ctx) == nil {
		version, err := a.awaitVersion(ctx, at, w, known)
		switch {
		case err != nil:
			continue
		case known == enrol.Version{} || version == known:
		case version.Epoch != known.Epoch:
			w.ask.raise() // The enrolments that follow a takeover bring the new configuration too.
		default:
			a.announceRevision(at)
		}
		known = version
	}
}

func (a *Agent) awaitVersion(ctx context.Context, at wgconf.Endpoint, w *gatewayWatcher, known enrol.Version) (enrol.Version, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		w.takenOver.await(ctx, enrol.LongestWait+resolve.EnrolShare)
		cancel()
	}()
	return a.gateways().Version(ctx, at, known)
}

func (a *Agent) announceRevision(at wgconf.Endpoint) {
	a.Log.Info("the gateway has another configuration, so its tunnels enrol again", "gateway", at.String())
	for _, in := range a.allInboxes() {
		in.post(func(e *events) { e.revisions = append(e.revisions, at) })
	}
}
