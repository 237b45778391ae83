// Package cni carries out CNI's verbs. It works out what a call means for the record, the
// namespace and the delegate, and leaves the tunnel to package reconcile.
package cni

import (
	"context"
	"io"
	"log/slog"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// minDelegateTimeout keeps a short timeout, meant for a store, from failing a delegate on a busy node.
const minDelegateTimeout = 5 * time.Second

// Request is one call from a runtime.
type Request struct {
	Config *config.Config
	// The CNI_ variables. GC and STATUS have only Path.
	ContainerID, IfName, NetNS, Args, Path string
	Log                                    *slog.Logger
}

// Reply is err as the runtime gets it.
func Reply(err error) *types.Error {
	return types.NewError(uint(fault.CodeOf(err)), fault.Message(err), "")
}

func (r Request) key() state.Key {
	return state.Key{Network: r.Config.Name, ContainerID: r.ContainerID, IfName: r.IfName}
}

// A call is the work of one verb on one attachment.
type call struct {
	*reconcile.Attachment
	// path is CNI_PATH.
	path string
	// timeout bounds one run of the delegate.
	timeout time.Duration
	// turn is nil except in ADD and DEL.
	turn io.Closer
}

func (r Request) newCall() *call {
	timeout := max(r.Config.Timeout, minDelegateTimeout)
	// Another call may run the delegate three times.
	node := reconcile.Node{Dir: state.Dir(r.Config.StateDir), Log: r.Log, LockTimeout: 4 * timeout}
	return &call{Attachment: &reconcile.Attachment{Node: node}, path: r.Path, timeout: timeout}
}

// takeTurn waits for any other ADD or DEL of the attachment.
func (c *call) takeTurn(ctx context.Context, key state.Key) (err error) {
	ctx, cancel := context.WithTimeout(ctx, c.LockTimeout)
	defer cancel()
	c.turn, err = c.Dir.TakeTurn(ctx, key)
	return err
}

// Close lets go of all that the call holds.
func (c *call) Close() {
	c.Attachment.Close()
	if c.turn != nil {
		_ = c.turn.Close()
	}
}

func (c *call) runner(d *delegate.Call) delegate.Runner {
	return delegate.Runner{Call: d, Path: c.path, Timeout: c.timeout, Log: c.Log}
}

// delegate returns the record's delegate.
func (c *call) delegate() delegate.Runner {
	r := c.runner((*delegate.Call)(c.Record.Delegate))
	r.ContainerID = c.Record.ContainerID
	r.IfName = c.Record.IfName
	if r.Path != c.Record.CNIPath {
		r.Path = strings.Trim(r.Path+":"+c.Record.CNIPath, ":")
	}
	if c.Entry != nil {
		r.Inherit = c.Entry.Helpers
	}
	return r
}

// An owner says whose an interface or a tunnel is, going by its label.
type owner int

const (
	absent owner = iota
	ours
	foreign
	// unlabelled is only for interfaces: another plugin's, or one that a killed ADD had no time to label.
	unlabelled
)

// findInterface returns the link with the attachment's name, which may be nil, and whose it is.
func (c *call) findInterface() (netlink.Link, owner, error) {
	if c.NS == nil {
		return nil, absent, nil
	}
	link, err := c.NS.Link(c.Record.IfName)
	switch {
	case link == nil:
		return nil, absent, err
	case link.Attrs().Alias == c.Record.Owner():
		return link, ours, nil
	case strings.HasPrefix(link.Attrs().Alias, datapath.OwnerPrefix):
		return link, foreign, nil
	}
	return link, unlabelled, nil
}

func (c *call) findTunnel() (owner, error) {
	if c.NS == nil {
		return absent, nil
	}
	label, err := c.TunnelOwner()
	if label == "" {
		return absent, err
	}
	if label != c.Record.Owner() {
		return foreign, nil
	}
	return ours, nil
}
