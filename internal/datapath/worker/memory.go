package worker

import (
	"runtime"
	"runtime/debug"
)

const (
	// heapLimit makes the collector work harder, long before the cgroup's limit would end the worker.
	heapLimit = 96 << 20
	// burstPackets is more than a quiet tunnel carries in one tick.
	burstPackets = 100
	// quietTicks keeps a pause between two transfers from costing the second its buffers.
	quietTicks = 4
)

// A trimmer returns memory once a burst is over. Go would keep it for minutes.
type trimmer struct {
	packets int64
	quiet   int
}

// tick takes the count of all packets so far.
func (t *trimmer) tick(packets int64) {
	t.quiet++
	if packets-t.packets > burstPackets {
		t.quiet = 0
	}
	t.packets = packets
	if t.quiet == quietTicks {
		runtime.GC() // A pool gives its buffers up only at the second collection.
		debug.FreeOSMemory()
	}
}
