package agent

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

func TestSuspect(t *testing.T) {
	now := time.Now()
	ago := func(seconds float64) time.Time { return now.Add(-time.Duration(seconds * float64(time.Second))) }
	flow := firewall.Traffic{Heard: ago(4), Waiting: ago(4), Sent: now}
	for name, tt := range map[string]struct {
		traffic []firewall.Traffic
		oneWay  bool
		want    suspicion
	}{
		"never used":              {[]firewall.Traffic{{}}, false, none},
		"idle":                    {[]firewall.Traffic{{Sent: ago(901), Heard: ago(900)}}, false, none},
		"a last ACK":              {[]firewall.Traffic{{Heard: ago(9.1), Sent: ago(9)}}, false, none},
		"its keepalive is late":   {[]firewall.Traffic{{Heard: ago(12.1), Sent: ago(12)}}, false, overdue},
		"a flow, for a moment":    {[]firewall.Traffic{{Heard: ago(1), Waiting: ago(1), Sent: now}}, false, soon},
		"a flow":                  {[]firewall.Traffic{flow}, false, early},
		"a known one-way flow":    {[]firewall.Traffic{flow}, true, none},
		"a handshake":             {[]firewall.Traffic{{Calling: ago(4)}}, true, overdue},
		"another peer answers":    {[]firewall.Traffic{{Calling: ago(40)}, {Heard: ago(20)}}, false, none},
		"another peer has before": {[]firewall.Traffic{{Calling: ago(40)}, {Heard: ago(900)}}, false, overdue},
	} {
		assert.Equal(t, tt.want, suspect(tt.traffic, now, tt.oneWay), name)
	}
}

func TestDeadServersAreTriedEverMoreSlowly(t *testing.T) {
	m := &monitor{record: &state.Record{Applied: &spec.Tunnel{Spec: new(spec.Spec)}}}
	for spent := time.Duration(0); spent < time.Hour; m.health.failures++ {
		spent += m.challengeTime()
	}
	assert.Less(t, m.health.failures, 75, "moves, and so fetches, in an hour")
	assert.Equal(t, time.Minute, m.challengeTime())
}
