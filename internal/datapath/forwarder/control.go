// Package forwarder is split DNS: a daemon to which the kill switch sends all of a workload's queries.
// It asks a zone's resolver for the names in that zone, and the tunnel's servers for all others.
package forwarder

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/daemon"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	kind daemon.Kind = "forwarder"
	// serversFile names the tunnel's servers. The daemon keeps it open, so it is rewritten in place, and
	// always to one length.
	serversFile = "forwarder.servers"
	serversSize = 2048
)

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

// Runs reports whether there is a forwarder for just these zones, or for none no forwarder.
func (f Forwarder) Runs(zones []spec.Zone) bool {
	if len(zones) == 0 {
		return f.Label() == ""
	}
	return f.Label() == datapath.Digest(arguments(zones))
}

// Replace stops the forwarder, and starts one for these zones if there are any. helpers may be nil.
func (f Forwarder) Replace(ns *netns.NS, zones []spec.Zone, helpers *os.File) error {
	err := f.Stop()
	if err != nil || len(zones) == 0 {
		return err
	}
	if err := ns.RaiseLoopback(); err != nil {
		return err
	}
	servers, err := os.OpenFile(filepath.Join(f.Dir, serversFile), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer servers.Close()
	args := arguments(zones)
	return ns.DoAndDiscard(func() error {
		return f.Start(daemon.Launch{NetNS: ns.Path, Label: datapath.Digest(args), Args: args, File: servers, Helpers: helpers})
	})
}

// SetServers tells the forwarder the tunnel's servers, from its next query on.
func (f Forwarder) SetServers(servers []netip.Addr) error {
	file, err := os.OpenFile(filepath.Join(f.Dir, serversFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(file, "%-*s", serversSize, strings.Trim(fmt.Sprint(servers), "[]"))
	return errors.Join(err, file.Close())
}
