package agent

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/state"
)

// TestModel interleaves all that can happen to a node's tunnels. KEYBRIDGE_AGENT_SEEDS sets the number of runs.
// The seed fixes the faults. The order of goroutines that wake at the same moment is up to Go.
func TestModel(t *testing.T) {
	seeds, err := strconv.Atoi(cmp.Or(os.Getenv("KEYBRIDGE_AGENT_SEEDS"), "6"))
	require.NoError(t, err)
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { runModel(t, seed) })
		})
	}
}

func runModel(t *testing.T, seed uint64) {
	const steps, concurrency = 60, 2
	w := newWorld(t, seed, concurrency)
	defer w.end()
	w.keyLifetime = 10
	m := &model{world: w, faults: rand.New(rand.NewPCG(seed, 1))}
	// The first one stays, so that the agent keeps its client of the store.
	first := w.add("first", "ticket", false)
	for _, secret := range []string{"ticket", "tickets", "files"} {
		m.live = append(m.live, w.add(secret, secret, true))
	}
	for step := range steps {
		m.step(step)
		time.Sleep(time.Duration(m.faults.IntN(3000)) * time.Millisecond)
	}

	// The faults end, but requests that were given up still arrive. No new key covers up what they do.
	w.storeDelay.Store(0)
	w.locked(func() {
		w.keyLifetime = 86400
		for _, s := range w.servers {
			s.isDown = false
			s.lateRequests = 0
		}
	})
	m.calls.Wait()
	time.Sleep(90 * time.Second)
	for _, load := range w.allWorkloads() {
		assert.True(t, w.isReachable(load), "the server of %s has another key than its engine, or has not heard of it", load.key)
		r, err := w.dir.Load(load.key)
		require.NoError(t, err)
		assert.Equal(t, r.Tunnel().Server().PublicKey, load.ns.State().Device.PublicKey.String())
		assert.Zero(t, w.dir.Verdict(load.key), load.key)
		assert.Nil(t, r.Pending, load.key)
	}
	assert.Empty(t, w.agent.problem())
	assert.LessOrEqual(t, int(w.mostStoreRequests.Load()), concurrency)

	for _, load := range slices.DeleteFunc(w.allWorkloads(), func(load *workload) bool { return load == first }) {
		w.del(load)
	}
	w.del(first)
	time.Sleep(5 * time.Second)
	synctest.Wait()
	assert.Empty(t, w.agent.allInboxes(), "a controller still waits for something")
	assert.Empty(t, w.agent.gatewayWatchers.entries)
	assert.Empty(t, w.agent.failures.all())
}

type model struct {
	*world
	faults *rand.Rand
	live   []*workload
	// calls counts those of the runtime and the operator, which overlap with everything.
	calls       sync.WaitGroup
	isResyncing atomic.Bool
}

func (m *model) step(number int) {
	gateway := []string{mainAt, mainAt, standbyAt}[m.faults.IntN(3)]
	i := m.faults.IntN(len(m.live))
	load := m.live[i]
	record := func(what ...any) {
		fmt.Fprintln(m, append([]any{"---", time.Now().Format("15:04:05.000")}, what...)...)
	}
	switch m.faults.IntN(11) {
	case 0, 1:
		record("a replica takes over at", gateway)
		m.takeOver(gateway)
	case 2:
		at, isDown := []string{mainAt, standbyAt, firstAt, secondAt}[m.faults.IntN(4)], m.faults.IntN(2) == 0
		record(at, "is down:", isDown)
		m.setDown(at, isDown)
	case 3:
		delay := []time.Duration{0, 0, time.Second, 2 * time.Second, time.Hour}[m.faults.IntN(5)]
		record("the store takes", delay)
		m.storeDelay.Store(int64(delay))
	case 4:
		record("enrolments are late at", gateway)
		m.locked(func() { m.servers[gateway].lateRequests += 2 })
	case 5:
		record("the leases end at", gateway)
		m.locked(func() { clear(m.servers[gateway].replicas[0].leases) })
	case 6:
		record("sync", load.key)
		m.call(func(s *Syncer) { s.Sync(m.ctx, []state.Key{load.key}) })
	case 7:
		record("sync --next", load.key)
		m.call(func(s *Syncer) { s.Next(m.ctx, []state.Key{load.key}) })
	case 8:
		if len(m.live) > 1 {
			record("DEL", load.key)
			m.live = slices.Delete(m.live, i, i+1)
			m.call(func(*Syncer) { m.del(load) })
		}
	case 9:
		record("resync")
		m.calls.Go(func() {
			if m.isResyncing.CompareAndSwap(false, true) {
				m.agent.resync(m.ctx)
				m.isResyncing.Store(false)
			}
		})
	default:
		secret := []string{"ticket", "tickets", "files"}[m.faults.IntN(3)]
		record("ADD", number, secret)
		if added := m.add(fmt.Sprint(number), secret, m.faults.IntN(2) == 0); added != nil {
			m.live = append(m.live, added)
		}
	}
}

// call runs a command beside the agent. Whatever else happens, it has to end in time.
func (m *model) call(command func(*Syncer)) {
	s := m.newSyncer(1, false)
	m.calls.Go(func() {
		began := time.Now()
		command(s)
		assert.Less(m.t, time.Since(began), time.Minute)
	})
}
