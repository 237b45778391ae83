package agent

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/internal/resolve/store"
)

// A store drops all its watches at one moment, and is back after an outage.
func TestFleetDoesNotReturnInStep(t *testing.T) {
	const nodes = 5000
	for outage, mostPerSecond := range map[time.Duration]int{0: nodes * 3 / 10, 30 * time.Second: nodes / 12, 5 * time.Minute: nodes / 20} {
		returns := map[time.Duration]int{}
		for range nodes {
			pauses := newRewatchPauses()
			at := pauses.NextBackOff()
			for at < outage {
				at += pauses.NextBackOff()
			}
			returns[(at-outage).Truncate(time.Second)]++
		}
		busiest := slices.Max(slices.Collect(maps.Values(returns)))
		t.Logf("after %s, %d return in the busiest second", outage, busiest)
		assert.Less(t, busiest, mostPerSecond, outage)
		assert.LessOrEqual(t, slices.Max(slices.Collect(maps.Keys(returns))), time.Minute)
	}
}

func TestVersionThatTheWatchHasMissed(t *testing.T) {
	absent := store.Stamp{}
	s := subscription{seen: &absent}
	assert.False(t, s.hasChanged(absent), "a tunnel that is revoked")
	s.applied, s.isNew = "2", true
	assert.True(t, s.hasChanged(absent), "a sync has found the secret, which is gone again")
	assert.False(t, s.hasChanged(absent), "that sync is asked for once")
}
