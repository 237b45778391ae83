package worker

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"sync"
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
	p, err := setUp(os.Args[1], os.Args[2], os.Args[3], os.Args[4])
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
	device  *device.Device
	link    link
	meter   meter
	control net.Listener
	netns   *namespaceWatch
}

// link is a TUN device without wireguard-go's monitor, which would close the marked sockets
// whenever the link goes down.
type link struct {
	tun.Device
	events chan tun.Event
}

func (l link) Events() <-chan tun.Event { return l.events }

// setUp does all that takes root, and then gives root up.
func setUp(dir, netns, port, mark string) (p *process, err error) {
	p = new(process)
	_ = os.WriteFile("/proc/self/comm", []byte(Name), 0) // Otherwise ps shows "exe".
	if err := holdLock(dir); err != nil {
		return nil, err
	}
	_ = unix.Close(helpersFd)
	err = Worker{dir}.withSocketPath(func(path string) (err error) {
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
	p.meter.Device = tunDevice
	p.link = link{&p.meter, make(chan tun.Event, 1)}
	p.device = device.NewDevice(p.link, newBind(&p.meter), device.NewLogger(device.LogLevelSilent, ""))
	if err := errors.Join(p.device.IpcSet(fmt.Sprintf("listen_port=%s\nfwmark=%s\n", port, mark)), p.device.Up()); err != nil {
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
	return nil
}

// serve returns when the link has been deleted or the namespace abandoned.
func (p *process) serve() {
	go p.answer()
	// Each collection empties wireguard-go's pools, and the meter returns the memory in any case.
	collect := sync.OnceFunc(func() { debug.SetGCPercent(200) })
	for ticks := time.Tick(tick); p.netns.isHeld(); {
		select {
		case <-p.device.Wait():
			return
		case <-ticks:
			collect()
			p.meter.tick()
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
		go p.device.IpcHandle(client)
	}
}
