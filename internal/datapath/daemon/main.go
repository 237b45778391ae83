package daemon

import (
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// tick is how often a daemon checks whether its namespace is still wanted.
const tick = 2 * time.Second

// RunIfAsked never returns in a process that [Daemon.Start] has started for this kind. setUp does all
// that takes root. serve then runs without it, and the daemon ends when that returns.
func RunIfAsked(kind Kind, setUp func(dir string, args []string) (serve func(), err error)) {
	if len(os.Args) < 4 || os.Args[0] != kind.name() {
		return
	}
	d, status := Daemon{os.Args[1], kind}, os.NewFile(statusFd, "status")
	must := func(err error) {
		if err != nil {
			fmt.Fprint(status, err)
			os.Exit(1)
		}
	}
	_ = os.WriteFile("/proc/self/comm", []byte(kind.name()), 0) // Otherwise ps shows "exe".
	// A runtime shields itself from the OOM killer, and a pod offers itself. Neither is right for a daemon.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("0"), 0)
	must(d.holdLock(os.Args[3]))
	_ = unix.Close(helpersFd)
	netns, err := watchNamespace(os.Args[2])
	must(err)
	serve, err := setUp(d.Dir, os.Args[4:])
	must(err)
	must(dropPrivileges())
	// If the parent has been killed meanwhile, nobody is going to use it.
	_, err = status.WriteString(ready)
	must(err)
	_ = status.Close()

	go func() {
		for netns.isHeld() {
			time.Sleep(tick)
		}
		os.Exit(0)
	}()
	serve()
	os.Exit(0)
}

func (d Daemon) holdLock(label string) error {
	// A bare descriptor, because closing any for this file, as a finalizer would, ends the lock.
	fd, err := unix.Open(d.lockFile(), unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600)
	if err == nil {
		err = unix.FcntlFlock(uintptr(fd), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Len: protocol})
	}
	if err != nil {
		return fmt.Errorf("cannot lock %s: %w", d.lockFile(), err)
	}
	// Labels of one kind have one length. In a full folder there may be none, which no caller takes for its own.
	_, _ = unix.Write(fd, []byte(label))
	return nil
}
