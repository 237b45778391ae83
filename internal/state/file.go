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
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Format is the version of the layout in which records are saved. Every later release must read it.
const Format = 2

const recordFile = "record.json"

// Load reads an attachment's record, which needs no lock. It returns nil when there is none.
func (d Dir) Load(key Key) (*Record, error) {
	path := filepath.Join(d.Path(key), recordFile)
	data, err := os.ReadFile(path)
	if absent(err) {
		return nil, nil
	} else if err != nil {
		return nil, fault.New(fault.IO, "cannot read the state record: %w", err)
	}
	var stored record2
	err = json.Unmarshal(data, &stored)
	if stored.Format == 1 {
		stored, err = migrate1(data)
	}
	if stored.Format > Format {
		return nil, fault.New(fault.IO, "the state record %q has format %d, from a later keybridge: upgrade, or DEL the attachment", path, stored.Format)
	}
	r, decodeErr := stored.decode()
	if err != nil || decodeErr != nil || stored.Format != Format || !r.isWhole(key) {
		return nil, fault.New(fault.IO, "the state record %q is damaged: DEL the attachment, then ADD it again", path)
	}
	return r, nil
}

// Stamp changes whenever the record does.
func (d Dir) Stamp(key Key) (stamp [2]int64) {
	var stat syscall.Stat_t
	if syscall.Stat(filepath.Join(d.Path(key), recordFile), &stat) == nil {
		stamp = [2]int64{int64(stat.Ino), stat.Ctim.Nano()}
	}
	return stamp
}

func (r *Record) isWhole(key Key) bool {
	for _, t := range []*spec.Tunnel{r.Applied, r.Pending} {
		if t != nil && (r.Secret == nil || t.Server() == nil) {
			return false
		}
	}
	return r.Key == key && r.NetNS.Path != "" && (r.Delegate == nil || r.Delegate.Config != nil)
}

// Save replaces the record in one step. There is no fsync: what a power cut would lose
// describes namespaces that it has ended.
func (e *Entry) Save(r *Record) error {
	stored, err := encode2(r)
	data, encodeErr := json.Marshal(stored)
	if err = errors.Join(err, encodeErr); err != nil {
		return fmt.Errorf("cannot encode the state record: %w", err)
	}
	path := filepath.Join(e.Path, recordFile)
	if err = os.WriteFile(path+".new", data, 0o600); err == nil {
		err = os.Rename(path+".new", path)
	}
	return unwritable(err)
}

// SameTunnel reports whether a record would hold the same of both. Either may be nil.
func SameTunnel(a, b *spec.Tunnel) bool {
	first, _ := json.Marshal(encodeTunnel2(a))
	second, _ := json.Marshal(encodeTunnel2(b))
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
