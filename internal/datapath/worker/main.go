package worker

import (
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"strconv"
	"sync"
	"time"

	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/daemon"
)

// tick is how often a worker checks how much it has carried.
const tick = 2 * time.Second

// RunIfAsked never returns in a process that [Worker.Start] has started. Every program that
// starts workers calls it first.
func RunIfAsked() { daemon.RunIfAsked(kind, setUp) }

type process struct {
	device *device.Device
	link   *link
	socket *bind
	// setting orders the requests that change the device.
	setting sync.Mutex
	// peers has the device's by their keys. wireguard-go lists them only under a lock that its Close holds while it waits for the readers.
	peers   sync.Map
	control net.Listener
}

func setUp(dir string, args []string) (serve func(), err error) {
	p := new(process)
	port, _ := strconv.Atoi(args[0]) // Start has written it.
	debug.SetMemoryLimit(heapLimit)
	err = In(dir).withSocketPath(func(path string) (err error) {
		_ = os.Remove(path)
		p.control, err = net.Listen("unix", path)
		return err
	})
	if err != nil {
		return nil, err
	}
	return p.serve, p.startDevice(daemon.FileFd, port, datapath.Mark)
}

// startDevice runs wireguard-go on a TUN descriptor, which it takes over.
func (p *process) startDevice(fd, port, mark int) error {
	tunDevice, _, err := tun.CreateUnmonitoredTUNFromFD(fd)
	if err != nil {
		return err
	}
	p.link = &link{Device: tunDevice, events: make(chan tun.Event, 1), outbound: newWindow(), inbound: newWindow()}
	// wireguard-go would keep 16,384 packets for each peer while they wait for a handshake.
	p.link.outbound.onStall = func() { p.eachPeer((*device.Peer).FlushStagedPackets) }
	p.socket, err = newBind(port, mark, p.link)
	if err != nil {
		return errors.Join(err, tunDevice.Close())
	}
	p.device = device.NewDevice(p.link, p.socket, device.NewLogger(device.LogLevelSilent, ""))
	return errors.Join(p.device.IpcSet(fmt.Sprintf("fwmark=%d\n", mark)), p.device.Up())
}

// serve returns when the link has been deleted.
func (p *process) serve() {
	go p.answer()
	// Each collection empties wireguard-go's pools, and the trimmer returns the memory in any case.
	var trimmer trimmer
	collect := sync.OnceFunc(func() { debug.SetGCPercent(200) })
	for ticks := time.Tick(tick); ; {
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
		go p.handle(client)
	}
}
