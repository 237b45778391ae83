package agent

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/test/sim"
)

func inWorld(t *testing.T, concurrency int, test func(*testing.T, *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 1, concurrency)
		defer w.end()
		test(t, w)
	})
}

func (w *world) addIdle(count int, secret string) (idle []*workload) {
	for i := range count {
		idle = append(idle, w.add(fmt.Sprint("idle-", i), secret, false))
	}
	return idle
}

func TestIdleTunnelsFollowATakeover(t *testing.T) {
	for name, tt := range map[string]struct {
		hasCanary          bool
		storeDelay, within time.Duration
	}{
		"beside a busy one":  {true, 0, 1500 * time.Millisecond},
		"with a slow store":  {true, 2 * time.Second, 7 * time.Second},
		"where all are idle": {false, 0, 46 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, 8, func(t *testing.T, w *world) {
				idle := w.addIdle(12, "ticket")
				w.add("canary", "ticket", tt.hasCanary)
				time.Sleep(20 * time.Second)
				w.storeDelay.Store(int64(tt.storeDelay))
				w.takeOver(mainAt)
				require.False(t, w.isReachable(idle[0]))
				time.Sleep(tt.within)
				for _, load := range idle {
					assert.True(t, w.isReachable(load), load.key)
				}
			})
		})
	}
}

func TestIdleTunnelThatCannotEnrolIsNotCalledWell(t *testing.T) {
	inWorld(t, 8, func(t *testing.T, w *world) {
		idle := w.add("idle", "ticket", false)
		w.add("canary", "ticket", true)
		time.Sleep(20 * time.Second)
		w.storeDelay.Store(int64(never))
		w.takeOver(mainAt)
		time.Sleep(10 * time.Second)
		assert.Equal(t, health.Silence, health.Cause(w.dir.Verdict(idle.key)))

		w.storeDelay.Store(0)
		time.Sleep(longestRetry + 10*time.Second)
		assert.True(t, w.isReachable(idle))
		assert.Zero(t, w.dir.Verdict(idle.key))
	})
}

func TestTunnelsAreNotCheckedWhileTheyQueueForTheirEnrolment(t *testing.T) {
	inWorld(t, 4, func(t *testing.T, w *world) {
		idle := w.addIdle(60, "ticket")
		w.add("canary", "ticket", true)
		time.Sleep(20 * time.Second)
		w.storeDelay.Store(int64(time.Second))
		w.takeOver(mainAt)
		time.Sleep(30 * time.Second)
		for _, load := range idle {
			assert.True(t, w.isReachable(load))
		}
		w.locked(func() { assert.NotContains(t, w.log.String(), "the tunnel is unanswered") })
	})
}

func TestSlowStoreHoldsUpNoFailover(t *testing.T) {
	const concurrency = 2
	inWorld(t, concurrency, func(t *testing.T, w *world) {
		idle := w.addIdle(40, "ticket")
		busy := w.add("busy", "files", true)
		time.Sleep(time.Second)
		w.storeDelay.Store(int64(time.Second))
		for _, load := range idle {
			w.agent.post(w.ctx, load.key, func(e *events) { e.needsSync = true })
		}
		time.Sleep(time.Second)
		require.Equal(t, firstAt, w.send(busy))
		w.setDown(firstAt, true)
		time.Sleep(5 * time.Second)
		assert.Equal(t, secondAt, w.send(busy))
		assert.EqualValues(t, concurrency, w.mostStoreRequests.Load())
	})
}

func TestLateEnrolmentDoesNotBringAnOldKeyBack(t *testing.T) {
	inWorld(t, 8, func(t *testing.T, w *world) {
		w.keyLifetime = 100
		load := w.add("idle", "ticket", false)
		oldKey := load.ns.State().Device.PublicKey
		// The renewal begins with an enrolment of the old key, which is given up. Its retry succeeds.
		w.locked(func() { w.servers[mainAt].lateRequests = 1 })
		time.Sleep(3 * time.Minute)
		require.NotEqual(t, oldKey, load.ns.State().Device.PublicKey)
		assert.True(t, w.isReachable(load))
	})
}

func TestReplicasThatAnswerByTurnsCauseFewEnrolments(t *testing.T) {
	inWorld(t, 8, func(t *testing.T, w *world) {
		w.add("canary", "ticket", true)
		for range 300 {
			time.Sleep(200 * time.Millisecond)
			w.takeOver(mainAt)
			w.locked(func() { clear(w.servers[mainAt].replicas[0].leases) })
		}
		w.locked(func() {
			takeovers := strings.Count(w.log.String(), "another replica has taken over")
			assert.Greater(t, takeovers, takeoverBurst)
			assert.LessOrEqual(t, takeovers, takeoverBurst+int(time.Minute/takeoverPause))
		})
	})
}

func TestHealthFailsWhileAControllerIsStuck(t *testing.T) {
	inWorld(t, 8, func(t *testing.T, w *world) {
		unstuck := make(chan struct{})
		w.agent.Observe = func(state.Key) { <-unstuck }
		w.add("stuck", "files", false)
		time.Sleep(controllerStuckAfter / 2)
		assert.Empty(t, w.agent.problem())
		time.Sleep(controllerStuckAfter)
		assert.Contains(t, w.agent.problem(), "has stopped taking events")
		close(unstuck)
		synctest.Wait()
		assert.Empty(t, w.agent.problem())
	})
}

func TestDeadTunnelIsRevivedWithoutAResync(t *testing.T) {
	inWorld(t, 8, func(t *testing.T, w *world) {
		load := w.add("busy", "ticket", true)
		time.Sleep(5 * time.Second)
		load.ns.Damage(func(s *sim.State) { *s = sim.State{} })
		require.Empty(t, w.send(load))
		time.Sleep(2 * time.Second)
		assert.Equal(t, mainAt, w.send(load))
	})
}
