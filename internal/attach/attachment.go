// Package attach carries out CNI's verbs: it applies a plan to a namespace and to the node,
// checks it, and takes it away again.
package attach

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"strings"
	"time"

	current "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/config"
	"github.com/keybridge-cni/keybridge/internal/delegate"
	"github.com/keybridge-cni/keybridge/internal/firewall"
	"github.com/keybridge-cni/keybridge/internal/sandbox"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/tunnel"
	"github.com/keybridge-cni/keybridge/internal/worker"
)

// minPatience keeps a short timeout, meant for a store, from failing a delegate on a busy node.
const minPatience = 5 * time.Second

// Request is one call from a runtime.
type Request struct {
	Config *config.Config
	// The CNI_ variables. GC and STATUS have only Path.
	ContainerID, IfName, NetNS, Args, Path string
	Log                                    *slog.Logger
}

func (r Request) key() state.Key {
	return state.Key{Network: r.Config.Name, ContainerID: r.ContainerID, IfName: r.IfName}
}

func (r Request) node() node {
	return node{dir: state.Dir(r.Config.StateDir), path: r.Path, patience: max(r.Config.Timeout, minPatience), log: r.Log}
}

// node is what every verb knows about its surroundings.
type node struct {
	dir state.Dir
	// path is CNI_PATH.
	path string
	// patience bounds one run of the delegate.
	patience time.Duration
	log      *slog.Logger
}

// lockContext bounds the wait for another call, which may run the delegate three times.
func (n node) lockContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, 4*n.patience)
}

func (n node) runner(call *delegate.Call) delegate.Runner {
	return delegate.Runner{Call: call, Path: n.path, Timeout: n.patience, Log: n.log}
}

// An attachment is one workload's interface while a call works on it.
type attachment struct {
	node
	record *state.Record
	// entry is nil when the state folder has nothing about the attachment.
	entry *state.Entry
	// ns and killSwitch are nil when the namespace is gone.
	ns         *sandbox.NS
	killSwitch *firewall.KillSwitch
}

// enter takes over an open namespace.
func (a *attachment) enter(ns *sandbox.NS) (err error) {
	a.ns = ns
	a.killSwitch, err = firewall.Open(ns.Fd())
	return err
}

// reenter opens the record's namespace by the first path that still leads to it.
func (a *attachment) reenter(paths ...string) (err error) {
	for _, path := range append(paths, a.record.NetNS) {
		var ns *sandbox.NS
		if ns, err = sandbox.Reopen(path, a.record.NetNSID); err == nil {
			return a.enter(ns)
		}
	}
	return err
}

// lock takes the attachment's lock, if the state folder knows it.
func (a *attachment) lock(ctx context.Context, key state.Key) (err error) {
	ctx, cancel := a.lockContext(ctx)
	defer cancel()
	a.entry, err = a.dir.Lock(ctx, key)
	return err
}

func (a *attachment) close() {
	if a.killSwitch != nil {
		a.killSwitch.Close()
	}
	a.ns.Close()
	if a.entry != nil {
		a.entry.Unlock()
	}
}

func (a *attachment) delegate() delegate.Runner {
	r := a.runner(a.record.Delegate)
	r.ContainerID, r.IfName = a.record.ContainerID, a.record.IfName
	if r.Path != a.record.CNIPath {
		r.Path = strings.Trim(r.Path+":"+a.record.CNIPath, ":")
	}
	if a.entry != nil {
		r.Hold = a.entry.Helpers
	}
	return r
}

func (a *attachment) worker() worker.Worker { return worker.Worker{Dir: a.dir.Path(a.record.Key)} }

func (a *attachment) tunnel() *tunnel.Tunnel {
	t := &tunnel.Tunnel{NS: a.ns, Plan: a.record.Tunnel, Engine: a.record.Engine, Owner: a.record.Owner(), Worker: a.worker()}
	if a.entry != nil {
		t.Helpers = a.entry.Helpers
	}
	return t
}

// tunnelOwner returns the mark of the attachment whose tunnel is in the namespace, or nothing.
// The namespace itself is asked, because two networks need not share a state folder.
func (a *attachment) tunnelOwner() (string, error) {
	if owner, err := a.killSwitch.Owner(); owner != "" || err != nil {
		return owner, err
	}
	links, err := a.ns.Netlink.LinkList()
	for _, link := range links {
		if alias := link.Attrs().Alias; tunnel.IsTunnel(link) && strings.HasPrefix(alias, state.OwnerPrefix) {
			return alias, nil
		}
	}
	return "", err
}

// withMasquerade runs f on the network's rules on the node.
func withMasquerade(network string, f func(*firewall.Masquerade) error) error {
	m, err := firewall.OpenMasquerade(network)
	if err != nil {
		return err
	}
	defer m.Close()
	return f(m)
}

// masquerade makes the record's rules where they are missing, and reports whether any was.
func (a *attachment) masquerade(ctx context.Context) (changed bool, err error) {
	if len(a.record.Masquerade) == 0 {
		return false, nil
	}
	ctx, cancel := a.lockContext(ctx)
	defer cancel()
	err = withMasquerade(a.record.Network, func(m *firewall.Masquerade) error {
		if changed = len(m.Missing(a.record.Masquerade)) > 0; !changed {
			return nil
		}
		return a.dir.WithNetwork(ctx, a.record.Network, func() error { return m.Add(a.record.Masquerade) })
	})
	return changed, err
}

// addressesOf returns the workload's addresses in a result, with their prefix lengths.
func addressesOf(result *current.Result) (addresses []netip.Prefix) {
	if result == nil {
		return nil
	}
	for _, ip := range result.IPs {
		if i := ip.Interface; i != nil && *i >= 0 && *i < len(result.Interfaces) {
			if link := result.Interfaces[*i]; link.Sandbox == "" || link.Name == "lo" {
				continue
			}
		}
		if prefix, ok := netipx.FromStdIPNet(&ip.Address); ok {
			addresses = append(addresses, prefix)
		}
	}
	return addresses
}

// together runs two steps at once, and waits for both.
func together(first, second func() error) error {
	done := make(chan error)
	go func() { done <- second() }()
	return errors.Join(first(), <-done)
}
