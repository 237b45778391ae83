//go:build vm

package integration

import (
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func stepClock(t *testing.T, by time.Duration) {
	t.Helper()
	now := unix.NsecToTimeval(time.Now().Add(by).UnixNano())
	require.NoError(t, unix.Settimeofday(&now))
}

// TestTunnelBlamesAClockThatHasGoneBack runs beside no other test, since the clock is the whole machine's.
func TestTunnelBlamesAClockThatHasGoneBack(t *testing.T) {
	if os.Getenv("KEYBRIDGE_TEST_OWNS_CLOCK") == "" {
		t.Skip("it sets the clock, which only a throwaway machine may allow")
	}
	l := lab.New(t)
	client := l.Secret("vpn")
	startAgent(l, "--interval", "1000h")
	w := l.Network().Attach(vpn, "KEYBRIDGE_FAILOVER=1s")
	w.SeenAs(lab.Inside4)
	// The flow is one-way, because a server that has something to send begins a handshake of its own, and that one works.
	forward := l.Gateway.DropForwarded()

	stepClock(t, -time.Hour)
	restore := sync.OnceFunc(func() { stepClock(t, time.Hour) })
	defer restore()
	w.Trickle(lab.Inside4, lab.Port)
	awaitFlags(l, w, "unanswered")
	assert.Regexp(t, `FAIL.*the node's clock has gone back by at least (59|1h0)m`, l.Ctl(1, "doctor"))

	restore()
	forward()
	assert.Equal(t, client.Addr4, w.AwaitAnswer(lab.Call{Addr: lab.Inside4}).Caller)
}
