package reconcile

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Each handshake carries the node's time, and a server ignores one that is older than the last, as a replay.

// blameClock replaces the trace of datagrams that leave the node, if the clock is behind a time that it has shown before.
func (a *Attachment) blameClock(t *spec.Tunnel, trace Trace) Trace {
	behind := time.Until(a.latestTime(t)).Round(time.Second)
	if trace.Blocked || behind <= time.Second {
		return trace
	}
	return Trace{
		Finding: fmt.Sprintf("the node's clock has gone back by at least %s, so its server may take each handshake for a replay", behind),
		Cure:    "set the clock right, as with timedatectl set-ntp true; if it was ahead before, wait that long or take a new key",
	}
}

func (a *Attachment) latestTime(t *spec.Tunnel) time.Time {
	times := []time.Time{a.Record.Added}
	// A machine without a battery boots with an old time, and without its records.
	var program unix.Stat_t
	if err := unix.Stat("/proc/self/exe", &program); err == nil {
		times = append(times, time.Unix(program.Ctim.Unix()))
	}
	if device, err := a.link(t).LiveDevice(); err == nil {
		for _, peer := range device.Peers {
			times = append(times, peer.LastHandshakeTime)
		}
	}
	return slices.MaxFunc(times, time.Time.Compare)
}
