package health

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func sending(w *world) { w.sends = true }
func dying(w *world)   { w.dead = true }
func oneWay(w *world)  { w.sends, w.oneWay = true, true }
func lossy(w *world)   { w.sends, w.roundTrip, w.loss = true, 300*time.Millisecond, 0.2 }

func TestHealthyTunnelIsLeftAlone(t *testing.T) {
	for name, tt := range map[string]struct {
		world func(*world)
		// handshakes is the most that an hour may cost.
		handshakes int
	}{
		"idle":           {func(*world) {}, 0},
		"in use":         {sending, 0},
		"with a probe":   {func(w *world) { w.HasProbe = true }, 0},
		"a slow path":    {func(w *world) { w.sends, w.roundTrip = true, 1500*time.Millisecond }, 0},
		"a one-way flow": {oneWay, 150},
		"a listener":     {func(w *world) { w.Listens = true }, 150},
	} {
		w := settled(tt.world)
		w.run(time.Hour)
		assert.Empty(t, w.verdicts, name)
		assert.LessOrEqual(t, w.counts[ForceHandshake], tt.handshakes, name)
		assert.True(t, w.ProbePassed(), name)
	}
}

func TestLossyPathIsNotLeft(t *testing.T) {
	for name, change := range map[string]func(*world){
		"requests":       func(*world) {},
		"a one-way flow": oneWay,
		"a probe":        func(w *world) { w.HasProbe = true },
		"failover=1s":    func(w *world) { w.Failover = second },
	} {
		w := settled(func(w *world) { lossy(w); change(w) })
		w.run(10 * time.Hour)
		assert.Zero(t, w.counts[FailOver], name)
	}
}

func TestTicketsGatewayIsAskedBeforeTheLivenessCheck(t *testing.T) {
	w := settled(func(w *world) { w.sends, w.Enrols = true, true })
	clear(w.counts)
	w.run(time.Minute)
	assert.Zero(t, w.counts[AskGateway])

	w.dead = true
	for w.counts[AskGateway] == 0 && len(w.verdicts) == 0 {
		w.run(tick)
	}
	assert.Zero(t, w.counts[ForceHandshake])
	w.run(time.Minute)
	assert.Equal(t, 1, w.counts[AskGateway])
	assert.NotEmpty(t, w.verdicts)
}

func TestIdleTunnelIsNotPolled(t *testing.T) {
	w := settled(func(*world) {})
	w.run(30 * time.Minute)
	assert.Empty(t, w.counts)
	assert.True(t, w.isIdle && w.IsCalm())
}

func TestServerIsLeftInTime(t *testing.T) {
	firstRequest := func(w *world) { w.dead, w.sends = true, true }
	limit := func(d time.Duration) func(*world) { return func(w *world) { w.sends, w.Failover = true, d } }
	for name, tt := range map[string]struct {
		before, fault  func(*world)
		least, longest time.Duration
		cause          Cause
	}{
		"a server that dies":          {sending, dying, 3800 * time.Millisecond, 4500 * time.Millisecond, Silence},
		"with failover=1s":            {limit(second), dying, 800 * time.Millisecond, 1600 * time.Millisecond, Silence},
		"with failover=1m":            {limit(time.Minute), dying, 59 * second, 61 * second, Silence},
		"before the first request":    {func(*world) {}, firstRequest, 3 * second, 4500 * time.Millisecond, Silence},
		"under a one-way flow":        {oneWay, dying, 2 * second, 16 * second, Silence},
		"under a listener":            {func(w *world) { w.Listens = true }, dying, 2 * second, 30 * second, Silence},
		"only the probe fails":        {func(w *world) { w.HasProbe = true }, func(w *world) { w.probeFails = true }, 4 * second, 16 * second, ProbeFails},
		"datagrams that nobody takes": {sending, func(w *world) { w.rejected = true }, 2 * second, 130 * second, Rejected},
	} {
		for phase := range 20 {
			w := settled(tt.before)
			w.run(time.Duration(phase) * 1370 * time.Millisecond)
			tt.fault(w)
			w.run(tt.longest + time.Minute)
			require.Equal(t, 1, w.counts[FailOver], name)
			failover := w.verdicts[len(w.verdicts)-1]
			assert.Equal(t, tt.cause, failover.cause, name)
			assert.True(t, tt.least <= failover.after && failover.after <= tt.longest, "%s: after %s", name, failover.after)
			assert.True(t, w.IsCalm(), name)
		}
	}
}

