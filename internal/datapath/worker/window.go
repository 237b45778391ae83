package worker

import (
	"sync/atomic"
	"time"
)

const (
	// windowSize is the number of packets in flight at which a reader stops. wireguard-go takes 64 KiB
	// for each, and by itself would queue 131,072 of them.
	windowSize = 128
	// A window has stalled after stallChecks pauses in which nothing has left it or was about to.
	stallChecks, stallPause = 3, 4 * time.Millisecond
	// drainEvery is longer than WireGuard's wait for a handshake, which a drain would cut short.
	drainEvery = 6 * time.Second
)

// A window bounds the packets that wireguard-go holds in one direction. What is not read waits in the
// kernel's queue, or is dropped there.
//
// wireguard-go does not say when it drops a packet. One that it drops on reading is known by its buffer,
// which it offers again. All others show as a window that does not empty although nothing is in the way.
type window struct {
	// onStall, if set, drops what wireguard-go still holds.
	onStall func()
	// room has a value after packets have left.
	room chan struct{}
	// inFlight counts the packets between the reader and a writer, and writers those that are at work.
	inFlight, writers atomic.Int64
	// total counts every packet that has been read.
	total atomic.Int64

	// These are the reader's. handed has the buffers of its last batch, with nil for those not counted.
	handed  []*byte
	drained time.Time
}

func newWindow() *window { return &window{room: make(chan struct{}, 1)} }

// await returns when the reader may fill buffers.
func (w *window) await(buffers [][]byte) {
	for i, buffer := range w.handed {
		if buffer == &buffers[i][0] {
			w.release(1)
		}
	}
	w.handed = w.handed[:0]

	// A few packets that were dropped would narrow the window for good, so now and then it has to empty.
	limit := int64(windowSize)
	now := time.Now()
	if now.Sub(w.drained) > drainEvery {
		limit = 1
	}
	for checks := 0; w.inFlight.Load() >= limit; {
		select {
		case <-w.room:
			checks = 0
		case <-time.After(stallPause):
			checks++
			if w.writers.Load() > 0 {
				checks = 0
			} else if checks == stallChecks {
				w.reset()
			}
		}
	}
	if w.inFlight.Load() == 0 {
		w.drained = now
	}
}

func (w *window) reset() {
	if w.onStall != nil {
		w.onStall()
	}
	w.inFlight.Store(0)
}

// admit records the next buffer that the reader has filled. counted is false for what never comes out.
func (w *window) admit(buffer []byte, counted bool) {
	if !counted {
		w.handed = append(w.handed, nil)
		return
	}
	w.handed = append(w.handed, &buffer[0])
	w.inFlight.Add(1)
	w.total.Add(1)
}

// write runs a writer's f, which may block, and then lets go of its packets.
func (w *window) write(packets int, f func() error) error {
	w.writers.Add(1)
	defer w.writers.Add(-1)
	defer w.release(packets)
	return f()
}

func (w *window) release(packets int) {
	if packets == 0 {
		return
	}
	// A reset may have come first.
	if left := w.inFlight.Add(int64(-packets)); left < 0 {
		w.inFlight.CompareAndSwap(left, 0)
	}
	select {
	case w.room <- struct{}{}:
	default:
	}
}
