package state

import (
	"os"
	"path/filepath"
	"time"
)

const (
	// outagesFolder cannot collide with a network, whose name starts with a letter or digit.
	outagesFolder = ".outages"
	// outageLasts is longer than Nomad's three tries of an ADD.
	outageLasts = 30 * time.Second
)

// Outages holds a file for each server that has timed out, with the time of that as its own.
type Outages struct{ folder string }

// Outages returns the node's.
func (d Dir) Outages() Outages { return Outages{filepath.Join(string(d), outagesFolder)} }

// Recent reports whether host has timed out a short while ago, and not answered since.
func (o Outages) Recent(host string) bool {
	info, err := os.Stat(filepath.Join(o.folder, digest(host)))
	if err == nil && time.Since(info.ModTime()).Abs() > outageLasts {
		o.Note(host, false)
		return false
	}
	return err == nil
}

// Note ignores errors: without the file, the next call only waits as long as this one has.
func (o Outages) Note(host string, timedOut bool) {
	if path := filepath.Join(o.folder, digest(host)); !timedOut {
		_ = os.Remove(path)
	} else if os.MkdirAll(o.folder, 0o700) == nil {
		_ = os.WriteFile(path, nil, 0o600)
	}
}