func TestReplyDuringACheckShowsThatTheFlowIsNotOneWay(t *testing.T) {
	w := settled(sending)
	w.dead = true
	for w.IsCalm() {
		w.run(tick)
	}
	// The reply is there before the handshake that ends the liveness check, and the workload has no more to say.
	w.dead, w.sends = false, false
	w.data = w.now.Add(tick)
	w.run(3 * second)
	require.True(t, w.IsCalm())

	w.dead, w.sends = true, true
	w.run(4500 * time.Millisecond)
	assert.Equal(t, 1, w.counts[FailOver])
}

func TestTunnelStaysWhileNoOtherAnswers(t *testing.T) {
	for name, change := range map[string]func(*world){
		"the uplink is down": func(w *world) { w.spare = false },
		"failover=off":       func(w *world) { w.Failover = 0 },
	} {
		w := settled(sending)
		change(w)
		w.dead = true
		w.run(6 * second)
		assert.Equal(t, Silence, w.Verdict(), name)
		w.run(time.Hour)
		assert.Less(t, len(w.verdicts), 200, "%s: rounds in an hour", name)
		w.dead, w.spare = false, true
		w.run(6 * second)
		assert.Zero(t, w.Verdict(), name)
		assert.Zero(t, w.counts[FailOver], name)
	}
}

func TestTunnelStaysOnceEveryServerFailsItsProbe(t *testing.T) {
	w := settled(func(w *world) { w.HasProbe = true })
	w.probeFails, w.spareIsBlackholed = true, true
	w.run(30 * time.Minute)
	assert.Equal(t, w.Servers-1, w.counts[FailOver])
	assert.Equal(t, ProbeFails, w.Verdict())
	w.probeFails = false
	w.run(10 * second)
	assert.True(t, w.IsCalm() && w.ProbePassed())
}

func TestNewTunnelIsTriedAtOnce(t *testing.T) {
	w := newWorld(func(*world) {})
	w.run(second)
	assert.Equal(t, []int{1, 0, 1}, []int{w.counts[TriggerHandshake], w.counts[ForceHandshake], w.counts[Answered]})

	w = newWorld(func(w *world) { w.rejected, w.HasProbe, w.spare = true, true, false })
	w.run(9 * second)
	assert.Equal(t, Rejected, w.Verdict())
	assert.False(t, w.ProbePassed())
}

func TestTunnelThatCallsNobodyNeedsNoHandshake(t *testing.T) {
	w := newWorld(func(w *world) { w.peer.HasHost = false })
	w.run(time.Minute)
	assert.Zero(t, w.counts[TriggerHandshake]+w.counts[ForceHandshake])
}

func TestVerdictIsOnlyAboutItsOwnPath(t *testing.T) {
	w := newWorld(dying)
	w.run(3 * second)
	w.failOver()
	w.run(time.Minute)
	assert.Empty(t, w.verdicts)
}

func TestWaitingForTheLockDoesNotCountAgainstTheServer(t *testing.T) {
	w := newWorld(func(w *world) { w.lockWait, w.roundTrip = 10*second, 1500*time.Millisecond })
	w.run(5 * time.Minute)
	assert.Empty(t, w.verdicts)
	assert.Equal(t, 1, w.counts[Answered])
}

func TestOnePeersSilenceIsNoReasonToLeaveAnother(t *testing.T) {
	calling := Timestamps{Calling: ago(40), Called: ago(1)}
	assert.Zero(t, new(Machine).suspect(now, Poll{calling, {Heard: ago(20)}}))
	assert.Equal(t, ago(40), new(Machine).suspect(now, Poll{calling, {Heard: ago(900)}}).since)
}

func TestServerIsLeftInTimeWheneverItDies(t *testing.T) {
	for failover, late := range map[time.Duration]time.Duration{4 * second: 200 * time.Millisecond, second: 400 * time.Millisecond} {
		for phase := time.Duration(0); phase < failover; phase += 3 * tick {
			w := settled(func(w *world) { w.sends, w.Failover = true, failover })
			w.run(phase)
			w.dead = true
			w.run(10 * second)
			require.NotEmpty(t, w.verdicts, phase)
			assert.Less(t, w.verdicts[0].after, failover+late, phase)
		}
	}
}

func TestIdleTunnelIsCheckedOnceItIsDoubted(t *testing.T) {
	for dead, verdict := range map[bool]Cause{false: 0, true: Silence} {
		w := settled(func(w *world) { w.spare = false })
		w.dead = dead
		w.Doubt(w.now)
		w.wake = w.now
		w.run(10 * second)
		assert.NotZero(t, w.counts[ForceHandshake])
		assert.Equal(t, verdict, w.Verdict())
	}
}
