package agent

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/internal/state"
)

// runQueue returns when each run of an item has begun, within a time that passes at once.
func runQueue(t *testing.T, length time.Duration, do func(*queue, item) (time.Duration, error), items ...item) map[item][]time.Duration {
	t.Helper()
	runs := map[item][]time.Duration{}
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		start := time.Now()
		q := newQueue(time.Minute)
		q.failed = func(item, error, bool) {}
		q.do = func(_ context.Context, it item) (time.Duration, error) {
			mu.Lock()
			runs[it] = append(runs[it], time.Since(start))
			mu.Unlock()
			return do(q, it)
		}
		for _, it := range items {
			q.Add(it)
		}
		ctx, cancel := context.WithTimeout(t.Context(), length)
		defer cancel()
		q.run(ctx, 8)
	})
	return runs
}

func seconds(all ...time.Duration) []time.Duration {
	for i := range all {
		all[i] *= time.Second
	}
	return all
}

func TestFailureIsRetriedEverMoreSlowly(t *testing.T) {
	fails := func(*queue, item) (time.Duration, error) { return 0, assert.AnError }
	runs := runQueue(t, 190*time.Second, fails, item{task: taskSync}, item{task: taskRepair})
	assert.Equal(t, seconds(0, 1, 3, 7, 15, 31, 63, 123, 183), runs[item{task: taskSync}], "up to the interval")
	assert.Equal(t, seconds(0, 1, 3, 7, 15, 31, 61, 91, 121, 151, 181), runs[item{task: taskRepair}])
}

func TestFailureDoesNotSlowAWatchDown(t *testing.T) {
	it := item{task: taskWatch}
	runs := runQueue(t, 8*time.Second, func(*queue, item) (time.Duration, error) { return 2 * time.Second, assert.AnError }, it)
	assert.Equal(t, seconds(0, 1, 3, 5, 7), runs[it])
}

func TestSuccessEndsAFailure(t *testing.T) {
	it, tries := item{task: taskSync}, 0
	runs := runQueue(t, 19*time.Second, func(q *queue, it item) (time.Duration, error) {
		tries++
		assert.Equal(t, tries%3 != 1, q.isFailing(it))
		assert.Equal(t, q.isFailing(it), q.failing()[it] != nil)
		if tries%3 != 0 {
			return 0, assert.AnError
		}
		return 10 * time.Second, nil
	}, it)
	assert.Equal(t, seconds(0, 1, 3, 13, 14, 16), runs[it])
}

func TestWaitingDelaysNoOther(t *testing.T) {
	var items []item
	for i := range 40 {
		items = append(items, item{state.Key{ContainerID: fmt.Sprint(i)}, taskSync})
	}
	failover := item{items[0].key, taskWatch}
	runs := runQueue(t, time.Second, func(*queue, item) (time.Duration, error) {
		time.Sleep(time.Hour)
		return 0, nil
	}, append(items, failover)...)
	assert.Equal(t, []time.Duration{5 * patience}, runs[failover])
}

func TestItemNeverRunsTwiceAtOnce(t *testing.T) {
	it := item{task: taskSync}
	runs := runQueue(t, 7*time.Second, func(q *queue, it item) (time.Duration, error) {
		q.Add(it)
		q.Add(it)
		time.Sleep(3 * time.Second)
		return 0, nil
	}, it)
	assert.Equal(t, seconds(0, 3, 6), runs[it])
}
