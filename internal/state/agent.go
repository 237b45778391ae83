package state

import (
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const agentFile = ".agent"

// AnnounceAgent makes [Dir.HasAgent] true until the file is closed, or this process ends.
func (d Dir) AnnounceAgent() (io.Closer, error) {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return nil, unwritable(err)
	}
	f, err := os.OpenFile(filepath.Join(string(d), agentFile), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, unwritable(err)
	}
	return f, unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_RDLCK})
}

// HasAgent reports whether an agent watches this state folder.
func (d Dir) HasAgent() bool {
	f, err := os.Open(filepath.Join(string(d), agentFile))
	if err != nil {
		return false
	}
	defer f.Close()
	lock := unix.Flock_t{Type: unix.F_WRLCK}
	err = unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &lock)
	return err == nil && lock.Type != unix.F_UNLCK
}
