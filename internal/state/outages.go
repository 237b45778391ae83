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

// Outages holds a file for each server that has timed out in an ADD, whose modification time says when.
// It ignores errors: without the file, the next call only waits as long as this one has.
type Outages struct{ folder string }

// Outages returns the node's list of servers that have timed out.
func (d Dir) Outages() Outages { return Outages{filepath.Join(string(d), outagesFolder)} }

func (o Outages) path(host string) string { return filepath.Join(o.folder, digest(host)) }

// Recent reports whether host has timed out a short while ago, and not answered since.
func (o Outages) Recent(host string) bool {
	info, err := os.Stat(o.path(host))
	if err == nil && time.Since(info.ModTime()).Abs() > outageLasts {
		o.End(host)
		return false
	}
	return err == nil
}

// Begin says that host has timed out.
func (o Outages) Begin(host string) {
	_ = os.MkdirAll(o.folder, 0o700)
	_ = os.WriteFile(o.path(host), nil, 0o600)
}

// End says that host has answered.
func (o Outages) End(host string) { _ = os.Remove(o.path(host)) }
