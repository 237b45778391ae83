package worker

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/tun"
)

const (
	// burstPackets is more than a quiet tunnel carries in one tick.
	burstPackets = 100
	// quietTicks keeps a pause between two transfers from costing the second its buffers.
	quietTicks = 4
)

// A meter counts the packets through a TUN device, to return memory once a burst is over.
// wireguard-go takes 64 KiB for each packet in flight, and Go would keep that for minutes.
type meter struct {
	tun.Device
	packets atomic.Int64
	quiet   int
	// trims counts up, to tell the readers to empty the buffers that they hold.
	trims atomic.Int64
}

func (m *meter) Read(buffers [][]byte, sizes []int, offset int) (int, error) {
	n, err := m.Device.Read(buffers, sizes, offset)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		release(buffers)
		return 0, m.File().SetReadDeadline(time.Time{})
	}
	m.packets.Add(int64(n))
	return n, err
}

func (m *meter) Write(buffers [][]byte, offset int) (int, error) {
	m.packets.Add(int64(len(buffers)))
	return m.Device.Write(buffers, offset)
}

// watch has a socket's reader release its buffers after a trim. It cannot be woken for that,
// and does so after the next datagram.
func (m *meter) watch(receive conn.ReceiveFunc) conn.ReceiveFunc {
	var seen int64
	return func(buffers [][]byte, sizes []int, endpoints []conn.Endpoint) (int, error) {
		if trims := m.trims.Load(); trims != seen {
			seen = trims
			release(buffers)
		}
		return receive(buffers, sizes, endpoints)
	}
}

// tick is called at each of the worker's ticks.
func (m *meter) tick() {
	if m.quiet++; m.packets.Swap(0) > burstPackets {
		m.quiet = 0
	}
	if m.quiet == quietTicks {
		m.trims.Add(1)
		_ = m.File().SetReadDeadline(time.Now())
		runtime.GC() // A pool gives its buffers up only at the second collection.
		debug.FreeOSMemory()
		unmapProgram()
	}
}

// release gives back the whole pages of buffers that are about to be overwritten.
func release(buffers [][]byte) {
	page := os.Getpagesize()
	for _, buffer := range buffers {
		skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(buffer)))) & (page - 1)
		if size := (len(buffer) - skip) &^ (page - 1); size > 0 {
			_ = unix.Madvise(buffer[skip:skip+size], unix.MADV_DONTNEED)
		}
	}
}

// unmapProgram lets go of the program's read-only pages, most of which only its start has used.
// They stay in the page cache, and those that are needed again come back from there.
func unmapProgram() {
	mappings, _ := os.ReadFile("/proc/self/smaps")
	var start, end uintptr
	readOnlyFile := false
	for line := range strings.Lines(string(mappings)) {
		switch fields := strings.Fields(line); {
		case len(fields) >= 5 && !strings.HasSuffix(fields[0], ":"):
			_, err := fmt.Sscanf(fields[0], "%x-%x", &start, &end)
			readOnlyFile = err == nil && !strings.Contains(fields[1], "w") && fields[4] != "0"
		// A page that a dynamic linker has changed could not come back.
		case readOnlyFile && slices.Equal(fields, []string{"Anonymous:", "0", "kB"}):
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_DONTNEED)
		}
	}
}
