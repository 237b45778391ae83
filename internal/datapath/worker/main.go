package worker

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"
)

// tick is how often a worker looks whether its namespace is still wanted.
const tick = 2 * time.Second

// RunIfAsked never returns in a process that [Worker.Start] has started. Every program that
// starts workers calls it first.
func RunIfAsked() {
	if len(os.Args) != 5 || os.Args[0] != Name {
		return
	}
	status := os.NewFile(statusFd, "status")
	port, _ := strconv.Atoi(os.Args[3]) // Start has written both.
	mark, _ := strconv.Atoi(os.Args[4])
	p, err := setUp(os.Args[1], os.Args[2], port, mark)
	if err != nil {
		fmt.Fprint(status, err)
		os.Exit(1)
	}
	// If the parent has been killed meanwhile, nobody is going to send a key.
	if _, err := status.WriteString(ready); err != nil {
		os.Exit(1)
	}
	_ = status.Close()
	p.serve()
	os.Exit(0)
}

type process struct {
	device *device.Device
	link   *link
	// peers caches the device's. It is nil after a request, which may have changed them.
	peers   atomic.Pointer[[]device.NoisePublicKey]
	control net.Listener
	netns   *namespaceWatch
}

// setUp does all that takes root, and then gives root up.
func setUp(dir, netns string, port, mark int) (p *process, err error) {
	p = new(process)
	_ = os.WriteFile("/proc/self/comm", []byte(Name), 0) // Otherwise ps shows "exe".
	// A runtime shields itself from the OOM killer, and a pod offers itself. Neither is right for a worker.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0)
	debug.SetMemoryLimit(heapLimit)
	if err := holdLock(dir); err != nil {
		return nil, err
	}
	_ = unix.Close(helpersFd)
	err = Worker{Dir: dir}.withSocketPath(func(path string) (err error) {
		_ = os.Remove(path)
		p.control, err = net.Listen("unix", path)
		return err
	})
	if err != nil {
		return nil, err
	}
	if p.netns, err = watchNamespace(netns); err != nil {
		return nil, err
	}
	tunDevice, _, err := tun.CreateUnmonitoredTUNFromFD(tunFd)
	if err != nil {
		return nil, err
	}
	p.link = &link{Device: tunDevice, events: make(chan tun.Event, 1), outbound: newWindow(), inbound: newWindow()}
	p.link.outbound.onStall = p.dropStaged
	socket, err := newBind(port, mark, p.link)
	if err != nil {
		return nil, err
	}
	p.device = device.NewDevice(p.link, socket, device.NewLogger(device.LogLevelSilent, ""))
	if err := errors.Join(p.device.IpcSet(fmt.Sprintf("fwmark=%d\n", mark)), p.device.Up()); err != nil {
		return nil, err
	}
	return p, dropPrivileges()
}

func holdLock(dir string) error {
	// A bare descriptor, because closing any for this file, as a finalizer would, ends the lock.
	fd, err := unix.Open(filepath.Join(dir, lockFile), unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err == nil {
		err = unix.FcntlFlock(uintptr(fd), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	}
	if err != nil {
		return fmt.Errorf("cannot lock %s: %w", lockFile, err)
	}
	_, _ = unix.Write(fd, []byte(version)) // In a full folder it passes for a worker of the first release.
	return nil
}

// serve returns when the link has been deleted or the namespace abandoned.
func (p *process) serve() {
	go p.answer()
	// Each collection empties wireguard-go's pools, and the trimmer returns the memory in any case.
	var trimmer trimmer
	collect := sync.OnceFunc(func() { debug.SetGCPercent(200) })
	for ticks := time.Tick(tick); p.netns.isHeld(); {
		select {
		case <-p.device.Wait():
			return
		case <-ticks:
			collect()
			trimmer.tick(p.link.outbound.total.Load() + p.link.inbound.total.Load())
		}
	}
}

func (p *process) answer() {
	for {
		client, err := p.control.Accept()
		if err != nil {
			os.Exit(1) // A worker that cannot be rotated should be seen as dead.
		}
		// Whoever changes the MTU talks to the worker next, and padding must stay within it.
		p.link.events <- tun.EventMTUUpdate
		go func() {
			p.device.IpcHandle(client)
			p.peers.Store(nil)
		}()
	}
}

// dropStaged drops the packets that wait for a handshake. wireguard-go would keep 16,384 for each peer.
func (p *process) dropStaged() {
	keys := p.peers.Load()
	if keys == nil {
		keys = new([]device.NoisePublicKey)
		p.peers.Store(keys)
		text, _ := p.device.IpcGet() // It cannot fail.
		for line := range strings.Lines(text) {
			if value, ok := strings.CutPrefix(line, "public_key="); ok {
				*keys = append(*keys, device.NoisePublicKey(hexKey(strings.TrimSpace(value))))
			}
		}
	}
	for _, key := range *keys {
		if peer := p.device.LookupPeer(key); peer != nil {
			peer.FlushStagedPackets()
		}
	}
}
