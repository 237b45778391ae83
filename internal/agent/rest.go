package agent

import (
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// This file lets an idle tunnel cost nothing: the kernel tells of its next packet.

const (
	// restingPause is how often a resting tunnel's namespace is checked to be there still.
	restingPause = 15 * time.Second
	// pollPause takes its place for what no event tells of.
	pollPause = time.Second
)

// A rest lasts until a packet passes, or its time is up.
type rest struct {
	until  time.Time
	passed atomic.Bool
	stop   func()
}

func (r *rest) goesOn() bool { return r != nil && !r.passed.Load() && time.Now().Before(r.until) }

// beginRest reports whether the kernel will tell of the next packet.
func (m *monitor) beginRest() bool {
	if m.cannotRest.Load() {
		return false
	}
	ns, err := m.record.NetNS.Open()
	if err != nil {
		return false
	}
	defer ns.Close()
	r := new(rest)
	r.stop, err = m.notifier.Tripwire(ns, m.record.Tunnel().Spec.Link, func() {
		r.passed.Store(true)
		m.queue.Add(item{m.key, taskWatch})
	})
	isLasting := errors.Is(err, unix.EPERM) || errors.Is(err, unix.EAFNOSUPPORT)
	if isLasting && !m.cannotRest.Swap(true) {
		m.Log.Warn("idle tunnels are polled: " + fault.Message(err))
	}
	if err != nil {
		return false
	}
	m.rest = r
	return true
}

// endRest reports whether a packet has passed in it.
func (m *monitor) endRest() (passed bool) {
	r := m.rest
	if r == nil {
		return false
	}
	m.rest = nil
	r.stop()
	return r.passed.Load()
}
