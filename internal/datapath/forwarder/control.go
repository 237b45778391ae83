// Package forwarder is split DNS: a daemon to which the kill switch sends all of a workload's queries.
// It answers for a gateway's names itself, and asks a zone's resolver for the names in that zone. All others go to
// the tunnel's servers, or to the workload's own resolver where DNS is not protected.
package forwarder

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/daemon"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const kind daemon.Kind = "forwarder"

// Forwarder is the handle on one attachment's forwarder, running or not.
type Forwarder struct {
	daemon.Daemon
}

// In returns the forwarder of the attachment with that folder.
func In(dir string) Forwarder { return Forwarder{daemon.Daemon{Dir: dir, Kind: kind}} }

func arguments(zones []spec.Zone) (args []string) {
	for _, zone := range zones {
		args = append(args, zone.Domain+"@"+zone.Resolver.String())
	}
	return args
}

// Runs reports whether there is a forwarder for just the spec's zones, or no forwarder if the spec has none.
func (f Forwarder) Runs(s *spec.Spec) bool {
	if !s.HasForwarder() {
		return f.Label() == ""
	}
	return f.Label() == datapath.Digest(arguments(s.Zones))
}

// Replace stops the forwarder, and starts one if the spec has one. helpers may be nil.
func (f Forwarder) Replace(ns *netns.NS, s *spec.Spec, helpers *os.File) error {
	err := f.Stop()
	if err != nil || !s.HasForwarder() {
		return err
	}
	if err := ns.RaiseLoopback(); err != nil {
		return err
	}
	table, err := os.OpenFile(filepath.Join(f.Dir, tableFile), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer table.Close()
	args := arguments(s.Zones)
	return ns.DoAndDiscard(func() error {
		return f.Start(daemon.Launch{NetNS: ns.Path, Label: datapath.Digest(args), Args: args, File: table, Helpers: helpers})
	})
}

// SetTable counts from the forwarder's next query on.
func (f Forwarder) SetTable(t Table) error {
	file, err := os.OpenFile(filepath.Join(f.Dir, tableFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(t.writeTo(file), file.Close())
}
