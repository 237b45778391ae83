package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	// connectTimeout lets one connection of a probe send its SYN twice.
	connectTimeout = 2 * time.Second
	// waitPerServer is how long ADD gives a server while there are others.
	waitPerServer = 2 * time.Second
)

// callPauses are the waits between the handshakes of a challenge; the last repeats. Each handshake
// voids the one before, so the many short ones are for a lossy path and the long ones for a slow one.
var callPauses = []time.Duration{300, 300, 400, 500, 500, 1000, 2000, 5000}

// The ways in which a challenge fails.
var (
	ErrSilent     = errors.New("its server does not answer")
	ErrProbeFails = errors.New("its probe fails")
)

// A Challenge finds out whether a tunnel answers, by making it send what a live server must answer.
type Challenge struct {
	Record     *state.Record
	KillSwitch *firewall.KillSwitch
	// Call is [Attachment.Call], under the attachment's lock.
	Call func() error
}

// Run returns nil once the tunnel has answered. When ctx ends, the error is [ErrSilent] or [ErrProbeFails].
func (c Challenge) Run(ctx context.Context) error {
	if err := c.shakeHands(ctx); err != nil {
		return err
	}
	for {
		err := c.Probe(ctx)
		if err == nil {
			return nil
		} else if !Sleep(ctx, 500*time.Millisecond) {
			return fmt.Errorf("%w: %s: %w", ErrProbeFails, c.Record.Applied.Spec.Probe, err)
		}
	}
}

// Probe makes one connection to the tunnel's probe, if it has one.
func (c Challenge) Probe(ctx context.Context) error {
	s := c.Record.Applied.Spec
	if !s.Probe.IsValid() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	return probe.Tunnel{NetNS: c.Record.NetNS, Link: s.Link}.Connect(ctx, s.Probe)
}

func (c Challenge) shakeHands(ctx context.Context) error {
	called, began := c.Record.Applied.Called(), time.Now().Add(-slack)
	if len(called) == 0 {
		return nil // There is nobody to call.
	}
	for calls := 0; ; calls++ {
		if err := c.Call(); err != nil {
			return err
		}
		next := time.Now().Add(callPauses[min(calls, len(callPauses)-1)] * time.Millisecond)
		for pause := time.Millisecond << min(calls, 8); time.Now().Before(next); pause = min(2*pause, 250*time.Millisecond) {
			goOn := Sleep(ctx, min(pause, time.Until(next)))
			traffic, _ := c.KillSwitch.Traffic(called) // A kill switch that is being replaced is back at the next look.
			if slices.ContainsFunc(traffic, func(t firewall.Traffic) bool { return t.Heard.After(began) }) {
				return nil
			} else if !goOn {
				return ErrSilent
			}
		}
	}
}

// AwaitAnswer is ADD's wait. It goes on to the next server while time remains.
func (a *Attachment) AwaitAnswer(ctx context.Context, change Change, wait time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	change.Add, change.Underlay = false, nil
	for share := min(waitPerServer, wait/2); ; {
		turn, cancel := context.WithTimeout(ctx, share)
		err := Challenge{a.Record, a.killSwitch, a.Call}.Run(turn)
		if cancel(); !errors.Is(err, ErrSilent) && !errors.Is(err, ErrProbeFails) {
			return err
		}
		if ctx.Err() != nil {
			t := a.Record.Applied
			return fault.New(fault.TryAgain, "the tunnel to %s did not answer within %s (%w): check that the server runs and knows the public key %s",
				describeServer(t), wait, err, t.Server().PublicKey)
		}
		if a.Move(ctx, change) != nil {
			share = wait
		}
	}
}

// Sleep waits, and reports whether ctx has lasted that long.
func Sleep(ctx context.Context, d time.Duration) (goOn bool) {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
