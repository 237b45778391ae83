package state

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const agentFile = ".agent"

// An Announcement says that an agent runs, and what it has found. It consists of locks on an empty
// file, so it needs no room in the state folder, and ends with its agent.
type Announcement struct{ file *os.File }

// AnnounceAgent makes [Dir.HasAgent] true until the announcement is closed, or this process ends.
func (d Dir) AnnounceAgent() (Announcement, error) {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return Announcement{}, unwritable(err)
	}
	f, err := os.OpenFile(filepath.Join(string(d), agentFile), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return Announcement{}, unwritable(err)
	}
	a := Announcement{f}
	return a, a.lock(unix.F_RDLCK, 0, 1)
}

// Close withdraws the announcement and its verdicts.
func (a Announcement) Close() { _ = a.file.Close() }

func (a Announcement) lock(kind int16, start, length int64) error {
	err := unix.FcntlFlock(a.file.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: kind, Start: start, Len: length})
	return os.NewSyscallError("lock", err)
}

// SetVerdict says what the agent has found of an attachment's tunnel: a number below 16, or zero for no fault.
func (a Announcement) SetVerdict(key Key, verdict uint8) error {
	length := int64(verdict)
	if verdict != 0 {
		if err := a.lock(unix.F_RDLCK, key.offset(), length); err != nil {
			return err
		}
	}
	return a.lock(unix.F_UNLCK, key.offset()+length, bytesPerKey-length)
}

// Verdict returns what a running agent has set for an attachment, or zero.
func (d Dir) Verdict(key Key) uint8 { return uint8(d.lockLengthAt(agentFile, key.offset())) }

// HasAgent reports whether an agent watches this state folder.
func (d Dir) HasAgent() bool { return d.lockLengthAt(agentFile, 0) != 0 }
