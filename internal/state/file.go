package state

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// Format is the version of the layout in which records are saved. Every later release must read it.
const Format = 4

// RecordFile is the record's name in an attachment's folder.
const RecordFile = "record.json"

// ErrUnusable marks a record that is damaged, or of a later format.
var ErrUnusable = errors.New("the state record")

// Load reads an attachment's record, which needs no lock. It returns nil when there is none.
func (d Dir) Load(key Key) (*Record, error) { return d.Unlocked(key).Load() }

// Load is [Dir.Load] for a caller that may save the record again.
func (e *Entry) Load() (*Record, error) {
	path := filepath.Join(e.Path, RecordFile)
	data, err := os.ReadFile(path)
	if absent(err) {
		return nil, nil
	}
	if err != nil {
		return nil, fault.New(fault.IO, "cannot read the state record: %w", err)
	}
	stored, err := parse(data)
	if stored.Format > Format {
		return nil, fault.New(fault.IO,
			"%w %q has format %d, from a later keybridge: upgrade, or DEL the attachment", ErrUnusable, path, stored.Format)
	}
	r := stored.decode()
	if err != nil || !r.isWhole(e.Key) {
		return nil, fault.New(fault.IO, "%w %q is damaged: DEL the attachment, then ADD it again", ErrUnusable, path)
	}
	e.saved = data
	return r, nil
}

// parse reads any format as the current one. For a later format, only the field Format can be relied on.
func parse(data []byte) (stored storedRecord, err error) {
	err = json.Unmarshal(data, &stored)
	switch stored.Format {
	case 1:
		var old record1
		err = json.Unmarshal(data, &old)
		return old.migrate().migrate(), err
	case 2:
		var old record2
		err = json.Unmarshal(data, &old)
		return old.migrate(), err
	case 3, Format: // Format 4 has only added fields.
		return stored, err
	}
	return stored, ErrUnusable
}

func (r *Record) isWhole(key Key) bool {
	if r.Key != key || r.NetNS.Path == "" || r.Delegate != nil && r.Delegate.Config == nil {
		return false
	}
	if r.Applied == nil && (r.Pending == nil || r.Phase == Ready) {
		return false
	}
	return r.Applied.isWhole() && r.Pending.isWhole()
}

func (r *Revision) isWhole() bool {
	return r == nil || r.Tunnel == nil || r.Secret != nil && r.Tunnel.Server() != nil
}

// A Stamp changes whenever its record does. It is zero where there is none.
type Stamp struct {
	inode         uint64
	size, changed int64
}

// Stamp returns the stamp of an attachment's record.
func (d Dir) Stamp(key Key) Stamp {
	var stat syscall.Stat_t
	if err := syscall.Stat(filepath.Join(d.Path(key), RecordFile), &stat); err != nil {
		return Stamp{}
	}
	return Stamp{stat.Ino, stat.Size, stat.Ctim.Nano()}
}

// Save replaces the record in one step. One that is unchanged is not written, and so needs no room.
// There is no fsync: a power cut also ends the namespaces that the lost records describe.
func (e *Entry) Save(r *Record) error {
	data, err := json.Marshal(encodeRecord(r))
	if err != nil {
		return fmt.Errorf("cannot encode the state record: %w", err)
	}
	if bytes.Equal(data, e.saved) {
		return nil
	}
	if err := replaceFile(filepath.Join(e.Path, RecordFile), data); err != nil {
		return err
	}
	e.saved = data
	return nil
}

func replaceFile(path string, data []byte) error {
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return unwritable(err)
	}
	return unwritable(os.Rename(path+".new", path))
}

// SameRevision reports whether two revisions would be stored alike. Either may be nil.
func SameRevision(a, b *Revision) bool {
	first, _ := json.Marshal(encodeRevision(a)) // Save reports the same error.
	second, _ := json.Marshal(encodeRevision(b))
	return bytes.Equal(first, second)
}

func unwritable(err error) error {
	if err == nil {
		return nil
	}
	return fault.New(fault.IO, "cannot write the state folder: make room, make it writable, or change stateDir: %w", err)
}

// absent reports whether err says that a path cannot exist.
func absent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.ENAMETOOLONG)
}
